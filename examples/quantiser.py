"""Symmetric int8 quantisation, with a scale for each row that takes its largest magnitude to 127."""

import numpy as np

import npujax.language as pl

ROWS, WIDTH, TILE_ROWS = 32, 64, 8
TILE = pl.TileType(shape=[TILE_ROWS, WIDTH], dtype=pl.DT_FP32)
COLUMN = pl.TileType(shape=[TILE_ROWS, 1], dtype=pl.DT_FP32)


@pl.jit
def quantiser(
    x: pl.Tensor[[ROWS, WIDTH], pl.DT_FP32],
    codes: pl.Tensor[[ROWS, WIDTH], pl.DT_INT8],
    scales: pl.Tensor[[ROWS, 1], pl.DT_FP32],
):
    values, sizes = pl.make_tile(TILE, addr=0), pl.make_tile(TILE, addr=2048)
    spare = pl.make_tile(TILE, addr=4096)
    largest, scale = pl.make_tile(COLUMN, addr=6144), pl.make_tile(COLUMN, addr=6176)
    result = pl.make_tile(pl.TileType(shape=[TILE_ROWS, WIDTH], dtype=pl.DT_INT8), addr=6208)
    with pl.section_vector():
        for n in pl.range(pl.get_block_idx(), ROWS // TILE_ROWS, pl.get_block_num()):
            pl.load_tile(values, x, [n, 0])
            pl.system.bar_all()
            pl.abs(sizes, values)
            pl.maximum(largest, sizes, spare, dim=0)
            pl.expands(scale, 127)
            pl.div(scale, scale, largest)
            pl.quant(result, values, scale)
            pl.system.bar_all()
            pl.store_tile(codes, result, [n, 0])
            pl.store_tile(scales, scale, [n, 0])


def main():
    x = np.random.default_rng(0).standard_normal((ROWS, WIDTH), dtype=np.float32)
    codes, scales = np.empty(x.shape, np.int8), np.empty((ROWS, 1), np.float32)
    quantiser[None, 2](x, codes, scales)
    np.testing.assert_array_equal(scales, 127 / np.abs(x).max(axis=1, keepdims=True))
    np.testing.assert_array_equal(codes, np.rint(x * scales))


if __name__ == "__main__":
    main()
