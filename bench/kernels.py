"""SIMT kernels beside NVIDIA Warp's CPU back end: `python -m bench.kernels`.

Both sides start from arrays that they already hold. npujax checks every index, and Warp's release mode none.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import warp as wp

import npujax
import npujax.language as pl
from bench.timing import median_milliseconds

ELEMENTS, BINS = 4 * 2**20, 256
TABLE_ROWS, WIDTH, PICKED_ROWS = 100_000, 128, 12_288
TARGET = 5  # times Warp's time

Floats = pl.Tensor[[ELEMENTS], pl.DT_FP32]


@pl.vector_function(mode="simt")
def first_item():
    return pl.simt.block_idx().x * pl.simt.block_dim().x + pl.simt.thread_idx().x


@pl.vector_function(mode="simt")
def thread_count():
    return pl.simt.grid_dim().x * pl.simt.block_dim().x


@pl.vector_function(mode="simt", max_threads=1024)
def affine_threads(x, out, count, scale, bias):
    for i in pl.range(first_item(), count, thread_count()):
        out[i] = x[i] * scale + bias


@pl.jit
def affine(x: Floats, out: Floats, count: pl.DT_UINT32, scale: pl.DT_FP32, bias: pl.DT_FP32):
    with pl.section_vector():
        affine_threads[1024](x, out, count, scale, bias)


@pl.vector_function(mode="simt", max_threads=256)
def gather_threads(table, rows, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        row = rows[i]
        for column in pl.range(WIDTH):
            out[i, column] = table[row, column]


@pl.jit
def gather(
    table: pl.Tensor[[TABLE_ROWS, WIDTH], pl.DT_FP32],
    rows: pl.Tensor[[PICKED_ROWS], pl.DT_INT32],
    out: pl.Tensor[[PICKED_ROWS, WIDTH], pl.DT_FP32],
    count: pl.DT_UINT32,
):
    with pl.section_vector():
        gather_threads[256](table, rows, out, count)


@pl.vector_function(mode="simt", max_threads=1024)
def histogram_threads(samples, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        pl.simt.atomic_add(out[samples[i]], 1)


@pl.jit
def histogram(
    samples: pl.Tensor[[ELEMENTS], pl.DT_INT32], out: pl.Tensor[[BINS], pl.DT_INT32], count: pl.DT_UINT32
):
    with pl.section_vector():
        histogram_threads[1024](samples, out, count)


@wp.kernel
def warp_affine(x: wp.array(dtype=float), out: wp.array(dtype=float), scale: float, bias: float):
    out[wp.tid()] = x[wp.tid()] * scale + bias


@wp.kernel
def warp_gather(table: wp.array2d(dtype=float), rows: wp.array(dtype=int), out: wp.array2d(dtype=float)):
    i = wp.tid()
    row = rows[i]
    for column in range(WIDTH):
        out[i, column] = table[row, column]


@wp.kernel
def warp_histogram(samples: wp.array(dtype=int), out: wp.array(dtype=int)):
    wp.atomic_add(out, samples[wp.tid()], 1)


class Case(NamedTuple):
    kernel: Any
    blocks: int
    warp_kernel: Any
    inputs: list[np.ndarray]
    count: int
    scalars: list[float]
    expected: np.ndarray


def cases() -> list[Case]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(ELEMENTS, dtype=np.float32)
    table = rng.standard_normal((TABLE_ROWS, WIDTH), dtype=np.float32)
    rows = rng.integers(0, TABLE_ROWS, PICKED_ROWS, dtype=np.int32)
    samples = rng.integers(0, BINS, ELEMENTS, dtype=np.int32)
    return [
        Case(affine, 64, warp_affine, [x], ELEMENTS, [2.0, 1.0], x * 2 + 1),
        Case(gather, 48, warp_gather, [table, rows], PICKED_ROWS, [], table[rows]),
        Case(histogram, 64, warp_histogram, [samples], ELEMENTS, [], np.bincount(samples).astype(np.int32)),
    ]


def measure(case: Case) -> str:
    arrays = [*case.inputs, np.zeros_like(case.expected)]
    held = [jax.device_put(array.copy()) for array in arrays]
    warp_arrays = [wp.array(array, device="cpu") for array in arrays]
    function = npujax.as_function(case.kernel, block_dim=case.blocks)

    def pure() -> Any:
        return function(*held, case.count, *case.scalars)["out"].block_until_ready()

    def in_place() -> None:
        case.kernel[None, case.blocks](*arrays, case.count, *case.scalars)

    def peer() -> None:
        wp.launch(case.warp_kernel, case.count, [*warp_arrays, *case.scalars], device="cpu")

    (first,) = median_milliseconds(pure, repeats=1)
    in_place()
    peer()
    for result in (pure(), arrays[-1], warp_arrays[-1].numpy()):
        np.testing.assert_array_equal(result, case.expected)
    ours, launched, theirs = median_milliseconds(pure, in_place, peer)
    verdict = "ok" if ours <= TARGET * theirs else "MISS"
    figures = f"{ours:8.1f}{theirs:8.1f}{ours / theirs:8.1f}{launched:10.1f}{first:12.0f}"
    return f"{case.kernel.__name__:<10}{figures}  {verdict}"


def main() -> None:
    wp.config.log_level = wp.LOG_WARNING
    print(
        f"{'ms':<10}{'npujax':>8}{'Warp':>8}{'ratio':>8}{'in place':>10}{'first call':>12}  at most {TARGET}x"
    )
    for case in cases():
        print(measure(case))


if __name__ == "__main__":
    main()
