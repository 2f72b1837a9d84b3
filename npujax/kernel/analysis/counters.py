"""Recognises a counted `while` loop: one that ends when a counter with a fixed step reaches a fixed bound.

It goes by what the statements do, so `while i < n`, `while not n <= i`, `while more and i + 3 < n` and
`while True: if i >= n: break` are all alike.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.dependences import reached
from npujax.kernel.analysis.final_pass import final_exit
from npujax.kernel.analysis.ranges import is_integer
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_ARITHMETIC = ir.Let | ir.Apply | ir.Cast | ir.Position

_Reaching = set[ir.Assign | None]  # the assignments that a variable may hold; None is its value on entry


@dataclass(frozen=True)
class Displaced:
    """The value `counter + sign * amount`, if it wraps in none of the types that it goes through."""

    counter: ir.Var
    types: frozenset[DType]
    amount: ir.Value | None = None  # invariant in the loop
    sign: int = 1


@dataclass(frozen=True)
class CountedLoop:
    """A loop that goes on only while `tested RELATION bound`, and then sets its counter to `advanced`."""

    tested: Displaced  # by a constant, if at all
    relation: str  # "lt", "le", "gt", "ge" or "ne"
    bound: ir.Value
    advanced: Displaced
    step: ir.Value  # the amount of `advanced`
    test: ir.Apply
    goes_on_if: bool  # the result of `test` with which the loop may go on
    end: ir.Label  # where it jumps otherwise
    invariants: ir.Body  # these statements can move before the loop, and define the bound and the step
    is_read_later: bool  # whether the counter's final value matters

    @property
    def offset(self) -> int:
        """What the test adds to the counter."""
        amount = self.tested.amount
        return self.tested.sign * int(amount.value) if isinstance(amount, ir.Const) else 0


def counted_loop(loop: ir.While, analysis: Analysis) -> CountedLoop | None:
    """Return how a loop counts, if it does. It may be a rewritten copy of one in the analysis."""
    return min(_ways_to_count(loop, analysis), key=_unlikeliness, default=None)


def _unlikeliness(counted: CountedLoop) -> int:
    """Rank the tests of a loop, as in `0 <= i < n`. The bound that the counter moves towards comes first."""
    if counted.relation == "ne":
        return 1
    is_negative = isinstance(counted.step, ir.Const) and counted.step.value < 0
    counts_up = (counted.advanced.sign > 0) != is_negative
    return 0 if counts_up == (counted.relation in ("lt", "le")) else 2


def _outside(loop: ir.While, analysis: Analysis) -> list[ir.Statement]:
    (original,) = (each for each in analysis.watches if each.label is loop.label)
    inside = set(ir.walk((original,)))
    return [statement for statement in analysis.statements if statement not in inside]


def _is_read_later(counter: ir.Var, loop: ir.While, outside: list[ir.Statement]) -> bool:
    """Whether anything may read the counter's final value, even this loop when it is entered again."""
    for statement in outside:
        if counter in statement.uses():
            return True
        if isinstance(statement, ir.While | ir.For):
            inside = list(ir.walk(statement.body))
            repeats_loop = any(isinstance(each, ir.While) and each.label is loop.label for each in inside)
            if repeats_loop and not any(
                isinstance(each, ir.Let) and each.result is counter for each in inside
            ):
                return True
    return False


def _ways_to_count(loop: ir.While, analysis: Analysis) -> Iterator[CountedLoop]:
    body = _LoopBody(loop, analysis)
    outside = _outside(loop, analysis)
    shared = body.changed.keys() & {
        variable for each in outside for variable in (*each.uses(), *each.results())
    }
    for test, tested, op, bound in body.comparisons():
        advanced = body.advanced(tested.counter)
        if advanced is None or advanced.amount is None:
            continue
        step = advanced.amount
        invariants = body.invariants_for(bound, step)
        for goes_on_if, relation in ((True, op), (False, _NEGATED[op])):
            end = final_exit(loop, test, not goes_on_if, invariants, shared)
            # After a `for` loop, nothing tells a lane that broke out from one that should return.
            is_ambiguous = end is not loop.label and loop.label in ir.escapes(loop.body)
            if end and not is_ambiguous and relation != "eq":
                is_read_later = _is_read_later(tested.counter, loop, outside)
                yield CountedLoop(
                    tested, relation, bound, advanced, step, test, goes_on_if, end, invariants, is_read_later
                )


