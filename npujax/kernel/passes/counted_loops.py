"""Turns each counted `while` loop into a `for` loop, whose iterations can be known before it runs.

The rest of its condition becomes a `break`. The two loops do the same as long as the counter moves towards
its bound and does not wrap. Where that cannot be proved, a `Require` with the code `ASSUMPTION` comes first.
Its failure is no fault of the kernel: it means that only the original module gives the result.
"""

from __future__ import annotations

import dataclasses

from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.counters import CountedLoop, counted_loop
from npujax.kernel.analysis.ranges import Range, Ranges
from npujax.kernel.builder import Builder
from npujax.kernel.passes.constants import fold_constants, folded_body
from npujax.ops.dtypes import BOOL, I64, DType

ASSUMPTION = "assumption"

# An assumption compares with nothing larger, since an engine may know only values well inside 64 bits.
_MAX_ASSUMED = 2**48


def count_loops(analysis: Analysis, blocks: int) -> Analysis:
    """Return the kernel for a launch on so many blocks, with its counted `while` loops as `for` loops.

    Each loop keeps its label. The kernel keeps its buffers and outputs.
    """
    module = analysis.module
    if not analysis.watches or analysis.may_wait:  # a `while` loop that may wait gives way to other lanes
        return analysis
    ranges = Ranges(module, blocks)
    labels = set()

    def rewrite(statement: ir.Statement) -> ir.Body:
        if not isinstance(statement, ir.While):
            return (statement,)
        counted = counted_loop(statement, analysis)
        replacement = counted and _as_for(statement, counted, ranges)
        if not replacement:
            return (statement,)
        labels.add(statement.label)
        return replacement

    body = ir.rewritten(module.body, rewrite)
    if not labels:
        return analysis
    return analysis.of_rewritten(fold_constants(dataclasses.replace(module, body=body)))


def _as_for(loop: ir.While, counted: CountedLoop, ranges: Ranges) -> ir.Body | None:
    """Return the statements that replace a loop, or None if its assumptions can never hold."""
    assumed = _assumed_ranges(counted, ranges)
    if not all(_overlap(wanted, ranges.of(value)) for value, wanted in assumed):
        return None
    build = Builder(loop.at)
    build.add(*counted.invariants)
    for value, wanted in assumed:
        _assume_within(build, value, ranges.of(value), wanted)
    start, stop, step = _emit_bounds(build, counted, ranges)
    _assume_ends(build, counted, ranges, start, stop, step)
    direction = _direction(counted, ranges)
    counter = counted.tested.counter
    position = ir.Var(I64, name=counter.name)
    with build.into([]) as body:
        current = build.convert(_mirrored(build, position, direction), counter.dtype)
        build.add(*_iteration(loop, counted, current))
    # A carried counter would keep the iterations from running at once, so a formula gives its final value.
    is_carried = counted.is_read_later and bool(ir.escapes(tuple(body)))
    iteration = tuple(body) if is_carried else _without_assignments(tuple(body), counter)
    build.emit(ir.For, iteration, loop.label, position, ir.Var(I64), start, stop, step)
    if counted.is_read_later and not is_carried:
        final = _mirrored(build, _final_position(build, start, stop, step), direction)
        build.emit(ir.Assign, counter, build.convert(final, counter.dtype))
    if counted.end is not loop.label:
        build.emit(ir.Exit, counted.end)
    return tuple(build.statements)


def _direction(counted: CountedLoop, ranges: Ranges) -> int:
    """Return 1 if the loop counts up, and -1 if it counts down."""
    if counted.relation != "ne":
        return 1 if counted.relation in ("lt", "le") else -1
    is_negative = ranges.of(counted.step).high < 0
    return -counted.advanced.sign if is_negative else counted.advanced.sign


def _stop_offset(counted: CountedLoop) -> int:
    """Return what to add to the bound to get the first value of the counter that ends the loop."""
    return {"le": 1, "ge": -1}.get(counted.relation, 0) - counted.offset


def _limits(types: frozenset[DType]) -> Range:
    """Return the integers that all of these types and i64 can hold."""
    lows, highs = zip(*(dtype.limits for dtype in (*types, I64)), strict=True)
    return Range(max(lows), min(highs))


def _counter_limits(counted: CountedLoop) -> Range:
    """Return the values that the counter can take with no wrap in its step or in the test."""
    tested = _limits(counted.tested.types)
    advanced = _limits(counted.advanced.types)
    low = max(advanced.low, tested.low, tested.low - counted.offset)
    high = min(advanced.high, tested.high, tested.high - counted.offset)
    return Range(low, high)


