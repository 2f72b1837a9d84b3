"""Pitches and unset elements in the Cube's memories. Each kernel takes its valid shapes at run time."""

import functools

import numpy as np
import pytest

import npujax
from tests.memory.twins import kinds
from tests.simt.build import cell, floats

PRELUDE = """
F16, F32, Space = pl.DT_FP16, pl.DT_FP32, pl.MemorySpace
Half = pl.Tensor[[64, 64], F16]
Single = pl.Tensor[[64, 64], F32]
Sizes = pl.Tensor[[8, 2], pl.DT_INT32]

def tile(space, address, mutex, shape=(64, 64), dtype=F16, layout=None, compact=0):
    kind = pl.TileType(shape, dtype, target_memory=space, layout=layout, compact=compact)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex]).current()

def narrow(given, sizes, row):
    pl.set_validshape(given, [sizes[row, 0], sizes[row, 1]])
"""
PRODUCT = """
@pl.jit(auto_mutex=True)
def kernel(a: Half, b: Half, out: Single, sizes: Sizes):
    a_l1 = tile(Space.Mat, 0, 0)
    b_l1 = tile(Space.Mat, 8192, 1)
    left = tile(Space.Left, 0, 2, compact=COMPACT[0])
    right = tile(Space.Right, 0, 3, compact=COMPACT[1])
    acc = tile(Space.Acc, 0, 4, dtype=F32, compact=COMPACT[2])
    with pl.section_cube():
        narrow(a_l1, sizes, 0)
        narrow(b_l1, sizes, 1)
        pl.load(a_l1, a, [0, 0])
        pl.load(b_l1, b, [0, 0])
        pl.set_validshape(a_l1, [64, 64])
        pl.set_validshape(b_l1, [64, 64])
        narrow(left, sizes, 2)
        narrow(right, sizes, 3)
        narrow(acc, sizes, 4)
        pl.move(left, a_l1)
        pl.move(right, b_l1)
        if sizes[6, 0] == 1:
            pl.matmul_acc(acc, acc, left, right)
        else:
            pl.matmul(acc, left, right)
        narrow(acc, sizes, 5)
        pl.store(out, acc, [0, 0])
"""
ONES = np.ones((64, 64), np.float16)
FULL = (64, 64)
PLAIN = (0, 0, 0)
COMPACT = (1, 1, 1)


def kernel_of(text, **names):
    return cell(PRELUDE + text, **names)["kernel"]


def findings(kernel, *sizes):
    """The findings, less those about an output that is written only in part, and about aliases."""
    table = np.zeros((8, 2), np.int32)
    table[: len(sizes)] = sizes
    found = npujax.check(kernel[None, 1], ONES, ONES, floats(64, 64), table)
    return [each for each in found if each.code not in ("unwritten-output", "tile-overlap")]


@functools.cache
def product_kernel(compact):
    return kernel_of(PRODUCT, COMPACT=compact)


def product(compact, m=64, k=64, n=64, a=FULL, b=FULL, stored=None, accumulates=0):
    shapes = (a, b, (m, k), (k, n), (m, n), stored or (m, n), (accumulates, 0))
    return findings(product_kernel(compact), *shapes)


def line_of(text, statement):
    (number,) = (n for n, line in enumerate((PRELUDE + text).splitlines(), start=1) if statement in line)
    return number


def test_a_short_left_operand_needs_compact():
    (found,) = product(PLAIN, m=24, stored=(24, 16))
    assert (found.code, found.severity) == ("layout", "error")
    assert found.message == (
        f"pl.matmul at line {line_of(PRODUCT, 'pl.matmul(')} reads left with a pitch of 32 rows, but pl.move "
        f"at line {line_of(PRODUCT, 'move(left')} wrote left with a pitch of 64 rows, "
        "so the values are misplaced"
    )
    assert "give left compact=1" in found.help
    assert product(COMPACT, m=24) == []


def test_a_narrow_right_operand_needs_compact():
    (found,) = product(PLAIN, n=40)
    assert "a pitch of 48 columns" in found.message
    assert "give right compact=1" in found.help
    assert product(COMPACT, n=40) == []


