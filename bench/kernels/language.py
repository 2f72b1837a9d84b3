"""Types and helper functions that the PyPTO kernels share."""

import npujax.language as pl

WARP_SIZE = 32

Floats = pl.Tensor[[pl.STATIC], pl.DT_FP32]
Integers = pl.Tensor[[pl.STATIC], pl.DT_INT32]
FloatRows = pl.Tensor[[pl.STATIC, pl.STATIC], pl.DT_FP32]
HalfRows = pl.Tensor[[pl.STATIC, pl.STATIC], pl.DT_FP16]
IntegerRows = pl.Tensor[[pl.STATIC, pl.STATIC], pl.DT_INT32]

simt_function = pl.vector_function(mode="simt", max_threads=1024)


@pl.vector_function(mode="simt")
def first_item():
    return pl.simt.block_idx().x * pl.simt.block_dim().x + pl.simt.thread_idx().x


@pl.vector_function(mode="simt")
def thread_count():
    return pl.simt.grid_dim().x * pl.simt.block_dim().x


@pl.vector_function(mode="simt")
def chunk_length(count):
    """How many items fall to each block, if each takes a contiguous chunk."""
    return (count + pl.simt.grid_dim().x - 1) // pl.simt.grid_dim().x


def guarded_tile(kind, address, mutex):
    """Place a tile whose uses Auto Mutex orders."""
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex]).current()
