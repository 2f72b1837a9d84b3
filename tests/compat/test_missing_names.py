"""A name of PyPTO that npujax lacks is refused where it is used, and the rest of its file still runs."""

import sys

import pytest

import npujax
import npujax.language as pl
from npujax.compat.stand_ins import stand_ins
from tests.simt.build import cell, ints, refusal

OTHER_KERNEL = """
@pl.jit
def other(x: pl.Tensor[[1], pl.Scalar[pl.DT_INT32], pl.Layout.ND]):
    x[0] = 7
"""
IMG = "pl.TileType([16, 16], pl.DT_FP16, layout=pl.Layout.FRACTAL_Z)"


@pytest.fixture(autouse=True)
def _stand_ins():
    with stand_ins(torch_on_demand=True):
        yield


@pytest.mark.parametrize(
    ("at_import", "in_kernel", "name"),
    [
        ("", "pl.gemm(x, x, x)", "pl.gemm"),
        ("from pypto_pro.language import gemm_mx", "gemm_mx(x)", "pl.gemm_mx"),
        ("from pypto_pro.language import warp_drive", "warp_drive(x)", "pl.warp_drive"),
        ("CONFIG = pl.Img2ColConfig(kernel=(3, 3))", "a = CONFIG", "pl.Img2ColConfig"),
        ("LAYOUTS = [pl.Layout.NCHW, pl.ND]", "a = LAYOUTS[0]", "pl.Layout.NCHW"),
        (f"KIND = {IMG}", "pl.make_tile(KIND, addr=0)", "pl.Layout.FRACTAL_Z"),
        ("MODE = pl.QuiteNew.FAST", "a = MODE", "pl.QuiteNew.FAST"),
        ("TYPES = [pl.DT_FP64]", "a = TYPES[0]", "pl.DT_FP64"),
        ("KIND = pl.DataType.FP64", "a = KIND", "pl.DataType.FP64"),
        ("MODE = pl.RoundMode.CAST_HYBRID", "a = MODE", "pl.RoundMode.CAST_HYBRID"),
        ("CALL = pl.simt.fresh", "CALL()", "pl.simt.fresh"),
        ("from pypto_pro.language.system import bar_v", "bar_v()", "pl.system.bar_v"),
        ("CALL = pl.Vf.fresh", "CALL()", "pl.Vf.fresh"),
        ("from pypto.frontend import parse", "parse()", "pypto.frontend.parse"),
        ("@pl.novelty\ndef helper():\n    pass", "helper()", "pl.novelty"),
        ("import pypto_pro.ir.nodes", "pypto_pro.ir.nodes.Call()", "pypto_pro.ir"),
        ("from pypto_pro.runtime.opc.tools import build", "build()", "pypto_pro.runtime.opc.tools.build"),
    ],
)
def test_a_missing_name_is_refused_at_its_use(at_import, in_kernel, name):
    text = f"{at_import}\n@pl.jit\ndef k(x: pl.Tensor[[1], pl.DT_INT32]):\n    {in_kernel}\n{OTHER_KERNEL}"
    names = cell(text)
    found = refusal(names["k"], ints(1))
    assert (found.code, found.message) == ("unsupported", f"{name} is not supported")
    assert found.source.strip() == in_kernel
    assert npujax.check(names["other"], (1,)) == []


def test_an_annotation_with_a_missing_name():
    kernel = cell("@pl.jit\ndef k(x: pl.Tensor[[1], pl.DT_INT32, pl.Layout.NC1HWC0]):\n    pass")["k"]
    assert refusal(kernel, ints(1)).message == "pl.Layout.NC1HWC0 is not supported"


def test_a_call_on_the_host_never_passes_unseen():
    from pypto_pro.runtime.opc.pypto_compile import generate_binary_headers
    from pypto_pro.runtime.platform import get_platform_info

    assert "generate_binary_headers is not" in refusal(generate_binary_headers, ints(1)).message
    assert "get_platform_info().l2_size is not" in refusal(int, get_platform_info().l2_size).message
    decorated = cell("@pl.novelty\ndef k():\n    pass")
    assert refusal(decorated["k"][None, 1], ints(1)).message == "pl.novelty is not supported"


def test_a_misspelling_gets_the_likely_name():
    assert refusal(pl.make_tille).help == "did you mean make_tile?"
    kernel = cell("@pl.jit\ndef k(x: pl.DT_INT32):\n    a = pl.PipeType.MTE22")["k"]
    assert refusal(kernel, 1).help == "did you mean MTE2?"


def test_a_missing_exception_class_catches_refusals():
    from pypto_pro.language import ParserSyntaxError

    with pytest.raises(ParserSyntaxError):
        2 * pl.NEW_SIZE


def test_a_kernel_still_reads_the_members_of_enumerations():
    kernel = cell("@pl.jit\ndef k(x: pl.DT_INT32):\n    if pl.PipeType.V.name != 'V':\n        pl.gemm()")[
        "k"
    ]
    assert npujax.as_function(kernel).plan(1).diagnostics == []


def test_a_namespace_imports_as_a_module():
    from pypto_pro.language.simt import exp

    assert exp is pl.simt.exp


def test_the_made_up_names_go_with_the_stand_ins():
    with stand_ins(torch_on_demand=True):
        import pypto_pro.language.novelty  # noqa: F401
    assert "novelty" not in vars(pl) and "pypto_pro.language.novelty" not in sys.modules


def test_stacked_decorators_give_one_kernel_with_the_options_of_both():
    text = """
        @pl.jit(check=False)
        @pl.jit(datatype={"x": "T"})
        def k(x: pl.Tensor([1], dtype=pl.DT_INT32)):
            x[0] = T.get_bit()

        @pl.jit()
        @pl.jit()
        def on_the_host(n):
            return n + 1
    """
    names = cell(text)
    x = ints(1)
    names["k"][None, 1, {"x": pl.DT_INT32}](x)
    assert (x[0], names["on_the_host"](1)) == (32, 2)
