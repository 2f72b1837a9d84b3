"""Checks the rules of the IR that engines rely on. A breach is a bug in a front end or a pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from npujax.kernel import ir
from npujax.kernel.builder import broadcast_shape
from npujax.ops.dtypes import BOOL

_ELEMENTWISE = ir.Pure | ir.Call | ir.Load | ir.Store | ir.Require | ir.Probe | ir.WriteRegion | ir.Where
_NEEDS_A_PIPE = ir.ReadRegion | ir.WriteRegion | ir.Invalidate | ir.Transfer | ir.Fill | ir.Dump
_MAY_SUSPEND = ir.Barrier | ir.While | ir.Launch | ir.WarpFunction
_TAKES_SCALARS = ir.If | ir.For | ir.Atomic | ir.WarpFunction | ir.CreateMask | ir.Print | ir.Sync


class InvalidModuleError(AssertionError):
    def __init__(self, statement: ir.Statement, problem: str) -> None:
        at = statement.at
        super().__init__(f"a bug in npujax: the {type(statement).__name__} for {at.file}:{at.line} {problem}")


@dataclass(frozen=True)
class _Context:
    """What surrounds a statement."""

    defined: set[ir.Var]  # so far, in source order
    labels: tuple[ir.Label, ...] = ()
    in_launch: bool = False
    in_instruction: bool = False
    in_where: bool = False


def verify(module: ir.Module) -> None:
    """Raise `InvalidModuleError` at the first statement that breaks a rule."""
    scalars = {parameter.holds for parameter in module.parameters if isinstance(parameter.holds, ir.Var)}
    _verify_body(module.body, _Context(scalars))


def _verify_body(body: ir.Body, context: _Context) -> None:
    for statement in body:
        for problem in (*_misplacements(statement, context), *_type_errors(statement)):
            raise InvalidModuleError(statement, problem)
        context.defined.update(statement.results())
        if isinstance(statement, ir.Launch | ir.Instruction):
            _verify_closed(statement, context)
            continue
        inner_context = context
        if isinstance(statement, ir.Scope | ir.While | ir.For):
            inner_context = replace(context, labels=(*context.labels, statement.label))
        elif isinstance(statement, ir.Where):
            inner_context = replace(context, in_where=True)
        for inner in statement.bodies():
            _verify_body(inner, inner_context)


def _verify_closed(statement: ir.Launch | ir.Instruction, context: _Context) -> None:
    """Verify a body that no jump leaves, and whose variables end with it."""
    local = {variable for inner in ir.walk(statement.body) for variable in inner.results()} - context.defined
    in_launch = isinstance(statement, ir.Launch)
    _verify_body(statement.body, _Context(context.defined, in_launch=in_launch, in_instruction=not in_launch))
    context.defined.difference_update(local)


def _misplacements(statement: ir.Statement, context: _Context) -> Iterator[str]:
    if not context.defined.issuperset(statement.uses()):
        yield "uses a variable that is not defined there"
    if isinstance(statement, ir.Exit) and statement.label not in context.labels:
        yield "jumps to a label that is not around it"
    if isinstance(statement, ir.Launch | ir.Instruction) and (context.in_launch or context.in_instruction):
        yield "is inside a launch or an instruction"
    if isinstance(statement, ir.WarpFunction) and not context.in_launch:
        yield "is outside any launch"
    if isinstance(statement, _NEEDS_A_PIPE) and not context.in_instruction:
        yield "is outside any instruction, and so has no pipe"
    if isinstance(statement, _MAY_SUSPEND) and context.in_instruction:
        yield "may wait inside an instruction"
    if context.in_where and not isinstance(statement, _ELEMENTWISE):
        yield "is not elementwise, but is under a mask"
    if context.in_where and isinstance(statement, ir.WriteRegion) and statement.region.strips:
        yield "writes whole lines of a fractal tile, but is under a mask"


def _type_errors(statement: ir.Statement) -> Iterator[str]:
    if isinstance(statement, _TAKES_SCALARS) and any(operand.shape for operand in statement.operands()):
        yield "takes only scalars"
    if len({value.dtype for value in _alike(statement)}) > 1:
        yield "mixes element types"
    if isinstance(statement, ir.If | ir.Require | ir.Select) and statement.condition.dtype != BOOL:
        yield "has a condition that is no boolean"
    if isinstance(statement, ir.Bitcast) and statement.result.dtype.bits != statement.value.dtype.bits:
        yield "changes the width"
    if isinstance(statement, ir.Let) and statement.result.shape != broadcast_shape(
        statement.result, statement.value
    ):
        yield "has a result of another shape than its operands"
    is_broadcast = isinstance(statement, ir.Apply | ir.Cast | ir.Bitcast | ir.Select | ir.Load)
    if is_broadcast and statement.results()[0].shape != broadcast_shape(*statement.operands()):
        yield "has a result of another shape than its operands"


def _alike(statement: ir.Statement) -> tuple[ir.Value | ir.View, ...]:
    """Return the parts of a statement that must have one element type."""
    if isinstance(statement, ir.Let | ir.Assign | ir.Shuffle | ir.WarpReduce):
        return (statement.result, statement.value)
    if isinstance(statement, ir.Apply):
        return statement.inputs
    if isinstance(statement, ir.Select):
        return (statement.result, statement.chosen, statement.otherwise)
    if isinstance(statement, ir.Store | ir.Fill):
        return (statement.view, statement.value)
    if isinstance(statement, ir.WriteRegion):
        return (statement.region.view, statement.value)
    if isinstance(statement, ir.Transfer) and statement.converted:
        return (statement.tensor, statement.converted)
    if isinstance(statement, ir.Load | ir.Atomic | ir.ReadRegion):
        return (statement.result, statement.effects()[0].view)
    return ()
