"""Kernels that work on tiles in UB."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import Case, Peer, tile_variants
from bench.kernels.language import FloatRows, guarded_tile
from bench.kernels.scripts import rounded_once, rsqrt, tile_row_sums

Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]

# RMS norm, with eight whole rows to a tile.

ROWS = 8
WIDTH = 1280
TILE_BYTES = ROWS * WIDTH * 4
TILE = pl.TileType(shape=[ROWS, WIDTH], dtype=pl.DT_FP32, valid_shape=[-1, -1])
COLUMN = pl.TileType(shape=[ROWS, 1], dtype=pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])
GAINS = pl.TileType(shape=[1, WIDTH], dtype=pl.DT_FP32)


def normalise_rows(x, gain, out, epsilon, row, count):
    values = guarded_tile(TILE, 0, 0)
    squares = guarded_tile(TILE, TILE_BYTES, 1)
    spare = guarded_tile(TILE, 2 * TILE_BYTES, 2)
    factor = guarded_tile(COLUMN, 3 * TILE_BYTES, 3)
    pl.set_validshape(values, [count, WIDTH])
    pl.set_validshape(squares, [count, WIDTH])
    pl.set_validshape(factor, [count, 1])
    pl.load(values, x, [row, 0])
    pl.mul(squares, values, values)
    pl.sum(factor, squares, spare, dim=0)
    pl.div(factor, factor, WIDTH)
    pl.add(factor, factor, epsilon)
    pl.rsqrt(factor, factor)
    pl.expand_mul(values, values, factor, dim=0)
    pl.expand_mul(values, values, gain, dim=1)
    pl.store(out, values, [row, 0])


@pl.jit
def tiled_rms_norm_strided(x: Matrix, gains: FloatRows, out: Matrix, epsilon: pl.DT_FP32):
    gain = guarded_tile(GAINS, 4 * TILE_BYTES, 4)
    with pl.section_vector():
        pl.load(gain, gains, [0, 0])
        for row in pl.range(pl.get_block_idx() * ROWS, x.shape[0], pl.get_block_num() * ROWS):
            normalise_rows(x, gain, out, epsilon, row, pl.min(ROWS, x.shape[0] - row))


@pl.jit
def tiled_rms_norm_break(x: FloatRows, gains: FloatRows, out: FloatRows, epsilon: pl.DT_FP32):
    gain = guarded_tile(GAINS, 4 * TILE_BYTES, 4)
    share = pl.ceildiv(pl.ceildiv(x.shape[0], ROWS), pl.get_block_num())
    with pl.section_vector():
        pl.load(gain, gains, [0, 0])
        for n in pl.range(share):
            row = (pl.get_block_idx() * share + n) * ROWS
            if row >= x.shape[0]:
                break
            normalise_rows(x, gain, out, epsilon, row, pl.min(ROWS, x.shape[0] - row))


def tiled_rms_norm_peer(wp):
    def kernel(x: wp.array2d[float], gains: wp.array[float], out: wp.array2d[float], epsilon: float):
        row = wp.tid()
        squares = wp.float32(0.0)
        for j in range(WIDTH):
            squares += x[row, j] * x[row, j]
        factor = 1.0 / wp.sqrt(squares / float(WIDTH) + epsilon)
        for j in range(WIDTH):
            out[row, j] = x[row, j] * factor * gains[j]

    return kernel


def tiled_rms_norm_script(x, gains, out, epsilon):
    return {"out": x * rounded_once(rsqrt, tile_row_sums(x * x) / WIDTH + epsilon) * gains}


def tiled_rms_norm(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal((2103 * scale, WIDTH), np.float32)
    gains = rng.random((1, WIDTH), np.float32)
    arguments = {"x": x, "gains": gains, "out": np.zeros_like(x), "epsilon": 1e-5}
    variants = tile_variants(tiled_rms_norm_strided, tiled_rms_norm_break)
    peer = Peer(tiled_rms_norm_peer, len(x))
    return Case(arguments, variants, tiled_rms_norm_script, peer, varied="x", tolerance=1e-6)


# A cast from float32 to float16.

CAST_ROWS = 16
CAST_COLUMNS = 512
WIDE = pl.TileType(shape=[CAST_ROWS, CAST_COLUMNS], dtype=pl.DT_FP32, valid_shape=[-1, -1])
NARROW = pl.TileType(shape=[CAST_ROWS, CAST_COLUMNS], dtype=pl.DT_FP16, valid_shape=[-1, -1])
Halves = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP16]


def cast_tile(x, out, row, column):
    wide = guarded_tile(WIDE, 0, 0)
    narrow = guarded_tile(NARROW, CAST_ROWS * CAST_COLUMNS * 4, 1)
    valid = [pl.min(CAST_ROWS, x.shape[0] - row), pl.min(CAST_COLUMNS, x.shape[1] - column)]
    pl.set_validshape(wide, valid)
    pl.set_validshape(narrow, valid)
    pl.load(wide, x, [row, column])
    pl.cast(narrow, wide, mode=pl.RoundMode.CAST_RINT)
    pl.store(out, narrow, [row, column])


@pl.jit
def tiled_cast_flat(x: Matrix, out: Halves):
    across = pl.ceildiv(x.shape[1], CAST_COLUMNS)
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), pl.ceildiv(x.shape[0], CAST_ROWS) * across, pl.get_block_num()):
            cast_tile(x, out, n // across * CAST_ROWS, n % across * CAST_COLUMNS)


@pl.jit
def tiled_cast_nested(x: Matrix, out: Halves):
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * CAST_ROWS, x.shape[0], pl.get_block_num() * CAST_ROWS):
            for column in pl.range(0, x.shape[1], CAST_COLUMNS):
                cast_tile(x, out, row, column)


def tiled_cast_peer(wp):
    def kernel(x: wp.array[float], out: wp.array[wp.float16]):
        i = wp.tid()
        out[i] = wp.float16(x[i])

    return kernel


def tiled_cast_script(x, out):
    # A tile's cast turns NaN into 0. For a finite difference, which is in float64, nothing is rounded.
    return {"out": np.nan_to_num(x).astype(np.float16 if x.dtype == np.float32 else x.dtype)}


def tiled_cast(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal((1900 * scale, 2000), np.float32)
    arguments = {"x": x, "out": np.zeros(x.shape, np.float16)}
    variants = tile_variants(tiled_cast_flat, tiled_cast_nested)
    return Case(arguments, variants, tiled_cast_script, Peer(tiled_cast_peer, x.size, 1e-3), varied="x")


CASES = (tiled_rms_norm, tiled_cast)
