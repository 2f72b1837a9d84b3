"""HF8, FP4, E8M0 and the 4-bit integers: their codes, their casts, and the tensors that hold them."""

import jax
import ml_dtypes
import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.compat.stand_ins import stand_ins
from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.arrays import Encoded
from npujax.ops.dtypes import BF16, BY_NUMPY, F32, I16, U8
from npujax.ops.evaluate import Evaluator
from npujax.ops.modes import Rounding
from npujax.ops.numerics import Numerics
from tests.model.cube_numbers import NUMBERS, hf8_code, packed
from tests.simt.build import cell, refusal, run_on_tiles
from tests.support import assert_same_bits

EVERY_BF16 = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)


def called(op, x, result_type, **attributes):
    def compute(x):
        dtype = BY_NUMPY[x.dtype]
        operand = Encoded(Numerics().encode(x, dtype), dtype)
        (result,) = Evaluator(Numerics()).call(ARRAY_OPS[op], [operand], attributes)
        return Numerics().decode(result.array, result_type)

    with jax.enable_x64(True):
        return np.asarray(jax.jit(compute)(x))


@pytest.mark.parametrize("name", NUMBERS)
def test_every_code_is_its_number(name):
    codes = np.arange(len(NUMBERS[name]), dtype=np.uint8)
    numbers = called("decode", codes, F32, format=name.lower(), dtype=F32)
    assert_same_bits(numbers, NUMBERS[name].astype(np.float32))
    assert (called("encode", numbers, U8, format=name.lower(), rounding=Rounding.ROUND) == codes).all()


@pytest.mark.parametrize("saturates", [False, True])
def test_hf8_rounds_ties_away(saturates):
    sizes = np.sort(np.minimum(NUMBERS["HF8"][:128], 49152)).astype(np.float32)
    ties = (sizes[1:] + sizes[:-1]) / 2
    x = np.float32(
        [*ties, *np.nextafter(ties, 0), *np.nextafter(ties, np.inf), 0, 1e-45, 3e38, np.inf, np.nan]
    )
    x = np.concatenate([x, -x])
    codes = called("encode", x, U8, format="hf8", rounding=Rounding.ROUND, saturates=saturates)
    assert codes.tolist() == [hf8_code(each, saturates) for each in x]


@pytest.mark.parametrize("mode", ["RINT", "ROUND", "FLOOR", "CEIL", "TRUNC"])
def test_fp4e1m2_rounds_in_quarters(mode):
    rounded = {"RINT": np.rint, "FLOOR": np.floor, "CEIL": np.ceil, "TRUNC": np.trunc}.get(
        mode, lambda x: np.trunc(x + np.copysign(0.5, x))
    )
    with np.errstate(invalid="ignore"):
        x = np.nan_to_num(EVERY_BF16.astype(np.float64)).clip(-1.75, 1.75)
    codes = called("encode", EVERY_BF16, U8, format="fp4e1m2", rounding=Rounding[mode])
    assert_same_bits(NUMBERS["FP4E1M2"][codes], rounded(4 * x) / 4)


