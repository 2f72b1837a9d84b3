"""Kernels for the checker's tests. `if bad:` makes a faulty kernel and its clean twin of one source."""

import numpy as np

import npujax
from tests.simt.build import floats, outer_kernel

BEFORE = """
    S, MTE2, V, MTE3 = pl.PipeType.S, pl.PipeType.MTE2, pl.PipeType.V, pl.PipeType.MTE3
    ROW, system = pl.TileType([1, 16], pl.DT_FP32, pad=pl.TilePad.zero), pl.system

    def flag(source, target):
        system.sync_src(set_pipe=source, wait_pipe=target, event_id=0)
        system.sync_dst(set_pipe=source, wait_pipe=target, event_id=0)

    def guarded(address, ids, kind=ROW):
        return pl.make_tile_group(type=kind, addrs=address, mutex_ids=ids, depth=1).current()

    @pl.vector_function(mode="simt", max_threads=16)
    def copy(target, source):
        target[0, simt.thread_idx().x] = source[0, simt.thread_idx().x] #!
"""
TILES = "a, c, b = pl.make_tile(ROW, addr=0), pl.make_tile(ROW, addr=64), pl.get_block_idx()\n"
ALL_CORES = "system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)"


def twins(kernel, blocks, *arguments):
    """The findings of the faulty twin, at the lines marked `#!`."""
    assert npujax.check(kernel[blocks], *arguments, False) == []
    found = npujax.check(kernel[blocks], *arguments, True)
    assert found and all("#!" in each.source for each in found), "\n".join(map(str, found))
    return found


def outer_twins(body, blocks=1):
    x = floats(2, 16)
    return twins(outer_kernel(TILES + body, BEFORE, x=x, bad=np.bool_(0)), blocks, x)


def kinds(found):
    return [(each.code, each.severity) for each in found]
