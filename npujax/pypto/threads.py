"""The `pl.simt` functions that involve other threads: context, atomics, barriers and warps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import TRUE
from npujax.memory.events import SyncKind
from npujax.ops.dtypes import BOOL, F16, F32, I32, I64, U32, U64, DType
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.functions import FLOATS, HALVES, WORDS, check_type
from npujax.pypto.objects import TensorValue, TileValue, Xyz, index_into

_ZERO = ir.Const(0, U32)
_ONE = ir.Const(1, U32)
_WHOLE_WARP = ir.Const(ir.WARP_SIZE, I32)

# The types that each atomic takes in GM. UB takes the same, less the 64-bit ones.
ATOMICS: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "max", "min"), WORDS + FLOATS),
    **dict.fromkeys(("sub", "exch", "cas"), (*WORDS, F32)),
    **dict.fromkeys(("and", "or", "xor"), WORDS),
    **dict.fromkeys(("inc", "dec"), (U32, U64)),
}


def linear_thread_idx(build: Builder) -> ir.Value:
    return build.define(ir.Position, U32, ir.Coordinate.THREAD)


def thread_idx(build: Builder) -> Xyz:
    assert build.threads
    linear = linear_thread_idx(build)
    coordinates = []
    for axis, extent in enumerate(build.threads):
        coordinate = linear
        stride = math.prod(build.threads[:axis])
        if stride > 1:
            coordinate = build.apply("floordiv", coordinate, stride)
        if math.prod(build.threads[axis + 1 :]) > 1:
            coordinate = build.apply("mod", coordinate, extent)
        coordinates.append(coordinate)
    return Xyz(*coordinates)


def block_dim(build: Builder) -> Xyz:
    assert build.threads
    return Xyz(*(build.copy(ir.Const(extent, U32)) for extent in build.threads))


def linear_block_idx(build: Builder) -> ir.Value:
    return build.define(ir.Position, U32, ir.Coordinate.BLOCK)


def block_count(build: Builder) -> ir.Value:
    return build.define(ir.Position, U32, ir.Coordinate.BLOCK_COUNT)


def grid_dim(build: Builder) -> Xyz:
    if not build.grid or build.grid == (1, 1):
        return Xyz(block_count(build), _ONE, _ONE)
    x = build.apply("floordiv", block_count(build), math.prod(build.grid))
    return Xyz(x, *(build.copy(ir.Const(extent, U32)) for extent in build.grid))


def block_idx(build: Builder) -> Xyz:
    linear = linear_block_idx(build)
    if not build.grid or build.grid == (1, 1):
        return Xyz(linear, _ZERO, _ZERO)
    width, height, _ = grid_dim(build)
    row = build.apply("floordiv", linear, width)
    return Xyz(
        build.apply("mod", linear, width),
        build.apply("mod", row, height),
        build.apply("floordiv", row, height),
    )


def atomic(op: str, build: Builder, target: Any, offset: Any, *operands: Any) -> ir.Value | None:
    name = f"atomic_{op}"
    if not isinstance(target, TensorValue | TileValue):
        raise build.refuse("type", f"pl.simt.{name} updates an element of a tensor or tile")
    dtype = target.view.dtype
    in_ub = isinstance(target, TileValue)
    allowed = tuple(t for t in ATOMICS[op] if not (in_ub and t in (I64, U64)))
    check_type(build, f"{name} on a tile" if in_ub else name, dtype, allowed)
    values = tuple(scalars.adopt(build, value, dtype, f"the operand of pl.simt.{name}") for value in operands)
    old = build.define(ir.Atomic, dtype, op, target.view, index_into(build, target, offset), values)
    return None if dtype in HALVES else old


def _atomic_handler(op: str) -> Callable[..., Any]:
    """Return the handler of an atomic, with PyPTO's names for its operands."""
    if op == "cas":
        return lambda build, target, offset, compare, value: atomic(op, build, target, offset, compare, value)
    if op in ("inc", "dec"):
        return lambda build, target, offset, limit: atomic(op, build, target, offset, limit)
    return lambda build, target, offset, value: atomic(op, build, target, offset, value)


def lane_id(build: Builder) -> ir.Value:
    return build.convert(build.apply("and", linear_thread_idx(build), ir.WARP_SIZE - 1), I32)


def _lanemask(pattern: int, inverted: bool, build: Builder) -> ir.Value:
    """Return `pattern` shifted left by the lane id, or the complement of that."""
    mask = build.apply("shl", pattern, lane_id(build))
    return build.apply("not", mask) if inverted else mask


def _predicate(build: Builder, predicate: Any) -> ir.Value:
    value = scalars.scalar(build, predicate, "the predicate")
    if value.dtype == BOOL:
        return value
    return scalars.truth(build, scalars.adopt(build, value, I32, "the predicate"))


def warp_ballot(build: Builder, predicate: Any) -> ir.Value:
    return build.define(ir.Vote, U32, _predicate(build, predicate))