def _assumed_ranges(counted: CountedLoop, ranges: Ranges) -> list[tuple[ir.Value, Range]]:
    """Return the ranges in which the first value, the step and the bound must lie."""
    is_added = _direction(counted, ranges) == counted.advanced.sign
    steps = Range(1, _MAX_ASSUMED) if is_added else Range(-_MAX_ASSUMED, -1)
    least, most = I64.limits
    offset = _stop_offset(counted)
    bounds = Range(max(least - offset, least), min(most - offset, most))
    return [
        (counted.tested.counter, _counter_limits(counted)),
        (counted.step, steps),
        (counted.bound, bounds),
    ]


def _overlap(first: Range, second: Range) -> bool:
    return max(first.low, second.low) <= min(first.high, second.high)


def _assume(build: Builder, condition: ir.Value) -> None:
    build.emit(ir.Require, condition, ASSUMPTION, "this loop does not count straight to its bound")


def _assume_within(build: Builder, value: ir.Value, known: Range, wanted: Range) -> None:
    if known.low < wanted.low:
        _assume(build, build.test("ge", value, max(wanted.low, -_MAX_ASSUMED)))
    if known.high > wanted.high:
        _assume(build, build.test("le", value, min(wanted.high, _MAX_ASSUMED)))


def _mirrored(build: Builder, value: ir.Value, direction: int) -> ir.Value:
    """Return the value or, counting down, `-1 - value`. Unlike a negation, that cannot wrap."""
    return value if direction > 0 else build.apply("sub", -1, value)


def _emit_bounds(build: Builder, counted: CountedLoop, ranges: Ranges) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Emit the start, stop and step of the `for` loop, which always counts up."""
    direction = _direction(counted, ranges)
    counter = counted.tested.counter
    first = build.copy(counter) if counter.dtype == I64 else build.convert(counter, I64)
    start = _mirrored(build, first, direction)
    end = build.convert(counted.bound, I64)
    if _stop_offset(counted):
        end = build.apply("add", end, _stop_offset(counted))
    stop = _mirrored(build, end, direction)
    step = build.convert(counted.step, I64)
    if direction != counted.advanced.sign:
        step = build.apply("sub", 0, step)
    return start, stop, step


def _assume_ends(
    build: Builder, counted: CountedLoop, ranges: Ranges, start: ir.Value, stop: ir.Value, step: ir.Value
) -> None:
    """Emit the assumptions under which the counter gets to a value that ends the loop before it wraps."""
    longest_step = max(map(abs, ranges.of(counted.step)))
    if counted.relation == "ne":
        _assume(build, build.test("le", start, stop))
        if longest_step > 1:
            _assume(build, build.test("eq", build.apply("mod", start, step), build.apply("mod", stop, step)))
        longest_step = 1  # it ends exactly at `stop`
        step = ir.Const(1, I64)
    limits = _counter_limits(counted)
    bounds = ranges.of(counted.bound)
    if _direction(counted, ranges) > 0:
        limit = limits.high
        highest_stop = bounds.high + _stop_offset(counted)
    else:
        limit = -1 - limits.low
        highest_stop = -1 - (bounds.low + _stop_offset(counted))
    if highest_stop - 1 + longest_step > limit:
        _assume(build, build.test("le", stop, build.apply("sub", min(limit, _MAX_ASSUMED) + 1, step)))


def _iteration(loop: ir.While, counted: CountedLoop, current: ir.Value) -> ir.Body:
    """Return the body for an iteration that passes the test, in which the counter starts as `current`."""
    counter = counted.tested.counter
    known: dict[ir.Value, bool] = {counted.test.result: counted.goes_on_if}

    def rewrite(statement: ir.Statement) -> ir.Body:
        if statement in counted.invariants:
            return ()
        if isinstance(statement, ir.Apply) and statement.op == "not" and statement.inputs[0] in known:
            known[statement.result] = not known[statement.inputs[0]]
        if isinstance(statement, ir.Apply) and statement.result in known:
            return (ir.Let(statement.at, statement.result, ir.Const(known[statement.result], BOOL)),)
        return (statement.map_operands(lambda value: current if value is counter else value),)

    return folded_body(ir.rewritten(loop.body, rewrite))


def _without_assignments(body: ir.Body, variable: ir.Var) -> ir.Body:
    return ir.rewritten(body, lambda statement: () if variable in statement.results() else (statement,))


def _final_position(build: Builder, start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
    """Emit the first of `start, start + step, ...` that is not below `stop`."""
    if step == ir.Const(1, I64):
        return build.apply("maxnum", start, stop)
    # The remainders come first, since `start - stop` may wrap.
    difference = build.apply("sub", build.apply("mod", start, step), build.apply("mod", stop, step))
    return build.apply("maxnum", start, build.apply("add", stop, build.apply("mod", difference, step)))
