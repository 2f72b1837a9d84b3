"""The PyPTO kernels of `bench.kernels`, each with its inputs and a NumPy script that gives the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import npujax.language as pl

ELEMENTS, BINS, CELLS = 4 * 2**20, 256, 2**16
TABLE_ROWS, WIDTH, PICKED_ROWS = 100_000, 128, 12_288
MATRIX_ROWS, LONGEST_ROW = 2**17, 32
BLOCKS, THREADS, LEVELS = 64, 1024, 10
TILE_ROWS, TILE_COLUMNS, COLUMNS = 32, 256, 2048

Floats, Integers = pl.Tensor[[pl.STATIC], pl.DT_FP32], pl.Tensor[[pl.STATIC], pl.DT_INT32]
Rows, Matrix = pl.Tensor[[pl.STATIC, WIDTH], pl.DT_FP32], pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]
TILE = pl.TileType(shape=[TILE_ROWS, TILE_COLUMNS], dtype=pl.DT_FP32, valid_shape=[-1, -1])
PAIR_BYTES = 2 * TILE_ROWS * TILE_COLUMNS * 4


@pl.vector_function(mode="simt")
def first_item():
    return pl.simt.block_idx().x * pl.simt.block_dim().x + pl.simt.thread_idx().x


@pl.vector_function(mode="simt")
def thread_count():
    return pl.simt.grid_dim().x * pl.simt.block_dim().x


@pl.vector_function(mode="simt", max_threads=THREADS)
def affine_threads(x, out, count, scale, bias):
    for i in pl.range(first_item(), count, thread_count()):
        out[i] = x[i] * scale + bias


@pl.jit
def affine(x: Floats, out: Floats, count: pl.DT_UINT32, scale: pl.DT_FP32, bias: pl.DT_FP32):
    with pl.section_vector():
        affine_threads[THREADS](x, out, count, scale, bias)


@pl.vector_function(mode="simt", max_threads=256)
def matvec_threads(starts, columns, values, x, out):
    for row in pl.range(first_item(), out.shape[0], thread_count()):
        total = 0.0
        for k in pl.range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        out[row] = total


@pl.jit
def matvec(starts: Integers, columns: Integers, values: Floats, x: Floats, out: Floats):
    with pl.section_vector():
        matvec_threads[256](starts, columns, values, x, out)


@pl.vector_function(mode="simt", max_threads=256)
def gather_threads(table, rows, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        row = rows[i]
        for column in pl.range(WIDTH):
            out[i, column] = table[row, column]


@pl.jit
def gather(table: Rows, rows: Integers, out: Rows, count: pl.DT_UINT32):
    with pl.section_vector():
        gather_threads[256](table, rows, out, count)


@pl.vector_function(mode="simt", max_threads=THREADS)
def histogram_threads(samples, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        pl.simt.atomic_add(out[samples[i]], 1)


@pl.jit
def histogram(samples: Integers, out: Integers, count: pl.DT_UINT32):
    with pl.section_vector():
        histogram_threads[THREADS](samples, out, count)


@pl.vector_function(mode="simt", max_threads=THREADS)
def scatter_add_threads(places, x, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        pl.simt.atomic_add(out[places[i]], x[i])


@pl.jit
def scatter_add(places: Integers, x: Floats, out: Floats, count: pl.DT_UINT32):
    with pl.section_vector():
        scatter_add_threads[THREADS](places, x, out, count)


@pl.vector_function(mode="simt", max_threads=THREADS)
def ticket_threads(queues, counters, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        out[i] = pl.simt.atomic_add(counters[queues[i]], 1)


@pl.jit
def tickets(queues: Integers, counters: Integers, out: Integers, count: pl.DT_UINT32):
    with pl.section_vector():
        ticket_threads[THREADS](queues, counters, out, count)


@pl.vector_function(mode="simt", max_threads=THREADS)
def reduction_threads(x, out, partial, count):
    thread, total = pl.simt.thread_idx().x, 0.0
    for i in pl.range(first_item(), count, thread_count()):
        total += x[i]
    partial[0, thread] = total
    pl.simt.syncthreads()
    for level in pl.range(1, LEVELS + 1):
        half = THREADS >> level
        if thread < half:
            partial[0, thread] += partial[0, thread + half]
        pl.simt.syncthreads()
    if thread == 0:
        out[pl.simt.block_idx().x] = partial[0, 0]


@pl.jit
def reduction(x: Floats, out: Floats, count: pl.DT_UINT32):
    partial = pl.make_tile(pl.TileType(shape=[1, THREADS], dtype=pl.DT_FP32), addr=0)
    with pl.section_vector():
        reduction_threads[THREADS](x, out, partial, count)


@pl.jit
def tiled_add(x: Matrix, y: Matrix, out: Matrix):
    lefts = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    rights = pl.make_tile_group(type=TILE, addrs=PAIR_BYTES, mutex_ids=[2, 3])
    sums = pl.make_tile_group(type=TILE, addrs=2 * PAIR_BYTES, mutex_ids=[4, 5])
    across = pl.ceildiv(x.shape[1], TILE_COLUMNS)
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), pl.ceildiv(x.shape[0], TILE_ROWS) * across, pl.get_block_num()):
            row, column = n // across * TILE_ROWS, n % across * TILE_COLUMNS
            left, right, total = lefts.next(), rights.next(), sums.next()
            valid = [pl.min(TILE_ROWS, x.shape[0] - row), pl.min(TILE_COLUMNS, x.shape[1] - column)]
            pl.set_validshape(left, valid)
            pl.set_validshape(right, valid)
            pl.set_validshape(total, valid)
            pl.load(left, x, [row, column])
            pl.load(right, y, [row, column])
            pl.add(total, left, right)
            pl.store(out, total, [row, column])


@pl.vector_function(mode="simt", max_threads=32)
def tiny_threads(x, out):
    out[pl.simt.thread_idx().x] = x[pl.simt.thread_idx().x] * 2 + 1


@pl.jit
def tiny(x: Floats, out: Floats):
    with pl.section_vector():
        tiny_threads[32](x, out)


class Case(NamedTuple):
    kernel: Any
    blocks: int
    tensors: dict[str, np.ndarray]  # the result is in "out"
    scalars: list[Any]
    script: Callable[[], np.ndarray]  # reads `tensors` as they are when it is called
    varied: str | None = None  # the float input that is differentiated, and given NaNs and subnormals


def _affine(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal(ELEMENTS * scale, dtype=np.float32)
    return Case(
        affine, BLOCKS, {"x": x, "out": np.zeros_like(x)}, [x.size, 1.7, 0.3], lambda: x * 1.7 + 0.3, "x"
    )


def _matvec(rng: np.random.Generator, scale: int) -> Case:
    size = MATRIX_ROWS * scale
    rows = np.repeat(np.arange(size), rng.integers(0, LONGEST_ROW + 1, size))
    starts = np.searchsorted(rows, np.arange(size + 1)).astype(np.int32)
    columns = rng.integers(0, MATRIX_ROWS, rows.size, dtype=np.int32)
    values, x = (rng.standard_normal(n, dtype=np.float32) for n in (rows.size, MATRIX_ROWS))
    tensors = {
        "starts": starts,
        "columns": columns,
        "values": values,
        "x": x,
        "out": np.zeros(size, np.float32),
    }
    return Case(matvec, BLOCKS, tensors, [], lambda: _sums(rows, values * x[columns], size), "x")


def _gather(rng: np.random.Generator, scale: int) -> Case:
    table = rng.standard_normal((TABLE_ROWS * scale, WIDTH), dtype=np.float32)
    rows = rng.integers(0, len(table), PICKED_ROWS * scale, dtype=np.int32)
    tensors = {"table": table, "rows": rows, "out": np.zeros((rows.size, WIDTH), np.float32)}
    return Case(gather, 48, tensors, [rows.size], lambda: table[rows], "table")


def _histogram(rng: np.random.Generator, scale: int) -> Case:
    samples = rng.integers(0, BINS, ELEMENTS * scale, dtype=np.int32)
    tensors = {"samples": samples, "out": np.zeros(BINS, np.int32)}
    return Case(histogram, BLOCKS, tensors, [samples.size], lambda: np.bincount(samples).astype(np.int32))


def _scatter_add(rng: np.random.Generator, scale: int) -> Case:
    places = rng.integers(0, CELLS, ELEMENTS * scale, dtype=np.int32)
    x = rng.standard_normal(places.size, dtype=np.float32)
    tensors = {"places": places, "x": x, "out": np.zeros(CELLS, np.float32)}
    return Case(scatter_add, BLOCKS, tensors, [x.size], lambda: _sums(places, x, CELLS), "x")


def _tickets(rng: np.random.Generator, scale: int) -> Case:
    queues = rng.integers(0, BINS, ELEMENTS * scale, dtype=np.int32)

    def script() -> np.ndarray:
        order, lengths = np.argsort(queues.astype(np.uint8), kind="stable"), np.bincount(queues)
        out = np.empty_like(queues)
        out[order] = np.arange(queues.size) - np.repeat(lengths.cumsum() - lengths, lengths)
        return out

    tensors = {"queues": queues, "counters": np.zeros(BINS, np.int32), "out": np.zeros_like(queues)}
    return Case(tickets, BLOCKS, tensors, [queues.size], script)


def _reduction(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal(ELEMENTS * scale, dtype=np.float32)

    def script() -> np.ndarray:
        partial = x.reshape(-1, BLOCKS, THREADS).sum(0)  # along the first axis, NumPy adds in order
        for _ in range(LEVELS):
            partial = np.add(*np.split(partial, 2, axis=1))
        return partial[:, 0]

    return Case(reduction, BLOCKS, {"x": x, "out": np.zeros(BLOCKS, np.float32)}, [x.size], script, "x")


def _tiled_add(rng: np.random.Generator, scale: int) -> Case:
    x, y = (rng.standard_normal((ELEMENTS * scale // COLUMNS, COLUMNS), dtype=np.float32) for _ in range(2))
    return Case(tiled_add, BLOCKS, {"x": x, "y": y, "out": np.zeros_like(x)}, [], lambda: x + y, "x")


def _sums(places: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    out = np.zeros(size, np.float32)
    np.add.at(out, places, values)
    return out


CASES: dict[str, Callable[[np.random.Generator, int], Case]] = {
    make.__name__.removeprefix("_"): make
    for make in (_affine, _matvec, _gather, _histogram, _scatter_add, _tickets, _reduction, _tiled_add)
}
