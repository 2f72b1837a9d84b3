"""A tile operation squares a signal, then threads look the squares up: with flags, and with Auto Mutex."""

import numpy as np

import npujax.language as pl

LENGTH, TILE_LENGTH, LEVELS = 1500, 128, 16
Signal, Table = pl.Tensor[[LENGTH], pl.DT_FP32], pl.Tensor[[LEVELS], pl.DT_FP32]
TILE = pl.TileType(shape=[1, TILE_LENGTH], dtype=pl.DT_FP32, valid_shape=[-1, -1])
MTE2, V, MTE3 = pl.PipeType.MTE2, pl.PipeType.V, pl.PipeType.MTE3


@pl.vector_function(mode="simt", max_threads=TILE_LENGTH)
def look_up(tile, table):
    i = pl.simt.thread_idx().x
    if i < tile.valid_shape[1]:
        tile[0, i] = table[pl.simt.min(pl.simt.cast(tile[0, i], pl.DT_INT32), LEVELS - 1)]


@pl.jit
def with_flags(x: Signal, table: Table, out: Signal):
    tile = pl.make_tile(TILE, addr=0)
    with pl.section_vector():
        for start in pl.range(pl.get_block_idx() * TILE_LENGTH, LENGTH, pl.get_block_num() * TILE_LENGTH):
            pl.set_validshape(tile, [1, pl.min(TILE_LENGTH, LENGTH - start)])
            pl.load(tile, x, [start])
            pl.system.sync_src(set_pipe=MTE2, wait_pipe=V, event_id=0)
            pl.system.sync_dst(set_pipe=MTE2, wait_pipe=V, event_id=0)
            pl.mul(tile, tile, tile)
            look_up[TILE_LENGTH](tile, table)  # both run on V, so nothing is needed in between
            pl.system.sync_src(set_pipe=V, wait_pipe=MTE3, event_id=0)
            pl.system.sync_dst(set_pipe=V, wait_pipe=MTE3, event_id=0)
            pl.store(out, tile, [start])
            pl.system.sync_src(set_pipe=MTE3, wait_pipe=MTE2, event_id=0)
            pl.system.sync_dst(set_pipe=MTE3, wait_pipe=MTE2, event_id=0)


@pl.jit
def with_auto_mutex(x: Signal, table: Table, out: Signal):
    tiles = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        for start in pl.range(pl.get_block_idx() * TILE_LENGTH, LENGTH, pl.get_block_num() * TILE_LENGTH):
            tile = tiles.next()
            pl.set_validshape(tile, [1, pl.min(TILE_LENGTH, LENGTH - start)])
            pl.load(tile, x, [start])
            pl.mul(tile, tile, tile)
            look_up[TILE_LENGTH](tile, table)
            pl.store(out, tile, [start])


def main():
    rng = np.random.default_rng(0)
    x, table = 2 * rng.standard_normal(LENGTH, dtype=np.float32), rng.random(LEVELS, dtype=np.float32)
    for kernel in (with_flags, with_auto_mutex):
        out = np.empty_like(x)
        kernel[None, 3](x, table, out)
        np.testing.assert_array_equal(out, table[np.minimum((x * x).astype(int), LEVELS - 1)])


if __name__ == "__main__":
    main()
