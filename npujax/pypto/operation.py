"""What every vector tile operation shares: the checks of its operands, and its instruction."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import overlap
from npujax.ops.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64, DType
from npujax.pypto import layouts, scalars, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.objects import TileValue
from npujax.pypto.terms import Term, values
from npujax.pypto.types import StorageType
from npujax.targets import L1, UB, CoreKind, Pipe

FLOATS = (F16, F32)
FP8 = (F8E4M3FN, F8E5M2)
NARROW = (I8, U8, I16, U16, I32, U32)
INTEGERS = (*NARROW, I64, U64)
FROM_16_BITS = INTEGERS[2:]
TO_32_BITS = (*NARROW, *FLOATS, BF16)
ALL = (*INTEGERS, *FLOATS, BF16)

_ALSO_IN_L1 = ("expands", "fillpad")  # the Cube core runs these on its pipe MTE2
_LOGICAL = ir.Pure | ir.Where | ir.ReadRegion | ir.WriteRegion | ir.Invalidate  # they need no addresses

DTypes = tuple[DType, ...]
Size = Term | ir.Value | int


class Operation:
    """One call of a tile operation. Its handler checks the operands, and then opens an `instruction`."""

    def __init__(self, build: Builder, name: str) -> None:
        self.build = build
        self.name = name
        self._first_statement = len(build.statements)
        self._tiles: list[TileValue] = []
        self._inputs: list[ir.Region] = []
        self._results: list[ir.Region] = []
        self._scratch: list[ir.Region] = []

    def tile(self, given: Any, *dtypes: DType | StorageType, packed: bool = False) -> ir.Region:
        """Return the region of an operand, which must have one of `dtypes` if there are any."""
        spaces = (UB, L1) if self.name in _ALSO_IN_L1 else (UB,)
        tile = tiles.tile_in(self.build, given, f"an operand of pl.{self.name}", *spaces)
        core = CoreKind.CUBE if tile.space is L1 else CoreKind.VECTOR
        tiles.require_core(self.build, f"pl.{self.name}", core, f"of a tile in {tile.space.name}")
        region = tiles.region(self.build, tile)
        if (dtypes and (given.storage or region.view.dtype) not in dtypes) or (
            given.is_packed and not packed
        ):
            names = ", ".join(map(str, dtypes)) or "other"
            actual = given.storage or region.view.dtype.numpy.name
            message = f"pl.{self.name} takes {names} tiles as {given.name}, not {actual}"
            raise self.build.refuse("type", message)
        self._tiles.append(given)
        return region

    def like(self, given: Any, model: ir.Region, *dtypes: DType) -> ir.Region:
        """Return the region of an operand of the model's shape and, unless `dtypes` are given, its type."""
        region = self.tile(given, *(dtypes or (model.view.dtype,)))
        if region.whole and model.whole and region.whole != model.whole:
            shapes = f"{list(region.whole)} and {list(model.whole)}"
            message = f"{region.name} and {model.name} must have one shape, not {shapes}"
            raise self.build.refuse("shape", message)
        self.require_one_layout(region, model)
        return region

    def like_or_scalar(self, given: Any, model: ir.Region) -> ir.Region | ir.Value:
        if isinstance(given, ir.Value):
            return self.scalar(given, model.view.dtype)
        return self.like(given, model)

    def require_one_layout(self, *regions: ir.Region) -> None:
        """Refuse a mix of ND and DN tiles, since the chip pairs elements by address."""
        matrices = [region for region in regions if min(region.view.shape) > 1]
        names = {region.inner_axis: region.name for region in matrices}
        if len(names) > 1:
            message = f"pl.{self.name} needs one layout, but {names[1]} is ND and {names[0]} is DN"
            hint = "pl.reinterpret reads a DN tile as the ND tile of its transpose; pl.transpose turns that"
            raise self.build.refuse("shape", message, help=hint)

    def require_line(self, line: ir.Region, tile: ir.Region, flat_axis: int) -> None:
        """Refuse a row where a column is meant: `dim` is the reverse of NumPy's axis, and easily mistaken."""
        long_axis = 1 - flat_axis
        if not line.whole or line.whole[long_axis] != 1:
            return
        if line.whole[flat_axis] > 1 and tile.view.shape[long_axis] > 1:
            wanted = "[rows, 1]" if flat_axis == 1 else "[1, columns]"
            hint = "dim=0 has one value for each row, and dim=1 one for each column"
            message = f"pl.{self.name} needs {line.name} as {wanted}, not {list(line.whole)}"
            raise self.build.refuse("shape", message, help=hint)

    def scalar(self, given: Any, dtype: DType) -> ir.Value:
        return self.build.convert(scalars.scalar(self.build, given, f"this operand of pl.{self.name}"), dtype)

    def choice(self, given: Any, role: str, allowed: Sequence[int]) -> int:
        """Return the value of an argument that must be one of a few constants."""
        if not isinstance(given, ir.Const) or given.dtype.is_float or given.value not in allowed:
            raise self.build.refuse("type", f"{role} of pl.{self.name} must be a constant in {list(allowed)}")
        return int(given.value)

    def valid_part(self, region: ir.Region, rows: Size, columns: Size) -> ir.Region:
        """Return the first rows and columns of a tile, and require that they are valid."""
        hint = "set the valid shape of every operand"
        return self._part(region, region.valid, (rows, columns), "is valid in", hint)

    def physical_part(self, region: ir.Region, rows: Size, columns: Size) -> ir.Region:
        """Return the first rows and columns of a tile, valid or not, and require that it has them."""
        if region.whole is None:
            hint = "set the valid shape of every operand"
            return self._part(region, region.valid, (rows, columns), "has the shape", hint)
        limits = tuple(ir.Const(size, I64) for size in region.whole)
        return self._part(region, limits, (rows, columns), "has the shape", None)

    def clipped(self, region: ir.Region, rows: ir.Value, columns: ir.Value) -> ir.Region:
        """Return the region with a valid shape of at most so many rows and columns."""
        own_rows, own_columns = (Term(self.build, size) for size in region.valid)
        valid = (own_rows.at_most(rows).value, own_columns.at_most(columns).value)
        return dataclasses.replace(region, valid=valid)

    def _part(
        self, region: ir.Region, limits: Sequence[ir.Value], sizes: Sequence[Size], has: str, hint: str | None
    ) -> ir.Region:
        rows, columns = (Term(self.build, size) for size in sizes)
        needs = f"the [{{}}, {{}}] that pl.{self.name} needs"
        message = f"{region.name} {has} [{{}}, {{}}], which is less than {needs}"
        fits = values(rows <= limits[0], columns <= limits[1])
        self.build.require(fits, "out-of-bounds", message, (*limits, rows.value, columns.value), hint)
        return dataclasses.replace(region, valid=(rows.value, columns.value))

    @contextlib.contextmanager
    def instruction(
        self, *, in_place: bool = False, over: Sequence[ir.Region] = (), makes_fractals: bool = False
    ) -> Iterator[None]:
        """Issue the reads, arithmetic and writes inside the block as one vector instruction.

        With `in_place`, a result may be the very tile that an operand is. The operation does and checks
        nothing if its last result is empty, or one of the regions that it runs `over`.
        """
        build = self.build
        with build.into([]) as body:
            yield
        if not makes_fractals:
            self._require_same_fractals(tuple(body))
        self._require_no_overlap(in_place)
        last = self._results[-1]
        pipe = Pipe.V if build.core is CoreKind.VECTOR else Pipe.MTE2
        has_work = tiles.has_elements(build, *(over or [last]))
        build.check_only_if(has_work, self._first_statement)
        with (
            build.auto_locked(pipe, tiles.mutex_ids(build, *self._tiles)),
            build.when(has_work) if over else contextlib.nullcontext(),
        ):
            build.emit(ir.Instruction, tuple(body), f"pl.{self.name}", pipe, last.valid)

    def read(self, operand: ir.Region | ir.Value) -> ir.Value:
        """Return a tile's elements as an array, or a scalar as it is."""
        if not isinstance(operand, ir.Region):
            return operand
        self._inputs.append(operand)
        return self.build.read(operand)

    def read_padded(self, region: ir.Region, padding: float = 0) -> ir.Value:
        """Return a tile's elements as an array that has `padding` outside the valid region."""
        elements = self.read(region)
        return self.build.select(self.build.inside(region), elements, ir.Const(padding, elements.dtype))

    def read_at(self, region: ir.Region, offsets: ir.Value) -> ir.Value:
        """Return the elements of a whole tile at flat offsets."""
        self._inputs.append(region)
        rows, columns = region.view.shape
        size = rows * columns
        zero = ir.Const(0, offsets.dtype)
        if region.inner_axis == 1:
            row = dataclasses.replace(region.view, shape=(1, size), strides=(size, 1))
            return self.build.load(row, zero, offsets)
        column = dataclasses.replace(region.view, shape=(size, 1), strides=(1, size))
        return self.build.load(column, offsets, zero)

    def write(self, region: ir.Region, value: ir.Value, *, is_padding: bool = False) -> None:
        self._results.append(region)
        self.build.emit(ir.WriteRegion, region, value, is_padding)

    def write_call(
        self, region: ir.Region, op: str, /, *inputs: ir.Value, **attributes: ir.Attribute
    ) -> None:
        """Write the only result of an array op."""
        self.write(region, self.build.call(op, inputs, array_for(region), **attributes))

    def use_as_scratch(self, region: ir.Region) -> None:
        self._scratch.append(region)
        self.build.emit(ir.Invalidate, region)

    def require_each(
        self, region: ir.Region, condition: ir.Value, code: str, message: str, value: ir.Value
    ) -> None:
        """Fault at the first valid element that fails. `message` takes its row, column and value."""
        build = self.build
        row, column = (build.iota(I32, region.view.shape, axis) for axis in (0, 1))
        with build.where(build.inside(region)):
            build.require([condition], code, message, (row, column, value), index_rank=2)

    def _require_same_fractals(self, body: ir.Body) -> None:
        """Refuse a fractal tile unless the operation is elementwise, and all its tiles are cut alike."""
        fractal = next((tile for tile in self._tiles if layouts.is_fractal(tile.layout)), None)
        if fractal is None:
            return
        regions = (*self._inputs, *self._results)
        cuts = {region.strips and (region.strips.axis, region.strips.width) for region in regions}
        if None in cuts or len(cuts) > 1 or not all(isinstance(each, _LOGICAL) for each in ir.walk(body)):
            message = f"pl.{self.name} works on rows as they lie, but {fractal.name} is {fractal.layout.name}"
            hint = "compute on ND tiles, and pl.move the result to this one; or pl.reinterpret it as ND"
            raise self.build.refuse("layout", message, help=hint)

    def _require_no_overlap(self, in_place: bool) -> None:
        written = [*self._results, *self._scratch]
        for number, result in enumerate(written):
            is_scratch = number >= len(self._results)
            for other in (*written[:number], *self._inputs):
                if other is not result and overlap(result.view.allocation, other.view.allocation):
                    self._require_apart(result, other, in_place and not is_scratch)

    def _require_apart(self, result: ir.Region, other: ir.Region, in_place: bool) -> None:
        first = _Footprint.of(self.build, result)
        second = _Footprint.of(self.build, other)
        is_apart = first.is_apart_from(second)
        if in_place and _may_replace(result.view, other.view):
            is_apart |= first.start.equals(second.start)
        writes = f"pl.{self.name} writes {result.name} at byte {{}}"
        message = f"{writes}, which overlaps {other.name} at byte {{}}"
        hint = "use the very same tile, or bytes of its own" if in_place else "give each its own bytes"
        starts = (first.start.value, second.start.value)
        self.build.require([is_apart.value], "operand-overlap", message, starts, hint)