def test_fp4e2m1_rounds_to_even():
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(EVERY_BF16.astype(np.float32)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    codes = called("encode", EVERY_BF16, U8, format="fp4e2m1", rounding=Rounding.RINT)
    assert (codes == expected.view(np.uint8)).all()


def test_e8m0_is_the_exponent():
    expected = (EVERY_BF16.view(np.uint16) >> 7).astype(np.uint8)
    expected[EVERY_BF16.view(np.uint16) & 0x7FFF == 0x7F80] = 254  # the infinities
    assert (called("encode", EVERY_BF16, U8, format="fp8e8m0", rounding=Rounding.RINT) == expected).all()
    least = called("decode", np.uint8([0]), BF16, format="fp8e8m0", dtype=BF16)
    assert least.view(np.uint16) == 0x40


@pytest.mark.parametrize(
    ("name", "saturates", "expected"),
    [
        ("int4", False, [2, -4, -7, 7, 7, -8, 0]),
        ("int4", True, [2, -4, 7, -8, 7, -8, 0]),
        ("uint4", True, [2, 0, 9, 0, 15, 0, 0]),
    ],
)
def test_four_bit_integers_wrap_or_clamp(name, saturates, expected):
    x = np.float16([2.5, -3.5, 9, -9, np.inf, -np.inf, np.nan])
    codes = called("encode", x, U8, format=name, rounding=Rounding.RINT, saturates=saturates)
    assert called("decode", codes, I16, format=name, dtype=I16).tolist() == expected


def test_tile_casts():
    x = np.float32([[1.0625, -0.3, 1e9, np.nan, 0.625, -1.125, 3e-7, 17]])
    body = """
        half, wide = tile(1, F16, [1, 16], [1, 8]), tile(2, pl.DT_BF16, [1, 16], [1, 8])
        small, tiny = tile(3, pl.DT_HF8, [1, 32], [1, 8]), tile(4, pl.DT_FP4E1M2, [1, 64], [1, 8])
        a, back = tile(0, F32, [1, 8]), tile(5, F32, [1, 8])
        pl.load(a, x, [0, 0])
        pl.cast(small, a, mode=pl.RoundMode.CAST_FLOOR); pl.store(codes, small, [0, 0])
        pl.cast(back, small); pl.store(out, back, [0, 0])
        pl.cast(half, a); pl.cast(small, half); pl.store(codes, small, [1, 0])
        pl.cast(wide, a); pl.cast(tiny, wide); pl.store(pairs, tiny, [0, 0])
        pl.cast(wide, tiny); pl.cast(back, wide); pl.store(out, back, [1, 0])
    """
    outputs = {"codes": np.zeros((2, 8), np.uint8), "pairs": np.zeros((1, 4), np.uint8)}
    found = run_on_tiles(body, x=x, out=np.zeros((2, 8), np.float32), **outputs)
    codes = [hf8_code(each, saturates=True) for each in x[0]]
    assert found["codes"].tolist() == [codes, codes]
    assert found["pairs"][0].tolist() == packed(np.uint8([4, 9, 7, 0, 3, 13, 0, 7])).tolist()
    assert found["out"].tolist() == [
        NUMBERS["HF8"][codes].tolist(),
        [1, -0.25, 1.75, 0, 0.75, -1.25, 0, 1.75],
    ]


def copier(dtype, columns, body="pl.load(t, x, [0, 0]); pl.store(out, t, [0, 0])"):
    text = f"""
        Rows = pl.Tensor[[2, {columns}], pl.DT_{dtype}]

        @pl.jit
        def kernel(x: Rows, out: Rows):
            kind = pl.TileType([2, 64 * 8 // x.dtype.get_bit()], x.dtype)
            t = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0]).current()
            with pl.section_vector():
                {body}
    """
    return cell(text)["kernel"]


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    ("dtype", "columns", "given"),
    [
        ("FP8E8M0", 64, ml_dtypes.float8_e8m0fnu),
        ("FP8E8M0", 64, "float8_e8m0fnu"),
        ("HF8", 64, np.int8),
        ("FP8E4M3FN", 64, np.uint8),
        ("FP4E2M1", 128, "float4_e2m1fn_x2"),
        ("FP4E1M2", 64, np.uint8),
        ("INT4", 128, np.int8),
        ("HF4", "pl.DYNAMIC", np.uint8),
    ],
)
@pytest.mark.sampled(2)
def test_a_launch_takes_the_bytes_in_any_spelling(dtype, columns, given):
    x = np.arange(128, 256, dtype=np.uint8).reshape(2, 64)
    kernel = copier(dtype, columns)
    for _ in range(2):  # a repeated launch takes a shorter way
        out = np.zeros_like(x)
        if isinstance(given, str):
            torch = pytest.importorskip("torch")
            kernel(*(torch.from_numpy(each).view(getattr(torch, given)) for each in (x, out)))
        else:
            kernel(x.view(given), out.view(given))
        assert (out == x).all()


@pytest.mark.parametrize(
    ("dtype", "body", "code", "words"),
    [
        ("HF8", "out[0, 0] = x[0, 0]", "type", "storage-only"),
        ("HF8", "pl.add(t, t, t)", "type", "not hf8"),
        ("INT4", "pl.addptr(x, 2)", "type", "less than a byte"),
        ("FP4E2M1", "pl.set_stride(x, [127, 1])", "misaligned", "must be even"),
        ("FP4", "pl.cast(pl.make_tile(pl.TileType([2, 128], pl.DT_BF16), addr=512), t)", "type", "fp4"),
    ],
)
def test_refusals(dtype, body, code, words):
    x = np.zeros((2, 64), np.uint8)
    found = refusal(copier(dtype, 64, body), x, x.copy())
    assert found.code == code and words in found.message


def test_unpacked_arrays_are_refused_with_a_way_to_pack_them():
    x = np.zeros((2, 128), ml_dtypes.float4_e2m1fn)
    assert "two to a byte" in refusal(npujax.as_function(copier("FP4E2M1", 128)), x, x).help


@pytest.mark.exhaustive
def test_the_stand_in_casts_to_fp4_and_e8m0_and_back():
    torch = pytest.importorskip("torch")
    with stand_ins():
        import torch_npu

        cast = torch_npu.npu_dtype_cast
        x = torch.tensor([[0.5, -6, 2.5, 100]]).npu()
        for dtype, stored, back in [
            (torch_npu.float4_e2m1fn_x2, [0xF1, 0x74], [0.5, -6, 2, 6]),
            (torch_npu.float4_e1m2fn_x2, [0xF2, 0x77], [0.5, -1.75, 1.75, 1.75]),
            (torch_npu.float8_e8m0fnu, [126, 129, 128, 133], [0.5, 4, 2, 64]),
        ]:
            assert cast(x, dtype).tolist() == [stored]
            assert cast(cast(x, dtype), torch.float16, dtype).tolist() == [back]
        assert "[1, 3]" in refusal(cast, x[:, :3], torch_npu.float4_e2m1fn_x2).message


def test_the_queries():
    assert (pl.DT_INT4.get_bit(), pl.DT_HF8.bits(), str(pl.DT_FP4E1M2)) == (4, 8, "fp4e1m2")
    assert pl.DT_FP8E8M0.is_float() and pl.DT_INT4.is_signed() and pl.DT_UINT4.is_unsigned_int()
    assert not pl.DT_UINT4.is_float() and not pl.DT_HF4.is_int()
    assert pl.DT_HF8.to_c_type_string() == "hifloat8_t"
