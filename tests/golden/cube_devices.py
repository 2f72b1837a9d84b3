"""What right and faulty devices give for kernels that use the Cube or registers, in NumPy alone."""

import ml_dtypes
import numpy as np

F16, F32, F64, BF16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16


def towards_zero(x, dtype=F32):
    rounded = x.astype(dtype)
    return np.where(np.abs(rounded) > np.abs(x), np.nextafter(rounded, dtype(0)), rounded)


def _in_groups(size, rounding=F32, backwards=False):
    """The Cube that adds `size` exact products at a time to Acc, and then rounds."""

    def step(a, b, acc):
        firsts = range(0, len(b), size)
        for k in reversed(firsts) if backwards else firsts:
            acc = rounding(acc + a[:, k : k + size].astype(F64) @ b[k : k + size].astype(F64))
        return acc

    return step


# The ways in which one call of the matmul family may add, since none is documented.
CUBES = {
    "one rounding": _in_groups(4096),
    "sixteen at a time": _in_groups(16),
    "sixteen at a time, truncated": _in_groups(16, towards_zero),
    "first to last": _in_groups(1),
    "last to first": _in_groups(1, backwards=True),
}
USUAL = CUBES["sixteen at a time"]


def product(a, b, start=0, depth=64, cube=USUAL, lost=None, held_in=F32):
    """Return `start + a @ b` in steps of `depth` along K, without step `lost`, which counts from 1."""
    acc = np.broadcast_to(F32(start), (len(a), b.shape[1]))
    for number, k in enumerate(range(0, len(b), depth), start=1):
        if number != lost:
            acc = cube(a[:, k : k + depth], b[k : k + depth], acc).astype(held_in).astype(F32)
    return acc


def approximation(bias):
    """Return a function that rounds to float32 and then errs by one ULP: up, down or, for 0, at random."""
    rng = np.random.default_rng(0)

    def approximate(x):
        x = x.astype(F32)
        is_up = rng.random(x.shape) < 0.5 if bias == 0 else bias > 0
        return np.where(x == 0, x, np.nextafter(x, np.where(is_up, F32(np.inf), F32(-np.inf))))

    return approximate


def running_sum(x, dtype=F32):
    return np.cumsum(x.astype(dtype), -1, dtype)[..., -1:].astype(F32)


def softmax(x, approximate=F32, total=running_sum):
    powers = approximate(np.exp((x - x.max(1, keepdims=True)).astype(F64)))
    return approximate(powers.astype(F64) / total(powers))


def rms_norm(x, gain, approximate=F32, total=running_sum, narrow=BF16):
    x = x.astype(F32)
    root = approximate(np.sqrt(F64(total(x * x) * F32(1 / x.shape[1]) + F32(1e-6))))
    return narrow(approximate(x.astype(F64) / root) * gain)


def attention(q, k, v, cube=USUAL, approximate=F32, is_fused=True, scale=128**-0.5, **held_in):
    """One head of flash attention, 128 keys at a time. `scores` and `output` may be held in narrow types."""

    def held(name, x):
        return x.astype(held_in.get(name, F32)).astype(F32)

    def multiply_add(a, b, c):
        return F32(a.astype(F64) * b + c) if is_fused else a * b + c

    peak = np.full((len(q), 1), -1e30, F32)
    total = np.zeros_like(peak)
    output = np.zeros(q.shape, F32)
    for key in range(0, len(k), 128):
        scores = held("scores", product(q, k[key : key + 128].T, depth=128, cube=cube)) * F32(scale)
        higher = np.maximum(peak, scores.max(1, keepdims=True))
        decay = approximate(np.exp(peak.astype(F64) - higher))
        weights = approximate(np.exp(scores.astype(F64) - higher))
        mixed = product(weights.astype(F16), v[key : key + 128], depth=128, cube=cube)
        output = held("output", multiply_add(output, decay, mixed))
        total = multiply_add(total, decay, running_sum(weights))
        peak = higher
    return approximate(output.astype(F64) / total).astype(F16)
