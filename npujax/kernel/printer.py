"""Prints a module as text, for `npujax plan --ir` and for the tests of passes.

A variable is `%name`, or a number if it has no name. `x+%3` is a view that starts `%3` elements into `x`, and
`x[:2, :%n]` is the valid region of a tile.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from npujax.kernel import ir
from npujax.ops.dtypes import BOOL, DType

_INDENT = "  "


def module_text(module: ir.Module) -> str:
    return "\n".join(_Printer().module(module))


def _type(dtype: DType, shape: ir.Shape) -> str:
    return f"{dtype}{list(shape)}" if shape else str(dtype)


class _Printer:
    """Names variables and labels as it meets them."""

    def __init__(self) -> None:
        self._names: dict[ir.Var | ir.Label, str] = {}
        self._counts: Counter[str] = Counter()

    def module(self, module: ir.Module) -> Iterator[str]:
        parameters = ", ".join(map(self._parameter, module.parameters))
        yield f"kernel {module.name}({parameters}):"
        for tile in module.tiles:
            addresses = ", ".join(map(str, tile.addresses))
            place = f"in {tile.space.name} at {addresses}"
            yield f"{_INDENT}tile {tile.name}: {_type(tile.dtype, tile.shape)} {place}"
        yield from self._body(module.body, 1)

    def _parameter(self, parameter: ir.Parameter) -> str:
        if isinstance(parameter.holds, ir.Var):
            return self._definition(parameter.holds)
        return f"{parameter.name}: {_type(parameter.dtype, parameter.shape)}"

    def _body(self, body: ir.Body, depth: int) -> Iterator[str]:
        indent = _INDENT * depth
        for statement in body:
            if not statement.bodies():
                yield indent + self._leaf(statement)
                continue
            first, *others = statement.bodies()
            yield f"{indent}{self._header(statement)}:"
            yield from self._body(first, depth + 1)
            for other in filter(None, others):
                yield f"{indent}else:"
                yield from self._body(other, depth + 1)

    def _header(self, statement: ir.Statement) -> str:
        match statement:
            case ir.If():
                return f"if {self._value(statement.condition)}"
            case ir.Where():
                return f"where {self._value(statement.mask)}"
            case ir.Scope():
                return f"scope {self._label(statement.label)}"
            case ir.While():
                return f"loop {self._label(statement.label)}"
            case ir.For():
                bounds = self._values(statement.operands())
                label = (
                    f" {self._label(statement.label)}"
                    if statement.label in ir.escapes(statement.body)
                    else ""
                )
                return f"for{label} {self._definition(statement.result)} in range({bounds})"
            case ir.Launch():
                return f"launch {statement.name}[{statement.threads}]"
            case ir.Instruction():
                return f"{statement.name} on {statement.pipe}"
        raise TypeError(f"no text for a {type(statement).__name__}")

    def _leaf(self, statement: ir.Statement) -> str:
        if isinstance(statement, ir.Assign):
            return f"{self._value(statement.result)} <- {self._value(statement.value)}"
        if not statement.results():
            return self._action(statement)
        expression = self._expression(statement)
        return f"{', '.join(map(self._definition, statement.results()))} = {expression}"

    def _expression(self, statement: ir.Statement) -> str:
        """Return the right-hand side of a statement that has results."""
        operands = self._values(statement.operands())
        match statement:
            case ir.Let():
                return operands
            case ir.Apply():
                return f"{statement.op} {operands}"
            case ir.Cast():
                return f"cast {operands} ({statement.rounding}, {statement.overflow})"
            case ir.Bitcast() | ir.Select() | ir.Vote() | ir.Shuffle():
                return f"{type(statement).__name__.lower()} {operands}"
            case ir.WarpReduce():
                return f"warp_{statement.op} {operands}"
            case ir.Position():
                return f"position {statement.of}"
            case ir.Iota():
                return f"iota (axis={statement.axis})"
            case ir.Unstack():
                return f"unstack {operands} (axis={statement.axis})"
            case ir.CreateMask():
                return f"mask {operands}"
            case ir.Call():
                attributes = ", ".join(f"{name}={value}" for name, value in statement.attributes.items())
                return f"call {statement.op} {operands} ({attributes})".removesuffix(" ()")
            case ir.Load():
                return f"load {self._element(statement.view, statement.index)}"
            case ir.Atomic():
                element = self._element(statement.view, statement.index)
                return f"atomic_{statement.op} {element}, {self._values(statement.inputs)}"
            case ir.ReadRegion():
                return f"read {self._region(statement.region)}"
        raise TypeError(f"no text for a {type(statement).__name__}")

    def _action(self, statement: ir.Statement) -> str:
        """Return the text of a statement that has neither results nor bodies."""
        match statement:
            case ir.Store():
                return (
                    f"store {self._element(statement.view, statement.index)}, {self._value(statement.value)}"
                )
            case ir.WriteRegion():
                return f"write {self._region(statement.region)}, {self._value(statement.value)}"
            case ir.Invalidate():
                return f"invalidate {self._region(statement.region)}"
            case ir.Transfer():
                window = f"{self._view(statement.tensor)} (strides {self._values(statement.strides)})"
                window += self._strips(statement.strips)
                word = "from" if statement.direction is ir.Direction.LOAD else "to"
                tile = self._region(statement.tile)
                if statement.converted:
                    tile += f" as {self._value(statement.converted)}"
                return f"transfer {statement.direction} {tile} {word} {window}"
            case ir.Fill():
                window = f"{self._view(statement.view)}[:{self._value(statement.size)}]"
                return f"fill {window}, {self._value(statement.value)}"
            case ir.Dump():
                return f"dump {self._view(statement.view)} (sizes {self._values(statement.sizes)})"
            case ir.Require():
                return f"require {self._value(statement.condition)} ({statement.code})"
            case ir.Probe():
                return f"probe {self._values(statement.values)}"
            case ir.Print():
                return ", ".join([f"print {statement.format!r}", *map(self._value, statement.values)])
            case ir.GridBarrier():
                return "grid barrier"
            case ir.Barrier():
                return "barrier"
            case ir.Sync():
                words = [statement.kind, *statement.pipes, self._values(statement.ids)]
                if len(statement.part) == 1:
                    words.append(f"({statement.part.name} only)".lower())
                return " ".join(words).rstrip()
            case ir.Exit():
                return f"exit {self._label(statement.label)}"
        raise TypeError(f"no text for a {type(statement).__name__}")

    def _view(self, view: ir.View) -> str:
        text = view.allocation.name
        if view.core is not None:
            text += f"@core{view.core}"
        if view.dtype != view.allocation.dtype:
            text += f"<{view.dtype}>"
        if isinstance(view.offset, ir.Var) or view.offset.value:
            text += f"+{self._value(view.offset)}"
        return text

    def _element(self, view: ir.View, index: Iterable[ir.Value]) -> str:
        return f"{self._view(view)}[{self._values(index)}]"

    def _region(self, region: ir.Region) -> str:
        rows, columns = map(self._value, region.valid)
        return f"{self._view(region.view)}[:{rows}, :{columns}]{self._strips(region.strips)}"

    def _strips(self, strips: ir.Strips | None) -> str:
        if strips is None:
            return ""
        return f" ({'NZ' if strips.axis else 'ZN'} {strips.width}, pitch {self._value(strips.pitch)})"

    def _definition(self, variable: ir.Var) -> str:
        return f"{self._value(variable)}: {_type(variable.dtype, variable.shape)}"

    def _values(self, values: Iterable[ir.Value]) -> str:
        return ", ".join(map(self._value, values))

    def _value(self, value: ir.Value) -> str:
        if isinstance(value, ir.Var):
            return self._name(value, f"%{value.name or ''}")
        if value.dtype == BOOL:
            return "true" if value.value else "false"
        return repr(float(value.value) if value.dtype.is_float else int(value.value))

    def _label(self, label: ir.Label) -> str:
        return self._name(label, "^")

    def _name(self, key: ir.Var | ir.Label, stem: str) -> str:
        """Return a name that starts with `stem`, and that nothing else has."""
        if key not in self._names:
            count = self._counts[stem]
            self._counts[stem] += 1
            if len(stem) == 1:
                self._names[key] = f"{stem}{count}"
            else:
                self._names[key] = f"{stem}.{count}" if count else stem
        return self._names[key]
