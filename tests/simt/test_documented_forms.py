"""Forms of the outer kernel and of its launch that PyPTO's pages show, but few kernels use."""

import jax
import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, floats, ints, outer_kernel, refusal, tile_function


def test_a_range_counts_down_as_pythons_does(engine):
    body = """
        last = 99
        for last in pl.range(start, stop, -3):
            out[last + 10] = last
        out[30] = last
        out[31] = 2 in pl.range(start, stop, -3)
    """
    kernel = outer_kernel(body, out=ints(32), start=np.int64(0), stop=np.int64(0))
    for start, stop in [(11, -7), (3, 3)]:
        steps = range(start, stop, -3)
        expected = [n * (n in steps) for n in range(-10, 20)] + [[99, *steps][-1], 2 in steps]
        with pytest.warns(npujax.KernelWarning, match="newer PyPTO releases"):
            assert npujax.as_function(kernel)(ints(32), start, stop)["out"].tolist() == expected


def test_a_constant_bound_may_be_a_whole_quotient():
    text = """
        @pl.jit
        def k(x: pl.Tensor[[pl.STATIC], pl.DT_INT32]):
            for i in pl.range(x.shape[0] / 4):
                x[i] = 1
    """
    kernel = cell(text)["k"]
    x = ints(8)
    with pytest.warns(npujax.KernelWarning, match="is the float 2.0"):
        kernel(x)
    assert x.tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    assert "must be an integer" in refusal(kernel, ints(9)).message


@pytest.mark.parametrize(
    ("right", "wrong", "value"),
    [
        ("pl.Tile[[8, 16], F16]", "pl.Tile[[8, 32], F16]", "tile(0, F16, [8, 16])"),
        ("pl.Tensor[[8], I32, None]", "pl.Tensor[[8], F32]", "x"),
        ("pl.Ptr[I32]", "pl.Ptr[F32]", "pl.make_ptr(x)"),
        ("pl.Scalar[I32]", "pl.Scalar[F32]", "1"),
    ],
)
def test_the_annotation_of_a_variable_is_checked(right, wrong, value):
    assert tile_function(f"v: {right} = {value}", x=ints(8)).plan().diagnostics == []
    assert refusal(tile_function(f"v: {wrong} = {value}", x=ints(8)).plan).code in ("shape", "type")


@pytest.mark.parametrize(
    ("named", "positional"),
    [
        ("pl.partadd(out=p, src1=r, src0=q)", "pl.partadd(p, q, r)"),
        ("pl.fused_mul_add_relu(p, b=r, a=q)", "pl.fused_mul_add_relu(p, q, r)"),
        ("pl.expand_sub(p, q, scalar=r, dim=1)", "pl.expand_sub(p, q, r, dim=1)"),
        ("pl.gather(p, q, idx=n, tmp=r, cmp_mode=0, offset=0)", "pl.gather(p, q, n)"),
        ("pl.scatter(p, q, idx=n)", "pl.scatter(p, q, n)"),
    ],
)
def test_the_keywords_of_the_pages(named, positional):
    tiles = """
p = pl.make_tile(tile_type=pl.TileType([1, 8], F32), addr=0)
q, r, n = tile(1, F32, [1, 8]), tile(2, F32, [1, 8]), tile(3, I32, [1, 8])
"""
    by_name, by_place = (tile_function(tiles + call, x=ints(1)).ir_text() for call in (named, positional))
    assert by_name == by_place


OPTIONAL = """
    @pl.jit
    def k(bias: pl.Ptr[pl.DT_FP32], out: pl.Tensor[[1, 8], pl.DT_FP32], rows: pl.DT_INT64, read: pl.DT_BOOL):
        biases = pl.make_tensor(bias, [1, 8])
        tile = pl.make_tile(pl.TileType([1, 8], pl.DT_FP32), addr=0)
        pl.set_validshape(tile, [rows, 8])
        pl.load(tile, biases, [0, 0])
        out[0, 0] = biases[0, 3] if read else 5.0
"""