class _LoopBody:
    """How the variables of one loop are computed."""

    def __init__(self, loop: ir.While, analysis: Analysis) -> None:
        self.loop = loop
        self.statements = list(ir.walk(loop.body))
        self.changed = Counter(variable for each in self.statements for variable in each.results())
        defining = [each for each in self.statements if not isinstance(each, ir.Assign)]
        self.local = {variable for each in defining for variable in each.results()}
        # The statement that defines each variable that is not assigned again.
        self.definitions: dict[ir.Value, ir.Statement] = {
            variable: each for each in defining for variable in each.results() if self.changed[variable] == 1
        }
        self.head = set(_head(loop.body, analysis))
        self.invariant: set[ir.Statement] = set()
        for statement in self.statements:
            may_move = statement in self.head or _is_integer_arithmetic(statement)
            is_single = all(variable in self.definitions for variable in statement.results())
            if may_move and is_single and all(map(self.is_invariant, statement.operands())):
                self.invariant.add(statement)

    def is_invariant(self, value: ir.Value) -> bool:
        return value not in self.changed or self.definitions.get(value) in self.invariant

    def invariants_for(self, *values: ir.Value) -> ir.Body:
        """Return the invariant statements at the head of the loop, and those that compute these values."""
        needed = reached(values, {variable: each.operands() for variable, each in self.definitions.items()})
        invariant = (each for each in self.statements if each in self.invariant)
        return tuple(each for each in invariant if each in self.head or not needed.isdisjoint(each.results()))

    def comparisons(self) -> Iterator[tuple[ir.Apply, Displaced, str, ir.Value]]:
        """Yield each statement that compares a counter with an invariant, and its parts, counter first."""
        for statement in self.statements:
            if not isinstance(statement, ir.Apply) or statement.op not in _SWAPPED:
                continue
            left, right = statement.inputs
            for value, op, bound in ((left, statement.op, right), (right, _SWAPPED[statement.op], left)):
                tested = self.shifted(value)
                if tested and _is_small(tested.amount) and self.is_invariant(bound):
                    yield statement, tested, op, bound

    def shifted(self, value: ir.Value) -> Displaced | None:
        """Return a value as a carried integer plus or minus one invariant, if it is that."""
        if isinstance(value, ir.Const) or value.shape or not is_integer(value):
            return None
        if value in self.changed and value not in self.local:
            return Displaced(value, frozenset([value.dtype]))
        match self.definitions.get(value):
            case ir.Let(value=source) | ir.Cast(value=source, overflow=Overflow.WRAP):
                found = self.shifted(source)
                return found and replace(found, types=found.types | {value.dtype})
            case ir.Apply(op="add", inputs=(left, right)):
                return self._sum(left, 1, right) or self._sum(right, 1, left)
            case ir.Apply(op="sub", inputs=(left, right)):
                return self._sum(left, -1, right)
        return None

    def _sum(self, value: ir.Value, sign: int, amount: ir.Value) -> Displaced | None:
        found = self.shifted(value) if self.is_invariant(amount) else None
        if found is None or found.amount is not None:
            return None
        return replace(found, amount=amount, sign=sign)

    def advanced(self, counter: ir.Var) -> Displaced | None:
        """Return the counter's value after an iteration, if it is the same on every path."""
        flow = _Flow(counter)
        reaching = flow.through(self.loop.body, {None})
        if None in reaching or not flow.is_regular:
            return None
        ways = []
        for statement in self.statements:
            if isinstance(statement, ir.Assign) and statement in reaching:
                way = self.shifted(statement.value)
                if way is None or way.counter is not counter:
                    return None
                ways.append(way)
        steps = {(way.types, way.sign, self._formula(way.amount)) for way in ways}
        return ways[0] if len(steps) == 1 else None

    def _formula(self, value: ir.Value | None) -> Hashable:
        """Return a key that is equal for invariants that are computed in the same way."""
        match value and self.definitions.get(value):
            case ir.Position(of=coordinate):
                return coordinate
            case ir.Apply(op=op, inputs=inputs):
                return (op, *map(self._formula, inputs))
            case ir.Cast(result=result, value=source, overflow=Overflow.WRAP) if is_integer(source):
                return (result.dtype, self._formula(source))
        return value


class _Flow:
    """Follows which assignments of one variable reach each point of an iteration."""

    def __init__(self, variable: ir.Var) -> None:
        self.variable = variable
        self.is_regular = True  # each read sees the value on entry, and no inner loop assigns it
        self._arriving: dict[ir.Label, _Reaching] = {}

    def through(self, body: ir.Body, reaching: _Reaching) -> _Reaching:
        """Return what reaches the end of a body, given what reaches its start."""
        for statement in body:
            if self.variable in statement.uses() and not reaching <= {None}:
                self.is_regular = False
            match statement:
                case ir.Assign() if statement.result is self.variable:
                    reaching = {statement}
                case ir.Exit():
                    self._arriving.setdefault(statement.label, set()).update(reaching)
                    reaching = set()
                case ir.If():
                    after_then = self.through(statement.then, reaching)
                    reaching = after_then | self.through(statement.otherwise, reaching)
                case ir.Scope():
                    at_end = self.through(statement.body, reaching)
                    reaching = at_end | self._arriving.pop(statement.label, set())
                case _:
                    for inner in statement.bodies():
                        self.through(inner, reaching)
                        self.is_regular &= self.variable not in ir.assigned_in(inner)
        return reaching


def _is_small(amount: ir.Value | None) -> bool:
    return amount is None or (isinstance(amount, ir.Const) and abs(amount.value) < 2**31)


def _is_integer_arithmetic(statement: ir.Statement) -> bool:
    """Whether a statement computes on scalar integers, and so may run in lanes that would have skipped it."""
    values = (*statement.operands(), *statement.results())
    return isinstance(statement, _ARITHMETIC) and all(is_integer(x) and not x.shape for x in values)


def _head(body: ir.Body, analysis: Analysis) -> Iterator[ir.Statement]:
    """Yield the arithmetic, checks and loads of unchanging memory with which every iteration starts."""
    for statement in ir.walk(body):
        if isinstance(statement, ir.Scope):
            continue
        is_load = isinstance(statement, ir.Load)
        if is_load and analysis.layout[statement.views_read()[0].allocation] in analysis.written:
            return
        if not is_load and not isinstance(statement, _ARITHMETIC | ir.Require):
            return
        yield statement
