"""Ranges, alignments and what is folded by them hold for every input of 8 bits, where most results wrap."""

import dataclasses
import itertools
import random

import pytest

from npujax.kernel import ir
from npujax.kernel.analysis.alignment import Alignments
from npujax.kernel.analysis.ranges import Ranges
from npujax.kernel.builder import FALSE, Builder
from npujax.kernel.passes.constants import folded_body
from npujax.kernel.passes.range_folding import fold_ranges
from npujax.ops.dtypes import BOOL, I8, I64, U8
from tests.kernel.interpreter import values_after
from tests.kernel.modules import AT, module_of, number

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def random_formulas(seed, argument):
    """A module of formulas of one integer."""
    rng = random.Random(seed)
    build = Builder(AT)
    values = [argument]
    for _ in range(10):
        left = rng.choice(values)
        alike = [each for each in values if each.dtype == left.dtype]
        right = rng.choice([*alike, 0, 1, 4, 12, 100])
        match rng.choice(["any", "any", "divide", "divide", "shift", "cast", "select"]):
            case "any":
                value = build.apply(rng.choice(["add", "sub", "mul", "and", "minnum", "maxnum"]), left, right)
            case "divide":
                value = build.apply(rng.choice(["mod", "floordiv"]), left, rng.choice([1, 2, 3, 4, 8, 50]))
            case "shift":
                value = build.apply(rng.choice(["shl", "shr"]), left, rng.choice([1, 2, 5]))
            case "cast":
                value = build.cast(left, rng.choice([I8, U8]))
            case "select":
                condition = build.test(rng.choice(COMPARISONS), left, right)
                value = build.define(ir.Select, left.dtype, condition, left, rng.choice(alike))
        values.append(value)
    return module_of(build)


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_every_value_has_its_range_and_alignment_and_survives_folding(dtype):
    argument = ir.Var(dtype)
    low, high = dtype.limits
    for seed in range(60):
        module = random_formulas(seed, argument)
        ranges = Ranges(module, blocks=1)
        alignments = Alignments(module.body)
        folded = fold_ranges(module, blocks=1)
        for given in range(low, high + 1, 5):  # both ends among them
            values = values_after(module.body, {argument: given})
            assert values_after(folded.body, {argument: given}) == values, seed
            for variable, value in values.items():
                assert ranges.of(variable).low <= value <= ranges.of(variable).high, seed
                assert value % alignments.of(variable) == 0, seed
        constant = (ir.Let(AT, argument, ir.Const(high, dtype)), *module.body)
        assert values_after(folded_body(constant), {}) == values_after(constant, {}), seed


def clamped(build, low, high):
    return build.apply("minnum", build.apply("maxnum", ir.Var(I64), low), high)


@pytest.mark.parametrize("op", COMPARISONS)
def test_a_comparison_is_folded_just_where_all_numbers_agree(op):
    for low, high in itertools.combinations_with_replacement(range(5), 2):
        for other in ((1, 3), (2, 2)):
            build = Builder(AT)
            build.test(op, clamped(build, low, high), clamped(build, *other))
            folded = fold_ranges(module_of(build), blocks=1).body[-1]
            pairs = itertools.product(range(low, high + 1), range(other[0], other[1] + 1))
            outcomes = {getattr(a, f"__{op}__")(b) for a, b in pairs}
            assert ({folded.value.value} if isinstance(folded, ir.Let) else {False, True}) == outcomes


@pytest.mark.parametrize(("least", "is_kept"), [(7, True), (8, False)])
def test_a_mask_goes_only_if_it_is_always_full(least, is_kept):
    build = Builder(AT)
    mask = build.define(ir.CreateMask, BOOL, (clamped(build, least, 9),), shape=(8,))
    with build.where(mask):
        build.copy(mask)
    assert isinstance(fold_ranges(module_of(build), blocks=1).body[-1], ir.Where) == is_kept


@pytest.mark.parametrize("bounds", [(0, 9, 4), (4, 13, 4), (1, 8, 2), (-6, -1, 2), (2, 12, 4), (0, 1, 1)])
def test_the_counters_of_a_loop_stay_in_their_ranges(bounds):
    loop = ir.For(AT, (), ir.Label(), ir.Var(I64), ir.Var(I64), *map(number, bounds))
    ranges = Ranges(dataclasses.replace(module_of(Builder(AT)), body=(loop,)), blocks=1)
    assert ranges.most_trips(loop) == len(range(*bounds))
    for count, position in enumerate(range(*bounds)):
        assert ranges.of(loop.result).low <= position <= ranges.of(loop.result).high
        assert count <= ranges.of(loop.count).high


def test_positions_span_the_grid():
    build = Builder(AT)
    block = build.define(ir.Position, I64, ir.Coordinate.BLOCK)
    with build.into([]) as body:
        thread = build.define(ir.Position, I64, ir.Coordinate.THREAD)
    build.emit(ir.Launch, tuple(body), "entry", 48)
    ranges = Ranges(module_of(build), blocks=3)
    assert (ranges.of(block), ranges.of(thread)) == ((0, 2), (0, 47))


def test_nothing_is_known_of_an_assigned_variable():
    build = Builder(AT)
    size = build.copy(number(8))
    earlier_size = build.copy(size)
    is_large = build.test("ge", number(8), 8)
    build.emit(ir.Assign, size, number(3))
    build.emit(ir.Assign, is_large, FALSE)
    build.emit(ir.Require, is_large, "small", "")
    module = module_of(build)
    assert Ranges(module, blocks=1).of(size) == I64.limits
    assert Alignments(module.body).of(earlier_size) == 1
    assert isinstance(fold_ranges(module, blocks=1).body[-1], ir.Require)
