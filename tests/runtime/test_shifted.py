"""A compiled program reads a large NumPy array where it lies, wherever that is."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.lib.array_utils import byte_bounds

import npujax
from npujax.runtime.shifted import call_unshifted, shifted
from tests.support import BF16

BYTES = 1 << 20
ROWS, COLUMNS = 256, 1024


def placed(start, dtype, spare=mmap.PAGESIZE):
    """Random bits, `start` bytes into a mapping of their own that has `spare` bytes more than they take."""
    pages = np.frombuffer(mmap.mmap(-1, BYTES + spare), np.uint8)
    pages[...] = np.random.default_rng(start).integers(0, 256, pages.size, np.uint8)
    return pages[start : start + BYTES].view(dtype)


def compiled(function):
    return jax.jit(lambda x: call_unshifted(lambda arrays: function(*arrays), [x]))


@pytest.mark.parametrize(("start", "spare"), [(0, 0), (0, 4096), (16, 4096), (4092, 4096), (4096, 4096)])
def test_only_the_pages_of_the_array_are_handed_over_and_none_can_be_written(start, spare):
    x = placed(start, np.int32, spare)
    memory = shifted(x).memory
    first, end = byte_bounds(memory)
    own_first, own_end = byte_bounds(x)
    assert first % 64 == 0 and first <= own_first and own_end <= end
    assert first // mmap.PAGESIZE == own_first // mmap.PAGESIZE
    assert (end - 1) // mmap.PAGESIZE == (own_end - 1) // mmap.PAGESIZE
    assert not memory.flags.writeable


@pytest.mark.parametrize("dtype", [np.uint8, BF16, np.float32])
def test_every_start_keeps_the_bits_and_shares_one_compilation(dtype):
    traces = []
    unsigned = f"u{np.dtype(dtype).itemsize}"

    @compiled
    def bits(x):
        traces.append(x)
        return lax.bitcast_convert_type(x, unsigned)

    for start in (1, 4, 16, 60, 63, 64):  # an odd start splits the elements, so that array is copied
        x = placed(start, dtype)
        np.testing.assert_array_equal(bits(shifted(x)), x.view(unsigned))
    assert len(traces) == 1


def row(x, number):
    return lax.dynamic_index_in_dim(x, number, keepdims=False)


def by_scan(x):
    x = lax.optimization_barrier(x).reshape(ROWS, COLUMNS)
    return lax.scan(lambda total, i: (total + row(x, i), i), x[0] * 0, jnp.arange(ROWS), reverse=True)[0]


def by_while(x):
    x = x.reshape(ROWS, COLUMNS)
    return lax.while_loop(
        lambda state: (state[0] < ROWS) | (x[0, 0] != x[0, 0]),
        lambda state: (state[0] + 1, state[1] + row(x, state[0])),
        (0, x[0] * 0),
    )[1]


def in_a_branch(x):
    return lax.cond(lax.optimization_barrier(True), jax.jit(by_scan), lambda x: x[:COLUMNS], x)


def by_many_gathers(x):
    def step(total, rows):
        return total + sum(x[rows[number] * COLUMNS + jnp.arange(COLUMNS)] for number in range(32)), None

    return lax.scan(step, x[:COLUMNS] * 0, jnp.arange(ROWS).reshape(-1, 32))[0]


def by_scanning_it(x):
    return lax.scan(lambda total, own: (total + own, None), x[:COLUMNS] * 0, x.reshape(ROWS, COLUMNS))[0]


@pytest.mark.parametrize("column_sums", [by_scan, by_while, in_a_branch, by_many_gathers, by_scanning_it])
def test_a_loop_makes_no_copy_of_the_array(column_sums):
    x = placed(16, np.int32)
    executable = compiled(column_sums).lower(shifted(x)).compile()
    np.testing.assert_array_equal(executable(shifted(x)), x.reshape(ROWS, COLUMNS).sum(0, np.int32))
    if jax.default_backend() == "cpu":
        assert executable.memory_analysis().temp_size_in_bytes < BYTES // 8


def test_a_loop_may_carry_the_array_scan_it_or_end_lane_by_lane():
    def loops(x):
        x = x.reshape(ROWS, COLUMNS)
        carried, maxima = lax.scan(
            lambda carry, own: (carry + 1, own.max() + carry[0, 0]), x, x, reverse=True
        )

        def step(state):
            return state[0] + 1, x[state[0], 0]

        def last(count):
            return lax.while_loop(lambda state: state[0] < count, step, (0, x[0, 0]))[1]

        return carried, maxima, jax.vmap(last)(jnp.array([1, 5]))

    x = placed(16, np.int32)
    matrix = x.reshape(ROWS, COLUMNS)
    expected = (
        matrix + ROWS,
        matrix.max(1) + matrix[0, 0] + np.arange(ROWS, dtype=np.int32)[::-1],
        matrix[[0, 4], 0],
    )
    for result, wanted in zip(compiled(loops)(shifted(x)), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_a_graph_has_its_result_before_the_caller_refills_the_array():
    x = placed(16, np.int32)
    expected = x + 1
    result = npujax.trace(lambda x: x + 1, npujax.spec(x.size, dtype="int32"))(x)
    x[...] = 0
    np.testing.assert_array_equal(result, expected)
