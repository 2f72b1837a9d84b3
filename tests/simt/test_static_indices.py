"""Static indices, conditions and strided slices, against plain enumeration."""

import operator

import numpy as np
import pytest

from npujax.diagnostics import Location
from npujax.ops.dtypes import BOOL, I8, I32, I64, U8, U32, U64
from npujax.simt.dense import indices
from npujax.simt.dense.indices import Axis, StaticIndex, along
from npujax.simt.dense.proofs import highest
from npujax.simt.dense.slices import provably_separates, slice_of
from npujax.simt.dense.values import Emitter

AXES = (Axis(0, 3), Axis(1, 4), Axis(2, 8))
STEPS = Axis(-1, 3, is_serial=True)
POSITIONS = np.indices([axis.size for axis in AXES])
OPS = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "xor")},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
    **{"minnum": np.minimum, "maxnum": np.maximum},
}


@pytest.fixture(params=[12, 2**14], ids=["large grid", "small grid"])
def rng(request, monkeypatch):
    monkeypatch.setattr(indices, "MAX_ENTRIES", request.param)
    return np.random.default_rng(0)


def everywhere(value):
    return np.broadcast_to(value.over(AXES), POSITIONS.shape[1:])


def affine(rng, low=-9, high=40):
    base = int(rng.integers(low, high))
    strides = rng.choice([0, 1, 1, 2, 3, 4, 8, 16, 32, 64], 3).tolist()
    value = sum((along(axis) * stride for axis, stride in zip(AXES, strides, strict=True)), StaticIndex(base))
    return value, base + np.tensordot(strides, POSITIONS, 1)


def expression(rng, dtype, depth):
    """Return a value, or None if it is left to run time, and the same in Python's integers."""
    if depth == 0:
        number = int(rng.choice([1, 2, 3, 7, 8, 31, 100]))
        axis = rng.integers(5)
        if axis >= 3:
            return StaticIndex(number), np.full(POSITIONS.shape[1:], number, object)
        return along(AXES[axis]), POSITIONS[axis].astype(object)
    op = str(rng.choice([*OPS, "add", "add", "mul", "mul", "sub"]))
    a, left = expression(rng, dtype, depth - 1)
    b, right = expression(rng, dtype, rng.integers(depth))
    result = a and b and Emitter(Location("", 1)).apply(op, dtype, a, b)
    if not isinstance(result, StaticIndex):
        return None, None
    low = dtype.limits[0]
    return result, (OPS[op](left, right) - low) % 2**dtype.bits + low


def test_static_indices_wrap_around_as_their_type_does(rng):
    pairs = [expression(rng, dtype, 4) for dtype in (I8, U8, I32, U32, I64, U64) for _ in range(200)]
    assert sum(value is not None for value, _ in pairs) > 100
    for value, expected in pairs:
        assert value is None or (everywhere(value) == expected).all()


def test_conditions_hold_where_python_says_and_bounds_are_never_too_low(rng):
    emitter = Emitter(Location("", 1))
    for _ in range(300):
        (a, left), (b, right), (c, third) = (affine(rng) for _ in range(3))
        op, other = (str(name) for name in rng.choice(["lt", "le", "gt", "ge", "eq", "ne"], 2))
        first = emitter.apply(op, I64, a, b, result=BOOL)
        second = emitter.apply(other, I64, b, c, result=BOOL)
        one = getattr(operator, op)(left, right)
        two = getattr(operator, other)(right, third)
        for condition, expected in ((first & second, one & two), (first | second, one | two)):
            if not condition.excluded:
                holds = np.all(
                    [everywhere(bound) <= 0 for bound in (StaticIndex(0), *condition.bounds)], axis=0
                )
                np.testing.assert_array_equal(holds, expected)
                assert (third[holds] <= highest(c, condition.bounds)).all()


