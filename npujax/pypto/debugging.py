"""The calls that show values or stop the outer kernel: `printf`, `pto_assert`, `trap` and `dump_data`."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, F32, I64, U64
from npujax.pypto import layouts, scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, Pointer, TensorValue, TileValue, integers
from npujax.pypto.strided import overhang
from npujax.pypto.tensors import require_inside
from npujax.pypto.terms import Term, dot, values
from npujax.targets import L0C, UB, CoreKind, Pipe

_CONVERSION = re.compile(r"(%[-+ #0]*\d*(?:\.\d*)?)(.?)", re.DOTALL)
# The kinds of type that each letter prints.
_KINDS = {"d": ("int", "bool"), "i": ("int", "bool"), "u": ("uint", "bool"), "x": ("uint",)}


def _formatted(build: Builder, text: Any, arguments: tuple[Any, ...]) -> tuple[str, tuple[ir.Value, ...]]:
    """Check a format against its arguments, and return both as Python's `%` operator takes them."""
    if not isinstance(text, str):
        raise build.refuse("type", f"the format must be a constant string, not {scalars.kind_of(text)}")
    letters = [letter for _, letter in _CONVERSION.findall(text)]
    unknown = [letter for letter in letters if letter not in (*_KINDS, "f", "p")]
    if unknown:
        raise build.refuse("type", f"a format has only %d, %i, %u, %x, %f and %p, not %{unknown[0]}")
    if len(letters) != len(arguments):
        raise build.refuse("type", f"the format takes {len(letters)} values, but got {len(arguments)}")
    shown = tuple(_printed_value(build, *pair) for pair in zip(letters, arguments, strict=True))
    return _CONVERSION.sub(lambda found: "%#x" if found[2] == "p" else found[0], text), shown


def _printed_value(build: Builder, letter: str, value: Any) -> ir.Value:
    if letter == "p" and isinstance(value, Pointer):
        return value.offset
    if isinstance(value, ir.Value):
        if letter == "f" and value.dtype == F32:
            return value
        if letter in _KINDS and (value.dtype.kind in _KINDS[letter] or value.dtype == I64):
            return build.convert(value, U64 if letter in "ux" else I64)
    raise build.refuse("type", f"%{letter} cannot print {scalars.kind_of(value)}")


def _location_prefix(build: Builder, loc: Any) -> str:
    if loc not in (TRUE, FALSE):
        raise build.refuse("type", "loc must be True or False")
    return f"{build.at.file}:{build.at.line}: " if loc == TRUE else ""


def printf(build: Builder, format_str: Any, *arguments: Any, loc: Any = FALSE) -> None:
    text, shown = _formatted(build, format_str, arguments)
    build.emit(ir.Print, _location_prefix(build, loc).replace("%", "%%") + text, shown)


def pto_assert(
    build: Builder, source: str, condition: Any, format_str: Any = None, *arguments: Any, loc: Any = FALSE
) -> None:
    """Print a message where the condition is false. The reader supplies its text as `source`."""
    if scalars.scalar(build, condition, "the condition").dtype != BOOL:
        raise build.refuse("type", f"the condition of pl.pto_assert must be a bool, not {condition.dtype}")
    text, shown = _formatted(build, "" if format_str is None else format_str, arguments)
    heading = f"{_location_prefix(build, loc)}Assertion failed: {source}\n".replace("%", "%%")
    if text and not text.endswith("\n"):
        text += "\n"
    failure = ir.Print(build.at, heading + text, shown, is_assertion=True)
    build.emit(ir.If, condition, (), (failure,))


def trap(build: Builder) -> None:
    build.emit(ir.Require, FALSE, "trap", "the kernel calls pl.trap()")


