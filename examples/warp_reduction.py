"""Row sums with one warp to a row: lanes add strided columns, then fold with shuffles."""

import numpy as np

import npujax.language as pl

ROWS, WIDTH, WARPS = 50, 256, 8


@pl.vector_function(mode="simt", max_threads=32 * WARPS)
def sum_rows(x, sums):
    row = pl.simt.block_idx().x * WARPS + pl.simt.thread_idx().y
    if row >= ROWS:
        return
    total = 0.0
    for column in pl.range(pl.simt.lane_id(), WIDTH, 32):
        total += x[row, column]
    for level in pl.range(5):
        total += pl.simt.warp_shfl_down(total, pl.simt.cast(16 >> level, pl.DT_UINT32))
    if pl.simt.lane_id() == 0:
        sums[row] = total


@pl.jit
def warp_reduction(x: pl.Tensor[[ROWS, WIDTH], pl.DT_FP32], sums: pl.Tensor[[ROWS], pl.DT_FP32]):
    with pl.section_vector():
        sum_rows[32, WARPS](x, sums)


def main():
    x = np.random.default_rng(0).standard_normal((ROWS, WIDTH), dtype=np.float32)
    sums = np.empty(ROWS, np.float32)
    warp_reduction[None, 7](x, sums)

    lanes = sum(np.split(x, WIDTH // 32, axis=1))
    while lanes.shape[1] > 1:
        lanes = np.add(*np.split(lanes, 2, axis=1))
    np.testing.assert_array_equal(sums, lanes[:, 0])


if __name__ == "__main__":
    main()
