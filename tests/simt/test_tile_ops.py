"""Every vector tile operation in every type that it takes, on a narrowed valid shape, against NumPy.

One kernel runs all the cases of a type: a kernel for each would take minutes to compile.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import npujax
from tests.model.rounding import exact_integer, round_array
from tests.simt.build import dt, outer_kernel, refusal, some_of
from tests.simt.test_casts import converted, samples
from tests.support import BF16, assert_same_bits, is_float

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIDE, R, C = 32, 6, 27  # tiles are square, and valid in R x C
TYPES = {f"{k}{n}": np.dtype(f"{'u' * (k == 'u')}int{n}") for n in (8, 16, 32, 64) for k in "iu"}
TYPES |= {"f16": np.dtype(np.float16), "f32": np.dtype(np.float32), "bf16": BF16}
F, I8, I16, I32, I64 = "f16 f32 ", "i8 u8 ", "i16 u16 ", "i32 u32 ", "i64 u64 "
NARROW, ALL = I8 + I16 + I32, " ".join(TYPES)
TO_32, PRODUCTS, MIDDLE = NARROW + F + "bf16", I16 + I32 + I64 + F + "bf16", I16 + I32 + F + "bf16"

HELPERS = """
    def tile(number, dtype, rows=6, columns=27, shape=(32, 32), spacing=8192):
        made = pl.make_tile(pl.TileType(shape, dtype), addr=spacing * number)
        pl.set_validshape(made, [rows, columns])
        return made
