"""A matrix product of any shape on the Cube: K is split, the edges are ragged, and each buffer is double."""

import numpy as np

import npujax.language as pl

TILE_M, TILE_N, TILE_K = 128, 256, 64
Factor = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP16]
Product = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]
Space = pl.MemorySpace

# The Cube reads a ragged tile as if it had been made that small. compact=1 lays it out like that.
A_L1 = pl.TileType(shape=[TILE_M, TILE_K], dtype=pl.DT_FP16, target_memory=Space.Mat)
B_L1 = pl.TileType(shape=[TILE_K, TILE_N], dtype=pl.DT_FP16, target_memory=Space.Mat)
LEFT = pl.TileType(shape=[TILE_M, TILE_K], dtype=pl.DT_FP16, target_memory=Space.Left, compact=1)
RIGHT = pl.TileType(shape=[TILE_K, TILE_N], dtype=pl.DT_FP16, target_memory=Space.Right, compact=1)
ACC = pl.TileType(shape=[TILE_M, TILE_N], dtype=pl.DT_FP32, target_memory=Space.Acc, compact=1)


@pl.jit(auto_mutex=True)
def matmul(a: Factor, b: Factor, out: Product):
    a_tiles = pl.make_tile_group(type=A_L1, addrs=0, mutex_ids=[0, 1])
    b_tiles = pl.make_tile_group(type=B_L1, addrs=0x8000, mutex_ids=[2, 3])
    lefts = pl.make_tile_group(type=LEFT, addrs=0, mutex_ids=[4, 5])
    rights = pl.make_tile_group(type=RIGHT, addrs=0, mutex_ids=[6, 7])
    accs = pl.make_tile_group(type=ACC, addrs=0, mutex_ids=[8, 9])
    m, k, n = a.shape[0], a.shape[1], b.shape[1]
    tiles_in_a_row = (n + TILE_N - 1) // TILE_N
    tile_count = (m + TILE_M - 1) // TILE_M * tiles_in_a_row
    with pl.section_cube():
        for number in pl.range(pl.get_block_idx(), tile_count, pl.get_block_num()):
            row = number // tiles_in_a_row * TILE_M
            column = number % tiles_in_a_row * TILE_N
            rows = pl.min(TILE_M, m - row)
            columns = pl.min(TILE_N, n - column)
            acc = accs.next()
            pl.set_validshape(acc, [rows, columns])
            for start in pl.range(0, k, TILE_K):
                depth = pl.min(TILE_K, k - start)
                a_tile, b_tile, left, right = a_tiles.next(), b_tiles.next(), lefts.next(), rights.next()
                pl.set_validshape(a_tile, [rows, depth])
                pl.set_validshape(b_tile, [depth, columns])
                pl.set_validshape(left, [rows, depth])
                pl.set_validshape(right, [depth, columns])
                pl.load(a_tile, a, [row, start])
                pl.load(b_tile, b, [start, column])
                pl.move(left, a_tile)
                pl.move(right, b_tile)
                if start == 0:
                    pl.matmul(acc, left, right)
                else:
                    pl.matmul_acc(acc, acc, left, right)
            pl.store(out, acc, [row, column])


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((150, 170)).astype(np.float16)
    b = rng.standard_normal((170, 300)).astype(np.float16)
    out = np.empty((150, 300), np.float32)
    matmul[None, 2](a, b, out)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


if __name__ == "__main__":
    main()