def warp_any(build: Builder, predicate: Any) -> ir.Value:
    return build.convert(build.test("ne", warp_ballot(build, predicate), 0), I32)


def warp_all(build: Builder, predicate: Any) -> ir.Value:
    against = warp_ballot(build, build.apply("not", _predicate(build, predicate)))
    return build.convert(build.test("eq", against, 0), I32)


def _shuffle(build: Builder, name: str, value: Any, control: Any, width: Any) -> ir.Value:
    """Emit a shuffle within groups of `width` lanes. A source outside the group means the lane itself."""
    check_type(build, name, scalars.scalar(build, value).dtype, WORDS + FLOATS)
    dtype = U32 if name.endswith(("up", "down")) else I32
    control = scalars.adopt(build, control, dtype, f"the second operand of pl.simt.{name}")
    width = scalars.adopt(build, width, I32, "width")
    group_mask = scalars.binary(build, "sub", width, ir.Const(1, I32))
    is_power = scalars.binary(build, "eq", scalars.binary(build, "and", width, group_mask), _ZERO)
    message = "width is {}, but must be 1, 2, 4, 8, 16 or 32"
    build.require([is_power, *build.within(width, 1, ir.WARP_SIZE)], "out-of-bounds", message, (width,))
    limit = width if name == "warp_shfl_xor" else _WHOLE_WARP
    in_range = [*build.within(control, 0, ir.WARP_SIZE - 1), scalars.binary(build, "lt", control, limit)]
    message = f"the second operand of pl.simt.{name} is {{}}, but must be at least 0 and below {{}}"
    build.require(in_range, "out-of-bounds", message, (control, limit))

    lane = lane_id(build)
    control = build.convert(control, I32)
    position = build.apply("and", lane, group_mask)  # in its group
    if name == "warp_shfl":
        wanted = build.apply("and", control, group_mask)
    else:
        op = {"warp_shfl_up": "sub", "warp_shfl_down": "add", "warp_shfl_xor": "xor"}[name]
        wanted = build.apply(op, position, control)
    in_group = build.apply("and", build.test("ge", wanted, 0), build.test("lt", wanted, width))
    group_start = build.apply("sub", lane, position)
    source = build.select(in_group, build.apply("add", group_start, wanted), lane)
    return build.define(ir.Shuffle, value.dtype, value, source)


def warp_shfl(build: Builder, value: Any, src_lane: Any, width: Any = _WHOLE_WARP) -> ir.Value:
    return _shuffle(build, "warp_shfl", value, src_lane, width)


def warp_shfl_up(build: Builder, value: Any, delta: Any, width: Any = _WHOLE_WARP) -> ir.Value:
    return _shuffle(build, "warp_shfl_up", value, delta, width)


def warp_shfl_down(build: Builder, value: Any, delta: Any, width: Any = _WHOLE_WARP) -> ir.Value:
    return _shuffle(build, "warp_shfl_down", value, delta, width)


def warp_shfl_xor(build: Builder, value: Any, lane_mask: Any, width: Any = _WHOLE_WARP) -> ir.Value:
    return _shuffle(build, "warp_shfl_xor", value, lane_mask, width)


def _warp_reduce(name: str, op: str, build: Builder, value: Any) -> ir.Value:
    check_type(build, f"warp_reduce_{name}", scalars.scalar(build, value).dtype, (I32, U32, F16, F32))
    return build.define(ir.WarpReduce, value.dtype, op, value)


HANDLERS: dict[str, Callable[..., Any]] = {
    "thread_idx": thread_idx,
    "block_dim": block_dim,
    "block_idx": block_idx,
    "grid_dim": grid_dim,
    "linear_thread_idx": linear_thread_idx,
    "warp_size": lambda build: _WHOLE_WARP,
    **{f"atomic_{op}": _atomic_handler(op) for op in ATOMICS},
    "syncthreads": lambda build: build.emit(ir.Barrier),
    "threadfence": lambda build: build.emit(ir.Sync, SyncKind.THREADFENCE),
    "threadfence_block": lambda build: build.emit(ir.Sync, SyncKind.THREADFENCE_BLOCK),
    "lane_id": lane_id,
    "lanemask_eq": partial(_lanemask, 1, False),
    "lanemask_ge": partial(_lanemask, -1, False),
    "lanemask_gt": partial(_lanemask, -2, False),
    "lanemask_lt": partial(_lanemask, -1, True),
    "lanemask_le": partial(_lanemask, -2, True),
    "warp_active_mask": lambda build: warp_ballot(build, TRUE),
    "warp_ballot": warp_ballot,
    "warp_any": warp_any,
    "warp_all": warp_all,
    "warp_shfl": warp_shfl,
    "warp_shfl_up": warp_shfl_up,
    "warp_shfl_down": warp_shfl_down,
    "warp_shfl_xor": warp_shfl_xor,
    "warp_reduce_add": partial(_warp_reduce, "add", "add"),
    "warp_reduce_max": partial(_warp_reduce, "max", "maxnum"),
    "warp_reduce_min": partial(_warp_reduce, "min", "minnum"),
}
