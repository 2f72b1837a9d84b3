"""What every vector tile operation checks of its operands: types, shapes, valid shapes and overlap."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import overlap
from npujax.ops.dtypes import BF16, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64, DType
from npujax.pypto import scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import TileValue
from npujax.pypto.terms import Term, values
from npujax.targets import Pipe

FLOATS = (F16, F32)
NARROW = (I8, U8, I16, U16, I32, U32)
INTEGERS = (*NARROW, I64, U64)
FROM_16_BITS = INTEGERS[2:]
TO_32_BITS = (*NARROW, *FLOATS, BF16)
ALL = (*INTEGERS, *FLOATS, BF16)

Size = Term | ir.Value | int


class Operation:
    """One call, while its operands are being read."""

    def __init__(self, build: Builder, name: str) -> None:
        self.build, self.name = build, name
        self._tiles: list[TileValue] = []
        self._first_statement = len(build.statements)

    def tile(self, given: Any, *dtypes: DType, packed: bool = False) -> ir.Region:
        """An operand, which must have one of `dtypes` if there are any."""
        region = tiles.region(self.build, given)
        if (dtypes and region.view.dtype not in dtypes) or (given.is_packed and not packed):
            names = ", ".join(dtype.name for dtype in dtypes) or "other"
            actual = "FP4" if given.is_packed else region.view.dtype.numpy.name
            raise self.build.refuse(
                "type", f"pl.{self.name} takes {names} tiles as {given.name}, not {actual}"
            )
        self._tiles.append(given)
        return region

    def like(self, given: Any, model: ir.Region, *dtypes: DType) -> ir.Region:
        """An operand of the model's shape and, unless `dtypes` are given, of its type."""
        region = self.tile(given, *(dtypes or (model.view.dtype,)))
        if region.whole and model.whole and region.whole != model.whole:
            shapes = f"{list(region.whole)} and {list(model.whole)}"
            raise self.build.refuse(
                "shape", f"{region.name} and {model.name} must have one shape, not {shapes}"
            )
        self.require_one_layout(region, model)
        return region

    def require_one_layout(self, *regions: ir.Region) -> None:
        """The chip pairs elements by address. In a single row or column, the two layouts agree."""
        names = {x.view.strides[1] == 1: x.name for x in regions if min(x.view.shape) > 1}
        if len(names) > 1:
            message = f"pl.{self.name} needs one layout, but {names[True]} is ND and {names[False]} is DN"
            hint = "pl.reinterpret reads a DN tile as the ND tile of its transpose; pl.transpose turns that"
            raise self.build.refuse("shape", message, help=hint)

    def scalar(self, given: Any, dtype: DType) -> ir.Value:
        return self.build.convert(scalars.scalar(self.build, given, f"this operand of pl.{self.name}"), dtype)

    def choice(self, given: Any, role: str, allowed: Sequence[int]) -> int:
        if not isinstance(given, ir.Const) or given.dtype.is_float or given.value not in allowed:
            raise self.build.refuse("type", f"{role} of pl.{self.name} must be a constant in {list(allowed)}")
        return int(given.value)

    def covering(self, region: ir.Region, rows: Size, columns: Size) -> ir.Region:
        """That much of a tile, all of which must be valid."""
        return self._narrowed(region, region.valid, (rows, columns), "is valid in")

    def holding(self, region: ir.Region, rows: Size, columns: Size) -> ir.Region:
        """That much of a tile, whatever its valid shape."""
        room = tuple(ir.Const(size, I64) for size in region.whole) if region.whole else region.valid
        return self._narrowed(region, room, (rows, columns), "has the shape")

    def _narrowed(
        self, region: ir.Region, room: tuple[ir.Value, ...], sizes: tuple[Size, Size], has: str
    ) -> ir.Region:
        rows, columns = (Term(self.build, size) for size in sizes)
        message = (
            f"{region.name} {has} [{{}}, {{}}], which is less than the [{{}}, {{}}] that pl.{self.name} needs"
        )
        hint = "set the valid shape of every operand" if room is region.valid else None
        fits = values(rows <= room[0], columns <= room[1])
        self.build.require(fits, "out-of-bounds", message, (*room, rows.value, columns.value), hint)
        return dataclasses.replace(region, valid=(rows.value, columns.value))

    def emit(
        self,
        rule: str,
        outs: Sequence[ir.Region],
        operands: Sequence[ir.Region | ir.Value],
        *settings: Any,
        in_place: bool = False,
        scratch: Sequence[ir.Region] = (),
        fault: tuple[str, str] | None = None,
        over: Sequence[ir.Region] = (),
    ) -> None:
        """Emit the operation. With `in_place`, a result may be the very tile that an operand is.

        It does and checks nothing if the last result is empty, or one of the regions that it runs `over`.
        """
        build = self.build
        written = [*outs, *scratch]
        for number, result in enumerate(written):
            for other in (*written[:number], *operands):
                if isinstance(other, ir.Region) and other is not result:
                    self._require_apart(result, other, in_place and number < len(outs))
        has_work = tiles.has_elements(build, *(over or outs[-1:]))
        build.check_only_if(has_work, self._first_statement)
        with build.holding(Pipe.V, tiles.mutex_ids(build, *self._tiles)):
            with build.into([]) as work:
                fields = (tuple(outs), tuple(operands), settings, tuple(scratch), fault)
                build.emit(ir.TileApply, self.name, rule, *fields)
            build.statements += [ir.If(build.at, has_work, tuple(work))] if over else work

    def _require_apart(self, result: ir.Region, other: ir.Region, in_place: bool) -> None:
        if not overlap(result.view.allocation, other.view.allocation):
            return
        (start, lines, length, pitch), (start_2, lines_2, length_2, pitch_2) = map(
            self._lines, (result, other)
        )
        if pitch == pitch_2:  # sub-views side by side share a span of bytes, but no byte
            line, byte = (start_2 - start) // pitch, (start_2 - start) % pitch
            apart = ((byte >= length) | (line >= lines) | (line + lines_2 <= 0)) & (
                (byte + length_2 <= pitch) | (line + 1 >= lines) | (line + lines_2 < 0)
            )
        else:
            ends = (start + (lines - 1) * pitch + length, start_2 + (lines_2 - 1) * pitch_2 + length_2)
            apart = (ends[0] <= start_2) | (ends[1] <= start)
        if in_place and _may_replace(result, other):
            apart |= start.equals(start_2)
        message = (
            f"pl.{self.name} writes {result.name} at byte {{}}, which overlaps {other.name} at byte {{}}"
        )
        hint = "use the very same tile, or bytes of its own" if in_place else "give each its own bytes"
        self.build.require([apart.value], "operand-overlap", message, (start.value, start_2.value), hint)

    def _lines(self, region: ir.Region) -> tuple[Term, Term, Term, int]:
        """The first byte, the number of physical rows, and their length and pitch in bytes."""
        view, outer = region.view, int(region.view.strides[1] > region.view.strides[0])
        lines, count = Term(self.build, region.valid[outer]), Term(self.build, region.valid[1 - outer])
        itemsize, step = view.dtype.itemsize, view.strides[1 - outer]  # `gathermask` skips columns
        length = count * step - (step - 1)
        return tiles.first_byte(self.build, view), lines, length * itemsize, view.strides[outer] * itemsize


def _may_replace(result: ir.Region, operand: ir.Region) -> bool:
    a, b = result.view, operand.view
    is_alike = a.strides == b.strides and a.dtype.itemsize == b.dtype.itemsize
    return (is_alike and a.dtype.is_float == b.dtype.is_float) or (a.dtype, b.dtype) == (F16, F32)


def bounded(region: ir.Region, shape: Sequence[int]) -> ir.Region:
    """The region in a view of this shape, which its valid shape is known not to exceed."""
    return dataclasses.replace(region, view=dataclasses.replace(region.view, shape=tuple(shape)))


def common_bound(*operands: ir.Region | ir.Value) -> tuple[int, ...]:
    shapes = [operand.view.shape for operand in operands if isinstance(operand, ir.Region)]
    return tuple(map(min, zip(*shapes, strict=True)))
