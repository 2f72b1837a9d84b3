"""Loads and stores: the tail of a row, new strides, cache hints, and valid shapes of 0."""

import numpy as np
import pytest

import npujax
from npujax.simt.dense import nodes
from tests.simt.build import TILE, dt, floats, ints, outer_kernel, refusal, run_on_tiles
from tests.support import BF16, assert_same_bits, is_float, ordinary


def loaded_over(before, rows, pad):
    """A tile that held `before`, after these rows were loaded into its corner."""
    dtype, (height, width) = rows.dtype, rows.shape
    least, greatest = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    result = before.copy()
    end = width + -width % (32 // dtype.itemsize)
    result[:height, :end] = {"null": rows[:, :1], "zero": 0, "max": greatest, "min": least}[pad]
    result[:height, :width] = rows
    return result


@pytest.mark.parametrize(
    ("dtype", "pad", "layout"),
    [
        (np.float32, "null", "ND"),
        (np.float16, "min", "ND"),
        (BF16, "null", "DN"),
        (np.int8, "max", "DN"),
        (np.uint64, "zero", "ND"),
    ],
)
def test_a_load_fills_the_last_block_of_each_row(dtype, pad, layout, engine):
    body = f"""
        a = tile(0, {dt(dtype)}, [32, 32], layout=pl.{layout}, pad=pl.TilePad.{pad})
        pl.expands(a, 9); pl.set_validshape(a, [1 + 5 * b, 21 - 5 * b]); pl.load(a, x, [0, 0])
        pl.set_validshape(a, [32, 32]); pl.store(out, a, [b, 0, 0])
    """
    x = ordinary(np.random.default_rng(0), (21, 21), dtype)
    got = run_on_tiles(body, 5, x=x, out=np.zeros((5, 32, 32), dtype))["out"]
    for block, actual in enumerate(got):
        rows, nines = x[: 1 + 5 * block, : 21 - 5 * block], np.full((32, 32), 9, dtype)
        expected = loaded_over(nines, rows, pad) if layout == "ND" else loaded_over(nines, rows.T, pad).T
        assert_same_bits(actual, expected)


def test_the_tail_leaves_a_sub_view_and_follows_a_size_from_memory(engine):
    body = """
        a, c, d = tile(0, F32, [2, 24]), tile(1, F32, [1, 16]), tile(2, F32, [2, 16], pad=1)
        pl.expands(a, 9); pl.load(a[:, 8:11], x, [0, 0]); pl.store(out, a, [0, 0])
        pl.expands(c[:, 3:11], 9); pl.load(c[:, :3], x, [1, 0])
        e = tile(3, F32, [1, 8]); pl.move(e, c[:, 3:11]); pl.store(out, e, [2, 0])
        pl.expands(d, 9); pl.set_validshape(d, [2, n[0]]); pl.load(d, x, [0, 0])
        pl.set_validshape(d, [2, 16]); pl.store(out, d, [3, 0])
    """
    got = run_on_tiles(body, x=np.float32([[1, 2, 3], [4, 5, 6]]), n=np.int32([2]), out=floats(5, 24))["out"]
    assert got[0].tolist() == [9] * 8 + [1, 2, 3] + [1] * 5 + [9] * 8
    assert got[1].tolist() == [9] * 8 + [4, 5, 6] + [4] * 5 + [9] * 8
    assert got[2, :8].tolist() == [4] * 5 + [9] * 3
    assert got[3:, :16].tolist() == [[1, 2] + [0] * 6 + [9] * 8, [4, 5] + [0] * 6 + [9] * 8]


def findings(body, blocks=1, **arrays):
    kernel = outer_kernel(f"b = pl.get_block_idx()\n{body}", TILE, **arrays)
    return npujax.check(kernel[blocks], *arrays.values())


@pytest.mark.parametrize(("pad", "columns", "spans"), [(None, 3, []), (None, 16, [(12, 32)]), (1, 16, [])])
def test_only_a_padded_tail_counts_as_defined(pad, columns, spans):
    body = f"""a = tile(0, F32, [1, 16], pad={pad})
pl.expands(a, 0); pl.system.bar_all(); pl.set_validshape(a, [1, 3]); pl.load(a, x, [0]); pl.system.bar_all()
pl.set_validshape(a, [1, {columns}]); pl.store(x, a, [0])"""
    found = findings(body, x=floats(16))
    assert [(each.code, each.byte_range) for each in found] == [("uninitialized", span) for span in spans]


@pytest.mark.parametrize(("column", "codes"), [(7, ["missing-sync"]), (8, [])])
def test_the_tail_of_a_load_can_race(column, codes):
    body = f"a = tile(0, F32, [1, 16], [1, 3]); pl.load(a, x, [0]); a[0, {column}] = 1"
    assert [each.code for each in findings(body, x=floats(16))] == codes


def test_a_scatter_defines_the_whole_tile():
    body = """a, at, o = tile(0, F32, [1, 8]), tile(1, I32, [1, 8]), tile(2, F32, [1, 16])
pl.expands(a, 1); pl.fill_index(at, 0); pl.scatter(o, a, at); pl.system.bar_all(); pl.store(x, o, [0])"""
    assert findings(body, x=floats(16)) == []


def test_offsets_count_in_the_declared_strides(engine):
    body = """
        a = tile(0, F32, [2, 8])
        pl.set_stride(x, [24, 1]); pl.set_stride(out, [n, 1])
        pl.load(a, x, [11 + b, 0]); pl.store(out, a, [b, 0])
        pl.load_tile(a, x, [1 + b, 0]); pl.store_tile(out, a, [2 + 2 * b, 0])
        pl.set_stride(x, [0, 1]); pl.load(a, x, [15, 0]); pl.store(out, a, [12 + b, 0])
    """
    x = np.repeat(np.arange(16, dtype=np.float32)[:, None], 8, axis=1)
    got = run_on_tiles(body, 2, x=x, n=np.int32(16), out=floats(16, 8))
    assert got["out"][:, 7].tolist() == [11, 12, 14, 15, 2, 0, 5, 0, 4, 0, 7, 0, 15, 15, 15, 15]


def test_cache_hints_and_an_empty_list_of_mutex_ids_change_nothing():
    body = """
        a = pl.make_tile_group(type=pl.TileType([1, 8], F32), addrs=0, mutex_ids=[], depth=2).next()
        pl.load_tile(a, x, [0], l2_cache_mode=pl.TLoadL2Hint.NotAllocDrop)
        pl.store_tile(out, a, [0], l2_cache_mode=pl.TStoreL2Hint.NormalPersistent)
    """
    x = np.arange(8, dtype=np.float32)
    assert_same_bits(run_on_tiles(body, x=x, out=floats(8))["out"], x)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("pl.load(a, x, [0, 0], l2_cache_mode=1)", "type"),
        ("pl.load(a, x, [0, 0], l2_cache_mode=pl.TStoreL2Hint.NotAllocClean)", "type"),
        ("pl.store(x, a, [0, 0], l2_cache_mode=pl.TLoadL2Hint.NotAllocClean)", "type"),
        ("pl.load(a, x, [0, 0], order=[1, 0])", "shape"),
        ("pl.load_tile(a, x, [0, 0], order=[1, 0])", "shape"),
        ("tile(1, F32, [8, 8], pad=4)", "type"),
        ("pl.make_tile_group(type=pl.TileType([1, 8], F32), addrs=0, mutex_ids=[])", "type"),
        ("pl.set_validshape(a, [b - 1, 8])", "out-of-bounds"),
    ],
)
def test_refusals(call, code):
    assert refusal(run_on_tiles, f"a = tile(0, F32, [8, 8]); {call}", x=floats(8, 8)).code == code


