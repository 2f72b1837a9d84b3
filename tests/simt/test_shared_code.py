"""Launches of many shapes share compilations, and get what code of their own would give them.

A kernel's first shape has code of its own. So a kernel that is defined afresh for a shape is the peer.
"""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import npujax
from npujax.golden.kinds import inspector_of
from npujax.simt import selection
from npujax.simt.grid import lower
from tests.simt.build import cell, floats, ints, refusal

# Sums each row in tiles of 4 x 16, with the last tile of a row in a branch of its own.
ROW_SUMS = """
    def add_tile(x, tile, spare, part, total, row, column, valid):
        pl.set_validshape(tile, valid)
        pl.load(tile, x, [row, column])
        pl.system.bar_all()
        pl.sum(part, tile, spare, dim=0)
        pl.add(total, total, part)
        pl.system.bar_all()

    @pl.jit
    def kernel(x: pl.Tensor[[pl.DYNAMIC] * 2, pl.DT_FP32], out: pl.Tensor[[pl.DYNAMIC, 1], pl.DT_FP32]):
        wide = pl.TileType([4, 16], pl.DT_FP32, valid_shape=[-1, -1])
        narrow = pl.TileType([8, 1], pl.DT_FP32, valid_shape=[-1, -1])
        tile, spare = pl.make_tile(wide, addr=0), pl.make_tile(wide, addr=256)
        part, total = pl.make_tile(narrow, addr=512), pl.make_tile(narrow, addr=544)
        tail = x.shape[1] % 16
        with pl.section_vector():
            for row in pl.range(pl.get_block_idx() * 4, x.shape[0], pl.get_block_num() * 4):
                rows = pl.min(4, x.shape[0] - row)
                pl.set_validshape(part, [rows, 1])
                pl.set_validshape(total, [rows, 1])
                pl.expands(total, 0)
                for column in pl.range(0, x.shape[1] - tail, 16):
                    add_tile(x, tile, spare, part, total, row, column, [rows, 16])
                if tail > 0:
                    add_tile(x, tile, spare, part, total, row, x.shape[1] - tail, [rows, tail])
                pl.system.bar_all()
                pl.store(out, total, [row, 0])
                pl.system.bar_all()
"""

# Sizes are constants here, so `1 / columns / 7` is worked out in double precision.
TRANSPOSE = """
    @pl.vector_function(mode="simt", max_threads=32)
    def entry(x, out, shift):
        i = simt.block_idx().x * 32 + simt.thread_idx().x
        rows, columns = x.shape
        if i < rows * columns:
            out[i % columns, i // columns + shift] = x[i // columns, i % columns] * (1 / columns / 7)

    Matrix = pl.Tensor[[pl.STATIC, pl.STATIC], pl.DT_FP32]

    @pl.jit
    def kernel(x: Matrix, out: Matrix, shift: pl.DT_INT32):
        with pl.section_vector():
            entry[32](x, out, shift)
"""

# What is wrong depends on the sizes: a race, a negative remainder, an unwritten tail or a bad index.
FLAWED = """
    @pl.vector_function(mode="simt", max_threads=8)
    def entry(x, out):
        t = simt.thread_idx().x + 0
        out[(t - x.shape[0] // 16) % out.shape[0], simt.block_idx().x] = x[t]

    @pl.jit
    def kernel(x: pl.Tensor[[pl.STATIC], pl.DT_INT32], out: pl.Tensor[[pl.STATIC, pl.STATIC], pl.DT_INT32]):
        with pl.section_vector():
            entry[8](x, out)
"""

VECTOR = "pl.Tensor[[pl.DYNAMIC], pl.DT_INT32]"


def defined(text):
    return cell(text)["kernel"]


def outer(body, parameters=f"x: {VECTOR}"):
    lines = "".join(f"        {line}\n" for line in body.splitlines())
    return f"@pl.jit\ndef kernel({parameters}):\n    with pl.section_vector():\n{lines}"


def plain(findings):
    """Each definition of a kernel is a cell with a name of its own."""
    return [dataclasses.replace(each, file="") for each in findings]


def row_sum_arguments(rows, columns):
    x = np.random.default_rng([rows, columns]).standard_normal((rows, columns), np.float32)
    return x, floats(rows, 1)


@pytest.fixture
def traced(monkeypatch):
    """The list gets each run that is traced on the grid, and so compiled."""
    runs = []
    initial_memory = lower.initial_memory

    def recording(run, arguments):
        runs.append(run)
        return initial_memory(run, arguments)

    monkeypatch.setattr(lower, "initial_memory", recording)
    return runs


@functools.cache
def shared_row_sums():
    function = npujax.as_function(defined(ROW_SUMS), 2)
    function.check(*row_sum_arguments(1, 2))
    return function


