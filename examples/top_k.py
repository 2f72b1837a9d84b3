"""The largest values of each row and their places: sort runs of 32, merge them by fours, merge the halves."""

import numpy as np

import npujax.language as pl

ROWS, WIDTH, K = 5, 256, 8


def row_tile(number, columns, dtype):
    kind = pl.TileType(shape=[1, columns], dtype=dtype)
    return pl.make_tile_group(type=kind, addrs=number * 2048, mutex_ids="auto", depth=1).current()


@pl.jit
def top_k(
    x: pl.Tensor[[ROWS, WIDTH], pl.DT_FP32],
    values: pl.Tensor[[ROWS, K], pl.DT_FP32],
    places: pl.Tensor[[ROWS, K], pl.DT_INT32],
):
    row, numbers = row_tile(0, WIDTH, pl.DT_FP32), row_tile(1, WIDTH, pl.DT_INT32)
    # A record is a value and its place, so it takes two columns.
    runs, halves = row_tile(2, 2 * WIDTH, pl.DT_FP32), row_tile(3, 2 * WIDTH, pl.DT_FP32)
    spare, best = row_tile(4, 2 * WIDTH, pl.DT_FP32), row_tile(5, 2 * K, pl.DT_FP32)
    best_values, best_places = row_tile(6, K, pl.DT_FP32), row_tile(7, K, pl.DT_INT32)
    with pl.section_vector():
        pl.fill_index(numbers, 0)
        for r in pl.range(pl.get_block_idx(), ROWS, pl.get_block_num()):
            pl.load(row, x, [r, 0])
            pl.sort32(runs, row, pl.reinterpret(numbers, dtype=pl.DT_UINT32, shape=[1, WIDTH]))
            pl.mrgsort(halves, runs, block_len=64)
            pl.mrgsort2(halves[:, :WIDTH], halves[:, WIDTH:], best, spare)
            pl.gathermask(best_values, best, pattern_mode=1)
            pl.gathermask(best_places, best, pattern_mode=2)
            pl.store(values, best_values, [r, 0])
            pl.store(places, best_places, [r, 0])


def main():
    x = np.random.default_rng(0).integers(-99, 99, (ROWS, WIDTH)).astype(np.float32)  # with ties
    values, places = np.empty((ROWS, K), np.float32), np.empty((ROWS, K), np.int32)
    top_k[None, 2](x, values, places)
    np.testing.assert_array_equal(places, np.argsort(-x, axis=1, kind="stable")[:, :K])
    np.testing.assert_array_equal(values, np.take_along_axis(x, places, axis=1))


if __name__ == "__main__":
    main()
