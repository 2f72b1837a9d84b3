"""Small edits of a PyPTO Pro kernel's statements, from which the causes are built."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeGuard

from npujax.golden.kernel_labels import is_tile_sum
from npujax.kernel import ir
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow, Rounding
from npujax.runtime.kernels.rewritten import Lines

_APART = 1 << 24  # bytes between the tiles that are added, far more than UB has


def is_map(statement: ir.Statement) -> TypeGuard[ir.TileApply]:
    return isinstance(statement, ir.TileApply) and statement.rule == "map"


def dtype_of(operand: ir.Value | ir.Region) -> DType:
    return operand.view.dtype if isinstance(operand, ir.Region) else operand.dtype


def formula_dtype(call: ir.TileApply, part: ir.Formula) -> DType:
    if isinstance(part, ir.Step):
        return formula_dtype(call, part.inputs[0])
    return part.dtype if isinstance(part, ir.Convert) else dtype_of(call.inputs[part])


def conversions(call: ir.TileApply) -> Iterator[tuple[DType, DType]]:
    """Yield the source and the target type of each conversion in a map."""
    parts = list(call.settings)
    for part in parts:
        if isinstance(part, ir.Convert):
            yield formula_dtype(call, part.operand), part.dtype
            parts.append(part.operand)
        elif isinstance(part, ir.Step):
            parts += part.inputs


def in_formulas(call: ir.TileApply, change: Callable[[ir.Formula], ir.Formula]) -> ir.TileApply:
    """Return the map with `change` applied to each part of its formulas, inner ones first."""

    def visit(part: ir.Formula) -> ir.Formula:
        if isinstance(part, ir.Step):
            part = dataclasses.replace(part, inputs=tuple(map(visit, part.inputs)))
        elif isinstance(part, ir.Convert):
            part = dataclasses.replace(part, operand=visit(part.operand))
        return change(part)

    return dataclasses.replace(call, settings=tuple(map(visit, call.settings)))


def converted(part: ir.Formula, dtype: DType) -> ir.Formula:
    return ir.Convert(part, dtype, Rounding.RINT)


def cast(lines: Lines, value: ir.Value, dtype: DType) -> ir.Value:
    if value.dtype == dtype:
        return value
    result = ir.Var(dtype)
    lines.add(ir.Cast(lines.at, result, value, Rounding.RINT, Overflow.SATURATE))
    return result


def rounded(lines: Lines, value: ir.Value, narrow: DType | None) -> ir.Value:
    """Return the value rounded to a narrow type, if one is given, and in its own type again."""
    return cast(lines, cast(lines, value, narrow or value.dtype), value.dtype)


def add_running_sum(
    statement: ir.Statement, lines: Lines, total_in: DType | None = None, terms_in: DType | None = None
) -> None:
    """Stand for a tile's sum by loops that add its elements in turn, perhaps rounding to narrow types."""
    if not is_tile_sum(statement):
        return
    source, out = statement.inputs[0], statement.out.view
    assert isinstance(source, ir.Region)
    order = 1 if statement.settings[1] else -1
    kept, summed = source.valid[::order]
    with lines.loop(kept) as outer:
        total = lines.copy(ir.Const(0.0, out.dtype))
        with lines.loop(summed) as inner:
            term = rounded(lines, lines.load(source.view, (outer, inner)[::order]), terms_in)
            lines.add(
                ir.Assign(statement.at, total, rounded(lines, lines.apply("add", total, term), total_in))
            )
        lines.add(ir.Store(statement.at, out, (outer, ir.Const(0, outer.dtype))[::order], total))


@dataclass
class Twins:
    """Tiles that are added to a kernel. Each is laid out like one of its own, in another element type."""

    made: dict[tuple[ir.Allocation, DType], ir.Allocation] = field(default_factory=dict)

    def of(self, region: ir.Region, dtype: DType) -> ir.Region:
        own = region.view.allocation
        if (own, dtype) not in self.made:
            start = _APART * (len(self.made) + 1)

            def scaled(size: int) -> int:
                return size * dtype.itemsize // region.view.dtype.itemsize

            addresses = tuple(start + scaled(address - min(own.addresses)) for address in own.addresses)
            self.made[own, dtype] = dataclasses.replace(
                own, dtype=dtype, slot_bytes=scaled(own.slot_bytes), addresses=addresses
            )
        view = dataclasses.replace(region.view, allocation=self.made[own, dtype], dtype=dtype)
        return dataclasses.replace(region, view=view)
