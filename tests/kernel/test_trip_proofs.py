"""The proofs behind trips at once and runs, on loops that the front end seldom or never makes."""

import dataclasses

import pytest

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import lay_out
from npujax.kernel.analysis.linear import LinearForms
from npujax.kernel.analysis.ranges import Ranges
from npujax.kernel.analysis.runs import run_lengths
from npujax.kernel.builder import Builder
from npujax.kernel.trips.cursors import without_cursors
from npujax.kernel.trips.fission import split
from npujax.kernel.trips.independence import Facts, are_independent
from npujax.ops.dtypes import I64, U16, U32
from npujax.targets import Pipe
from tests.kernel.interpreter import values_after
from tests.kernel.modules import AT, module_of, number, tile


def flat(dtype, size):
    """A view of a new tile at address 0, as register code has it."""
    return dataclasses.replace(tile("t", dtype, 1, size), shape=(size,), strides=(1,))


def value_without_cursors(build, variable):
    *before, loop = build.statements
    body = without_cursors(loop, LinearForms(tuple(build.statements)))
    return values_after((*before, *body), {})[variable]


def test_a_variable_whose_copy_changes_is_no_cursor():
    build = Builder(AT)
    cursor = build.copy(number(1))
    with build.loop(number(3)):
        copy = build.copy(cursor)
        build.emit(ir.Assign, copy, build.apply("mul", copy, 2))
        build.emit(ir.Assign, cursor, copy)
    assert value_without_cursors(build, cursor) == 8


def test_a_variable_that_is_read_past_its_copy_is_no_cursor():
    build = Builder(AT)
    cursor = build.copy(number(0))
    total = build.copy(number(0))
    with build.loop(number(3)):
        build.emit(ir.Assign, cursor, build.apply("add", build.copy(cursor), 1))
        build.emit(ir.Assign, total, build.apply("add", total, cursor))
    assert value_without_cursors(build, total) == 1 + 2 + 3


def test_a_chain_cannot_wait_for_a_variable_that_changes_later_in_the_trip():
    build = Builder(AT)
    total = build.copy(number(0))
    with build.loop(number(3)) as counter:
        term = build.copy(counter)
        build.emit(ir.Assign, total, build.apply("add", total, term))
        build.emit(ir.Assign, term, number(0))
    assert split(build.statements[-1].body) is None


@pytest.mark.parametrize(("half", "expected"), [(-1, False), (0, True), (1, True), (2, False), (3, False)])
def test_a_trip_may_load_only_the_halves_of_its_own_word_through_an_alias(half, expected):
    build = Builder(AT)
    with build.loop(number(4)) as word:
        build.load(flat(U16, 16), build.apply("add", build.apply("mul", word, 2), half))
        build.emit(ir.Store, flat(U32, 8), (word,), ir.Const(0, U32))
    module = module_of(build)
    facts = Facts(lay_out(module), Ranges(module, blocks=1), LinearForms(module.body))
    assert are_independent(module.body[0], 4, facts) == expected


@pytest.mark.parametrize(("size", "length"), [(128, 64), (96, 32), (72, 8)])
def test_no_run_spans_the_copies_of_two_cores(size, length):
    build = Builder(AT)
    with build.instruction("f", Pipe.V, is_register_code=True):
        build.load(flat(U32, size), build.iota(I64, (64,), axis=0))
    module = module_of(build)
    assert list(run_lengths(module.body, lay_out(module)).values()) == [length]
