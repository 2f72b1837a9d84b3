"""PyPTO's scalar rules, where they differ from Python's, NumPy's or JAX's."""

import itertools
import math
import operator
import textwrap

import numpy as np
import pytest

from tests.simt.build import floats, ints, outer_kernel, refusal, run
from tests.support import BF16, assert_same_bits, special_values

VARIABLES = {
    "i8": np.int8(100),
    "u16": np.uint16(65535),
    "i32": np.int32(-7),
    "u32": np.uint32(2**32 - 1),
    "i64": np.int64(2**63 - 1),
    "u64": np.uint64(2**64 - 1),
    "f16": np.float16(2048),
    "bf16": np.asarray(2.5, BF16),
    "f32": np.float32(0.1),
    "yes": np.bool_(True),
}


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        *[
            (e, "i64")
            for e in (
                "1",
                "i32 * 2",
                "u32 + 1",
                "i32 << 1",
                "u32 | i64",
                "yes & yes",
                "-yes",
                "~yes",
                "i64 + u64",
            )
        ],
        *[(e, "u64") for e in ("2**63", "u64 + 1", "i8 + u64")],
        *[
            (e, "u32")
            for e in (
                "u32 * u32",
                "u32 + i32",
                "i8 - u32",
                "-u32",
                "simt.thread_idx().y",
                "simt.grid_dim().x",
            )
        ],
        *[(e, "i32") for e in ("i32 + u32", "u16 if yes else i32", "simt.warp_size()", "simt.max(i32, 0)")],
        *[
            (e, "f32")
            for e in (
                "1.0",
                "f16 * 2.0",
                "f16 * 2",
                "i64 + f16",
                "bf16 + f32",
                "i32 / i32",
                "f16 if yes else f32",
            )
        ],
        *[(e, "f16") for e in ("f16 + f16", "-f16", "f16 + bf16", "simt.min(f16, 1.0)")],
        *[(e, "bool") for e in ("i32 or i64", "not f32", "i8 < f16", "0 or 3", "i32 in (1, 2)")],
    ],
)
def test_the_type_of_an_expression(expression, dtype):
    found = refusal(run, f"({expression})[0] = 0", **VARIABLES)
    assert found.message == f"only tensors and tiles can be written, not {dtype}"


def test_integer_values(engine):
    cases = {
        "simt.thread_idx().x - 1": -1,
        "u32 + 1": 2**32,
        "u32 * u32": 1,
        "i8 + i8": 200,
        "i64 + 1": -(2**63),
        "(i64 + 1) // -1": -(2**63),
        "u64 // 2": 2**63 - 1,
        "u64 > 0": 1,
        "i32 // 2": -4,
        "i32 % 3": 2,
        "7 % i32": 0,
        "8 % i32": -6,
        "-7 // 2": -4,
        "i32 >> 1": -4,
        "i32 << 40": -7 * 2**40,
        "i32 ** 3": -343,
        "~i32": 6,
        "yes + yes": 2,
        "0 or i32": 1,
        "-8 < i32 < -7": 0,
        "i32 not in (1, -7)": 0,
        "(4, 5, 6)[i32 + 9]": 6,
        "f32 * -19": -1,
        "16777217 == f32 * 0 + 16777216": 1,
        "-bf16 * 2 < -2": 1,
        "not f32 * -0.0": 1,
        "not f32 * 1e38 * 1e38 * 0": 0,
    }
    body = "\n".join(f"out[{n}] = {expression}" for n, expression in enumerate(cases))
    got = run(body, out=np.zeros(len(cases), np.int64), **VARIABLES)["out"]
    assert dict(zip(cases, got.tolist(), strict=True)) == cases


def test_narrow_integers_compute_in_int_and_wrap_where_they_meet_their_type(engine):
    before = """
        @pl.vector_function(mode="simt")
        def widened(value):
            return value + 0
    """
    cases = {
        "a + c": 300,
        "kept": 300,
        "a + c > a": 1,
        "(a + c) // two": 150,
        "a * a * a": 8_000_000,
        "c - a": -100,
        "(c - a) >> two": -25,
        "a << two": 800,
        "-a": -200,
        "~a": -201,
        "h * h": 900_000_000,
        "h + h + a": -59_800,
        "m + a": 199,
        "m < a": 1,
        "(a + c) * 1.5": 450,
        "not (a + c - rest)": 0,
        "(0, 7)[(a + c) // (a + two)]": 7,
        "table[a + c]": 300,
        "simt.cast(a + c, pl.DT_INT32)": 300,
        "simt.cast(200, pl.DT_UINT8) + simt.cast(100, pl.DT_UINT8)": 300,
        "simt.cast(a + c, pl.DT_UINT8)": 44,
        "simt.min(a + c, a)": 44,
        "widened(a + c)": 44,
        "carried": 144,
        "merged": 44,
    }
    body = textwrap.dedent("""
        a, c, two, rest = u8[0], u8[1], u8[2], u8[3]
        kept = a + c
        carried = a
        for k in pl.range(2):
            carried += c
        merged = a
        if a > c:
            merged = a + c
        u8[3] = kept
    """)
    body += "\n".join(f"out[{n}] = {expression}" for n, expression in enumerate(cases))
    arrays = {"u8": np.uint8([200, 100, 2, 44]), "h": np.int16(-30000), "m": np.int8(-1)}
    got = run(body, before=before, table=np.arange(301), out=ints(len(cases)), **arrays)
    assert dict(zip(cases, got["out"].tolist(), strict=True)) == cases
    assert got["u8"][3] == 44