def test_launches_of_many_shapes_share_their_run_and_their_check(traced, unoptimised):
    kernel = defined(ROW_SUMS)
    rng = np.random.default_rng(0)
    for rows, columns in [(3, 5), (4, 16), (2, 1), (9, 32), *rng.integers(2, 70, (8, 2))]:
        x = rng.integers(-99, 99, (rows, columns)).astype(np.float32)
        out = floats(rows, 1)
        kernel[None, 2](x, out)
        np.testing.assert_array_equal(out, x.sum(1, keepdims=True))
    assert len(traced) == 4  # a run and a check, for the first shape and for all others


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(7, 45), (9, 32), (2, 3), (5, 1)], ids=str)
def test_shared_code_gives_the_bits_of_a_shapes_own(shape):
    x, out = row_sum_arguments(*shape)
    x[0, 0] = 1e-40 if shape == (2, 3) else x[0, 0]  # for the exact path
    own = npujax.as_function(defined(ROW_SUMS), 2)(x, out)["out"]
    shared = shared_row_sums()(x, out)["out"]
    assert isinstance(shared, jax.Array)
    np.testing.assert_array_equal(np.asarray(shared).view(np.uint32), np.asarray(own).view(np.uint32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(7, 45), (9, 32)], ids=str)
def test_shared_code_gives_the_bounds_of_a_shapes_own(shape):
    arguments = row_sum_arguments(*shape)
    (own,) = inspector_of(npujax.as_function(defined(ROW_SUMS), 2), arguments).bounds()
    (shared,) = inspector_of(shared_row_sums(), arguments).bounds()
    assert (own.low < own.high).all()
    np.testing.assert_array_equal([shared.low, shared.high], [own.low, own.high])


def atomic_sum(condition, index):
    text = f"""
        @pl.vector_function(mode="simt", max_threads=256)
        def entry(x, total):
            t = simt.thread_idx().x + 0
            is_odd = t % 2 == 1
            if {condition}:
                simt.atomic_add(total[0], x[{index}])

        @pl.jit
        def kernel(x: pl.Tensor[[pl.STATIC], pl.DT_FP32], total: pl.Tensor[[1], pl.DT_FP32]):
            with pl.section_vector():
                entry[256](x, total)
    """
    return npujax.as_function(defined(text))


def width_of_bound(function, size):
    x = np.random.default_rng(0).random(size, np.float32)
    (bound,) = inspector_of(function, (x, floats(1))).bounds()
    return (bound.high - bound.low).item()


def test_padding_that_an_inactive_thread_reads_does_not_change_a_bound(unoptimised):
    own, shared = (atomic_sum("255 - t < x.shape[0]", "255 - t") for _ in range(2))
    width_of_bound(shared, 201)
    assert width_of_bound(shared, 200) == width_of_bound(own, 200)


@pytest.mark.exhaustive
def test_a_bound_is_the_same_for_an_index_that_repeats_its_condition(unoptimised):
    """Only in the first could the grid take `is_odd` to be true in the threads that skip the branch."""
    repeated, respelled = (atomic_sum(condition, "t - is_odd") for condition in ("is_odd", "t & 1"))
    assert width_of_bound(repeated, 256) == width_of_bound(respelled, 256)


def test_static_sizes_and_numbers_of_blocks_share_code_with_the_bits_of_constants(traced):
    kernel = defined(TRANSPOSE)
    rng = np.random.default_rng(1)
    for rows, columns in [(3, 5), *rng.integers(7, 16, (12, 2))]:
        x = rng.standard_normal((rows, columns), np.float32)
        blocks = (x.size + 31) // 32
        out = npujax.as_function(kernel, blocks)(x, floats(columns, rows + 1), 1)["out"]
        np.testing.assert_array_equal(out[:, 1:], x.T * np.float32(1 / columns / 7))
        assert not np.asarray(out)[:, 0].any()
    assert len(traced) == 2


@functools.cache
def shared_flawed():
    kernel = defined(FLAWED)
    npujax.as_function(kernel, 1)(ints(8), ints(8, 4))
    return kernel


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("length", "shape", "blocks", "codes"),
    [
        (9, (8, 3), 3, []),
        (9, (6, 2), 2, ["data-race"]),
        (17, (8, 2), 2, ["negative-division"]),
        (9, (11, 5), 4, ["unwritten-output"]),
        (7, (8, 2), 2, ["out-of-bounds"]),
        (9, (8, 2), 3, ["out-of-bounds"]),
    ],
)
def test_shared_code_gives_the_findings_of_a_shapes_own(length, shape, blocks, codes, unoptimised):
    arguments = (np.arange(length, dtype=np.int32), ints(*shape))
    own = npujax.as_function(defined(FLAWED), blocks).check(*arguments)
    assert [finding.code for finding in own] == codes
    assert plain(npujax.as_function(shared_flawed(), blocks).check(*arguments)) == plain(own)


def test_a_fault_names_the_true_sizes_and_padding_is_out_of_bounds(traced, unoptimised):
    function = npujax.as_function(defined(outer("x[n] = 1", f"x: {VECTOR}, n: pl.DT_INT32")))
    function(ints(9), 0)
    for size in range(1, 8):
        np.testing.assert_array_equal(function(ints(size), size - 1)["x"], np.arange(size) == size - 1)
        assert refusal(function, ints(size), size).message == f"x[{size}] is outside its shape [{size}]"
    assert len(traced) == 3  # the first shape, and the fast and the exact path of all others


