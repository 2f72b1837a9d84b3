"""Running sums of each row: a block scans a row in UB, doubling the distance between barriers."""

import numpy as np

import npujax.language as pl

ROWS, WIDTH = 12, 512
Rows = pl.Tensor[[ROWS, WIDTH], pl.DT_INT32]
MTE2, V, MTE3 = pl.PipeType.MTE2, pl.PipeType.V, pl.PipeType.MTE3


@pl.vector_function(mode="simt", max_threads=WIDTH)
def scan(row):
    i = pl.simt.thread_idx().x
    distance = 1
    while distance < WIDTH:
        earlier = row[0, i - distance] if i >= distance else 0
        pl.simt.syncthreads()
        row[0, i] += earlier
        pl.simt.syncthreads()
        distance *= 2


@pl.jit
def prefix_sum(x: Rows, sums: Rows):
    row = pl.make_tile(pl.TileType(shape=[1, WIDTH], dtype=pl.DT_INT32), addr=0)
    with pl.section_vector():
        for r in pl.range(pl.get_block_idx(), ROWS, pl.get_block_num()):
            pl.load(row, x, [r, 0])
            pl.system.sync_src(set_pipe=MTE2, wait_pipe=V, event_id=0)
            pl.system.sync_dst(set_pipe=MTE2, wait_pipe=V, event_id=0)
            scan[WIDTH](row)
            pl.system.sync_src(set_pipe=V, wait_pipe=MTE3, event_id=0)
            pl.system.sync_dst(set_pipe=V, wait_pipe=MTE3, event_id=0)
            pl.store(sums, row, [r, 0])
            pl.system.sync_src(set_pipe=MTE3, wait_pipe=MTE2, event_id=0)
            pl.system.sync_dst(set_pipe=MTE3, wait_pipe=MTE2, event_id=0)


def main():
    x = np.random.default_rng(0).integers(-1000, 1000, (ROWS, WIDTH), dtype=np.int32)
    sums = np.empty_like(x)
    prefix_sum[None, 5](x, sums)
    np.testing.assert_array_equal(sums, x.cumsum(axis=1))


if __name__ == "__main__":
    main()