def test_constant_expressions_fold_in_double():
    before = """
        import math

        BETA = 0.999

        @pl.vector_function(mode="simt")
        def rest(part):
            return 1.0 - part
    """
    in_float32 = np.float32(1) - np.float32(0.999)
    cases = {
        "1.0 - 0.999": 1 - 0.999,
        "1 - BETA**2": 1 - 0.999**2,
        "1.0 + -beta": 1 - 0.999,
        "1.0 - pl.const(0.999, pl.DT_FP32)": 1 - 0.999,
        "16777216.0 + 1.0 + 1.0": 16777218,
        "16777217 / 3 - 5592405": 16777217 / 3 - 5592405,
        "1e60 / 1e50": 1e10,
        "1e-45 / 1e-50": 1e-45 / 1e-50,
        "1000.1 % 1.0": 1000.1 % 1,
        "0.1 + 0.2 == 0.3": 0,
        "math.log(0.999)": math.log(0.999),
        "10.0**400": np.inf,
        "1.0 - simt.cast(0.999, pl.DT_FP32)": in_float32,
        "rest(0.999)": in_float32,
        "one - 0.999": in_float32,
    }
    body = "beta = BETA\n" + "\n".join(f"out[{n}] = {expression}" for n, expression in enumerate(cases))
    got = run(body, before=before, one=np.float32(1), out=floats(len(cases)))["out"]
    assert dict(zip(cases, got, strict=True)) == {key: np.float32(value) for key, value in cases.items()}


def test_float_values(engine):
    tenth = np.float32(0.1)
    cases = {
        "i32 / 2": -3.5,
        "f16 + simt.cast(1.0, pl.DT_FP16)": 2048,
        "f16 + 1.0": 2049,
        "bf16 + simt.cast(2.0, pl.DT_BF16)": 4.5,
        "f32 * 10 - 1": 0,
        "simt.fma(f32, 10, -1)": float(tenth) * 10 - 1,
        "1.0 // f32": 9,
        "i32 // 2.0": -4,
        "3e38 // (f32 * 5)": np.inf,
        "f32 / (i32 + 7)": np.inf,
        "u64": 2.0**64,
        "f32 ** 2": tenth * tenth,
    }
    body = "\n".join(f"out[{n}] = {expression}" for n, expression in enumerate(cases))
    got = run(body, out=floats(len(cases)), **VARIABLES)["out"]
    assert dict(zip(cases, got.tolist(), strict=True)) == cases


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float_floor_division_follows_python(engine):
    values = [*special_values(np.float32), 4.0, -4.0, -7.0, 0.1]
    a, c = np.array(list(itertools.product(values, repeat=2)), np.float32).T
    got = run("out[0, t] = a[t] // c[t]\nout[1, t] = a[t] % c[t]", len(a), a=a, c=c, out=floats(2, len(a)))[
        "out"
    ]
    wide = a.astype(np.float64), c.astype(np.float64)
    assert_same_bits(got, np.array([operator.floordiv(*wide), operator.mod(*wide)]).astype(np.float32))


def test_a_guarded_read_or_division_is_no_fault():
    body = """
        if t < 3 and x[t] == 5 or t >= 3 or 6 // x[t] == 3:
            out[t] = x[t] if t < 3 else -1
        if t > 0 and 10 % t == 0:
            out[t] *= 10
    """
    assert run(body, 5, x=np.int32([5, 2, 1]), out=ints(5))["out"].tolist() == [5, 20, 0, -1, -1]


def test_variables_across_branches_loops_and_callees():
    before = """
        MODE, TABLE = "sum", [3, 1, 2]

        @pl.vector_function(mode="simt")
        def first_multiple(n: pl.DT_INT32, of) -> pl.DT_INT32:
            for k in pl.range(n, 2**40):
                if k % of == 0:
                    return k
            return -1
    """
    body = """
        if MODE != "sum":
            never_read(undefined)
        place = simt.thread_idx() if t % 2 else simt.block_dim()
        k, total = -5, 0
        for k in pl.range(t):
            total += TABLE[k]
            k = k * 10
        out[t, 0], out[t, 1], out[t, 2] = place.x, k, total
        out[t, 3] = first_multiple(2**33 + t, of=4) - 2**33
        for k in pl.range(t, 2**63 - 1, 2**62):
            out[t, 4] += 1
    """
    expected = [[4, -5, 0, 0, 2], [1, 0, 3, 4, 2], [4, 10, 4, 4, 2], [3, 20, 6, 4, 2]]
    assert run(body, 4, before=before, out=ints(4, 5))["out"].tolist() == expected


def test_the_outer_kernel_widens_the_integers_that_it_reads():
    x, out = np.int8([100, 3]), np.zeros(4, np.int64)
    body = """
        out[0] = x[0] * x[0]
        n = 0
        while n * n < out[0]:
            n += max(x[1], 7)
        out[1], out[2] = n, pl.astype(out[0], pl.DT_INT8) + pl.const(120, pl.DT_INT8)
        out[3] = abs(pl.astype(x[1], pl.DT_UINT8) - pl.astype(x[0], pl.DT_UINT8))
    """
    outer_kernel(body, x=x, out=out)(x, out)
    assert out.tolist() == [10000, 105, 136, 97]
