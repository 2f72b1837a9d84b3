"""Removing repeated integer work keeps every store and the first fault, in seeded random programs."""

import dataclasses
import itertools
import random

import pytest

from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.kernel.passes.redundancy import remove_redundancy
from npujax.kernel.verifier import verify
from npujax.ops.dtypes import I64
from tests.kernel.interpreter import Interpreter, Stopped
from tests.kernel.modules import AT, module_of, number, tensor

OUT = tensor("out", I64, 8)


class Writer:
    """Draws from few values and ops, so that formulas and checks repeat."""

    def __init__(self, seed, arguments):
        self.rng = random.Random(seed)
        self.build = Builder(AT)
        self.variables = [self.build.copy(self.rng.choice([each, number(4)])) for each in arguments]
        self.codes = map(str, itertools.count())

    def value(self, values):
        return self.rng.choice([*self.variables, *values[-3:], number(0), number(2)])

    def condition(self, values):
        op = self.rng.choice(["le", "le", "ge", "lt", "ne"])
        test = self.build.test(op, self.value(values), self.value(values))
        if self.rng.random() < 0.6:
            return test
        return self.build.apply(self.rng.choice(["and", "or", "or"]), test, self.condition(values))

    def through_slots(self, values):
        """Set the variable that one selector chooses, and read that of another, which is often the same."""
        build = self.build
        writer = build.apply("mod", self.value(values), self.rng.choice([2, 2, 3]))
        reader = self.rng.choice([writer, writer, build.apply("mod", self.value(values), 2)])
        value = self.value(values)
        for slot, variable in enumerate(self.variables):
            build.assign_if(build.test("eq", writer, slot), variable, value)
        first, second = map(build.copy, self.variables)
        return build.select(build.test("eq", reader, 1), second, first)

    def body(self, values, labels, depth):
        with self.build.into([]) as body:
            for _ in range(self.rng.randint(2, 8)):
                self.statement(values, labels, depth)
        return tuple(body)

    def statement(self, values, labels, depth):
        build = self.build
        kinds = ["apply", "apply", "copy", "copy", "assign", "assign", "store", "store", "require", "exit"]
        kinds += ["by_constant", "by_constant", "slots"]
        match self.rng.choice(kinds + (["if", "for", "scope"] if depth else [])):
            case "apply":
                op = self.rng.choice(["add", "sub", "minnum", "maxnum"])
                values.append(build.apply(op, self.value(values), self.value(values)))
            case "by_constant":
                op = self.rng.choice(["mul", "mod", "floordiv"])
                values.append(build.apply(op, self.value(values), self.rng.choice([2, 3, 4])))
            case "slots":
                values.append(self.through_slots(values))
            case "copy":
                values.append(build.copy(self.value(values)))
            case "assign":
                build.emit(ir.Assign, self.rng.choice(self.variables), self.value(values))
            case "store":
                build.emit(ir.Store, OUT, (self.value(values),), build.convert(self.condition(values), I64))
            case "require":
                build.emit(ir.Require, self.condition(values), next(self.codes), "")
            case "exit" if labels:
                build.emit(ir.If, self.condition(values), (ir.Exit(AT, self.rng.choice(labels)),))
            case "if":
                condition = self.condition(values)
                build.emit(ir.If, condition, *(self.body([*values], labels, depth - 1) for _ in range(2)))
            case "for":
                label = ir.Label()
                counter = ir.Var(I64)
                body = self.body([*values, counter], [*labels, label], depth - 1)
                bounds = self.rng.choice([(0, 3, 1), (-2, 5, 2), (4, 13, 4), (1, 6, 2)])
                build.emit(ir.For, body, label, counter, ir.Var(I64), *map(number, bounds))
            case "scope":
                label = ir.Label()
                build.emit(ir.Scope, self.body([*values], [*labels, label], depth - 1), label)


def outcome(module, arguments):
    interpreter = Interpreter(most_iterations=9)
    interpreter.values.update(arguments)
    try:
        interpreter.run(module.body)
    except Stopped as fault:
        return interpreter.stores, fault.args
    return interpreter.stores, None


def test_random_programs_keep_their_stores_and_their_first_fault():
    removed = 0
    for seed in range(150):
        arguments = [ir.Var(I64), ir.Var(I64)]
        writer = Writer(seed, arguments)
        writer.build.add(*writer.body(list(arguments), [], depth=2))
        module = module_of(writer.build, OUT)
        scalars = (ir.Parameter("n", I64, AT, argument) for argument in arguments)
        module = dataclasses.replace(module, parameters=(*module.parameters, *scalars))
        simplified = remove_redundancy(module, blocks=1)
        verify(simplified)
        removed += len(list(ir.walk(module.body))) - len(list(ir.walk(simplified.body)))
        for values in itertools.product([-1, 0, 2], repeat=2):
            given = dict(zip(arguments, values, strict=True))
            assert outcome(simplified, given) == outcome(module, given), (seed, values)
    assert removed


def test_a_check_that_has_been_made_goes():
    size = ir.Var(I64)
    build = Builder(AT)
    valid = build.copy(number(0))
    build.emit(ir.Assign, valid, build.apply("minnum", size, 8))
    for code in ("first", "second"):
        rows = build.copy(valid)
        build.emit(
            ir.Require, build.apply("and", build.test("ge", rows, 0), build.test("le", rows, 8)), code, ""
        )
    module = dataclasses.replace(module_of(build), parameters=(ir.Parameter("size", I64, AT, size),))
    minimum, test, check = remove_redundancy(module, blocks=1).body
    assert (minimum.op, test.op, check.code) == ("minnum", "ge", "first")


@pytest.mark.parametrize(("op", "checks"), [("and", 1), ("or", 2)])
def test_one_side_of_a_condition_is_known_only_after_an_and(op, checks):
    size = ir.Var(I64)
    build = Builder(AT)
    sides = [build.test("ge", size, 0), build.test("eq", size, -5)]
    build.emit(ir.Require, build.apply(op, *sides), "both", "")
    build.emit(ir.Require, sides[0], "one", "")
    module = dataclasses.replace(module_of(build), parameters=(ir.Parameter("size", I64, AT, size),))
    assert sum(isinstance(each, ir.Require) for each in remove_redundancy(module, blocks=1).body) == checks


def test_a_branch_may_hold_the_first_value_of_a_variable():
    """A draining pipeline skips a join of two arms, of which constants may leave only one."""
    size = ir.Var(I64)
    joined = ir.Var(I64)
    build = Builder(AT)
    is_running = build.test("gt", size, 0)
    build.assign_if(is_running, joined, size)
    with build.when(is_running):
        build.emit(ir.Store, OUT, (number(0),), joined)
    module = module_of(build, OUT)
    module = dataclasses.replace(module, parameters=(*module.parameters, ir.Parameter("n", I64, AT, size)))
    simplified = remove_redundancy(module, blocks=1)
    verify(simplified)
    assert outcome(simplified, {size: 3}) == ([[0, 0, 3]], None)