def test_a_grid_stride_loop_is_proved_to_stay_below_its_stop():
    index = along(Axis(0, 1000)) * 65536 + along(Axis(1, 64)) * 1024 + along(Axis(2, 1024))
    assert highest(index + 1, [index - 65_000_000]) == 65_000_001


def cells_by_slice(strided, cells, step=0):
    """Return the cell that each lane gets at a step of the loop, or -1."""
    starts = [start.at(STEPS, step).base for start in strided.starts]
    flat = np.arange(strided.first, strided.first + np.prod(strided.shape))
    box = np.where((flat >= 0) & (flat < cells), flat, -1).reshape(strided.shape)
    box = box[tuple(slice(at, at + n) for at, n in zip(starts, strided.sizes, strict=True))]
    box = np.pad(
        box, [(0, n - has) for n, has in zip(strided.sizes, box.shape, strict=True)], constant_values=-1
    )
    moving = sorted((each for each in strided.dimensions if each.stride), key=lambda each: -each.stride)
    box = box.reshape([each.size for each in moving])
    index = {}
    for split in strided.splits:
        lane = np.ravel_multi_index(POSITIONS[[a.place for a in split.axes]], [a.size for a in split.axes])
        index |= zip(
            split.dimensions, np.unravel_index(lane, [each.size for each in split.dimensions]), strict=True
        )
    forwards = np.broadcast_to(box[tuple(index[each] for each in moving)], POSITIONS.shape[1:])
    return np.flip(forwards, [axis.place for axis in strided.backwards])


def test_a_strided_slice_has_the_cell_of_each_active_lane(rng):
    found = 0
    for _ in range(1500):
        address, expected = affine(rng)
        cells = int(rng.choice([64, 96, 100, 256, 1024]))
        if rng.integers(2):  # tiles, numbered through two axes
            across = rng.integers(2, 6)
            number = POSITIONS[0] * 4 + POSITIONS[1]
            expected = number // across * rng.choice([20, 32, 40]) + number % across * 8 + POSITIONS[2]
            address = indices.from_table(expected, AXES)
        width = int(rng.integers(1, 12))
        strided = slice_of(address, cells, [along(AXES[2]) - (width - 1)])
        if strided:
            found += 1
            active = (POSITIONS[2] < width) & (expected >= 0) & (expected < cells)
            np.testing.assert_array_equal(cells_by_slice(strided, cells)[active], expected[active])
    assert found > 400


@pytest.mark.sampled(1)
def test_a_slice_may_run_backwards_and_move_with_the_steps_of_a_loop(rng):
    found = 0
    for _ in range(600):
        strides = (rng.choice([0, 1, 1, 2, 4, 8, 16, 32, 64], 3) * rng.choice([1, -1], 3)).tolist()
        offsets = np.tensordot(strides, POSITIONS, 1)
        starts = np.arange(STEPS.size) * rng.choice([0, 1, -1, 8, -8, 24, 96]) + rng.integers(-2, 20)
        starts[-1] += rng.choice([0, 0, 8])
        expected = np.add.outer(starts - starts.min() * rng.integers(2), offsets - offsets.min())
        cells = int(rng.choice([64, 96, 100, 256, 1024]))
        width = int(rng.integers(1, 12))
        address = indices.from_table(expected, (STEPS, *AXES))
        strided = slice_of(address, cells, [along(AXES[2]) - (width - 1)])
        if strided:
            found += bool(strided.backwards) and strided.varies_by_step
            actual = np.array([cells_by_slice(strided, cells, step) for step in range(STEPS.size)])
            active = (POSITIONS[2] < width) & (expected >= 0) & (expected < cells)
            np.testing.assert_array_equal(actual[active], expected[active])
    assert found > 40


def test_separated_iterations_share_no_address(rng):
    verdicts = set()
    for _ in range(300):
        address, expected = affine(rng)
        is_separated = provably_separates(address, AXES[0])
        verdicts.add(is_separated)
        assert not is_separated or sum(np.unique(row).size for row in expected) == np.unique(expected).size
    assert verdicts == {True, False}