def test_a_view_of_a_pointer_ends_with_the_true_argument(unoptimised):
    body = "pl.make_tensor(x, [n])[n - 1] = 1"
    function = npujax.as_function(defined(outer(body, "x: pl.Ptr[pl.DT_INT32], n: pl.DT_INT32")))
    function(ints(9), 9)
    np.testing.assert_array_equal(function(ints(2, 2), 3)["x"], [[0, 0], [1, 0]])
    assert "needs 24 bytes, but x has 20" in refusal(function, ints(5), 6).message


def test_an_output_that_only_other_shapes_write_is_no_output(unoptimised):
    body = "x[0] = x.shape[0]\nif x.shape[0] > 4:\n    y[0] = 1"
    function = npujax.as_function(defined(outer(body, f"x: {VECTOR}, y: {VECTOR}")))
    for size in (1, 2, 5, 3):
        results = function(ints(size), ints(1))
        assert list(results) == (["x", "y"] if size > 4 else ["x"])
        assert results["x"][0] == size


def test_a_size_that_must_be_a_constant_gives_each_shape_its_code(unoptimised):
    body = "tile = pl.make_tile(pl.TileType([1, x.shape[1]], pl.DT_INT32), addr=0)\n"
    body += "pl.expands(tile, 7)\npl.store(x, tile, [0, 0])"
    function = npujax.as_function(defined(outer(body, "x: pl.Tensor[[1, pl.STATIC], pl.DT_INT32]")))
    for width in (8, 16, 24):
        np.testing.assert_array_equal(function(ints(1, width))["x"], np.full((1, width), 7))


def test_a_shape_gets_code_of_its_own_once_its_launches_add_up(traced, unoptimised, monkeypatch):
    monkeypatch.setattr(selection, "LARGE", 2**10)  # the fourth small launch passes the limit
    function = npujax.as_function(defined(outer("x[0] = x.shape[0]")))
    function(ints(1))
    counts = []
    for _ in range(6):
        assert function(ints(2))["x"][0] == 2
        counts.append(len(traced))
    assert counts == [2, 2, 2, 3, 3, 3]
    assert traced[-1].analysis.outputs[0].shape == (2,)


def test_spare_blocks_do_not_lower_the_limit_on_steps(unoptimised):
    """With 2,048 threads, the 9 blocks may take 233,016 steps, and the 64 of shared code only 32,768."""
    text = """
        @pl.vector_function(mode="simt", max_threads=2048)
        def entry(x):
            x[0] = 0

        @pl.jit
        def kernel(x: pl.Tensor[[pl.STATIC], pl.DT_INT32], n: pl.DT_INT64):
            with pl.section_vector():
                entry[2048](x)
                steps = 0
                while steps * steps < n * n:
                    steps += 1
                x[1] = pl.astype(steps, pl.DT_INT32)
    """
    kernel = defined(text)
    npujax.as_function(kernel, 1)(ints(2), 1)
    assert npujax.as_function(kernel, 9)(ints(3), 40_000)["x"][1] == 40_000


def test_a_stride_of_one_does_not_move_the_order_of_a_seed(unoptimised):
    """The product with that stride is there only so that other shapes can share the code."""
    text = """
        @pl.vector_function(mode="simt", max_threads=64)
        def entry(last):
            last[0] = simt.thread_idx().x

        @pl.jit
        def kernel(x: pl.Tensor[[2, {}], pl.DT_INT32], last: pl.Tensor[[1], pl.DT_UINT32], row: pl.DT_INT64):
            tile = pl.make_tile(pl.TileType([1, 8], pl.DT_INT32, valid_shape=[1, 1]), addr=0)
            with pl.section_vector():
                pl.load(tile, x, [row, 0])
                entry[64](last)
    """
    arguments = (ints(2, 1), np.zeros(1, np.uint32), 0)
    fixed, varying = (
        npujax.as_function(defined(text.format(size)), order_seed=1) for size in (1, "pl.STATIC")
    )
    assert varying(*arguments)["last"] == fixed(*arguments)["last"]


def test_a_sweep_compiles_once_for_all_its_shapes(traced, unoptimised):
    body = "for i in pl.range(x.shape[0]):\n    out[i] = x[i] * 3.0"
    vector = "pl.Tensor[[pl.DYNAMIC], pl.DT_FP32]"
    kernel = defined(outer(body, f"x: {vector}, out: {vector}"))
    shapes = [(size,) for size in range(1, 13)]
    report = npujax.sweep(kernel, shapes, reference=lambda x, out: x * 3 + (x.size == 7), workers=2)
    assert [record.status for record in report.results] == ["pass"] * 6 + ["fail"] + ["pass"] * 5
    assert len(traced) <= 5  # the run, the check, float64, the bounds and their samples