def test_a_short_accumulator_needs_compact():
    (found,) = product(PLAIN, m=8, k=16)
    assert "pl.store" in found.source
    assert "reads acc with a pitch of 64 rows" in found.message
    assert "give acc compact=1" in found.help


def test_a_compact_accumulator_keeps_its_valid_rows():
    (found,) = product(COMPACT, stored=(20, 64))
    assert found.code == "layout"
    assert f"the one that it had at line {line_of(PRODUCT, 'pl.matmul(')}" in found.help


@pytest.mark.parametrize(
    "case",
    [{"stored": (20, 40)}, {"k": 24}, {"m": 50, "n": 49}, {"m": 8, "k": 16, "n": 16}],
    ids=["narrowed after a full product", "a short K", "tails within a fractal", "single strips"],
)
def test_pitches_that_agree(case):
    assert product(PLAIN, **case) == []


def test_a_launch_stops_at_a_wrong_pitch():
    sizes = np.array([FULL, FULL, (24, 64), FULL, (24, 64), (24, 64), FULL, FULL], np.int32)
    with pytest.raises(npujax.Error, match="compact=1"):
        kernel_of(PRODUCT, COMPACT=PLAIN)[None, 1](ONES, ONES, floats(64, 64), sizes)


@pytest.mark.parametrize(
    ("loaded", "kept", "first", "entry"),
    [
        ({"a": (20, 64)}, (20, 64), (20, 0), "move(left"),
        ({"b": (64, 35)}, (64, 35), (0, 35), "move(right"),
    ],
)
def test_unset_rows_and_columns_matter_only_if_they_are_stored(loaded, kept, first, entry):
    assert product(PLAIN, **loaded, stored=kept) == []
    (found,) = product(PLAIN, **loaded)
    assert (found.code, found.severity, found.index) == ("uninitialized", "warning", first)
    assert "pl.store" in found.source
    assert f"pl.move at line {line_of(PRODUCT, entry)} read" in found.message


def test_unset_elements_along_k_spoil_everything():
    (found,) = product(PLAIN, a=(64, 63), stored=(1, 1))
    assert "elements of a_l1 that nothing has written" in found.message
    assert product(PLAIN, a=(64, 63), k=63) == []


def test_a_sum_must_begin_with_matmul():
    (found,) = product(PLAIN, accumulates=1)
    assert (found.code, found.severity) == ("uninitialized", "warning")
    assert "pl.matmul_acc adds to acc[0, 0]" in found.message


