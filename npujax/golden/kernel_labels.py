"""What a PyPTO Pro kernel's statements say about its outputs and its indices, whatever their order."""

import math
from collections.abc import Iterator
from typing import TypeGuard

from npujax.golden import sensitivity
from npujax.golden.case import Label
from npujax.golden.inputs import Recipe
from npujax.golden.reaching import Writers, last_writers
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.ops.dtypes import BOOL

Holder = ir.Var | ir.Allocation

_BY_INDEX = (("gather", 1), ("scatter",))  # tile rules, with their settings


def described(statement: ir.Statement) -> str:
    match statement:
        case ir.TileApply():
            what = statement.name
        case ir.Apply():
            what = statement.op
        case ir.Atomic() | ir.WarpReduce():
            what = f"{'atomic' if is_atomic(statement) else 'warp'}_{statement.op}"
        case _:
            what = "the atomic store" if is_atomic(statement) else "the cast"
    return sensitivity.named(what, statement.at)


def is_atomic(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Atomic) or getattr(statement, "direction", "") == "atomic_store"


def is_tile_sum(statement: ir.Statement) -> TypeGuard[ir.TileApply]:
    return getattr(statement, "rule", "") == "reduce" and float_ops(statement) == ["add"]


def float_ops(statement: ir.Statement) -> list[str]:
    """The rows of the op tables with which a statement computes floats."""
    if isinstance(statement, ir.Apply | ir.WarpReduce):
        return [statement.op] * statement.result.dtype.is_float
    return (
        _tile_ops(statement)
        if isinstance(statement, ir.TileApply) and statement.out.view.dtype.is_float
        else []
    )


def _tile_ops(call: ir.TileApply) -> list[str]:
    if call.rule in ("reduce", "partial"):
        return [call.op]
    parts = list(call.settings) if call.rule == "map" else []
    for part in parts:
        parts += (
            part.inputs
            if isinstance(part, ir.Step)
            else [part.operand]
            if isinstance(part, ir.Convert)
            else []
        )
    return [part.op for part in parts if isinstance(part, ir.Step)]


def labels(analysis: Analysis) -> list[Label]:
    found: dict[Holder | ir.Statement, Label] = {}
    writers = last_writers(analysis)
    statements = list(_under_conditions(analysis.module.body, ()))
    before = None
    while before != (before := {holder: (x.kind, x.quantised, x.moved) for holder, x in found.items()}):
        for statement, conditions in statements:
            label = _label(statement, analysis, found, writers)
            steering = sensitivity.joined(found.get(each, sensitivity.UNTOUCHED) for each in conditions)
            label = sensitivity.joined([label, Label(steering.kind, steering.because, moved=True)])
            views = statement.views_written()
            aliases = [each for view in views for each in analysis.layout[view.allocation].allocations]
            holders: list[Holder | ir.Statement] = [*statement.results(), *aliases, statement]
            for holder in holders:
                found[holder] = sensitivity.joined([found.get(holder, sensitivity.UNTOUCHED), label])
    return [found.get(output.holds, sensitivity.UNTOUCHED) for output in analysis.outputs]


def _under_conditions(
    body: ir.Body, conditions: tuple[ir.Var, ...]
) -> Iterator[tuple[ir.Statement, tuple[ir.Var, ...]]]:
    for statement in body:
        yield statement, conditions
        own = tuple(statement.uses()) if isinstance(statement, ir.If | ir.For) else ()
        for inner in statement.bodies():
            yield from _under_conditions(inner, conditions + own)


