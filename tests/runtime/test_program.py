"""Calling a graph: arguments, faults and JAX's transforms."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import npujax
from tests.numerics.kernels import DEVICE, kernel, layer_norm, one_op_kernel, reduce_kernel
from tests.support import assert_same_bits

EXAMPLES = Path(__file__).parents[2] / "examples"


def binary(name, element, shape=(4, 64), **options):
    op = f"linalg.elemwise_binary {{fun = #linalg.binary_fn<{name}>}}"
    return npujax.parse(one_op_kernel(op, shape, [element] * 2, element), **options)


def code_of(call):
    with pytest.raises(npujax.Error) as caught:
        call()
    return caught.value.diagnostics[0].code, str(caught.value)


ONES = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([ONES], "usage", "takes 2 arguments, but got 1"),
        ([ONES, ONES[:3]], "shape", r"%b is tensor<4x64xf32>, but got the shape (3, 64)"),
        ([ONES, ONES[0]], "shape", "but got the shape (64,)"),
        ([ONES, ONES.astype(np.float64)], "type", "%b must be float32, but is float64"),
        ([ONES, "x"], "type", "%b must be float32"),
        ([ONES, None], "type", "%b must be float32"),
    ],
)
def test_wrong_arguments(arguments, code, cause):
    program = binary("add", "f32")
    for call in (lambda: program(*arguments), lambda: npujax.check(program, *arguments)):
        found, text = code_of(call)
        assert found == code and cause in text and text.startswith("<text>:1:")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"blockdim": 2}, "did you mean block_dim?"),
        ({"block_dim": 0}, "at least 1"),
        ({"mode": "fast"}, "mode must be one of"),
        ({"target": "Ascend910X1"}, "did you mean Ascend910B1?"),
        ({"tile_sizes": [8]}, "tiled along 2 axes"),
        ({"scheduler": "rows"}, "must be an npujax.autoschedule.Scheduler"),
        ({"fusion_kind": "ANY"}, "fusion_kind must be one of"),
    ],
)
def test_wrong_options(options, cause):
    code, text = code_of(lambda: binary("add", "f32", **options))
    assert code == "usage" and cause in text


def test_dynamic_sizes_must_fit_together():
    program = npujax.trace(lambda a, b: a + b, *[npujax.spec("N", dtype="float32")] * 2)
    assert code_of(lambda: program(ONES[0], ONES[0, :5]))[0] == "shape"
    assert program(ONES[0, :0], ONES[0, :0]).shape == (0,)


@pytest.mark.parametrize(
    ("combiner", "start", "expected"), [("addf", "2.0", 2), ("maxnumf", "%empty", np.nan)]
)
@pytest.mark.filterwarnings("ignore::npujax.KernelWarning")
def test_a_reduce_of_nothing_is_its_init(combiner, start, expected):
    program = npujax.parse(reduce_kernel(("?", 3), [0], combiner=combiner, start=start))
    assert_same_bits(program(np.zeros((0, 3), np.float32)), np.full(3, expected, np.float32))


def test_an_unfilled_init_warns():
    with pytest.warns(npujax.KernelWarning, match="unfilled-init"):
        assert npujax.parse(reduce_kernel((4, 64), [1], start="%empty"))(ONES).tolist() == [64] * 4


@pytest.mark.parametrize("tiles_per_step", [None, 1])
def test_division_by_zero_names_the_first_element(tiles_per_step):
    program = binary("div", "i32", tile_sizes=[1, 24], tiles_per_step=tiles_per_step)
    a, b = np.ones((2, 4, 64), np.int32)
    b[3, 1] = b[2, 60] = 0
    (found,) = npujax.check(program, a, b)
    assert (found.code, found.index, found.line) == ("divide-by-zero", (2 * 64 + 60,), 3)
    assert code_of(lambda: program(a, b))[0] == "divide-by-zero"
    with pytest.raises(Exception, match="divide-by-zero"):
        jax.block_until_ready(jax.jit(program)(a, b))


def test_with_faults_flags_each_member_of_a_batch():
    a, b = np.ones((2, 3, 4, 64), np.int32)
    b[1, 0, 5] = 0
    _, faults = jax.vmap(npujax.with_faults(binary("div", "i32")))(a, b)
    assert faults.failed.tolist() == [False, True, False]
    assert [found.index for found in faults.diagnostics] == [(5,)]
    assert not npujax.with_faults(binary("add", "i32"))(a[0], b[0])[1].failed


def test_64_bit_types_leave_jax_as_it_was():
    program, big = binary("add", "i64"), np.full((4, 64), 2**40 + 1)
    assert_same_bits(program(big, big), 2 * big)
    assert not jax.config.jax_enable_x64
    code, text = code_of(lambda: jax.jit(program)(big, big))
    assert code == "type" and "enable_x64" in text


def test_a_float64_golden_under_a_32_bit_vmap():
    program = npujax.parse(
        reduce_kernel((3000, 3), [0]), mode="float64", tiles_per_step=1, tile_sizes=[700, 8]
    )
    x = np.random.default_rng(0).standard_normal((2, 3000, 3), np.float32)
    np.testing.assert_allclose(np.asarray(jax.vmap(program)(x)), x.sum(1, np.float64), rtol=1e-12)


def test_booleans_stay_booleans_in_compiled_mode():
    spec = npujax.spec(64, dtype="bool"), npujax.spec(64, dtype="float32")
    program = npujax.trace(lambda mask, x: mask & (x > 0), *spec, mode="compiled")
    mask, x = np.arange(64) % 2 == 0, np.linspace(-1, 1, 64, dtype=np.float32)
    assert_same_bits(program(mask, x), mask & (x > 0))


def test_a_scalar_that_sets_a_size():
    lines = (
        "%one = arith.constant 1.0 : f32",
        "%result = linalg.fill ins(%one : f32) outs(%empty : tensor<?xf32>) -> tensor<?xf32>",
    )
    program = npujax.parse(kernel(["index"], "tensor<?xf32>", *lines).replace("empty()", "empty(%a)"))
    assert program(3).tolist() == [1, 1, 1]
    assert program.plan(70000).to_dict()["kernels"][0]["anchor"] == [70000]
    assert code_of(lambda: program(-1))[0] == "shape"


def test_a_kernel_that_is_given_one_tensor_twice_still_loads_it_twice():
    t = "tensor<100000xf32>"
    callee = one_op_kernel("linalg.elemwise_binary", (100000,), ["f32"] * 2, "f32").replace(
        "hacc.entry, ", ""
    )
    host = f"func.func @main(%x: {t}) -> {t} {DEVICE.replace('DEVICE', 'HOST')} {{\n"
    host += f"%y = call @kernel(%x, %x) : ({t}, {t}) -> {t}\nreturn %y : {t}\n}}"
    alone, called = (npujax.parse(text).plan().to_dict()["kernels"] for text in (callee, callee + host))
    assert alone[0]["tiling"] == called[0]["tiling"]


def test_the_limit_comes_before_any_allocation():
    (found,) = npujax.check(binary("add", "f32", (1 << 20, 1 << 20)))
    assert found.code == "limit" and "max_bytes" in found.help
    assert code_of(lambda: binary("add", "f32", max_bytes=100)(ONES, ONES))[0] == "limit"


def test_a_long_chain_plans_without_deep_recursion():
    t = "tensor<64x64xf32>"
    lines = [
        f"%v{n + 1} = linalg.elemwise_unary ins(%v{n} : {t}) outs(%empty : {t}) -> {t}" for n in range(1500)
    ]
    text = kernel([t], t, *lines).replace("%v0 ", "%a ").replace("%v1500 ", "%result ")
    assert npujax.parse(text).plan().to_dict()["kernels"][0]["ops"] == {"linalg.elemwise_unary:exp": 1500}


def test_reading_and_planning_leave_jax_unloaded():
    script = (
        "import npujax, sys; npujax.parse(sys.stdin.read()).plan().to_dict(); print('jax' in sys.modules)"
    )
    finished = subprocess.run(
        [sys.executable, "-c", script], input=layer_norm(8, 64), text=True, capture_output=True
    )
    assert finished.stdout == "False\n", finished.stderr


def test_load_names_the_file_and_the_cause(tmp_path):
    (tmp_path / "empty.mlir").touch()
    (tmp_path / "wide.mlir").write_text(layer_norm(8, 64), encoding="utf-16")
    for name, code, cause in [
        ("no", "file", "No such file"),
        ("empty", "syntax", "no function"),
        ("wide", "file", "UTF-8"),
    ]:
        found, text = code_of(lambda name=name: npujax.load(tmp_path / f"{name}.mlir"))
        assert found == code and cause in text and f"{name}.mlir" in text


def test_the_softmax_example():
    x = np.random.default_rng(0).standard_normal((3, 9000)).astype(np.float16)
    exp = np.exp(x.astype(np.float64))
    y = npujax.load(EXAMPLES / "softmax.mlir")(x)
    np.testing.assert_allclose(y, exp / exp.sum(1, keepdims=True), rtol=2**-10, atol=2**-24)


def test_arguments_that_are_no_plain_arrays():
    program = binary("add", "f32")
    assert code_of(lambda: program(ONES, np.ma.masked_array(ONES)))[0] == "type"
    assert code_of(lambda: program(ONES, [[1], [1, 2]]))[0] == "type"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%result = arith.extf %a : f32 to f16", "does not convert f32 to f16"),
        ("%result = arith.constant inf : f16", "a bit pattern"),
        ("%result = arith.truncf %a {x = 1, x = 2} : f32 to f16", "x is given twice"),
    ],
)
def test_what_mlir_would_refuse(line, cause):
    assert (
        cause
        in code_of(
            lambda: npujax.parse(f"func.func @f(%a: f32) -> f16 {{\n{line}\nreturn %result : f16\n}}")
        )[1]
    )
