"""`printf`, `pto_assert`, `trap` and `dump_data`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.ops.dtypes import BOOL, F32, I64, U64
from npujax.pypto import scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ZERO, Pointer, TensorValue, TileValue, integers
from npujax.pypto.strided import overhang
from npujax.pypto.tensors import require_inside
from npujax.pypto.terms import Term, dot, values
from npujax.targets import Pipe

_CONVERSION = re.compile(r"(%[-+ #0]*\d*(?:\.\d*)?)(.?)", re.DOTALL)
_KINDS = {"d": ("int", "bool"), "i": ("int", "bool"), "u": ("uint", "bool"), "x": ("uint",)}


def _formatted(build: Builder, text: Any, arguments: tuple[Any, ...]) -> tuple[str, tuple[ir.Value, ...]]:
    if not isinstance(text, str):
        raise build.refuse("type", f"the format must be a constant string, not {scalars.kind_of(text)}")
    letters = [letter for _, letter in _CONVERSION.findall(text)]
    if unknown := [letter for letter in letters if letter not in (*_KINDS, "f", "p")]:
        raise build.refuse("type", f"a format has only %d, %i, %u, %x, %f and %p, not %{unknown[0]}")
    if len(letters) != len(arguments):
        raise build.refuse("type", f"the format takes {len(letters)} values, but got {len(arguments)}")
    shown = tuple(_shown(build, *pair) for pair in zip(letters, arguments, strict=True))
    return _CONVERSION.sub(lambda found: "%#x" if found[2] == "p" else found[0], text), shown


def _shown(build: Builder, letter: str, value: Any) -> ir.Value:
    if letter == "p" and isinstance(value, Pointer):
        return value.offset
    if isinstance(value, ir.Value):
        if letter == "f" and value.dtype == F32:
            return value
        if letter in _KINDS and (value.dtype.kind in _KINDS[letter] or value.dtype == I64):
            return build.convert(value, U64 if letter in "ux" else I64)
    raise build.refuse("type", f"%{letter} cannot print {scalars.kind_of(value)}")


def _place(build: Builder, loc: Any) -> str:
    if loc not in (TRUE, FALSE):
        raise build.refuse("type", "loc must be True or False")
    return f"{build.at.file}:{build.at.line}: " if loc == TRUE else ""


def printf(build: Builder, format_str: Any, *arguments: Any, loc: Any = FALSE) -> None:
    text, shown = _formatted(build, format_str, arguments)
    build.emit(ir.Print, _place(build, loc).replace("%", "%%") + text, shown)


def pto_assert(
    build: Builder, source: str, condition: Any, format_str: Any = None, *arguments: Any, loc: Any = FALSE
) -> None:
    """`source` is the text of the condition, which the reader supplies."""
    if scalars.scalar(build, condition, "the condition").dtype != BOOL:
        raise build.refuse("type", f"the condition of pl.pto_assert must be a bool, not {condition.dtype}")
    text, shown = _formatted(build, "" if format_str is None else format_str, arguments)
    heading = f"{_place(build, loc)}Assertion failed: {source}\n".replace("%", "%%")
    message = heading + text + "\n" * (text[-1:] not in ("", "\n"))
    build.emit(ir.If, condition, (), (ir.Print(build.at, message, shown, True),))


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
    """`workspace` is for the Cube core's tiles."""
    if not isinstance(data, TensorValue | TileValue):
        raise build.refuse("type", f"pl.dump_data prints a tensor or a tile, not {scalars.kind_of(data)}")
    if (offsets is None) != (shapes is None) or not isinstance(flag, str | None):
        raise build.refuse("type", "pl.dump_data takes offsets and shapes together, and a string as flag")
    rank, is_tile = len(data.sizes), isinstance(data, TileValue)
    strides = (
        data.strides if isinstance(data, TensorValue) else tuple(ir.Const(n, I64) for n in data.view.strides)
    )
    starts: tuple[ir.Value, ...] = (ZERO,) * rank
    sizes = tiles.region(build, data).valid if is_tile and not data.is_packed else data.sizes
    if offsets is not None:
        starts, sizes = integers(build, offsets, rank, "offsets"), integers(build, shapes, rank, "shapes")
        for start, size, full in zip(starts, sizes, data.sizes, strict=True):
            fits = values(Term(build, start) >= 0, Term(build, size) >= 1, Term(build, full) - size >= start)
            message = f"{{}} elements from {{}} leave an axis of {data.name} that has {{}}"
            build.require(fits, "out-of-bounds", message, (size, start, full))
    view = dataclasses.replace(data.view, offset=(dot(build, starts, strides) + data.view.offset).value)
    if isinstance(data, TensorValue) and overhang(data.argument):
        require_inside(build, view, sizes, strides, "the dump")
    with build.holding(Pipe.V, tiles.mutex_ids(build, data)):
        build.emit(ir.Dump, _place(build, loc) + (flag or data.name), view, sizes, strides)


HANDLERS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (printf, pto_assert, trap, dump_data)}
