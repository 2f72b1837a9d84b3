"""What a call costs when its kernel has almost nothing to do."""

import jax
import jax.numpy as jnp
import numpy as np

import npujax
import npujax.language as pl
from bench.kernels.language import Floats
from bench.timing import finished, median_milliseconds

CALLS = 200  # to a timing


@pl.vector_function(mode="simt", max_threads=32)
def tiny_threads(x, out):
    out[pl.simt.thread_idx().x] = x[pl.simt.thread_idx().x] * 2 + 1


@pl.jit
def tiny(x: Floats, out: Floats):
    with pl.section_vector():
        tiny_threads[32](x, out)


def report_tiny_call() -> None:
    x = jnp.arange(32, dtype=np.float32)
    calls = [
        finished(npujax.as_function(tiny), x, x),
        finished(jax.jit(lambda x, out: {"out": x * 2 + 1}), x, x),
    ]
    np.testing.assert_array_equal(*(call()["out"] for call in calls))
    times = median_milliseconds(*(lambda call=call: [call() for _ in range(CALLS)] for call in calls))
    ours, plain = (1000 * time / CALLS for time in times)
    print(
        f"\nA repeated tiny call: {ours:.0f} us, or {ours / plain:.1f} times jax.jit's {plain:.0f} (target 5)"
    )
