"""The proofs on which the dense engine rests, against plain enumeration. Nothing here is compiled.

Each random index or condition comes with its value at every position, which NumPy computes. A proof may give
up, so each test also counts how often it succeeds.
"""

import itertools

import numpy as np
import pytest

from npujax.ops.dtypes import BOOL, I32
from npujax.simt.dense import indices, nodes
from npujax.simt.dense.addresses import Address, separates
from npujax.simt.dense.conditions import ALWAYS, NEVER, Array, Condition
from npujax.simt.dense.independence import never_meet
from npujax.simt.dense.indices import Axis, along, from_table
from npujax.simt.dense.lanes import Merge
from npujax.simt.dense.proofs import active_range, highest, lowest

STEP = Axis(-1, 2, is_serial=True)
LANES = (Axis(0, 3), Axis(1, 4), Axis(2, 5))
AXES = (STEP, *LANES)
SHAPE = tuple(axis.size for axis in AXES)
POSITIONS = dict(zip(AXES, np.indices(SHAPE), strict=True))
FLAGS = {Array(BOOL, LANES): np.random.default_rng(seed).random(SHAPE) < 0.6 for seed in range(3)}


@pytest.fixture(params=[12, 2**14], ids=["large grid", "small grid"])
def rng(request, monkeypatch):
    """A grid with more positions than a table may have is reasoned about term by term."""
    monkeypatch.setattr(indices, "MAX_ENTRIES", request.param)
    return np.random.default_rng(0)


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def values_of(index, positions=POSITIONS):
    total = np.full(SHAPE, index.base)
    for axis, stride in index.strides.items():
        total += stride * positions[axis]
    for axes, table in index.tables.items():
        total += table[tuple(positions[axis] for axis in axes)]
    return total


def truth_of(condition):
    parts = [values_of(bound) <= 0 for bound in condition.bounds]
    parts += [FLAGS[flag] for flag in condition.flags]
    parts += [~truth_of(excluded) for excluded in condition.excluded]
    return np.all([np.full(SHAPE, True), *parts], axis=0)


def random_index(rng, strides=(0, 0, 0, 1, 1, -1, 2, -3, 5, 20)):
    """Return a sum of strides and sometimes of tables, with its values."""
    values = sum(int(one_of(rng, strides)) * POSITIONS[axis] for axis in AXES) + rng.integers(-5, 6)
    index = from_table(values, AXES)
    for _ in range(one_of(rng, (0, 0, 0, 1, 2))):
        axes = tuple(sorted({one_of(rng, AXES), one_of(rng, AXES)}))
        table = rng.integers(-3, 4, [axis.size for axis in axes])
        index += from_table(table, axes)
        values = values + table[tuple(POSITIONS[axis] for axis in axes)]
    return index, values


def random_bounds(rng, count):
    """Return a condition that has only bounds, and where it holds."""
    bounds = []
    holds = np.full(SHAPE, True)
    for _ in range(count):
        index, values = random_index(rng)
        limit = int(one_of(rng, values.ravel()))
        bounds.append(index - limit)
        holds &= values <= limit
    return Condition(tuple(bounds)), holds


def test_no_active_position_lies_outside_the_proved_limits(rng):
    tightened = 0
    for _ in range(400):
        index, values = random_index(rng)
        condition, holds = random_bounds(rng, rng.integers(1, 4))
        most = highest(index, condition.bounds)
        assert (values[holds] <= most).all()
        assert (values[holds] >= lowest(index, condition.bounds)).all()
        tightened += most < values.max()
    assert tightened > 100


def test_the_active_range_of_an_axis_has_each_active_position(rng):
    shortened = 0
    for _ in range(400):
        condition, holds = random_bounds(rng, rng.integers(1, 4))
        for axis in AXES:
            active = active_range(axis, condition.bounds)
            assert set(POSITIONS[axis][holds]) <= set(active) <= set(range(axis.size))
            shortened += len(active) < axis.size
    assert shortened > 200


def test_a_substituted_index_has_the_values_from_the_new_positions(rng):
    for _ in range(400):
        index, values = random_index(rng)
        axis = one_of(rng, AXES)
        other = one_of(rng, AXES)
        places = one_of(
            rng,
            [
                np.full(SHAPE, rng.integers(axis.size)),
                axis.size - 1 - POSITIONS[axis],
                POSITIONS[other] + 1,
                POSITIONS[STEP] * 2 + POSITIONS[other],
                POSITIONS[other] ** 2 % axis.size,
            ],
        )
        expected = values[tuple((POSITIONS | {axis: places % axis.size}).values())]
        actual = values_of(index.substituted(axis, from_table(places, AXES)))
        is_inside = places < axis.size
        np.testing.assert_array_equal(actual[is_inside], expected[is_inside])


def random_conditions(rng):
    """Return conditions, each with where it holds. The later ones are made of the earlier."""
    found = [(Condition(flags=(flag,)), holds) for flag, holds in FLAGS.items()]
    found += [(ALWAYS, np.full(SHAPE, True)), (NEVER, np.full(SHAPE, False))]
    found += [random_bounds(rng, count) for count in (1, 1, 1, 2)]
    for _ in range(20):
        first, first_holds = one_of(rng, found)
        second, second_holds = one_of(rng, found)
        found.append((first & second, first_holds & second_holds))
        found.append((first | second, first_holds | second_holds))
        found.append((~first, ~first_holds))
    return found


