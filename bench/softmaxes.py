"""One softmax of long rows in two forms, for `bench.cube`: with tile operations, and in registers."""

import npujax.language as pl
from bench.examples import example

WIDTH = 1000
TILE_ROWS = 8
TILE = pl.TileType(shape=[TILE_ROWS, 1024], dtype=pl.DT_FP32, valid_shape=[-1, -1])
COLUMN = pl.TileType(shape=[TILE_ROWS, 1], dtype=pl.DT_FP32, layout=pl.DN)
Rows = pl.Tensor[[pl.DYNAMIC, WIDTH], pl.DT_FP32]

softmax_of_rows = example("vf_softmax")["softmax_of_rows"]


@pl.jit
def in_tiles(x: Rows, out: Rows):
    tiles = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    spare = pl.make_tile(TILE, addr=0x10000)
    column = pl.make_tile(COLUMN, addr=0x20000)
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * TILE_ROWS, x.shape[0], pl.get_block_num() * TILE_ROWS):
            tile = tiles.next()
            pl.set_validshape(tile, [pl.min(TILE_ROWS, x.shape[0] - row), WIDTH])
            pl.load(tile, x, [row, 0])
            pl.maximum(column, tile, spare, dim=0)
            pl.expand_sub(tile, tile, column)
            pl.exp(tile, tile)
            pl.sum(column, tile, spare, dim=0)
            pl.expand_div(tile, tile, column)
            pl.store(out, tile, [row, 0])


@pl.jit
def in_registers(x: Rows, out: Rows):
    sources = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    targets = pl.make_tile_group(type=TILE, addrs=0x10000, mutex_ids=[2, 3])
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * TILE_ROWS, x.shape[0], pl.get_block_num() * TILE_ROWS):
            source = sources.next()
            target = targets.next()
            rows = pl.min(TILE_ROWS, x.shape[0] - row)
            pl.set_validshape(source, [rows, WIDTH])
            pl.set_validshape(target, [rows, WIDTH])
            pl.load(source, x, [row, 0])
            softmax_of_rows(source, target, rows, WIDTH)
            pl.store(out, target, [row, 0])
