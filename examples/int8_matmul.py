"""A quantised linear layer: int8 times int8, plus a bias, and back to int8 with a scale for each column."""

import numpy as np

import npujax.language as pl

M, K, N, TILE_N = 48, 256, 192, 64
Mat = pl.MemorySpace.Mat
OFFSET_BIT, SIGNED_BIT = 37, 46  # of a scale's word, whose low half is a float32


def buffer(shape, dtype, memory, address, mutex_id, layout=None):
    kind = pl.TileType(shape=shape, dtype=dtype, target_memory=memory, layout=layout)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex_id]).current()


@pl.jit
def int8_matmul(
    x: pl.Tensor[[M, K], pl.DT_INT8],
    weights: pl.Tensor[[K, N], pl.DT_INT8],
    bias: pl.Tensor[[1, N], pl.DT_INT32],
    words: pl.Tensor[[1, N], pl.DT_INT64],
    out: pl.Tensor[[M, N], pl.DT_INT8],
):
    x_l1 = buffer([M, K], pl.DT_INT8, Mat, 0x0000, 0)
    weights_l1 = buffer([K, TILE_N], pl.DT_INT8, Mat, 0x4000, 1)
    bias_l1 = buffer([1, TILE_N], pl.DT_INT32, Mat, 0x8000, 2)
    words_l1 = buffer([1, TILE_N], pl.DT_INT64, Mat, 0x9000, 3, pl.ND)
    left = buffer([M, K], pl.DT_INT8, pl.MemorySpace.Left, 0, 4)
    right = buffer([K, TILE_N], pl.DT_INT8, pl.MemorySpace.Right, 0, 5)
    start = buffer([1, TILE_N], pl.DT_INT32, pl.MemorySpace.Bias, 0, 6)
    scales = buffer([1, TILE_N], pl.DT_INT64, pl.MemorySpace.Scaling, 0, 7)
    acc = buffer([M, TILE_N], pl.DT_INT32, pl.MemorySpace.Acc, 0, 8)
    with pl.section_cube():
        pl.load(x_l1, x, [0, 0])
        pl.move(left, x_l1)
        for column in pl.range(pl.get_block_idx() * TILE_N, N, pl.get_block_num() * TILE_N):
            pl.load(weights_l1, weights, [0, column])
            pl.load(bias_l1, bias, [0, column])
            pl.load(words_l1, words, [0, column])
            pl.move(right, weights_l1)
            pl.move(start, bias_l1)
            pl.move(scales, words_l1)
            pl.matmul(acc, left, right, start)
            pl.store(out, acc, [0, column], scale=scales)


def main():
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (M, K), np.int8)
    weights = rng.integers(-128, 128, (K, N), np.int8)
    bias = rng.integers(-10_000, 10_000, (1, N), np.int32)
    # The chip keeps 10 mantissa bits of a factor, as many as a float16 has.
    factors = rng.uniform(2e-4, 1e-3, (1, N)).astype(np.float16).astype(np.float32)
    offsets = rng.integers(-20, 20, (1, N))
    words = factors.view(np.uint32).astype(np.int64) | (offsets & 0x1FF) << OFFSET_BIT | 1 << SIGNED_BIT
    out = np.empty((M, N), np.int8)
    int8_matmul[None, 2](x, weights, bias, words, out)
    sums = (x.astype(np.int32) @ weights + bias).astype(np.float32)
    np.testing.assert_array_equal(out, np.rint(sums * factors + offsets.astype(np.float32)).clip(-128, 127))


if __name__ == "__main__":
    main()