def _label(
    statement: ir.Statement, analysis: Analysis, found: dict[Holder | ir.Statement, Label], writers: Writers
) -> Label:
    def of(holder: Holder | ir.Statement) -> Label:
        return found.get(holder, sensitivity.UNTOUCHED)

    # An index can change which value is moved, but is no arithmetic on that value.
    stored = [getattr(statement, "value", None)]
    is_move = isinstance(statement, ir.Load | ir.Store | ir.Transfer)
    label = sensitivity.joined(
        [
            *(of(writers.get((statement, view), view.allocation)) for view in statement.views_read()),
            *(
                Label(of(each).kind, of(each).because, moved=True)
                if is_move and each not in stored
                else of(each)
                for each in statement.uses()
            ),
        ]
    )
    match statement:
        case ir.Apply(op=op, result=result):
            return sensitivity.after_op(label, op, described(statement), gives_float=result.dtype.is_float)
        case ir.TileApply():
            return _after_tile_op(label, statement)
        case ir.Cast(result=result, value=value):
            to_integer = not result.dtype.is_float and result.dtype != BOOL
            return sensitivity.after_cast(label, from_float=value.dtype.is_float, to_integer=to_integer)
        case ir.Atomic(op=op, result=result) | ir.WarpReduce(op=op, result=result):
            rounds = result.dtype.is_float and op in ("add", "sub")
            if rounds or op in ("exch", "cas") or (is_atomic(statement) and result in analysis.used):
                return sensitivity.unordered(label, described(statement))
            return Label(label.kind, label.because)
        case ir.Transfer(direction="atomic_store"):
            is_float = statement.tensor.dtype.is_float
            return (
                sensitivity.unordered(label, described(statement))
                if is_float
                else Label(label.kind, label.because)
            )
    return label


def _after_tile_op(label: Label, call: ir.TileApply) -> Label:
    is_float = call.out.view.dtype.is_float
    if call.rule == "reduce" and is_float and call.op in ("add", "mul"):
        return sensitivity.unordered(label, described(call))
    for op in _tile_ops(call):
        label = sensitivity.after_op(label, op, described(call), gives_float=is_float)
    from_float = call.rule == "map" and any(view.dtype.is_float for view in call.views_read())
    return sensitivity.after_cast(
        label, from_float=from_float, to_integer=not is_float and call.rule != "reduce"
    )


def index_recipes(analysis: Analysis) -> dict[int, Recipe]:
    """A range for each integer argument that becomes an index unchanged, or bounds a loop that does."""
    bounds: dict[Holder, int] = {}
    offsets: set[Holder] = set()  # starts and stops of such loops

    def bound(holder: Holder | ir.Const, size: int, *, is_offset: bool = False) -> None:
        if not isinstance(holder, ir.Const) and not holder.dtype.is_float:
            bounds[holder] = min(bounds.get(holder, size), size)
            offsets.update([holder] * is_offset)

    before = None
    while before != (before := (dict(bounds), len(offsets))):
        for statement in reversed(analysis.statements):
            if isinstance(statement, ir.Load | ir.Store | ir.Atomic):
                for index, size in zip(statement.index, statement.view.shape, strict=False):
                    bound(index, size)
            if isinstance(statement, ir.TileApply) and (statement.rule, *statement.settings) in _BY_INDEX:
                table, places = statement.views_read()
                bound(
                    places.allocation,
                    math.prod((table if statement.rule == "gather" else statement.out.view).shape),
                )
            if isinstance(statement, ir.For) and statement.result in bounds:
                for limit in (statement.start, statement.stop):
                    bound(limit, bounds[statement.result] + 1, is_offset=True)
            for source, target in _copies(statement):
                if target in bounds:
                    bound(source, bounds[target], is_offset=target in offsets)
    return {
        number: Recipe(parameters=(0, max(bounds[each.holds] - 1, 0)), ascending=each.holds in offsets)
        for number, each in enumerate(analysis.module.parameters)
        if each.holds in bounds
    }


def _copies(statement: ir.Statement) -> Iterator[tuple[Holder | ir.Const, Holder]]:
    match statement:
        case ir.Let() | ir.Assign() | ir.Cast() | ir.Bitcast() | ir.Shuffle():
            yield statement.value, statement.result
        case ir.Load():
            yield statement.view.allocation, statement.result
        case ir.Store():
            yield statement.value, statement.view.allocation
        case ir.Transfer():
            yield statement.views_read()[0].allocation, statement.views_written()[0].allocation
