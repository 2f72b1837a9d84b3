"""The tile operations that reduce one axis: sums, extremes, and the positions of extremes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import I16, I32, I64, U32, U64, DType
from npujax.ops.identities import identity_value
from npujax.pypto.objects import ONE, ZERO
from npujax.pypto.operation import (
    ALL,
    FLOATS,
    INTEGERS,
    NARROW,
    TO_32_BITS,
    DTypes,
    Operation,
    bounded,
    common_bound,
)
from npujax.pypto.tile_arithmetic import binary


class _Reduction(NamedTuple):
    op: str  # the row of the op tables that combines two values
    row_types: DTypes  # that it takes with dim=0, which reduces each row
    column_types: DTypes
    gives_index: bool = False


def _reduce(reduction: _Reduction, call: Operation, out: Any, src: Any, tmp: Any, *, dim: Any = ZERO) -> None:
    axis = 1 - call.choice(dim, "dim", (0, 1))
    source = call.tile(src, *(reduction.row_types if axis == 1 else reduction.column_types))
    if source.inner_axis == 0:
        hint = "pl.reinterpret reads a DN tile as the ND tile of its transpose; reduce that on the other dim"
        message = f"pl.{call.name} reduces ND tiles, but {source.name} is DN"
        raise call.build.refuse("shape", message, help=hint)
    target = call.tile(out, *((I32, U32) if reduction.gives_index else (source.view.dtype,)))
    call.require_line(target, source, axis)
    call.tile(tmp)
    source, target = _fitted(call, source, target, axis)
    with call.instruction(over=[source, target]):
        terms = call.read_padded(source, _neutral(reduction.op, source.view.dtype))
        if reduction.gives_index:
            largest = reduction.op == "maximum"
            call.write_call(
                target, "find_extreme", terms, largest=largest, axis=axis, dtype=target.view.dtype
            )
        else:
            size = terms.shape[axis]
            call.write_call(
                target, "reduce", terms, source.valid[axis], op=reduction.op, axis=axis, size=size
            )


def _fitted(call: Operation, source: ir.Region, target: ir.Region, axis: int) -> tuple[ir.Region, ir.Region]:
    """Return the two in views that agree along the kept axis. The target has one element along the other."""
    sizes = list(source.valid)
    sizes[axis] = ONE
    call.physical_part(target, *sizes)
    target = call.clipped(target, *sizes)
    source_shape = list(common_bound(source, target))
    target_shape = list(source_shape)
    source_shape[axis] = source.view.shape[axis]
    target_shape[axis] = 1
    return bounded(source, source_shape), bounded(target, target_shape)


def _neutral(op: str, dtype: DType) -> float:
    """Return the value that changes no operand. Unlike +0, a -0 leaves a sum of -0 as it is."""
    return -0.0 if op == "add" and dtype.is_float else identity_value(op, dtype)


def _extreme(
    reduction: _Reduction, call: Operation, out: Any, lhs: Any, rhs: Any, *, dim: Any = None
) -> None:
    """With `dim` it reduces `lhs`, and `rhs` is scratch. Without, it works element by element."""
    if dim is None:
        binary(reduction.op, ALL, call, out, lhs, rhs)
    else:
        _reduce(reduction, call, out, lhs, rhs, dim=dim)


_SUM = _Reduction("add", (I16, I32, I64, U64, *FLOATS), ALL)
_MAXIMUM = _Reduction("maximum", (*INTEGERS, *FLOATS), ALL)
_MINIMUM = _Reduction("minimum", (*NARROW, *FLOATS), ALL)

OPERATIONS: dict[str, Callable[..., None]] = {
    "maximum": partial(_extreme, _MAXIMUM),
    "minimum": partial(_extreme, _MINIMUM),
    "sum": partial(_reduce, _SUM),
    "argmax": partial(_reduce, _Reduction("maximum", FLOATS, TO_32_BITS, gives_index=True)),
    "argmin": partial(_reduce, _Reduction("minimum", FLOATS, TO_32_BITS, gives_index=True)),
    "row_sum": partial(_reduce, _SUM),
    "row_max": partial(_reduce, _MAXIMUM),
}
