"""Bandwidth on a GPU, of the graphs and the affine kernel beside a copy: `python -m bench.gpu [NAME...]`.

Calls are queued back to back on large arrays, so that neither dispatch nor the cache counts.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from bench.graph_cases import DTYPES, cases, library
from bench.kernels.case import LARGE_GRIDS
from bench.kernels.tuning.elementwise import ELEMENTS, affine_grid_stride, affine_kernel
from bench.timing import median_milliseconds

SCALE, QUEUED = 40, 10


def milliseconds(function, *arrays) -> float:
    def queue() -> None:
        jax.block_until_ready([function(*arrays) for _ in range(QUEUED)])

    queue()
    return median_milliseconds(queue, repeats=5)[0] / QUEUED


def report(name: str, ours, plain, *arrays) -> None:
    times = [milliseconds(ours, *arrays), milliseconds(plain, *arrays)]
    times.append(milliseconds(jax.jit(jnp.copy), arrays[0]))
    moved = ours(*arrays).nbytes + sum(x.nbytes for x in arrays)
    share = moved / times[0] / (2 * arrays[0].nbytes / times[2])
    print(f"{name:<12}{arrays[0].dtype!s:<9}{''.join(f'{t:8.2f}' for t in times)}{share:8.2f}", flush=True)


def main(*names: str) -> None:
    print(jax.devices("gpu")[0].device_kind)
    print(f"{'ms':<21}{'npujax':>8}{'jit':>8}{'copy':>8}  share of the copy's bandwidth")
    for case in cases(SCALE, names):
        for dtype in DTYPES:
            keys = jax.random.split(jax.random.key(0), len(case.shapes))
            arrays = [jax.random.normal(*pair).astype(dtype) for pair in zip(keys, case.shapes, strict=True)]
            program, plain = npujax.parse(case.mlir(dtype)), jax.jit(case.typed(library(jnp), dtype))
            ours, expected = program(*arrays), plain(*arrays)
            error = jnp.abs(jnp.float32(ours) - expected).max() / jnp.abs(expected).max()
            np.testing.assert_array_less(error, 1e-4 if dtype == "float32" else 2**-7)
            report(case.name, program, plain, *arrays)
    if not names or "affine" in names:
        x = jax.random.normal(jax.random.key(0), [ELEMENTS * SCALE])
        blocks, threads = LARGE_GRIDS[0]
        function = npujax.as_function(affine_kernel(affine_grid_stride, threads), blocks)
        out = jnp.zeros_like(x)

        def kernel(x):
            return function(x, out, x.size, 1.7, 0.3)["out"]

        np.testing.assert_array_equal(kernel(x), np.asarray(x) * 1.7 + 0.3)
        report("affine", kernel, jax.jit(lambda x: x * 1.7 + 0.3), x)


if __name__ == "__main__":
    main(*sys.argv[1:])
