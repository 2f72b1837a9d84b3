"""The graphs' bandwidth on a GPU, beside a copy's: `python -m bench.gpu [NAME...]`.

Calls are queued back to back on large arrays, so that neither dispatch nor the cache counts.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from bench.graph_cases import DTYPES, cases, library
from bench.timing import median_milliseconds

SCALE, QUEUED = 40, 10


def milliseconds(function, *arrays) -> float:
    def queue() -> None:
        jax.block_until_ready([function(*arrays) for _ in range(QUEUED)])

    queue()
    return median_milliseconds(queue, repeats=5)[0] / QUEUED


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
            times = [milliseconds(program, *arrays), milliseconds(plain, *arrays)]
            times.append(milliseconds(jax.jit(jnp.copy), arrays[0]))
            moved = ours.nbytes + sum(x.nbytes for x in arrays)
            share = moved / times[0] / (2 * arrays[0].nbytes / times[2])
            print(f"{case.name:<12}{dtype:<9}{''.join(f'{t:8.2f}' for t in times)}{share:8.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