def test_and_or_and_not_hold_where_numpy_says(rng):
    conditions = [each for _ in range(15) for each in random_conditions(rng)]
    for condition, holds in conditions:
        np.testing.assert_array_equal(truth_of(condition), holds)
    assert sum(bool(each.bounds and each.flags and each.excluded) for each, _ in conditions) > 5


def test_what_is_beyond_a_given_condition_decides_wherever_that_holds(rng):
    shortened = 0
    for _ in range(8):
        for (condition, holds), (given, is_given) in itertools.product(random_conditions(rng)[::4], repeat=2):
            rest = condition.beyond(given)
            np.testing.assert_array_equal(truth_of(rest)[is_given], holds[is_given])
            assert not given.implies(condition) or holds[is_given].all()
            shortened += condition is not given and rest != condition
    assert shortened > 100


def test_a_bound_keeps_its_sign_over_merged_axes(rng):
    _, outer, inner = LANES
    both = Axis(inner.place, outer.size * inner.size, number=1)
    flat = POSITIONS[outer] * inner.size + POSITIONS[inner]
    merge = Merge((outer, inner), (both,))
    merged = 0
    for _ in range(400):
        # The rows' lengths: whole rows and then a short one, of which one may be off.
        lengths = np.minimum(rng.integers(both.size + 1) - np.arange(outer.size) * inner.size, inner.size)
        lengths[rng.integers(outer.size)] += one_of(rng, (0, 0, -1, 1, 3))
        values = one_of(
            rng,
            [
                POSITIONS[inner] - lengths[POSITIONS[outer]] + 1,
                flat * rng.integers(-2, 3) + POSITIONS[LANES[0]] - rng.integers(-9, 20),
                flat % 7 - 3,
                random_index(rng)[1],
            ],
        )
        bound = merge.bound(from_table(values, AXES))
        np.testing.assert_array_equal(values_of(bound, POSITIONS | {both: flat}) <= 0, values <= 0)
        merged += both in bound.axes
    assert merged > 150


def random_accesses(rng):
    """Return two static addresses, each with its values. As in most kernels, they are much alike."""
    index, values = random_index(rng, strides=(0, 1, 1, -1, 2, 4, 5, -5, 6, 10, 20, 24, 60, 120))
    axis = one_of(rng, AXES)
    stride = one_of(rng, (0, 0, 0, 1, 20))
    distance = one_of(rng, (0, 0, 1, -1, 2, 3, 5, -20, 60))
    other = index + along(axis) * stride + distance
    return (index, values), (other, values + POSITIONS[axis] * stride + distance)


def pairs(operation, first, second):
    """Return a matrix that has the result for each position of `first` with each of `second`."""
    return operation.outer(first.ravel(), second.ravel())


@pytest.mark.parametrize("pitch", [None, 20, 120], ids=lambda pitch: f"rows of {pitch} from data")
@pytest.mark.sampled(3)
def test_separated_lanes_share_no_cell(pitch, rng):
    rows = ((Array(I32, LANES), pitch),) if pitch else ()
    separated = 0
    for _ in range(200):
        (one, one_cells), (other, other_cells) = random_accesses(rng)
        one_active, one_holds = random_bounds(rng, rng.integers(2))
        other_active, other_holds = random_bounds(rng, rng.integers(2))
        distances = pairs(np.subtract, one_cells, other_cells)
        may_meet = (distances % pitch if pitch else distances) == 0  # data may name any row
        may_meet &= pairs(np.logical_and, one_holds, other_holds)
        first = (Address(None, one, rows), one_active)
        second = (Address(None, other, rows), other_active)
        for axis in AXES:
            if separates(axis, first, second):
                separated += 1
                assert not may_meet[pairs(np.not_equal, POSITIONS[axis], POSITIONS[axis])].any()
    assert separated > 10


@pytest.mark.sampled(1)
def test_accesses_that_never_meet_share_no_cell_in_a_step(rng):
    is_same_step = pairs(np.equal, POSITIONS[STEP], POSITIONS[STEP])
    conditions = random_conditions(rng)
    interleaved = 0
    for _ in range(800):
        (one, one_cells), (other, other_cells) = random_accesses(rng)
        active, holds = one_of(rng, conditions)
        other_active, other_holds = one_of(rng, [(active, holds), (~active, ~holds), one_of(rng, conditions)])
        first = nodes.MemoryAccess(None, Address(None, one), active, LANES)
        second = nodes.MemoryAccess(None, Address(None, other), other_active, LANES)
        if never_meet(first, second):
            are_active = pairs(np.logical_and, holds, other_holds) & is_same_step
            assert not pairs(np.equal, one_cells, other_cells)[are_active].any()
            interleaved += one.low <= other.high and other.low <= one.high
    assert interleaved > 20