@pytest.mark.parametrize("null", [None, ints(0)], ids=["None", "empty"])
def test_a_null_pointer_faults_only_where_it_is_used(null):
    kernel = cell(OPTIONAL)["k"]
    out = floats(1, 8)
    kernel(null, out, 0, False)
    assert out[0, 0] == 5
    for rows, read, line in [(1, False, "pl.load"), (0, True, "biases[0, 3]")]:
        found = refusal(kernel, null, out, rows, read)
        assert found.message == "this uses the memory of bias, but that argument is None or empty"
        assert line in found.source
    kernel(np.arange(8, dtype=np.float32), out, 1, True)
    assert out[0, 0] == 3


def test_an_unsigned_parameter_takes_the_bits_of_a_torch_tensor():
    torch = pytest.importorskip("torch")
    arrays = {"mask": np.zeros(2, np.uint8), "x": np.zeros(2, np.uint32)}
    kernel = outer_kernel("x[1] = x[0] ^ mask[1] << 31", **arrays)
    x = torch.tensor([1.5, 0])
    kernel(torch.tensor([False, True]), x)
    assert x.tolist() == [1.5, -1.5]
    assert refusal(kernel, arrays["mask"], floats(2)).code == "type"


def test_parameters_that_share_a_type_variable_must_agree():
    text = """
        @pl.jit(datatype={"x": "T", "y": "T"})
        def k(x: pl.Ptr[pl.DT_FP16], y: pl.Ptr[pl.DT_FP16]):
            pl.make_tensor(y, [1], dtype=T)[0] = pl.make_tensor(x, [1], dtype=T)[0] + 1
    """
    kernel = cell(text)["k"]
    y = ints(1)
    kernel[None, 1, {"x": pl.DT_INT32, "y": pl.DT_INT32}](np.int32([70000]), y)
    assert y[0] == 70001
    found = refusal(npujax.as_function, kernel, datatype={"x": pl.DT_INT32, "y": pl.DT_FP32})
    assert found.message == "k takes T from both x and y, but x is i32 and y is f32"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ([], "a class of TilingKeyField"),
        ([(0, [0])], "positive number of bits"),
        ([(1, [])], "1 to 2 distinct integers"),
        ([(1, [0, 1, 2])], "1 to 2 distinct integers"),
        ([(2, [1, 1])], "1 to 4 distinct integers"),
        ([(1, [False, True])], "1 to 2 distinct integers"),
        ([(40, [0]), (25, [0])], "has 65 bits"),
    ],
)
def test_a_wrong_tiling_key_is_refused_by_the_decorator(fields, words):
    schema = type("Key", (), {f"F{n}": pl.TilingKeyField(*field) for n, field in enumerate(fields)})
    with pytest.raises(ValueError, match=words):
        pl.jit(tiling_key=schema)


def test_a_type_prints_as_pypto_names_it():
    assert [str(dtype) for dtype in (pl.DT_FP16, pl.DataType.INDEX, pl.DataType.HF8)] == [
        "fp16",
        "int64",
        "hf8",
    ]


@pytest.mark.exhaustive
def test_a_null_pointer_in_a_pure_function_and_a_golden(engine, tmp_path):
    text = """
        @pl.jit
        def k(bias: pl.Ptr[pl.DT_FP32], x: pl.Tensor[[1], pl.DT_FP32], has_bias: pl.DT_BOOL):
            x[0] = x[0] * x[0] + (pl.make_tensor(bias, [1])[0] if has_bias else 0.0)
    """
    function = npujax.as_function(cell(text)["k"])
    x = np.float32([3])
    assert jax.grad(lambda x: function(None, x, False)["x"][0])(x) == 6
    npujax.save_golden(tmp_path / "g", function, floats(0), x, False)
    assert [npujax.compare([x * factor], tmp_path / "g").passed for factor in (3, 4)] == [True, False]
