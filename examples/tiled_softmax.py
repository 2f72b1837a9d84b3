"""Softmax of each row, eight rows to a tile, with a pair of flags wherever one pipe hands over to another."""

import numpy as np

import npujax.language as pl

ROWS, WIDTH, TILE_ROWS, TILE_WIDTH = 45, 100, 8, 128
Rows = pl.Tensor[[ROWS, WIDTH], pl.DT_FP32]
TILE = pl.TileType(shape=[TILE_ROWS, TILE_WIDTH], dtype=pl.DT_FP32, valid_shape=[-1, -1])
COLUMN = pl.TileType(shape=[TILE_ROWS, 1], dtype=pl.DT_FP32, layout=pl.DN)
MTE2, V, MTE3 = pl.PipeType.MTE2, pl.PipeType.V, pl.PipeType.MTE3


def hand_over(source, target):
    pl.system.sync_src(set_pipe=source, wait_pipe=target, event_id=0)
    pl.system.sync_dst(set_pipe=source, wait_pipe=target, event_id=0)


@pl.jit
def softmax(x: Rows, out: Rows):
    tile, spare = pl.make_tile(TILE, addr=0), pl.make_tile(TILE, addr=4096)
    column = pl.make_tile(COLUMN, addr=8192)
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * TILE_ROWS, ROWS, pl.get_block_num() * TILE_ROWS):
            pl.set_validshape(tile, [pl.min(TILE_ROWS, ROWS - row), WIDTH])
            pl.load(tile, x, [row, 0])
            hand_over(MTE2, V)
            pl.maximum(column, tile, spare, dim=0)
            pl.expand_sub(tile, tile, column)
            pl.exp(tile, tile)
            pl.sum(column, tile, spare, dim=0)
            pl.expand_div(tile, tile, column)
            hand_over(V, MTE3)
            pl.store(out, tile, [row, 0])
            hand_over(MTE3, MTE2)


def main():
    x = 4 * np.random.default_rng(0).standard_normal((ROWS, WIDTH), dtype=np.float32)
    out = np.empty_like(x)
    softmax[None, 2](x, out)
    powers = np.exp(x - x.max(axis=1, keepdims=True), dtype=np.float64)
    np.testing.assert_allclose(out, powers / powers.sum(axis=1, keepdims=True), rtol=1e-6)


if __name__ == "__main__":
    main()
