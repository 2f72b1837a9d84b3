"""Inputs at the edges of each type, comparison by bits, and quick compilation."""

import contextlib

import jax
import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": BF16}


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def special_values(dtype):
    if not is_float(dtype):
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, 3, 7, -1, -2, -7]).astype(dtype).tolist() + [info.min, info.max]  # noqa: RUF005
    info = ml_dtypes.finfo(dtype)
    tiny, least = float(info.tiny), float(info.smallest_subnormal)
    sizes = [
        0,
        least,
        3 * least,
        tiny - least,
        tiny,
        1.5 * tiny,
        0.5,
        1,
        1.5,
        2,
        2.5,
        float(info.max),
        np.inf,
    ]
    return [*map(float, sizes), *(-float(size) for size in sizes), np.nan]


def any_bits(rng, shape, dtype):
    """Uniformly random bit patterns, so every exponent turns up."""
    dtype = np.dtype(dtype)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


def ordinary(rng, shape, dtype):
    if np.dtype(dtype) == bool:
        return np.asarray(rng.random(shape) < 0.5)
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape, dtype=np.float32)).astype(dtype)
    return np.asarray(rng.integers(1, 100, shape)).astype(dtype)


def with_specials(rng, shape, dtype, share=0.1):
    values = ordinary(rng, shape, dtype)
    specials = rng.choice(np.array(special_values(dtype), dtype), shape)
    return np.where(rng.random(shape) < share, specials, values).astype(dtype)


def assert_same_bits(actual, expected):
    """Equal in type, shape and every bit, except that any NaN equals any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (actual.view(bits) != expected.view(bits)) & ~((actual != actual) & (expected != expected))
    assert not differs.any(), (
        f"{differs.sum()} of {differs.size} differ, first at {np.argwhere(differs)[0]}: "
        f"{actual[differs][:5]} should be {expected[differs][:5]}"
    )


@contextlib.contextmanager
def unoptimised_xla():
    """Halves the time to compile a tiny program."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
