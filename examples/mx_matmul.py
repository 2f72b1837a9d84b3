"""An MXFP8 matmul: each run of 32 elements along K has a power of two as its scale."""

import ml_dtypes
import numpy as np

import npujax.language as pl

M, K, N, TILE_M, TILE_K = 64, 384, 64, 32, 128
RUN = 32
FP8, E8M0 = pl.DT_FP8E4M3FN, pl.DT_FP8E8M0
Space = pl.MemorySpace


def buffers(shape, dtype, memory, addresses, first_id, layout=None):
    kind = pl.TileType(shape=shape, dtype=dtype, target_memory=memory, layout=layout)
    return pl.make_tile_group(type=kind, addrs=addresses, mutex_ids=[first_id, first_id + 1])


def fetch(in_l0, in_l1, tensor, offsets):
    """Bring a tile from a tensor to the next slot of a group in L0, by way of L1."""
    staged = in_l1.next()
    pl.load(staged, tensor, offsets, order=[0, 1])
    tile = in_l0.next()
    pl.move(tile, staged)
    return tile


@pl.jit
def mx_matmul(
    a: pl.Tensor[[M, K], FP8],
    b: pl.Tensor[[K, N], FP8],
    a_scales: pl.Tensor[[M, K // (2 * RUN), 2], E8M0],
    b_scales: pl.Tensor[[K // (2 * RUN), N, 2], E8M0],
    out: pl.Tensor[[M, N], pl.DT_FP32],
):
    a_l1 = buffers([TILE_M, TILE_K], FP8, Space.Mat, 0x0000, 0)
    b_l1 = buffers([TILE_K, N], FP8, Space.Mat, 0x4000, 2)
    a_scales_l1 = buffers([TILE_M, TILE_K // RUN], E8M0, Space.Mat, 0x8000, 4, pl.ZZ)
    b_scales_l1 = buffers([TILE_K // RUN, N], E8M0, Space.Mat, 0x9000, 6, pl.NN)
    left = buffers([TILE_M, TILE_K], FP8, Space.Left, [0, 0x8000], 8)
    right = buffers([TILE_K, N], FP8, Space.Right, [0, 0x8000], 10)
    # The chip looks for an operand's scales at its address >> 4.
    left_scales = buffers([TILE_M, TILE_K // RUN], E8M0, Space.ScaleLeft, [0, 0x800], 12)
    right_scales = buffers([TILE_K // RUN, N], E8M0, Space.ScaleRight, [0, 0x800], 14)
    sums = buffers([TILE_M, N], pl.DT_FP32, Space.Acc, 0, 16)
    with pl.section_cube():
        for row in pl.range(pl.get_block_idx() * TILE_M, M, pl.get_block_num() * TILE_M):
            acc = sums.next()
            for k in pl.range(0, K, TILE_K):
                x = fetch(left, a_l1, a, [row, k])
                y = fetch(right, b_l1, b, [k, 0])
                x_scales = fetch(left_scales, a_scales_l1, a_scales, [row, k // (2 * RUN), 0])
                y_scales = fetch(right_scales, b_scales_l1, b_scales, [k // (2 * RUN), 0, 0])
                if k:
                    pl.matmul_mx_acc(acc, acc, x, y, x_scales, y_scales)
                else:
                    pl.matmul_mx(acc, x, y, x_scales, y_scales)
            pl.store(out, acc, [row, 0])


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((M, K)).astype(ml_dtypes.float8_e4m3fn)
    b = rng.standard_normal((K, N)).astype(ml_dtypes.float8_e4m3fn)
    a_codes = rng.integers(124, 131, (M, K // RUN), np.uint8)  # the scale is 2^(code - 127)
    b_codes = rng.integers(124, 131, (K // RUN, N), np.uint8)
    # In a tensor, the scales of two neighbouring runs lie side by side.
    b_pairs = np.ascontiguousarray(b_codes.reshape(-1, 2, N).transpose(0, 2, 1))
    out = np.empty((M, N), np.float32)
    mx_matmul[None, 2](a, b, a_codes.reshape(M, -1, 2), b_pairs, out)
    scaled_a = a.astype(np.float64) * np.exp2(a_codes - 127.0).repeat(RUN, 1)
    scaled_b = b.astype(np.float64) * np.exp2(b_codes - 127.0).repeat(RUN, 0)
    np.testing.assert_allclose(out, scaled_a @ scaled_b, rtol=1e-5, atol=1e-3)


if __name__ == "__main__":
    main()