"""


def real(function):
    return lambda a, *rest: round_array(function(a.astype(np.float64)), a.dtype).astype(a.dtype)


def quotient(a, b):
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def relu(a):
    return np.where(a > 0, a, 0).astype(a.dtype)


def pairwise(a):
    """Along each row: neighbours, level by level."""
    a = np.pad(a, ((0, 0), (0, SIDE - C)))
    while a.shape[1] > 1:
        a = a[:, ::2] + a[:, 1::2]
    return a


def by_row_pairs(a):
    return (a[0] + (a[1] + a[2]) + (a[3] + a[4]) + a[5])[None]


def partly(function):
    def expected(a, b, c):
        result = a.copy()
        result[:2, :5] = function(a[:2, :5], b[:2, :5])
        return result

    return expected


def put(a, b, c):
    result = c.copy()
    result[1:3, 2:7] = b[:2, :5]
    return result


def fused(a, b, c):
    """a * b + c, rounded once. A long double holds the sum of these operands exactly."""
    if not is_float(a.dtype):
        return a * b + c
    wide = [np.asarray(x).astype(np.float64).astype(np.longdouble) for x in (a, b, c)]
    return round_array(wide[0] * wide[1] + wide[2], a.dtype)


def kept_columns(first, step):
    """The valid corner after `gathermask`, which packs the rows of all but 64-bit data."""

    def expected(a, b, c):
        kept = a[:, first::step]
        if a.itemsize == 8:
            return kept
        return kept.ravel()[: kept.size // SIDE * SIDE].reshape(-1, SIDE)[:, :C]

    return expected


def three(a):
    return a.dtype.type(3)


# The call, the types, and the result in `o`. Tiles `a`, `b` and `c` are loaded; an `o` that is read is `c`.
CASES = [
    ("add(o, a, b)", ALL, lambda a, b, c: a + b),
    ("sub(o, a, b)", ALL, lambda a, b, c: a - b),
    ("mul(o, a, b)", PRODUCTS, lambda a, b, c: a * b),
    ("div(o, a, b)", I16 + I32 + I64 + F, lambda a, b, c: quotient(a, b)),
    ("adds(o, a, 3); pl.subs(o, o, s)", ALL, lambda a, b, c: a + three(a) - three(a)),
    ("muls(o, a, s)", PRODUCTS, lambda a, b, c: a * three(a)),
    ("maximum(o, a, b)", ALL, lambda a, b, c: np.maximum(a, b)),
    ("minimum(o, a, 3)", ALL, lambda a, b, c: np.minimum(a, three(a))),
    ("expands(o, s)", ALL, lambda a, b, c: np.full_like(a, 3)),
    ("exp(o, a)", F, real(np.exp)),
    ("abs(o, b); pl.log(o, o)", F, lambda a, b, c: real(np.log)(abs(b))),
    ("abs(o, b); pl.sqrt(o, o)", F, lambda a, b, c: np.sqrt(abs(b))),
    ("abs(o, b); pl.rsqrt(o, o)", F, lambda a, b, c: real(lambda x: x**-0.5)(abs(b))),
    ("recip(o, b)", F, lambda a, b, c: np.reciprocal(b)),
    ("abs(o, a)", F + "i8 i16 i32", lambda a, b, c: abs(a)),
    ("neg(o, a)", PRODUCTS, lambda a, b, c: -a),
    ("relu(o, a)", F + "i32", lambda a, b, c: relu(a)),
    ("and_(o, a, b)", NARROW, lambda a, b, c: a & b),
    ("xor(o, a, b, tmp)", NARROW, lambda a, b, c: a ^ b),
    ("shl(o, a, c)", NARROW + I64, lambda a, b, c: a << c),
    ("shr(o, a, c)", NARROW + I64, lambda a, b, c: a >> c),
    ("axpy(o, a, s)", F, lambda a, b, c: fused(a, three(a), c)),
    ("mul_add_dst(o, a, b)", PRODUCTS, lambda a, b, c: fused(a, b, c)),
    ("fused_mul_add(o, a, b)", MIDDLE, lambda a, b, c: fused(c, a, b)),
    ("fused_mul_add_relu(o, a, b)", MIDDLE, lambda a, b, c: relu(fused(c, a, b))),
    ("addc(o, a, b, c)", MIDDLE, lambda a, b, c: a + b + c),
    ("add_relu(tmp, o, a); pl.sub(o, tmp, o)", F + "i32", lambda a, b, c: relu(c + a) - (c + a)),
    ("sub_relu(tmp, o, a); pl.sub(o, tmp, o)", F, lambda a, b, c: relu(c - a) - (c - a)),
    ("partadd(o, a, b[:2, :5])", ALL, partly(np.add)),
    ("partmul(o, b[:2, :5], a)", TO_32, partly(np.multiply)),
    ("partmax(o, a, b[:2, :5])", ALL, partly(np.maximum)),
    ("partmin(o, a, b[:2, :5])", ALL, partly(np.minimum)),
    ("sum(o, a, tmp, dim=0)", "i16 i32 " + I64 + F, lambda a, b, c: pairwise(a)),
    ("sum(o, a, tmp, dim=1)", ALL, lambda a, b, c: by_row_pairs(a)),
    ("maximum(o, a, tmp, dim=0)", NARROW + I64 + F, lambda a, b, c: a.max(1, keepdims=True)),
    ("maximum(o, a, tmp, dim=1)", ALL, lambda a, b, c: a.max(0, keepdims=True)),
    ("minimum(o, a, tmp, dim=0)", NARROW + F, lambda a, b, c: a.min(1, keepdims=True)),
    ("minimum(o, a, tmp, dim=1)", ALL, lambda a, b, c: a.min(0, keepdims=True)),
    ("expand_sub(o, a, column)", TO_32, lambda a, b, c: a - b[:, :1]),
    ("expand_mul(o, a, b[:1, :], dim=1)", TO_32, lambda a, b, c: a * b[:1]),
    ("expand_div(o, a, column, dim=0)", TO_32, lambda a, b, c: quotient(a, b[:, :1])),
    ("expand_max(o, a, b[:1, :], dim=1)", TO_32, lambda a, b, c: np.maximum(a, b[:1])),
    ("expand_min(o, a, column)", TO_32, lambda a, b, c: np.minimum(a, b[:, :1])),
    (
        "row_max(column, a, tmp); pl.row_expand_sub(o, a, column)",
        "f32",
        lambda a, b, c: a - a.max(1)[:, None],
    ),
    ("row_sum(column, a, tmp); pl.row_expand_mul(o, a, column)", "f32", lambda a, b, c: a * pairwise(a)),
    ("row_expand_div(o, a, b[:, :1])", "f32", lambda a, b, c: a / b[:, :1]),
    (
        "col_expand_mul(o, a, b[:1, :]); pl.col_expand_sub(o, o, c[:1, :])",
        "f32",
        lambda a, b, c: a * b[:1] - c[:1],
    ),
    *(
        (f"{name}(mask, c, {other}); pl.select(o, mask, a, {otherwise}, tmp)", ALL, expected)
        for name, other, otherwise, expected in [
            ("gt", "s", "b", lambda a, b, c: np.where(c > 3, a, b)),
            ("ge", "3", "s", lambda a, b, c: np.where(c >= 3, a, three(a))),
            ("lt", "b", "b", lambda a, b, c: np.where(c < b, a, b)),
            ("le", "s", "b", lambda a, b, c: np.where(c <= 3, a, b)),
            ("eq", "s", "b", lambda a, b, c: np.where(c == 3, a, b)),
            ("ne", "s", "b", lambda a, b, c: np.where(c != 3, a, b)),
        ]
    ),
    ("move(o, b[:2, :5], [1, 2])", ALL, put),
    ("move(o[:2, :5], a, [3, 4])", ALL, lambda a, b, c: a[3:5, 4:9]),
    ("transpose(o[:6, :6], a)", TO_32, lambda a, b, c: a[:, :R].T),
    ("gather(o, a, places)", ALL, lambda a, b, c: a[::-1, ::-1]),
    ("scatter(o, a, places)", ALL, lambda a, b, c: a[::-1, ::-1]),
    ("gathermask(o, a, pattern_mode=2)", ALL, kept_columns(1, 2)),
    *((f"gathermask(o, a, pattern_mode={n})", "i16", kept_columns(n - 3, 4)) for n in range(3, 7)),
    ("gathermask(o, a, pattern_mode=7)", "i16", kept_columns(0, 1)),
]
INDEX_CASES = [
    ("argmax(found, c, tmp, dim=0)", F, lambda c: c.argmax(1)[:, None]),
    ("argmin(found, c, tmp)", F, lambda c: c.argmin(1)[:, None]),
    ("argmax(found, c, tmp, dim=1)", TO_32, lambda c: c.argmax(0)[None]),
    ("argmin(found, c, tmp, dim=1)", TO_32, lambda c: c.argmin(0)[None]),
]


def operands(dtype, rng):
    """`b` has no zero, and `c` holds small counts, with many ties."""
    if is_float(dtype):
        a, b = (3 * rng.standard_normal((2, R, C))).astype(dtype)
    else:
        a, b = np.frombuffer(rng.bytes(2 * R * C * dtype.itemsize), dtype).reshape(2, R, C)
        b = b >> 3 | 2
    return np.stack([a, b, rng.integers(0, 8, (R, C)).astype(dtype)])


def start_of(call):
    return (
        "pl.move(o, c); "
        if call.startswith(("axpy", "mul_add", "fused", "add_relu", "sub_relu", "move(o,"))
        else ""
    )


CASES_IN_A_KERNEL = 8  # XLA's optimiser takes more than linear time in their number


def run_tiles(body, **arrays):
    """Fills the outputs among `arrays`. These kernels have no flags, so they go unchecked."""
    outer_kernel(body, HELPERS, **arrays)(**arrays, check=False)


def assert_corner(actual, expected, note):
    try:
        assert_same_bits(actual[: expected.shape[0], : expected.shape[1]], expected)
    except AssertionError as problem:
        problem.add_note(note)
        raise


@pytest.mark.parametrize("name", some_of(TYPES, "f16", "f32", "i16", "u64"))
@pytest.mark.sampled(1)
def test_operations(name, engine):
    cases, finders = ([case for case in table if name in case[1].split()] for table in (CASES, INDEX_CASES))
    for first in range(0, len(cases), CASES_IN_A_KERNEL):
        assert_operations(TYPES[name], cases[first : first + CASES_IN_A_KERNEL], [] if first else finders)


def assert_operations(dtype, cases, finders):
    x = operands(dtype, np.random.default_rng(0))
    index_type = np.dtype(np.int32 if dtype.itemsize >= 4 else np.int16)
    reversed_places = np.arange(R * SIDE).reshape(R, SIDE)[::-1, C - 1 :: -1].astype(index_type)
    lines = [
        f"T = {dt(dtype)}",
        "a, b, c, o, tmp, column = tile(0, T), tile(1, T), tile(2, T), tile(3, T), tile(4, T), "
        "tile(5, T, 6, 1, (32, 1))",
        f"mask, found, places = tile(6, pl.DT_UINT8), tile(7, pl.DT_INT32), tile(8, {dt(index_type)})",
        "pl.load(a, x, [0, 0, 0]); pl.load(b, x, [1, 0, 0]); pl.load(c, x, [2, 0, 0])",
        "pl.load(column, x, [1, 0, 0]); pl.load(places, reversed_places, [0, 0])",
        *(f"{start_of(case[0])}pl.{case[0]}; pl.store(out, o, [{n}, 0, 0])" for n, case in enumerate(cases)),
        *(f"pl.{case[0]}; pl.store(indices, found, [{n}, 0, 0])" for n, case in enumerate(finders)),
    ]
    out, indices = np.zeros((len(cases), R + 1, C + 1), dtype), np.zeros((4, R, C), np.int32)
    run_tiles("\n".join(lines), x=x, reversed_places=reversed_places, s=np.int32(3), out=out, indices=indices)
    for (call, _, expected), actual in zip(cases, out, strict=True):
        assert_corner(actual, np.asarray(expected(*x)), call)
    for (call, _, expected), actual in zip(finders, indices, strict=False):
        assert_corner(actual, expected(x[2].astype(np.float32)).astype(np.int32), call)
    assert not out[:, R].any() and not out[:, :, C].any()


@pytest.mark.parametrize("name", TYPES)
def test_every_other_type_is_refused(name):
    head = "".join(f"{x} = tile({n}, {dt(TYPES[name])})\n" for n, x in enumerate([*"abco", "tmp"]))
    for call, types, _ in CASES:
        if (
            name not in types.split()
            and types not in ("f32", "i16")
            and "column" not in call
            and ";" not in call
        ):
            kernel = outer_kernel(f"{head}pl.{call}", HELPERS, s=np.int32(3))
            assert [found.code for found in npujax.check(kernel)] == ["type"], call


@pytest.mark.parametrize("name", some_of(TO_32.split(), "f32", "u8"))
def test_padding_and_gathers_of_blocks_and_matches(name, engine):
    dtype = TYPES[name]
    x, each = operands(dtype, np.random.default_rng(0)), 32 // dtype.itemsize
    flat = np.arange(SIDE * SIDE).astype(dtype)
    offsets = np.arange(R * 8, dtype=np.int32).reshape(R, 8)[::-1] * 5 * dtype.itemsize
    keys, modes = np.uint32([[3, 0, 7, 1, 9, 2]]), [] if name == "bf16" else [0] if name == "u16" else [0, 4]
    lines = [
        f"T = {dt(dtype)}",
        "a, c, whole, o, tmp = tile(0, T), tile(1, T), tile(2, T, 32, 32), tile(3, T), tile(4, T)",
        "at, found, key = tile(5, pl.DT_INT32, 6, 8), tile(6, pl.DT_INT32), tile(7, pl.DT_UINT32, "
        "1, 6, (1, 8))",
        "count = tile(8, pl.DT_INT32, 6, 1, (8, 1))",
        "pl.load(a, x, [0, 0, 0]); pl.load(c, x, [2, 0, 0]); pl.load(whole, flat, [0, 0])",
        "pl.load(at, offsets, [0, 0]); pl.load(key, keys, [0, 0])",
        "pl.gatherb(o, whole, at); pl.store(out, o, [3, 0, 0])",
    ]
    for n, (pad, mode, address, width) in enumerate(
        [("zero", "NORMAL", 9, 32), ("max", "EXPAND", 10, 64), ("min", "INPLACE", 0, 32)]
    ):
        lines += [
            f"p = pl.make_tile(pl.TileType([32, {width}], T, valid_shape=[7, 32], "
            f"pad=pl.TilePad.{pad}), addr={8192 * address})",
            f"pl.fillpad(p, a, mode=pl.FillPadMode.{mode}); pl.store(out, p, [{n}, 0, 0])",
        ]
    for n, mode in enumerate(modes):
        lines += [
            f"pl.gather(found, c, key, count, tmp, cmp_mode={mode}, offset=100)",
            f"pl.store(places, found, [{n}, 0, 1]); pl.store(places, count, [{n}, 0, 0])",
        ]
    out, places = np.zeros((4, 7, SIDE), dtype), np.zeros((2, R, C + 1), np.int32)
    run_tiles(
        "\n".join(lines),
        x=x,
        flat=flat.reshape(SIDE, SIDE),
        offsets=offsets,
        keys=keys,
        out=out,
        places=places,
    )
    extremes = (np.inf, -np.inf) if is_float(dtype) else (np.iinfo(dtype).max, np.iinfo(dtype).min)
    for actual, value in zip(out, (0, *extremes), strict=False):
        expected = np.full((7, SIDE), value, dtype)
        expected[:R, :C] = x[0]
        assert_same_bits(actual, expected)
    blocks = flat[(offsets // dtype.itemsize)[:, :, None] + np.arange(each)]
    assert_corner(out[3], blocks.reshape(R, -1)[:, :C], "gatherb")
    for mode, rows in zip(modes, places, strict=False):
        for row, (size, *found) in enumerate(rows.tolist()):
            matches = x[2, row] > keys[0, row] if mode else x[2, row] == keys[0, row]
            assert found[: size // 4] == (100 + 64 * row + np.flatnonzero(matches)).tolist()


CASTS = {
    "f32": "f16 bf16 i16 i32 i64",
    "f16": "f32 i8 u8 i16 i32",
    "bf16": "f32 f16 i32",
    "u8": "f16 u16",
    "i8": "f16 i16 i32",
    "i16": "f16 f32 i32 u32 u8",
    "i32": "f32 i64 i16 u16 u8",
    "u32": "u8 u16 i16",
    "i64": "f32 i32",
}


WRAPPING = {"f16": "i8 u8 i16", "f32": "i16", "i32": "i16", "i64": "i32"}


def tile_cast(x, target, mode):
    if mode == "odd" and (x.dtype, target) != (np.float32, np.float16):
        mode = "none"
    if is_float(x.dtype) and is_float(target) and target.itemsize < 4:
        largest = float(ml_dtypes.finfo(target).max)
        x = np.where(x != x, 0, np.clip(x.astype(np.float64), -largest, largest))
    if is_float(target):
        return converted(x, target, mode)
    low, high = np.iinfo(target).min, np.iinfo(target).max
    wraps = any((x.dtype, target) == (TYPES[a], TYPES[b]) for a in WRAPPING for b in WRAPPING[a].split())

    def element(value):
        if not math.isfinite(value):
            return 0 if math.isnan(value) else low if value < 0 else high
        whole = exact_integer(Fraction(value), mode.replace("none", "trunc"))
        return (whole - low) % (high - low + 1) + low if wraps else min(max(whole, low), high)

    return np.array([*map(element, (x.astype(np.float64) if is_float(x.dtype) else x).tolist())], target)


@pytest.mark.parametrize("source", some_of(CASTS, "f32", "f16", "bf16", "i32", "i64", "u8"))
@pytest.mark.sampled(4)
def test_casts(source, engine):
    x = samples(TYPES[source])
    lines, outputs, wanted = (
        [f"a = tile(0, {dt(x.dtype)}, 1, {len(x)}, (1, 256)); pl.load(a, x, [0])"],
        {},
        {},
    )
    for number, name in enumerate(CASTS[source].split(), start=1):
        is_rounded = (source, name) in (("f32", "f16"), ("f32", "i32"), ("i32", "f32"))
        wanted[name] = ["round", *["none", "rint", "floor", "ceil", "trunc", "odd"] * is_rounded]
        outputs[name] = np.zeros((len(wanted[name]), len(x)), TYPES[name])
        lines.append(f"o = tile({number}, {dt(TYPES[name])}, 1, {len(x)}, (1, 512))")
        for row, mode in enumerate(wanted[name]):
            keyword = f", mode=pl.RoundMode.CAST_{mode.upper()}" * (row > 0)  # ties away is the default
            lines.append(f"pl.cast(o, a{keyword}); pl.store({name}, o, [{row}, 0])")
    run_tiles("\n".join(lines), x=x, **outputs)
    for name, modes in wanted.items():
        assert_same_bits(outputs[name], [tile_cast(x, TYPES[name], mode) for mode in modes])
    for name in TYPES.keys() - {*wanted, "f32" * (source == "f32")}:
        body = f"pl.cast(tile(0, {dt(TYPES[name])}), tile(1, {dt(x.dtype)}))"
        assert refusal(run_tiles, body, x=x).code == "type"


def test_casts_to_whole_numbers_and_small_floats(engine):
    x = np.float32([[0.5, 1.5, 2.5, -2.5, 0.26, 3.4, 5, -7, 100, 0.01, -0.75, 1.25, 1.75]])
    body = """
        a, o, half = tile(0, pl.DT_FP32, 1, 13), tile(1, pl.DT_FP32, 1, 13), tile(2, pl.DT_BF16, 1, 13)
        e4, e5 = tile(3, pl.DT_FP8E4M3FN, 1, 13), tile(4, pl.DT_FP8E5M2, 1, 13)
        e2 = tile(5, pl.DT_FP4E2M1, 1, 13, (1, 64))
        pl.load(a, x, [0, 0])
        pl.cast(o, a); pl.store(out, o, [0, 0])
        pl.cast(e4, a, mode=pl.RoundMode.CAST_RINT); pl.cast(o, e4); pl.store(out, o, [1, 0])
        pl.cast(e5, a, mode=pl.RoundMode.CAST_RINT); pl.cast(o, e5); pl.store(out, o, [2, 0])
        pl.cast(half, a); pl.cast(e2, half, mode=pl.RoundMode.CAST_RINT); pl.store(pairs, e2, [0, 0])
        pl.cast(half, e2); pl.cast(o, half); pl.store(out, o, [3, 0])
    """
    out, pairs = np.zeros((4, 13), np.float32), np.zeros((1, 7), np.uint8)
    run_tiles(body, x=x, out=out, pairs=pairs)
    small = [x[0].astype(getattr(ml_dtypes, f"float{n}")) for n in ("8_e4m3fn", "8_e5m2", "4_e2m1fn")]
    assert_same_bits(
        out, np.float32([np.copysign(np.floor(abs(x[0]) + 0.5), x[0]), *(y.astype("f4") for y in small)])
    )
    codes = np.append(small[2].view(np.uint8), 0)
    assert pairs[0].tolist() == (codes[::2] | codes[1::2] << 4).tolist()


FUSED_CASTS = [
    ("add_relu", "f32", "f16"),
    ("sub_relu", "f32", "i32"),
    ("add_relu", "f16", "i8"),
    ("sub_relu", "f16", "f32"),
]
FUSED_CASTS += [
    ("mul", *pair.split())
    for pair in ("f32 bf16", "f16 i16", "bf16 f32", "i16 i32", "i32 f32", "u32 u16", "i64 i32")
]


def test_an_operation_then_a_cast_overwrites_its_first_operand(engine):
    rng, lines, arrays = np.random.default_rng(0), [], {}
    for n, (op, source, target) in enumerate(FUSED_CASTS):
        arrays |= {f"x{n}": operands(TYPES[source], rng), f"out{n}": np.zeros((R, C), TYPES[target])}
        lines += [
            f"T, U = {dt(TYPES[source])}, {dt(TYPES[target])}",
            f"a = tile({3 * n}, T, shape=(8, 32), spacing=2048)",
            f"b = tile({3 * n + 1}, T, shape=(8, 32), spacing=2048)",
            f"o = tile({3 * n + 2}, U, shape=(8, 32), spacing=2048)",
            f"pl.load(a, x{n}, [0, 0, 0]); pl.load(b, x{n}, [1, 0, 0]); pl.{op}_cast(o, a, b, target_type=U)",
            f"pl.store(out{n}, o, [0, 0]); pl.store(x{n}, a, [2, 0, 0])",
        ]
    run_tiles("\n".join(lines), **arrays)
    for n, (op, _, target) in enumerate(FUSED_CASTS):
        a, b, overwritten = arrays[f"x{n}"]
        middle = {"add_relu": relu(a + b), "sub_relu": relu(a - b), "mul": a * b}[op]
        assert_same_bits(overwritten, middle)
        assert_same_bits(arrays[f"out{n}"].ravel(), tile_cast(middle.ravel(), TYPES[target], "round"))


def test_quantisation_histograms_and_counting(engine):
    rng = np.random.default_rng(0)
    x, factors = (
        40 * rng.standard_normal((R, C), dtype=np.float32),
        np.float32([[1, 5]] * 3 + [[2.5, 128]] * 3),
    )
    x[0, :3] = 0.5, 1.5, 2.5
    words = rng.integers(0, 3, (R, C, 4)).astype(np.uint8).view(np.uint32)[..., 0] + np.uint32(
        rng.integers(0, 250, (R, C))
    )
    halves, filters = words.astype(np.uint16), rng.integers(0, 3, (3, R)).astype(np.uint8)
    body = """
        F = pl.DT_FP32
        a, o, scale, shift = tile(0, F), tile(1, F), tile(2, F, 6, 1, (8, 1)), tile(3, F, 6, 1, (8, 1))
        small, plain, wide = tile(4, pl.DT_INT8), tile(5, pl.DT_UINT8), tile(6, pl.DT_INT16)
        pl.load(a, x, [0, 0]); pl.load(scale, factors, [0, 0]); pl.load(shift, factors, [0, 1])
        pl.quant(small, a, scale); pl.store(signed, small, [0, 0])
        pl.quant(plain, a, scale, mode=pl.QuantMode.ASYM, offset=shift); pl.store(unsigned, plain, [0, 0])
        pl.dequant(o, small, scale, shift); pl.store(back, o, [0, 0, 0])
        pl.cast(wide, small); pl.dequant(o, wide, scale, shift); pl.store(back, o, [1, 0, 0])
        half = tile(7, pl.DT_FP16)
        pl.cast(half, a, mode=pl.RoundMode.CAST_RINT); pl.axpy(a, half, 0.5); pl.store(back, a, [2, 0, 0])
        w, h, sums = tile(8, pl.DT_UINT32), tile(9, pl.DT_UINT16), tile(10, pl.DT_UINT32, 6, 256, (8, 256))
        three, one = tile(11, pl.DT_UINT8, 3, 6), tile(12, pl.DT_UINT8, 6, 1, (32, 1))
        pl.load(w, words, [0, 0]); pl.load(h, halves, [0, 0]); pl.load(three, filters, [0, 0])
        pl.load(one, filters, [0, 0], order=[1, 0])
        pl.histogram(sums, w, three, is_msb=True); pl.store(counts, sums, [0, 0, 0])
        pl.histogram(sums, w, three, is_msb=False); pl.store(counts, sums, [1, 0, 0])
        pl.histogram(sums, h, one, is_msb=True); pl.store(counts, sums, [2, 0, 0])
        pl.histogram(sums, h, one, is_msb=False); pl.store(counts, sums, [3, 0, 0])
        row = tile(13, pl.DT_INT32, 1, 27)
        pl.set_mask_count(); pl.set_vec_mask(0, 5); pl.set_mask_norm(); pl.reset_mask()
        pl.fill_index(row, -4); pl.store(numbers, row, [0])
    """
    out = {"signed": np.zeros((R, C), np.int8), "unsigned": np.zeros((R, C), np.uint8)}
    out |= {
        "back": np.zeros((3, R, C), np.float32),
        "counts": np.zeros((4, R, 256), np.uint32),
        "numbers": np.zeros(C, np.int32),
    }
    run_tiles(body, x=x, factors=factors, words=words, halves=halves, filters=filters, **out)
    scale, shift = factors[:, :1], factors[:, 1:]
    assert (out["signed"] == np.clip(np.rint(x * scale), -128, 127)).all()
    assert (out["unsigned"] == np.clip(np.rint(x * scale + shift), 0, 255)).all()
    assert_same_bits(
        out["back"], [*[(out["signed"] - shift) * scale] * 2, x + x.astype(np.float16).astype("f4") / 2]
    )
    upper = (filters.astype(np.uint32) << np.uint32([[16], [8], [0]])).sum(0)[0]
    counted = [words >> 24, np.where(words >> 8 == upper, words & 255, 999), halves >> 8]
    counted.append(np.where(halves >> 8 == filters[0][:, None], halves & 255, 999))
    assert (out["counts"] == (np.array(counted)[..., None] <= np.arange(256)).sum(2)).all()
    assert out["counts"][1].any() and out["numbers"].tolist() == list(range(-4, C - 4))


@pytest.mark.parametrize("name", some_of(F.split(), "f16"))
def test_sorts_and_merges(name, engine):
    dtype, rng = TYPES[name], np.random.default_rng(0)
    each = 8 // dtype.itemsize
    record = np.dtype(
        {"names": ["value", "index"], "formats": [dtype, "u4"], "offsets": [0, 4], "itemsize": 8}
    )
    x, numbers = (
        rng.integers(-20, 20, (2, 150)).astype(dtype),
        rng.permutation(150).astype(np.uint32)[None] * 999,
    )
    body = f"""
        T = {dt(dtype)}
        a, index = tile(0, T, 2, 150, (2, 160)), tile(1, pl.DT_UINT32, 1, 150, (1, 160))
        tmp = tile(2, T, 1, 1, (1, 1024))
        runs = tile(3, T, 2, {150 * each}, (2, {160 * each}))
        merged = tile(4, T, 1, {128 * each}, (1, {160 * each}))
        pl.load(a, x, [0, 0]); pl.load(index, numbers, [0, 0])
        pl.sort32(runs, a, index, tmp); pl.store(out, runs, [0, 0])
        pl.mrgsort(merged, runs[:1, : {128 * each}], block_len={32 * each}); pl.store(out, merged, [2, 0])
        first, second, last = runs[1:, : {32 * each}], runs[:1, : {32 * each}], runs[1:, {128 * each} :]
        pl.set_validshape(merged, [1, {70 * each}])
        pl.mrgsort2(first, second, merged, tmp, last); pl.store(out, merged, [3, 0])
        pl.expands(merged, 0)
        pl.mrgsort2(first, last, merged, tmp, exhausted=True); pl.store(out, merged, [4, 0])
    """
    out = np.zeros((5, 150 * each), dtype)
    run_tiles(body, x=x, numbers=numbers, out=out)
    found = [row.tolist() for row in out.view(record)]
    runs = [
        [
            sorted(
                zip(row[n : n + 32].tolist(), numbers[0, n : n + 32].tolist(), strict=True),
                key=lambda r: (-r[0], r[1]),
            )
            for n in range(0, 150, 32)
        ]
        for row in x
    ]

    def merge(*lists):
        return sorted((item for items in lists for item in items), key=lambda item: -item[0])

    assert found[:2] == [[item for run in row for item in run] for row in runs]
    assert found[2][:128] == merge(*runs[0][:4])
    assert found[3][:70] == merge(runs[1][0], runs[0][0], runs[1][4])[:70]
    both = merge(runs[1][0], runs[1][4])
    end = 1 + min(both.index(runs[1][n][-1]) for n in (0, 4))
    assert found[4][:70] == both[:end] + [(0, 0)] * (70 - end)
