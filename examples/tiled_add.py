"""A double-buffered add of two matrices of any shape. Auto Mutex orders the pipes, and tails are narrowed."""

import numpy as np

import npujax.language as pl

ROWS, COLUMNS = 16, 128
Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]
TILE = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, valid_shape=[-1, -1])
PAIR_BYTES = 2 * ROWS * COLUMNS * 4


@pl.jit
def tiled_add(x: Matrix, y: Matrix, out: Matrix):
    lefts = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    rights = pl.make_tile_group(type=TILE, addrs=PAIR_BYTES, mutex_ids=[2, 3])
    sums = pl.make_tile_group(type=TILE, addrs=2 * PAIR_BYTES, mutex_ids=[4, 5])
    across = pl.ceildiv(x.shape[1], COLUMNS)
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), pl.ceildiv(x.shape[0], ROWS) * across, pl.get_block_num()):
            row, column = n // across * ROWS, n % across * COLUMNS
            left, right, total = lefts.next(), rights.next(), sums.next()
            valid = [pl.min(ROWS, x.shape[0] - row), pl.min(COLUMNS, x.shape[1] - column)]
            pl.set_validshape(left, valid)
            pl.set_validshape(right, valid)
            pl.set_validshape(total, valid)
            pl.load(left, x, [row, column])
            pl.load(right, y, [row, column])
            pl.add(total, left, right)
            pl.store(out, total, [row, column])


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 70, 300), dtype=np.float32)
    out = np.empty_like(x)
    tiled_add[None, 4](x, y, out)
    np.testing.assert_array_equal(out, x + y)


if __name__ == "__main__":
    main()
