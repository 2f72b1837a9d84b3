"""The outer kernel: tiles in each block's UB, transfers, valid shapes and views."""

import numpy as np
import pytest

from tests.simt.build import cell, floats, ints, outer_kernel, refusal
from tests.support import assert_same_bits, ordinary

RAGGED = """
    kind = pl.TileType([2, 16], pl.DT_FP32, target_memory=pl.MemorySpace.Vec, valid_shape=[-1, -1])
    group = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1])
    for column in pl.range(0, 40, 16):
        tile, row = group.next(), pl.get_block_idx() * 2
        pl.set_validshape(tile, [pl.min(2, 5 - row), pl.min(16, {} - column)])
        pl.load(tile, x, [1, row, column])
        pl.muls(tile, tile, 0.1)
        mark[16, 2](group.current())
        pl.add(tile, tile, 3)
        pl.store(out, tile, [row, column])
"""
MARK = """
    @pl.vector_function(mode="simt", max_threads=32)
    def mark(tile):
        at = simt.thread_idx()
        if at.y == tile.valid_shape[0] - 1 and at.x == tile.valid_shape[1] - 1:
            tile[at.y, at.x] = 0
"""


def test_ragged_tiles_pass_through_simd_and_simt_code():
    x, out = ordinary(np.random.default_rng(0), (2, 5, 40), np.float32), floats(6, 41)
    outer_kernel(RAGGED.format(40), MARK, x=x, out=out)[3](x, out)
    expected = x[1] * np.float32(0.1) + 3
    expected[np.ix_([1, 3, 4], [15, 31, 39])] = 3
    assert_same_bits(out, np.pad(expected, (0, 1)))


def test_a_transfer_is_never_clipped():
    x, out = floats(2, 5, 40), floats(6, 41)
    found = refusal(outer_kernel(RAGGED.format(41), MARK, x=x, out=out)[3], x, out)
    assert (found.code, found.block, found.index) == ("out-of-bounds", 0, (1, 0, 32))
    assert "pl.load" in found.source


def test_each_slot_of_a_group_has_its_own_bytes_and_valid_shape():
    body = """
        group = pl.make_tile_group(type=pl.TileType([1, 8], pl.DT_INT32), addrs=[64, 0, 128], depth=3)
        for k in pl.range(4):
            tile = group.next()
            tile[0, 0] = k
            pl.set_validshape(tile, [1, k + 1])
        for k in pl.range(3):
            out[k] = group[k][0, 0] * 10 + group[k].valid_shape[1]
        out[3] = group.previous()[0, 0]
    """
    out = ints(4)
    outer_kernel(body, out=out)(out)
    assert out.tolist() == [34, 12, 23, 2]


@pytest.mark.parametrize("size", [64, 66])
def test_overlapping_tiles_share_bytes_within_a_block_only(size):
    body = f"""
        words = pl.make_tile(pl.TileType([1, 16], pl.DT_FP32), addr=0, size={size})
        halves = pl.make_tile(pl.TileType([1, 16], pl.DT_UINT16), addr=32)
        pl.load(words, x, [pl.get_block_idx(), 0])
        pl.store(out, halves, [pl.get_block_idx(), 0])
    """
    x, out = ordinary(np.random.default_rng(0), (3, 16), np.float32), np.zeros((3, 16), np.uint16)
    outer_kernel(body, x=x, out=out)[3](x, out, check=False)
    assert_same_bits(out, x.view(np.uint16)[:, 16:])


def test_ub_that_nothing_wrote_shows_as_nan():
    out = floats(8)
    outer_kernel("pl.store(out, pl.make_tile(pl.TileType([1, 8], pl.DT_FP32), addr=0), [0])", out=out)(
        out, check=False
    )
    assert np.isnan(out).all()


def test_a_pointer_becomes_a_tensor_of_any_shape_and_type():
    kernel = cell("""
        @pl.vector_function(mode="simt", max_threads=6)
        def transpose(source, target):
            at = simt.thread_idx()
            target[at.x, at.y] = source[at.y, at.x]

        @pl.jit
        def kernel(x: pl.Ptr[pl.DT_UINT8], out: pl.Tensor[[7], pl.DT_INT32]):
            with pl.section_vector():
                source = pl.make_tensor(x, [2, 3], [3, 1], dtype=pl.DT_INT32)
                transpose[3, 2](source, pl.make_tensor(out, [3, 2]))
    """)["kernel"]
    x, out = np.arange(6, dtype=np.float32), ints(7)
    kernel(x, out)
    assert_same_bits(out[:6].view(np.float32), x.reshape(2, 3).T.ravel())
