"""Small edits of a kernel's statements that several hypotheses share. They take scalars and arrays alike."""

from __future__ import annotations

from npujax.golden.kernel_ops import is_tile_sum
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow


def cast(build: Builder, value: ir.Value, dtype: DType) -> ir.Value:
    return build.cast(value, dtype, overflow=Overflow.SATURATE)


def rounded(build: Builder, value: ir.Value, narrow: DType | None) -> ir.Value:
    """Return the value rounded to a narrow type, if one is given, and in its own type again."""
    return cast(build, cast(build, value, narrow or value.dtype), value.dtype)


def tile_sum_in(statement: ir.Statement) -> ir.Call | None:
    """Return the sum that an instruction computes, if it is one."""
    if not isinstance(statement, ir.Instruction):
        return None
    return next(filter(is_tile_sum, statement.body), None)


def add_running_sum(
    statement: ir.Statement, build: Builder, total_in: DType | None = None, terms_in: DType | None = None
) -> None:
    """Replace a tile's sum by loops that add its elements in turn, perhaps rounding to narrow types."""
    reduction = tile_sum_in(statement)
    if reduction is None:
        return
    (body,) = statement.bodies()
    (source,) = (part.region for part in body if isinstance(part, ir.ReadRegion))
    (target,) = (part.region.view for part in body if isinstance(part, ir.WriteRegion))
    axis = 1 if reduction.attributes["axis"] == 1 else 0

    def index(line: ir.Value, position: ir.Value) -> tuple[ir.Value, ir.Value]:
        return (line, position) if axis == 1 else (position, line)

    with build.loop(source.valid[1 - axis]) as line:
        total = build.copy(ir.Const(0.0, target.dtype))
        with build.loop(source.valid[axis]) as position:
            term = rounded(build, build.load(source.view, *index(line, position)), terms_in)
            build.emit(ir.Assign, total, rounded(build, build.apply("add", total, term), total_in))
        build.emit(ir.Store, target, index(line, ir.Const(0, line.dtype)), total)