class _Footprint(NamedTuple):
    """The bytes of a region: so many physical rows of one length, a pitch apart."""

    start: Term
    rows: Term
    length: Term
    pitch: int

    @staticmethod
    def of(build: Builder, region: ir.Region) -> _Footprint:
        view = region.view
        if region.strips:  # as one range, from its first line to its last
            axis = region.strips.axis
            width = region.strips.width
            earlier_strips = (Term(build, region.valid[axis]) - 1) // width
            lines = earlier_strips * region.strips.pitch + region.valid[1 - axis]
            line_bytes = width * view.dtype.itemsize
            return _Footprint(tiles.first_byte(build, view), lines, Term(build, line_bytes), line_bytes)
        outer = 1 if view.strides[1] > view.strides[0] else 0
        step = view.strides[1 - outer]  # `gathermask` skips columns
        elements = Term(build, region.valid[1 - outer]) * step - (step - 1)
        start = tiles.first_byte(build, view)
        rows = Term(build, region.valid[outer])
        itemsize = view.dtype.itemsize
        return _Footprint(start, rows, elements * itemsize, view.strides[outer] * itemsize)

    @property
    def end(self) -> Term:
        return self.start + (self.rows - 1) * self.pitch + self.length

    def is_apart_from(self, other: _Footprint) -> Term:
        if self.pitch != other.pitch:
            return (self.end <= other.start) | (other.end <= self.start)
        # Sub-views side by side share a span of bytes, but no byte. Each of the other's rows starts at
        # `byte` in one of our rows, and may run on into the next.
        row = (other.start - self.start) // self.pitch
        byte = (other.start - self.start) % self.pitch
        heads_miss = (byte >= self.length) | (row >= self.rows) | (row + other.rows <= 0)
        tails_miss = (byte + other.length <= self.pitch) | (row + 1 >= self.rows) | (row + other.rows < 0)
        return heads_miss & tails_miss


def _may_replace(result: ir.View, operand: ir.View) -> bool:
    """Whether the chip can write a result over an operand that starts at the same byte."""
    if (result.dtype, operand.dtype) == (F16, F32):
        return True
    is_alike = result.strides == operand.strides and result.dtype.itemsize == operand.dtype.itemsize
    return is_alike and result.dtype.is_float == operand.dtype.is_float


def array_for(region: ir.Region) -> ir.Var:
    """Return a new variable with the type and shape of a region."""
    return ir.Var(region.view.dtype, region.view.shape)


def bounded(region: ir.Region, shape: Sequence[int]) -> ir.Region:
    """Return the region in a view of this shape, which its valid shape is known not to exceed."""
    return dataclasses.replace(region, view=dataclasses.replace(region.view, shape=tuple(shape)))


def common_bound(*regions: ir.Region) -> ir.Shape:
    """Return the largest shape that fits in all the regions' views."""
    return tuple(map(min, zip(*(region.view.shape for region in regions), strict=True)))