# Their sources are unset, so the checker would report any read, and their results hold 9s that must stay.
IDLE_CALLS = """
pl.load(o, x, [1000, 1000]); pl.system.bar_all(); pl.store(x, o, [1000, 1000]); pl.system.bar_all()
pl.store_tile(x, o, [1000, 1000], atomic=pl.AtomicType.AtomicAdd); pl.system.bar_all()
pl.add(o, a, a); pl.expands(o, 1); pl.move(o, a); pl.move(o, a, [99, 99]); pl.transpose(o, a)
pl.partadd(o, a, a)
pl.expand_sub(o, a, unset_column); pl.expand_mul(o, a, a[:1, :], dim=1); pl.fillpad(o, a)
pl.sum(column, a, a, dim=0); pl.maximum(row, a, a, dim=1); pl.argmax(words, a, a, dim=1)
pl.gt(mask, a, 0); pl.select(o, mask, a, a, a); pl.div(at, at, at); pl.xor(at, at, at, words)
pl.gather(o, a, at); pl.gatherb(o, a, at); pl.scatter(row, a, at); pl.gathermask(row, a, pattern_mode=1)
pl.gather(words, a, bits, at, a, cmp_mode=0); pl.histogram(counts, bits, mask, is_msb=True)
pl.sort32(records, a, bits, row); pl.fill_index(at, 0); pl.exp(row[: 0 * b, :], a)
"""
IDLE = """T, none = pl.DT_UINT32, {valid}
o, column, row = tile(0, F32, [32, 32], pad=1), tile(1, F32, [32, 1]), tile(2, F32, [32, 32])
words, counts = tile(3, I32, [32, 32]), tile(8, T, [32, 256])
records = pl.make_tile(pl.TileType([32, 64], F32), addr=8192)
a, at, bits = tile(4, F32, [32, 32], none), tile(5, I32, [32, 32], none), tile(6, T, [32, 32], none)
mask, unset_column = tile(7, pl.DT_UINT8, [32, 32], none), pl.make_tile(pl.TileType([32, 1], F32), addr=4096)
pl.expands(o, 9); pl.expands(column, 9); pl.expands(row, 9); pl.expands(words, 9); pl.expands(counts, 9)
pl.expands(records, 9); pl.system.bar_all(); pl.set_validshape(o, none)
{calls}
pl.system.bar_all(); pl.set_validshape(o, [32, 32])
pl.store(out, o, [b, 0, 0, 0]); pl.store(sums, column, [0, b]); pl.store(out, row, [b, 1, 0, 0])
pl.store(out, records[:, :32], [b, 2, 0, 0])
pl.store(numbers, words, [b, 0, 0, 0]); pl.store(numbers, counts[:, :32], [b, 1, 0, 0])"""