def dump_data(
    build: Builder,
    data: Any,
    offsets: Any = None,
    shapes: Any = None,
    *,
    workspace: Any = None,
    loc: Any = FALSE,
    flag: Any = None,
) -> None:
    """Print a tensor, a tile's valid shape, or a window of either. The `workspace` is left as it is."""
    if not isinstance(data, TensorValue | TileValue):
        raise build.refuse("type", f"pl.dump_data prints a tensor or a tile, not {scalars.kind_of(data)}")
    if (offsets is None) != (shapes is None) or not isinstance(flag, str | None):
        raise build.refuse("type", "pl.dump_data takes offsets and shapes together, and a string as flag")
    rank = len(data.sizes)
    starts: tuple[ir.Value, ...] = (ZERO,) * rank
    sizes = data.sizes
    if isinstance(data, TensorValue):
        strides = data.strides
    else:
        strides = scalars.constants(data.view.strides)
        if not data.is_packed:
            sizes = tiles.region(build, data).valid
    if offsets is not None:
        starts = integers(build, offsets, rank, "offsets")
        sizes = integers(build, shapes, rank, "shapes")
        for start, size, full in zip(starts, sizes, data.sizes, strict=True):
            fits = values(Term(build, start) >= 0, Term(build, size) >= 1, Term(build, full) - size >= start)
            message = f"{{}} elements from {{}} leave an axis of {data.name} that has {{}}"
            build.require(fits, "out-of-bounds", message, (size, start, full))
    title = _location_prefix(build, loc) + (flag or data.name)
    if isinstance(data, TileValue):
        _check_printable(build, data, workspace)
        if layouts.is_fractal(data.layout):
            _dump_fractals(build, title, data, starts, sizes)
            return
    offset = dot(build, starts, strides) + data.view.offset
    view = dataclasses.replace(data.view, offset=offset.value)
    if isinstance(data, TensorValue) and overhang(data.argument):
        require_inside(build, view, sizes, strides, "the dump")
    _emit_dump(build, data, title, view, sizes, strides)


def _check_printable(build: Builder, tile: TileValue, workspace: Any) -> None:
    tiles.tile_in(build, tile, "the tile of pl.dump_data", UB, L0C)
    core = CoreKind.VECTOR if tile.space is UB else CoreKind.CUBE
    tiles.require_core(build, "pl.dump_data", core, f"of a tile in {tile.space.name}")
    if tile.space is UB:
        return
    if not isinstance(workspace, TensorValue) or workspace.view.dtype != tile.view.dtype:
        message = (
            f"pl.dump_data of the Acc tile {tile.name} needs a tensor of {tile.view.dtype} as workspace="
        )
        raise build.refuse("type", message)
    room = functools.reduce(operator.mul, workspace.sizes, Term(build, 1))
    needed = math.prod(tile.view.shape)
    message = f"the workspace {workspace.name} has {{}} elements, but {tile.name} has {needed}"
    build.require(values(room >= needed), "out-of-bounds", message, (room.value,))


def _dump_fractals(
    build: Builder, title: str, tile: TileValue, starts: tuple[ir.Value, ...], sizes: tuple[ir.Value, ...]
) -> None:
    """Print a window of the logical matrix, which may start inside a strip."""
    whole = tiles.region(build, tile)
    assert whole.strips is not None
    axis = whole.strips.axis
    skipped = Term(build, starts[axis]) % whole.strips.width
    first = list(starts)
    first[axis] = (Term(build, starts[axis]) - skipped).value
    extents = list(sizes)
    extents[axis] = (skipped + sizes[axis]).value
    view = tiles.window(build, whole, first, extents).view
    strides = scalars.constants(view.strides)
    _emit_dump(build, tile, title, view, tuple(extents), strides, whole.strips, skipped.value)


def _emit_dump(build: Builder, data: TensorValue | TileValue, *fields: Any) -> None:
    pipe = Pipe.V if build.core is CoreKind.VECTOR else Pipe.FIX
    with build.auto_locked(pipe, tiles.mutex_ids(build, data)), build.instruction("pl.dump_data", pipe):
        build.emit(ir.Dump, *fields)


HANDLERS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (printf, pto_assert, trap, dump_data)}
