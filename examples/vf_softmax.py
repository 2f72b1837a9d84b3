"""Softmax of each row in registers: three passes over a row, 64 lanes at a time, with a mask for its tail."""

import numpy as np

import npujax.language as pl
from npujax.language import Vf as vf

ROWS, WIDTH, TILE_ROWS, TILE_WIDTH, LANES = 45, 100, 8, 128, 64
Rows = pl.Tensor[[ROWS, WIDTH], pl.DT_FP32]
TILE = pl.TileType(shape=[TILE_ROWS, TILE_WIDTH], dtype=pl.DT_FP32, valid_shape=[-1, -1])


@pl.vector_function
def softmax_of_rows(source, target, rows, width):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(rows):
        largest = vf.full(-np.inf, every, dtype=pl.DT_FP32)
        for column in pl.range(0, width, LANES):
            mask = vf.update_mask(width - column, dtype=pl.DT_FP32)
            x = vf.load_align(source, [row, column])
            largest = vf.max(largest, x, mask, mode=pl.MergeMode.MERGING)
        largest = vf.full(vf.reduce_max(largest, every), every)

        total = vf.full(0.0, every, dtype=pl.DT_FP32)
        for column in pl.range(0, width, LANES):
            mask = vf.update_mask(width - column, dtype=pl.DT_FP32)
            powers = vf.exp_sub(vf.load_align(source, [row, column]), largest, mask)
            total = vf.add(total, powers, every)  # the mask has made the tail's powers zero
            vf.store_align(target, powers, mask, [row, column])
        total = vf.full(vf.reduce_sum(total, every), every)

        vf.mem_bar(mode=pl.MemBarMode.VV_ALL)
        for column in pl.range(0, width, LANES):
            mask = vf.update_mask(width - column, dtype=pl.DT_FP32)
            shares = vf.div(vf.load_align(target, [row, column]), total, mask)
            vf.store_align(target, shares, mask, [row, column])


@pl.jit
def softmax(x: Rows, out: Rows):
    sources = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    targets = pl.make_tile_group(type=TILE, addrs=8192, mutex_ids=[2, 3])
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * TILE_ROWS, ROWS, pl.get_block_num() * TILE_ROWS):
            source, target = sources.next(), targets.next()
            rows = pl.min(TILE_ROWS, ROWS - row)
            pl.set_validshape(source, [rows, WIDTH])
            pl.set_validshape(target, [rows, WIDTH])
            pl.load(source, x, [row, 0])
            softmax_of_rows(source, target, rows, WIDTH)
            pl.store(out, target, [row, 0])


def main():
    x = 4 * np.random.default_rng(0).standard_normal((ROWS, WIDTH), dtype=np.float32)
    out = np.empty_like(x)
    softmax[None, 2](x, out)
    powers = np.exp(x - x.max(axis=1, keepdims=True), dtype=np.float64)
    np.testing.assert_allclose(out, powers / powers.sum(axis=1, keepdims=True), rtol=1e-6)


if __name__ == "__main__":
    main()
