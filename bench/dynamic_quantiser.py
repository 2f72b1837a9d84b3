"""The kernel of `bench.sweeps`: int8 codes with a scale for each row, for a matrix of any shape."""

import npujax.language as pl

ROWS = 8
COLUMNS = 128
VALUES = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, valid_shape=[-1, -1])
CODES = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_INT8, valid_shape=[-1, -1])
COLUMN = pl.TileType(shape=[ROWS, 1], dtype=pl.DT_FP32, valid_shape=[-1, -1])


@pl.jit
def quantiser(
    x: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
    codes: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_INT8],
    scales: pl.Tensor[[pl.DYNAMIC, 1], pl.DT_FP32],
):
    values = pl.make_tile(VALUES, addr=0)
    sizes = pl.make_tile(VALUES, addr=4096)
    spare = pl.make_tile(VALUES, addr=8192)
    result = pl.make_tile(CODES, addr=12288)
    largest = pl.make_tile(COLUMN, addr=13312)
    scale = pl.make_tile(COLUMN, addr=13344)
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * ROWS, x.shape[0], pl.get_block_num() * ROWS):
            rows = pl.min(ROWS, x.shape[0] - row)
            pl.set_validshape(largest, [rows, 1])
            pl.set_validshape(scale, [rows, 1])
            pl.expands(largest, 1e-12)
            for column in pl.range(0, x.shape[1], COLUMNS):
                valid = [rows, pl.min(COLUMNS, x.shape[1] - column)]
                pl.set_validshape(values, valid)
                pl.set_validshape(sizes, valid)
                pl.load(values, x, [row, column])
                pl.system.bar_all()
                pl.abs(sizes, values)
                pl.maximum(scale, sizes, spare, dim=0)
                pl.maximum(largest, largest, scale)
                pl.system.bar_all()
            pl.expands(scale, 127)
            pl.div(scale, scale, largest)
            for column in pl.range(0, x.shape[1], COLUMNS):
                valid = [rows, pl.min(COLUMNS, x.shape[1] - column)]
                pl.set_validshape(values, valid)
                pl.set_validshape(result, valid)
                pl.load(values, x, [row, column])
                pl.system.bar_all()
                pl.quant(result, values, scale)
                pl.system.bar_all()
                pl.store(codes, result, [row, column])
            pl.store(scales, scale, [row, 0])
            pl.system.bar_all()