@pytest.mark.parametrize("valid", ["[0, 32]", "[32, 0]", "[32 * b, 32 - 32 * b]"])
@pytest.mark.sampled(1)
def test_nothing_happens_on_a_valid_shape_of_0(valid):
    body = IDLE.format(valid=valid, calls=IDLE_CALLS)
    arrays = {
        "x": floats(32, 32),
        "out": floats(2, 3, 32, 32),
        "sums": floats(32, 2),
        "numbers": ints(2, 2, 32, 32),
    }
    got = run_on_tiles(body, 2, **arrays)
    assert not got["x"].any() and all((got[name] == 9).all() for name in ("out", "sums", "numbers"))
    assert findings(body, 2, **arrays) == []


@pytest.mark.parametrize("blocks", [2, 5])
def test_blocks_with_no_rows_left_keep_a_dense_program_out_of_ub(blocks, programs):
    body = """
        rows = pl.max(0, pl.min(8, 11 - 8 * b))
        a, column = tile(0, F32, [8, 16], [rows, 13]), tile(1, F32, [8, 1], [rows, 1])
        pl.load(a, x, [8 * b, 0]); pl.maximum(column, a, a, dim=0); pl.expand_sub(a, a, column)
        pl.store(out, a, [8 * b, 0])
        none = tile(2, F32, [8, 16], [0, 16])
        pl.load(none, x, [99, 0]); pl.exp(none, none); pl.store(out, none, [99, 0])
    """
    x = ordinary(np.random.default_rng(0), (11, 13), np.float32)
    assert_same_bits(run_on_tiles(body, blocks, x=x, out=floats(11, 13))["out"], x - x.max(1, keepdims=True))
    assert not any(buffer.is_on_chip for buffer in nodes.written(programs[0].body))
    assert not any(isinstance(node, nodes.Assert) for node in nodes.walk(programs[0].body))


def test_an_idle_block_may_make_an_empty_view_past_the_end(engine):
    body = """
        rows = pl.max(0, pl.min(2, 3 - 2 * b))
        a = tile(0, F32, [2, 8], [rows, 8])
        pl.load(a, pl.make_tensor(pl.addptr(x, 16 * b), [rows, 8]), [0, 0])
        pl.store(pl.make_tensor(pl.addptr(out, 16 * b), [rows, 8]), a, [0, 0])
    """
    x = np.arange(24, dtype=np.float32)
    assert_same_bits(run_on_tiles(body, 4, x=x, out=floats(24))["out"], x)


@pytest.mark.parametrize("offsets", ["[2, 0, 0]", "[0, -1, 0]"])
def test_a_constant_offset_outside_the_tensor_faults_only_if_something_is_valid(offsets):
    body = f"pl.load(tile(0, F32, [2, 8], [rows, 8]), x, {offsets})"
    assert findings(body, 1, x=floats(2, 2, 8), rows=np.int64(0)) == []
    assert len(findings(body, 1, x=floats(2, 2, 8), rows=np.int64(1))) == 1


def test_sizes_of_0_that_come_from_memory(engine):
    body = """
        a, total = tile(0, F32, [8, 16], [n[b, 0], n[b, 1]]), tile(1, F32, [8, 1])
        pl.expands(total, 9); pl.load(a, x, [n[b, 2], 0]); pl.sum(total, a, a); pl.store(out, total, [0, b])
    """
    n = np.int32([[0, 5, 2**31 - 1], [8, 0, 99], [2, 3, 1]])
    got = run_on_tiles(body, 3, x=np.ones((8, 16), np.float32), n=n, out=floats(8, 3))["out"]
    assert got.T.tolist() == [[9] * 8, [9] * 8, [3, 3] + [9] * 6]
