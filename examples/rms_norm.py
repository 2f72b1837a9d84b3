"""RMS norm of float16 rows, computed in float32. The sizes come in a tiling struct."""

from dataclasses import dataclass

import numpy as np

import npujax.language as pl

TILE_ROWS, WIDTH = 8, 256
Halves = pl.Ptr[pl.DT_FP16]


@dataclass
class Tiling:
    rows: int
    epsilon: float


def buffer(number, shape, dtype):
    kind = pl.TileType(shape=shape, dtype=dtype)
    return pl.make_tile_group(type=kind, addrs=number * 8192, mutex_ids=[number]).current()


@pl.jit
def rms_norm(x_ptr: Halves, gains: pl.Tensor[[1, WIDTH], pl.DT_FP32], out_ptr: Halves, tiling: Tiling):
    x, out = pl.make_tensor(x_ptr, [tiling.rows, WIDTH]), pl.make_tensor(out_ptr, [tiling.rows, WIDTH])
    halves, gain = buffer(0, [TILE_ROWS, WIDTH], pl.DT_FP16), buffer(1, [1, WIDTH], pl.DT_FP32)
    values, squares = buffer(2, [TILE_ROWS, WIDTH], pl.DT_FP32), buffer(3, [TILE_ROWS, WIDTH], pl.DT_FP32)
    spare, scale = buffer(4, [TILE_ROWS, WIDTH], pl.DT_FP32), buffer(5, [TILE_ROWS, 1], pl.DT_FP32)
    with pl.section_vector():
        pl.load(gain, gains, [0, 0])
        for row in pl.range(pl.get_block_idx() * TILE_ROWS, tiling.rows, pl.get_block_num() * TILE_ROWS):
            count = pl.min(TILE_ROWS, tiling.rows - row)
            pl.set_validshape(halves, [count, WIDTH])
            pl.set_validshape(values, [count, WIDTH])
            pl.set_validshape(squares, [count, WIDTH])
            pl.set_validshape(scale, [count, 1])
            pl.load(halves, x, [row, 0])
            pl.cast(values, halves)
            pl.mul(squares, values, values)
            pl.sum(scale, squares, spare, dim=0)
            pl.div(scale, scale, WIDTH)
            pl.add(scale, scale, tiling.epsilon)
            pl.rsqrt(scale, scale)
            pl.expand_mul(values, values, scale, dim=0)
            pl.expand_mul(values, values, gain, dim=1)
            pl.cast(halves, values, mode=pl.RoundMode.CAST_RINT)
            pl.store(out, halves, [row, 0])


def main():
    rng = np.random.default_rng(0)
    x, gains = rng.standard_normal((37, WIDTH)).astype(np.float16), rng.random((1, WIDTH), dtype=np.float32)
    out = np.empty_like(x)
    rms_norm[None, 2](x, gains, out, Tiling(rows=37, epsilon=1e-6))
    exact = x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=1, keepdims=True) + 1e-6) * gains
    np.testing.assert_allclose(out, exact, rtol=2**-10, atol=2**-24)


if __name__ == "__main__":
    main()
