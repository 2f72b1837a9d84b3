"""Runs the integer statements of a module for one thread of one block, in plain Python."""

import itertools
import operator

from npujax.kernel import ir

OPS = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "eq", "ne", "lt", "le", "gt", "ge")
}
OPS |= {"and": operator.and_, "or": operator.or_, "not": operator.not_, "minnum": min, "maxnum": max}
OPS |= {"floordiv": operator.floordiv, "shl": operator.lshift, "shr": operator.rshift}


class Stopped(Exception):
    """A check has failed, or a loop is too long. The argument is the fault's code."""


class Jump(Exception):
    """An exit to the label that is the argument."""


def wrap(number, dtype):
    low, high = dtype.limits
    return (number - low) % (high - low + 1) + low


class Interpreter:
    """`stores` gets each store in order. Element `k` of any tensor holds `k * k % 7`."""

    def __init__(self, most_iterations):
        self.most_iterations = most_iterations
        self.values = {}
        self.stores = []

    def get(self, value):
        return value.value if isinstance(value, ir.Const) else self.values[value]

    def run(self, body):
        for statement in body:
            operands = [self.get(operand) for operand in statement.operands()]
            match statement:
                case ir.Pure():
                    self.values[statement.result] = wrap(compute(statement, operands), statement.result.dtype)
                case ir.Load():
                    self.values[statement.result] = self.get(statement.index[0]) ** 2 % 7
                case ir.Store():
                    self.stores.append(operands)
                case ir.Require():
                    if not operands[0]:
                        raise Stopped(statement.code)
                case ir.Exit():
                    raise Jump(statement.label)
                case ir.If():
                    self.run(statement.then if operands[0] else statement.otherwise)
                case ir.Launch():
                    self.run(statement.body)
                case _:
                    self.run_labelled(statement, operands)

    def run_labelled(self, statement, operands):
        positions = itertools.count() if isinstance(statement, ir.While) else [0]
        if isinstance(statement, ir.For):
            positions = range(*operands)
        try:
            for count, position in enumerate(positions):
                if isinstance(statement, ir.For):
                    self.values[statement.result] = position
                    self.values[statement.count] = count
                self.run(statement.body)
                if count == self.most_iterations:
                    raise Stopped("no-progress")
        except Jump as jump:
            if jump.args[0] is not statement.label:
                raise


def values_after(body, arguments):
    interpreter = Interpreter(most_iterations=99)
    interpreter.values.update(arguments)
    interpreter.run(body)
    return interpreter.values


def compute(statement, operands):
    if isinstance(statement, ir.Position):
        return int(statement.of is ir.Coordinate.BLOCK_COUNT)
    if isinstance(statement, ir.Apply):
        return OPS[statement.op](*operands)
    if isinstance(statement, ir.Select):
        return operands[1] if operands[0] else operands[2]
    return operands[0]
