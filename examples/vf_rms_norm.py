"""RMS norm of bfloat16 rows in float32 registers, with pointers that move on by themselves."""

import ml_dtypes
import numpy as np

import npujax.language as pl
from npujax.language import Vf as vf

ROWS, WIDTH, TILE_ROWS, TILE_WIDTH, LANES = 21, 150, 4, 192, 64
EPSILON = 1e-6
Rows = pl.Tensor[[ROWS, WIDTH], pl.DT_BF16]
TILE = pl.TileType(shape=[TILE_ROWS, TILE_WIDTH], dtype=pl.DT_BF16, valid_shape=[-1, -1])
GAINS = pl.TileType(shape=[1, TILE_WIDTH], dtype=pl.DT_FP32, valid_shape=[1, WIDTH])


@pl.vector_function
def normalise_row(source, source_again, gains, target):
    every = vf.create_mask(dtype=pl.DT_FP32)
    squares = vf.full(0.0, every, dtype=pl.DT_FP32)
    for column in pl.range(0, WIDTH, LANES):
        mask = vf.update_mask(WIDTH - column, dtype=pl.DT_FP32)
        narrow = vf.load_align(source, LANES, dist=pl.LoadDist.UNPK_B16, post_update=True)
        x = vf.astype(narrow, mask, dtype=pl.DT_FP32)
        squares = vf.mul_add_dst(x, x, every)
    mean = vf.muls(vf.full(vf.reduce_sum(squares, every), every), 1 / WIDTH, every)
    root = vf.sqrt(vf.adds(mean, EPSILON, every), every)

    for column in pl.range(0, WIDTH, LANES):
        mask = vf.update_mask(WIDTH - column, dtype=pl.DT_FP32)
        narrow = vf.load_align(source_again, LANES, dist=pl.LoadDist.UNPK_B16, post_update=True)
        x = vf.astype(narrow, mask, dtype=pl.DT_FP32)
        y = vf.mul(vf.div(x, root, mask), vf.load_align(gains, column), mask)
        narrow = vf.astype(y, mask, dtype=pl.DT_BF16)
        vf.store_align(target, narrow, mask, LANES, dist=pl.StoreDist.PACK, post_update=True)


@pl.vector_function
def normalise_rows(source, gains, target, rows):
    for row in pl.range(rows):
        start = row * TILE_WIDTH
        normalise_row(source + start, source + start, gains, target + start)


@pl.jit
def rms_norm(x: Rows, gain: pl.Tensor[[1, WIDTH], pl.DT_FP32], out: Rows):
    sources = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    targets = pl.make_tile_group(type=TILE, addrs=4096, mutex_ids=[2, 3])
    gains = pl.make_tile_group(type=GAINS, addrs=8192, mutex_ids=[4]).current()
    with pl.section_vector():
        pl.load(gains, gain, [0, 0])
        for row in pl.range(pl.get_block_idx() * TILE_ROWS, ROWS, pl.get_block_num() * TILE_ROWS):
            source, target = sources.next(), targets.next()
            rows = pl.min(TILE_ROWS, ROWS - row)
            pl.set_validshape(source, [rows, WIDTH])
            pl.set_validshape(target, [rows, WIDTH])
            pl.load(source, x, [row, 0])
            normalise_rows(source, gains, target, rows)
            pl.store(out, target, [row, 0])


def main():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((ROWS, WIDTH)).astype(ml_dtypes.bfloat16)
    gain = generator.uniform(0.5, 2, (1, WIDTH)).astype(np.float32)
    out = np.empty_like(x)
    rms_norm[None, 2](x, gain, out)
    wide = x.astype(np.float64)
    expected = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + EPSILON) * gain
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=2**-8)


if __name__ == "__main__":
    main()
