"""Kernels that work on tiles in UB."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import Case, Peer, tile_variants
from bench.kernels.language import FloatRows, guarded_tile
from bench.kernels.scripts import rounded_once, tile_row_sums

Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]

# The sum of two matrices.

ADD_ROWS = 32
ADD_COLUMNS = 256
ADD_BYTES = ADD_ROWS * ADD_COLUMNS * 4
ADD_TILE = pl.TileType(shape=[ADD_ROWS, ADD_COLUMNS], dtype=pl.DT_FP32, valid_shape=[-1, -1])


@pl.jit
def tiled_add_double_buffered(x: Matrix, y: Matrix, out: Matrix):
    lefts = pl.make_tile_group(type=ADD_TILE, addrs=0, mutex_ids=[0, 1])
    rights = pl.make_tile_group(type=ADD_TILE, addrs=2 * ADD_BYTES, mutex_ids=[2, 3])
    sums = pl.make_tile_group(type=ADD_TILE, addrs=4 * ADD_BYTES, mutex_ids=[4, 5])
    across = pl.ceildiv(x.shape[1], ADD_COLUMNS)
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), pl.ceildiv(x.shape[0], ADD_ROWS) * across, pl.get_block_num()):
            row = n // across * ADD_ROWS
            column = n % across * ADD_COLUMNS
            left = lefts.next()
            right = rights.next()
            total = sums.next()
            valid = [pl.min(ADD_ROWS, x.shape[0] - row), pl.min(ADD_COLUMNS, x.shape[1] - column)]
            pl.set_validshape(left, valid)
            pl.set_validshape(right, valid)
            pl.set_validshape(total, valid)
            pl.load(left, x, [row, column])
            pl.load(right, y, [row, column])
            pl.add(total, left, right)
            pl.store(out, total, [row, column])


@pl.jit
def tiled_add_nested(x: FloatRows, y: FloatRows, out: FloatRows):
    left = pl.make_tile(ADD_TILE, addr=0)
    right = pl.make_tile(ADD_TILE, addr=ADD_BYTES)
    with pl.section_vector():
        for i in pl.range(pl.get_block_idx(), x.shape[0] // ADD_ROWS, pl.get_block_num()):
            for j in pl.range(x.shape[1] // ADD_COLUMNS):
                pl.load_tile(left, x, [i, j])
                pl.load_tile(right, y, [i, j])
                pl.system.bar_all()
                pl.add(left, left, right)
                pl.system.bar_all()
                pl.store_tile(out, left, [i, j])
                pl.system.bar_all()


def tiled_add_peer(wp):
    # On flat arrays: on the CPU, a launch over two axes takes several times as long.
    def kernel(x: wp.array[float], y: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = x[i] + y[i]

    return kernel


def tiled_add_script(x, y, out):
    return {"out": x + y}


def tiled_add(rng: np.random.Generator, scale: int) -> Case:
    x, y = rng.standard_normal((2, 2048 * scale, 2048), np.float32)
    arguments = {"x": x, "y": y, "out": np.zeros_like(x)}
    variants = tile_variants(tiled_add_double_buffered, tiled_add_nested)
    return Case(arguments, variants, tiled_add_script, Peer(tiled_add_peer, x.size), varied="x")


# The kernels below take eight whole rows to a tile.

ROWS = 8
COLUMNS = 1024
TILE_BYTES = ROWS * COLUMNS * 4
TILE = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, valid_shape=[-1, -1])
COLUMN = pl.TileType(shape=[ROWS, 1], dtype=pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])

# The softmax of each row.


def softmax_rows(x, out, row, count):
    tile = guarded_tile(TILE, 0, 0)
    spare = guarded_tile(TILE, TILE_BYTES, 1)
    column = guarded_tile(COLUMN, 2 * TILE_BYTES, 2)
    pl.set_validshape(tile, [count, x.shape[1]])
    pl.set_validshape(column, [count, 1])
    pl.load(tile, x, [row, 0])
    pl.maximum(column, tile, spare, dim=0)
    pl.expand_sub(tile, tile, column)
    pl.exp(tile, tile)
    pl.sum(column, tile, spare, dim=0)
    pl.expand_div(tile, tile, column)
    pl.store(out, tile, [row, 0])


@pl.jit
def tiled_softmax_strided(x: FloatRows, out: FloatRows):
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * ROWS, x.shape[0], pl.get_block_num() * ROWS):
            softmax_rows(x, out, row, pl.min(ROWS, x.shape[0] - row))


@pl.jit
def tiled_softmax_chunks(x: Matrix, out: Matrix):
    share = pl.ceildiv(x.shape[0], pl.get_block_num())
    with pl.section_vector():
        start = pl.get_block_idx() * share
        end = pl.min(start + share, x.shape[0])
        for row in pl.range(start, end, ROWS):
            softmax_rows(x, out, row, pl.min(ROWS, end - row))


def tiled_softmax_peer(wp):
    def kernel(x: wp.array2d[float], out: wp.array2d[float]):
        row = wp.tid()
        largest = x[row, 0]
        for j in range(1, x.shape[1]):
            largest = wp.max(largest, x[row, j])
        total = wp.float32(0.0)
        for j in range(x.shape[1]):
            power = wp.exp(x[row, j] - largest)
            out[row, j] = power
            total += power
        for j in range(x.shape[1]):
            out[row, j] = out[row, j] / total

    return kernel


def tiled_softmax_script(x, out):
    powers = rounded_once(np.exp, x - x.max(axis=1, keepdims=True))
    return {"out": powers / tile_row_sums(powers)}


def tiled_softmax(rng: np.random.Generator, scale: int) -> Case:
    x = 3 * rng.standard_normal((2500 * scale, 1000), np.float32)
    arguments = {"x": x, "out": np.zeros_like(x)}
    variants = tile_variants(tiled_softmax_strided, tiled_softmax_chunks)
    peer = Peer(tiled_softmax_peer, len(x))
    return Case(arguments, variants, tiled_softmax_script, peer, varied="x", tolerance=1e-6)


# Quantisation to int8, with a scale for each row that takes its largest magnitude to 127.

CODES = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_INT8, valid_shape=[-1, -1])
Codes = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_INT8]
Scales = pl.Tensor[[pl.DYNAMIC, 1], pl.DT_FP32]


def quantise_rows(x, out, scales, row):
    values = guarded_tile(TILE, 0, 0)
    sizes = guarded_tile(TILE, TILE_BYTES, 1)
    spare = guarded_tile(TILE, 2 * TILE_BYTES, 2)
    codes = guarded_tile(CODES, 3 * TILE_BYTES, 3)
    largest = guarded_tile(COLUMN, 4 * TILE_BYTES, 4)
    scale = guarded_tile(COLUMN, 4 * TILE_BYTES + 32, 5)
    count = pl.min(ROWS, x.shape[0] - row)
    pl.set_validshape(values, [count, x.shape[1]])
    pl.set_validshape(sizes, [count, x.shape[1]])
    pl.set_validshape(codes, [count, x.shape[1]])
    pl.set_validshape(largest, [count, 1])
    pl.set_validshape(scale, [count, 1])
    pl.load(values, x, [row, 0])
    pl.abs(sizes, values)
    pl.maximum(largest, sizes, spare, dim=0)
    pl.expands(scale, 127)
    pl.div(scale, scale, largest)
    pl.quant(codes, values, scale)
    pl.store(out, codes, [row, 0])
    pl.store(scales, scale, [row, 0])


@pl.jit
def tiled_quantiser_for(x: Matrix, out: Codes, scales: Scales):
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), pl.ceildiv(x.shape[0], ROWS), pl.get_block_num()):
            quantise_rows(x, out, scales, n * ROWS)


@pl.jit
def tiled_quantiser_while(x: Matrix, out: Codes, scales: Scales):
    with pl.section_vector():
        row = pl.get_block_idx() * ROWS
        while row < x.shape[0]:
            quantise_rows(x, out, scales, row)
            row += pl.get_block_num() * ROWS


def tiled_quantiser_peer(wp):
    def kernel(x: wp.array2d[float], out: wp.array2d[wp.int8], scales: wp.array[float]):
        row = wp.tid()
        largest = wp.float32(0.0)
        for j in range(x.shape[1]):
            largest = wp.max(largest, wp.abs(x[row, j]))
        scale = 127.0 / largest
        for j in range(x.shape[1]):
            out[row, j] = wp.int8(wp.rint(x[row, j] * scale))
        scales[row] = scale

    return kernel


def tiled_quantiser_script(x, out, scales):
    factors = 127 / np.abs(x).max(axis=1, keepdims=True)
    return {"out": np.nan_to_num(np.rint(x * factors)).astype(np.int8), "scales": factors}


def tiled_quantiser(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal((3001 * scale, 896), np.float32)
    arguments = {"x": x, "out": np.zeros(x.shape, np.int8), "scales": np.zeros((len(x), 1), np.float32)}
    variants = tile_variants(tiled_quantiser_for, tiled_quantiser_while)
    return Case(arguments, variants, tiled_quantiser_script, Peer(tiled_quantiser_peer, len(x)), varied="x")


CASES = (tiled_add, tiled_softmax, tiled_quantiser)