def moved(matrix, written_pitch, read_pitch, shape):
    """Write an NZ matrix with one pitch, and read it with another. Elements are set, unset or wrong."""

    def address(row, column, pitch):
        return (column // 16 * pitch + row) * 16 + column % 16

    memory = {address(*place, written_pitch): (place, matrix[place]) for place in np.ndindex(matrix.shape)}
    result = np.empty(shape, object)
    for place in np.ndindex(shape):
        source, state = memory.get(address(*place, read_pitch), (None, "unset"))
        if place[1] >= 16 and written_pitch != read_pitch and matrix.shape[1] > 16:
            state = "wrong"
        assert source == place or state != "set"
        result[place] = state
    return result


def modelled(compact, m, k, n, a, b, stored):
    """The code that the stored elements call for. A ZN tile is taken as the NZ of its transpose."""

    def pitch(rows, is_compact=True):
        return (rows + 15) // 16 * 16 if is_compact else 64

    def operand(loaded, valid, is_compact):
        matrix = np.full(FULL, "unset", object)
        matrix[: loaded[0], : loaded[1]] = "set"
        copied = matrix[: valid[0], : valid[1]] if is_compact else matrix
        return moved(copied, pitch(valid[0], is_compact), pitch(valid[0]), valid)

    def worst(states):
        return max(states, key=["set", "unset", "wrong"].index)

    rows = [worst(row) for row in operand(a, (m, k), compact[0])]
    columns = [worst(column) for column in operand(b[::-1], (n, k), compact[1])]
    acc = np.array([[worst([row, column]) for column in columns] for row in rows], object)
    state = worst(moved(acc, pitch(m), pitch(stored[0], compact[2]), stored).ravel())
    return {"set": set(), "unset": {"uninitialized"}, "wrong": {"layout"}}[state]


@pytest.mark.parametrize("compact", [PLAIN, COMPACT, pytest.param((1, 1, 0), marks=pytest.mark.exhaustive)])
def test_findings_equal_those_of_a_model(compact):
    rng = np.random.default_rng(16)
    seen = []
    for _ in range(60):
        m, k, n, *loaded = (int(rng.choice([64, rng.integers(1, 65)])) for _ in range(7))
        stored = tuple(int(rng.choice([size, rng.integers(1, size + 1)])) for size in (m, n))
        case = {"m": m, "k": k, "n": n, "a": loaded[:2], "b": loaded[2:], "stored": stored}
        expected = modelled(compact, **case)
        assert {each.code for each in product(compact, **case)} == expected, case
        seen.append(tuple(expected))
    assert len(set(seen)) == 3


ALIASES = """
@pl.jit(auto_mutex=True)
def kernel(a: Half, b: Half, out: Single, sizes: Sizes):
    stale_l1 = tile(Space.Mat, 0, 0, (16, 64))
    a_l1 = tile(Space.Mat, 0, 0)
    b_l1 = tile(Space.Mat, 8192, 1)
    halves = (tile(Space.Left, 0, 2, (64, 32)), tile(Space.Left, 4096, 2, (64, 32)))
    short = tile(Space.Left, 0, 2, (32, 64))
    left = tile(Space.Left, 0, 2)
    right = tile(Space.Right, 0, 3)
    acc = tile(Space.Acc, 0, 4, dtype=F32)
    back = tile(Space.Acc, 8192, 4, (64, 32), F32)
    with pl.section_cube():
        pl.load(stale_l1, a, [0, 0])
        pl.system.bar_all()
        narrow(a_l1, sizes, 0)
        pl.load(a_l1, a, [0, 0])
        pl.set_validshape(a_l1, [64, 64])
        pl.load(b_l1, b, [0, 0])
        pl.move(halves[0], a_l1, [0, 0])
        pl.move(halves[1], a_l1, [0, 32])
        if sizes[1, 0] == 1:
            pl.system.bar_all()
            pl.move(short, a_l1, [0, 0])
        pl.move(right, b_l1)
        pl.matmul(acc, left, right)
        narrow(back, sizes, 2)
        pl.store(out, back, [0, 0])
"""


def test_aliases_and_reused_addresses():
    kernel = kernel_of(ALIASES)
    assert findings(kernel, FULL, (0, 0), (64, 32)) == []
    assert findings(kernel, (8, 64), (0, 0), (8, 32)) == []  # stale bytes of another pitch are dropped
    (found,) = findings(kernel, FULL, (1, 0), (64, 32))
    assert "reads left with a pitch of 64 rows" in found.message
    assert "wrote short with a pitch of 32 rows" in found.message


MIXED = """
@pl.jit(auto_mutex=True)
def kernel(a: Half, b: Half, out: Single, sizes: Sizes):
    plain = tile(Space.Vec, 0, 0, (32, 64))
    fractal = tile(Space.Vec, 4096, 1, (33, 64), layout=pl.NZ)
    half = tile(Space.Vec, 16384, 2, (32, 64), F32)
    a_l1 = tile(Space.Mat, 0, 3)
    b_l1 = tile(Space.Mat, 8192, 4)
    left = tile(Space.Left, 0, 5, compact=1)
    right = tile(Space.Right, 0, 6)
    acc = tile(Space.Acc, 0, 7, dtype=F32, compact=1)
    with pl.section_vector():
        core = pl.get_subblock_idx()
        narrow(plain, sizes, core)
        pl.load(plain, a, [0, 0])
        pl.set_validshape(plain, [32, 64])
        pl.set_validshape(fractal, [32, 64])
        pl.move(fractal, plain)
        pl.insert(a_l1, fractal, [32 * core, 0])
        pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
        pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=1)
        narrow(half, sizes, 3 + core)
        pl.store(out, half, [32 * core, 0])
    with pl.section_cube():
        pl.load(b_l1, b, [0, 0])
        pl.move(right, b_l1)
        pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=0)
        narrow(left, sizes, 2)
        narrow(acc, sizes, 2)
        pl.move(left, a_l1)
        pl.matmul(acc, left, right)
        pl.move(half, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
        pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=1)
"""


def test_unset_rows_are_followed_from_ub_through_the_cube_and_back():
    kernel = kernel_of(MIXED)
    rows = [(count, 64) for count in range(65)]
    assert findings(kernel, rows[32], rows[5], FULL, rows[32], rows[5]) == []
    (found,) = findings(kernel, rows[32], rows[5], FULL, rows[32], rows[6])
    assert found.message.startswith("pl.store on vector core 1 reads half[5, 0]")
    assert f"pl.move at line {line_of(MIXED, 'move(fractal')} read" in found.message
    # A dual mode rounds 33 rows up to two halves of 17.
    assert findings(kernel, rows[32], rows[32], rows[33], rows[17], rows[16]) == []
    assert kinds(findings(kernel, rows[32], rows[32], rows[33], rows[17], rows[17])) == [
        ("uninitialized", "warning")
    ]


SCALED = """
@pl.jit(auto_mutex=True)
def kernel(a: Half, b: Half, out: Single, sizes: Sizes):
    FP8, E8M0 = pl.DT_FP8E4M3FN, pl.DT_FP8E8M0
    elements = pl.make_tensor(pl.make_ptr(a, dtype=FP8), [64, 128], [128, 1])
    codes = pl.make_tensor(pl.make_ptr(b, dtype=E8M0), [64, 2, 2], [4, 2, 1])
    a_l1 = tile(Space.Mat, 0, 0, (64, 128), FP8)
    b_l1 = tile(Space.Mat, 8192, 1, (128, 64), FP8, pl.ZN)
    sa_l1 = tile(Space.Mat, 16384, 2, (64, 4), E8M0, pl.ZZ)
    sb_l1 = tile(Space.Mat, 20480, 3, (4, 64), E8M0, pl.NN)
    left = tile(Space.Left, 0, 4, (64, 128), FP8)
    right = tile(Space.Right, 0, 5, (128, 64), FP8)
    sa = tile(Space.ScaleLeft, 0, 6, (64, 4), E8M0)
    sb = tile(Space.ScaleRight, 0, 7, (4, 64), E8M0, compact=1)
    acc = tile(Space.Acc, 0, 8, dtype=F32)
    with pl.section_cube():
        k = sizes[0, 0]
        narrow(sa_l1, sizes, 1)
        pl.load(a_l1, elements, [0, 0])
        pl.load(b_l1, elements, [0, 0], order=[1, 0])
        pl.load(sa_l1, codes, [0, 0, 0])
        pl.load(sb_l1, codes, [0, 0, 0], order=[1, 0])
        pl.set_validshape(left, [64, k])
        pl.set_validshape(right, [k, 64])
        pl.set_validshape(sa, [64, k // 32])
        pl.set_validshape(sb, [k // 32, 64])
        pl.move(left, a_l1)
        pl.move(right, b_l1)
        pl.move(sa, sa_l1)
        pl.move(sb, sb_l1)
        pl.matmul_mx(acc, left, right, sa, sb)
        narrow(acc, sizes, 2)
        pl.store(out, acc, [0, 0])
"""


def test_scales_are_followed_like_their_operands():
    kernel = kernel_of(SCALED)
    assert findings(kernel, (128, 0), (40, 4), (40, 64)) == []
    (unset,) = findings(kernel, (128, 0), (40, 4), FULL)
    assert unset.index == (40, 0)
    assert "elements of sa_l1" in unset.message
    (misplaced,) = findings(kernel, (64, 0), (64, 4), FULL)
    assert "give sa compact=1" in misplaced.help
