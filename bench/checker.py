"""The cost of `npujax.check` beside an unchecked launch: `python -m bench.checker`.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import npujax
import npujax.language as pl
from bench.timing import median_milliseconds

WIDTH, TABLE_ROWS, PICKED_ROWS, ELEMENTS = 128, 100_000, 12_288, 4 * 2**20
TILE_LENGTH = 8192
MOST_TIMES, MOST_BYTES, MOST_GROWTH = 20, 2 * 2**30, 15

Rows, Vector = pl.Tensor[[pl.STATIC, WIDTH], pl.DT_FP32], pl.Tensor[[pl.DYNAMIC], pl.DT_FP32]


@pl.vector_function(mode="simt", max_threads=256)
def gather_threads(table, rows, out):
    first = pl.simt.block_idx().x * 256 + pl.simt.thread_idx().x
    for i in pl.range(first, out.shape[0], pl.simt.grid_dim().x * 256):
        row = rows[i]
        for column in pl.range(WIDTH):
            out[i, column] = table[row, column]


@pl.jit
def gather(table: Rows, rows: pl.Tensor[[pl.STATIC], pl.DT_INT32], out: Rows):
    with pl.section_vector():
        gather_threads[256](table, rows, out)


@pl.jit
def tiled_add(x: Vector, y: Vector, out: Vector):
    kind = pl.TileType(shape=[1, TILE_LENGTH], dtype=pl.DT_FP32)
    lefts = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1])
    rights = pl.make_tile_group(type=kind, addrs=8 * TILE_LENGTH, mutex_ids=[2, 3])
    sums = pl.make_tile_group(type=kind, addrs=16 * TILE_LENGTH, mutex_ids=[4, 5])
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), x.shape[0] // TILE_LENGTH, pl.get_block_num()):
            left, right, total = lefts.next(), rights.next(), sums.next()
            pl.load_tile(left, x, [n])
            pl.load_tile(right, y, [n])
            pl.add(total, left, right)
            pl.store_tile(out, total, [n])


def case(name: str, scale: int) -> tuple[Any, list[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    if name == "row gather":
        table = rng.random((TABLE_ROWS * scale, WIDTH), dtype=np.float32)
        rows = rng.integers(0, len(table), PICKED_ROWS * scale, dtype=np.int32)
        return gather[None, 48], [table, rows], table[rows]
    x, y = rng.random((2, ELEMENTS * scale), dtype=np.float32)
    return tiled_add[None, 64], [x, y], x + y


def measure(name: str, scale: int) -> tuple[float, float, int]:
    """Milliseconds unchecked and checked, and the process's peak bytes."""
    launch, inputs, expected = case(name, scale)
    out = np.empty_like(expected)
    launch(*inputs, out)
    assert np.array_equal(out, expected) and npujax.check(launch, *inputs, out) == []
    times = median_milliseconds(
        lambda: launch(*inputs, out),
        lambda: npujax.check(launch, *inputs, out),
        repeats=7 if scale == 1 else 3,
    )
    return times[0], times[1], 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    print(f"{'kernel':<12}{'size':>5}{'launch ms':>11}{'check ms':>10}{'ratio':>7}{'peak MiB':>10}")
    context = multiprocessing.get_context("spawn")
    for name in ("row gather", "tiled add"):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            small, large = (pool.submit(measure, name, scale).result() for scale in (1, 10))
        for scale, (plain, checked, peak) in ((1, small), (10, large)):
            print(
                f"{name:<12}{scale:>4}x{plain:>11.1f}{checked:>10.1f}{checked / plain:>7.1f}"
                f"{peak / 2**20:>10.0f}"
            )
        growth = (large[1] / small[1], large[2] / small[2])
        is_met = small[1] <= MOST_TIMES * small[0] and small[2] < MOST_BYTES and max(growth) <= MOST_GROWTH
        print(
            f"  time grows {growth[0]:.1f}-fold and memory {growth[1]:.1f}-fold; "
            f"targets {'met' if is_met else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
