"""Counts the results that differ between the CPU and a GPU: `python -m bench.conformance.back_ends`."""

import jax
import numpy as np

import npujax
from bench.graph_cases import DTYPES, cases
from npujax.ops import library
from npujax.ops.dtypes import F32
from npujax.ops.elementwise import apply
from npujax.ops.numerics import Numerics

SAMPLES = 1 << 22
BINARY = ("ldexp", "floordivf", "mod", "nextafter", "pow", "atan2")


def distances(on_cpu, on_gpu) -> np.ndarray:
    """In units of the last place, for the elements that differ."""
    a, b = (np.asarray(x).view(f"i{x.dtype.itemsize}").astype(np.int64) for x in (on_cpu, on_gpu))
    return np.abs(a - b)[a != b]


def main() -> None:
    cpu, gpu = jax.devices("cpu")[0], jax.devices("gpu")[0]
    for case in cases():
        for dtype in DTYPES:
            arrays, text = case.inputs(dtype), case.mlir(dtype)
            results = (npujax.parse(text)(*jax.device_put(arrays, device)) for device in (cpu, gpu))
            print(f"{case.name} {dtype}: {distances(*results).size} differ")
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 1 << 32, (2, SAMPLES // 2), np.uint32).view(np.float32)
    samples = np.concatenate([patterns, 3 * rng.standard_normal((2, SAMPLES // 2), np.float32)], 1)
    for op in library.OPS:
        operands = list(samples[: 1 + (op.name in BINARY)])
        with jax.enable_x64(True):
            results = (
                apply(Numerics(native=device is gpu), op.name, F32, *jax.device_put(operands, device))
                for device in (cpu, gpu)
            )
            apart = distances(*results)
        print(f"{op.name}: {apart.size} of {SAMPLES} differ, by at most {apart.max(initial=0)} ULP")


if __name__ == "__main__":
    main()
