"""The matmul rule by itself, on each path, with junk beyond the valid extents."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.chip import Chip
from npujax.ops.dtypes import BY_NUMPY, F32
from npujax.ops.evaluate import Evaluator
from npujax.ops.intervals.choices import Choice
from npujax.ops.numerics import Numerics, Path
from tests.model.cube_numbers import NUMBERS, product
from tests.support import any_bits, assert_same_bits

M, K, N = 5, 40, 9
TYPES = [np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def multiplied(numerics, *arrays):
    """The result of the rule, and whether it asks for an exact run."""
    math = Evaluator(numerics)
    memory = numerics.for_memory
    operands = [math.from_memory(memory.encode(x, BY_NUMPY[x.dtype]), BY_NUMPY[x.dtype]) for x in arrays]
    (total,) = math.call(ARRAY_OPS["matmul"], operands, {"shape": arrays[2].shape})
    result = memory.decode(math.to_memory(total), F32)
    return result, jnp.stack([jnp.bool_(False), *map(jnp.any, math.needs_exact)]).any()


def on(numerics):
    compiled = jax.jit(lambda *arrays: multiplied(numerics, *arrays))

    def run(a, b, start, extents, *scales):
        with jax.enable_x64(True):
            return jax.device_get(compiled(a, b, start, *np.int64(extents), *scales))

    return run


def among_junk(rng, x, shape):
    whole = any_bits(rng, shape, x.dtype)
    whole[: x.shape[0], : x.shape[1]] = x
    return whole


def drawn(rng, kind, shape, dtype):
    normal = rng.standard_normal(shape)
    with np.errstate(all="ignore"):
        return {
            "ordinary": normal,
            "zeros": normal * 0,
            "minus zeros": np.full(shape, -0.0),
            "sparse": normal * (rng.random(shape) < 0.05),
            "small": normal * 2.0**-68,
            "tiny": normal * 2.0**-135,
            "huge": normal * 2.0**63,
            "any": any_bits(rng, shape, np.dtype(dtype)).astype(np.float64),
        }[kind].astype(dtype)


KINDS = [
    ("ordinary", "ordinary", "ordinary"),
    ("minus zeros", "small", "minus zeros"),
    ("zeros", "zeros", "minus zeros"),
    ("sparse", "sparse", "tiny"),
    ("small", "small", "zeros"),
    ("tiny", "huge", "zeros"),
    ("huge", "huge", "huge"),
    ("any", "any", "any"),
]


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.sampled(2)
def test_the_bits_are_those_of_the_documented_order(dtype):
    rng = np.random.default_rng(0)
    run = on(Numerics(Path.FAST))
    for of_a, of_b, of_start in KINDS * 8:
        m, k, n = rng.integers(1, [M + 1, K + 1, N + 1])
        a, b = drawn(rng, of_a, (m, k), dtype), drawn(rng, of_b, (k, n), dtype)
        b = abs(b) if of_a == "minus zeros" else b
        start = drawn(rng, of_start, (m, n), np.float32)
        whole = among_junk(rng, a, (M, K)), among_junk(rng, b, (K, N)), among_junk(rng, start, (M, N))
        total, needs_exact = run(*whole, (m, k, n))
        assert_same_bits(total[:m, :n], product(a, b, start))
        assert not needs_exact


@pytest.mark.parametrize("codes", [(120, 135), (0, 256), (50, 70), (180, 200)])
@pytest.mark.sampled(1)
def test_scales_beyond_float32_are_exact(codes):
    rng = np.random.default_rng(1)
    a, b = drawn(rng, "ordinary", (M, 128), TYPES[3]), drawn(rng, "ordinary", (128, N), TYPES[4])
    of_a = rng.integers(*codes, (M, 4), np.uint8)
    of_b = rng.integers(*codes, (4, N), np.uint8)
    of_a[0], of_b[:, 0] = 254, 0  # neither scaled factor is a normal float32, but their product is
    of_a[:, 2:], of_b[2:] = 255, 255  # beyond the valid terms
    total, _ = on(Numerics())(a, b, np.zeros((M, N), np.float32), (M, 64, N), of_a, of_b)
    scaled_a = a.astype(np.float64) * NUMBERS["FP8E8M0"][of_a].repeat(32, 1)
    scaled_b = b.astype(np.float64) * NUMBERS["FP8E8M0"][of_b].repeat(32, 0)
    assert_same_bits(total, product(scaled_a[:, :64], scaled_b[:64]))


def test_junk_reaches_no_derivative():
    rng = np.random.default_rng(2)
    a, b, start = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((M, K), (K, N), (M, N)))
    a[3:], a[:, 21:], b[21:], b[:, 7:], start[3:] = np.nan, np.inf, np.nan, np.nan, np.nan

    def loss(*arrays):
        total, _ = multiplied(Numerics(Path.TANGENT), *arrays, *np.int64([3, 21, 7]))
        return (total[:3, :7] ** 2).sum()

    def plain(a, b, start):
        return ((a[:3, :21] @ b[:21, :7] + start[:3, :7]) ** 2).sum()

    with jax.enable_x64(True):
        actual, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(a, b, start) for f in (loss, plain))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_bounds_hold_other_orders_but_no_lost_term():
    rng = np.random.default_rng(3)
    run = on(Numerics.on_intervals(Chip(), Choice(jnp.int32(0))))
    start = np.zeros((M, N), np.float32)
    for a, b in [
        (rng.uniform(0.5, 1, (M, 700)), rng.uniform(0.5, 1, (700, N))),
        (np.full((M, 700), 0.1), np.full((700, N), 0.3)),  # equal terms all round one way
    ]:
        a, b = a.astype(np.float32), b.astype(np.float32)
        bounds, _ = run(among_junk(rng, a, (M, 1024)), among_junk(rng, b, (1024, N)), start, (M, 700, N))
        for total in (product(a, b), product(a[:, ::-1], b[::-1]), a @ b):
            assert ((bounds.real <= total) & (total <= bounds.imag)).all()
        assert (product(a[:, 1:], b[1:]) < bounds.real).all()
