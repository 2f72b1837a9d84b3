"""The transfers from Acc: to a tensor, to the UB of one or both vector cores, and to L1."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from npujax.diagnostics import Error
from npujax.kernel import ir
from npujax.pypto import layouts, tiles
from npujax.pypto.builder import Builder
from npujax.pypto.cube.way_out import read_converted
from npujax.pypto.objects import ZERO, TensorValue, TileValue, declared_type, integers, member
from npujax.pypto.operation import bounded, common_bound
from npujax.pypto.phases import phased
from npujax.pypto.terms import Term
from npujax.pypto.types import AccToVecMode
from npujax.pypto.windows import Window
from npujax.targets import L1, UB, CoreKind, Pipe

# For each dual mode: the axis that it splits, and the multiple to which the first core's share is rounded up.
_SPLITS = {AccToVecMode.DualModeSplitM: (0, 1), AccToVecMode.DualModeSplitN: (1, 16)}


class Options(NamedTuple):
    """The keywords that only a transfer from Acc takes."""

    relu_pre_mode: Any
    scale: Any
    phase: Any


class _Share(NamedTuple):
    """The part of Acc that goes to one vector core, or to L1."""

    source: ir.Region
    core: int | None  # the vector core's place in the block
    spoiled: ir.Region | None = None  # what the chip writes beyond that, since it rounds the halves up


def refuse_options(build: Builder, name: str, tile: TileValue, options: Options) -> None:
    """Refuse any of the options for a transfer from a tile that is not in Acc."""
    for keyword, value in zip(Options._fields, options, strict=True):
        if value is not None and getattr(value, "name", None) != "Unspecified":
            message = (
                f"{name} takes {keyword}= only from an Acc tile, but {tile.name} is in {tile.space.name}"
            )
            raise build.refuse("type", message)


def no_path(build: Builder, name: str, dst: TileValue, src: TileValue) -> Error:
    source, target = (layouts.MEMORY_SPACES[tile.space].name for tile in (src, dst))
    hint = "data go between Vec and Mat, from Mat to the operands of a product, and from Acc to Vec or Mat"
    return build.refuse("type", f"pl.{name} has no path from {source} to {target}", help=hint)


def store(
    build: Builder,
    direction: ir.Direction,
    tensor: TensorValue,
    acc: TileValue,
    window: Window,
    options: Options,
) -> None:
    """Write Acc's valid region to a window of a tensor, converting it on the way."""
    region, view, strides, strips = window
    with _instruction(build, "store", region, options, acc):
        converted = _read(build, region, tensor, options)
        build.emit(ir.Transfer, direction, region, view, strides, None, None, strips, converted)


def move(
    build: Builder,
    name: str,
    dst: TileValue,
    acc: TileValue,
    offset: Any,
    mode: Any,
    options: Options,
    *,
    inserts: bool,
) -> None:
    """Copy Acc's valid region or, from an offset in it, the target's. An insert's offset is in `dst`."""
    _check_move(build, name, dst, acc, mode, options)
    if dst.space is L1:
        mode = None
    first_check = len(build.statements)
    source = tiles.region(build, acc)
    target = tiles.region(build, dst)
    starts = (ZERO, ZERO) if offset is None else integers(build, offset, 2, "offset")
    if offset is not None and not inserts:
        source = _extracted(build, acc, source, starts, target, mode)
    shares = _shares(build, source, target, mode)
    place = starts if inserts else None
    parts = [_part_for(build, dst, target, share, place) for share in shares]
    build.check_only_if(tiles.has_elements(build, source), first_check)

    shape = common_bound(source, target)
    with _instruction(build, name, source, options, acc, dst):
        for share, part in zip(shares, parts, strict=True):
            converted = _read(build, bounded(share.source, shape), dst, options)
            build.emit(ir.WriteRegion, bounded(part, shape), converted)
            if share.spoiled and not inserts:
                build.emit(ir.Invalidate, _in_core(share.spoiled, share.core))


def _check_move(
    build: Builder, name: str, dst: TileValue, acc: TileValue, mode: Any, options: Options
) -> None:
    reaches_l1 = dst.space is L1 and dst.layout in (layouts.NZ, layouts.ND)
    if dst.space is not UB and not reaches_l1:
        raise no_path(build, name, dst, acc)
    tiles.require_core(build, f"pl.{name}", CoreKind.CUBE, "from Acc")
    if mode is not None:
        member(build, mode, AccToVecMode, "acc_to_vec_mode")
    if dst.space is L1:
        return
    if CoreKind.VECTOR not in build.cores:
        message = f"{dst.name} is in the UB of a vector core, but the kernel has no vector section"
        raise build.refuse("syntax", message, help="read it under `with pl.section_vector():`")
    if mode in _SPLITS and isinstance(options.scale, TileValue):
        hint = "use SingleModeVec0 and SingleModeVec1"
        raise build.refuse("type", f"{mode.name} takes no scale for each column", help=hint)


def _part_for(
    build: Builder, dst: TileValue, target: ir.Region, share: _Share, place: tuple[ir.Value, ...] | None
) -> ir.Region:
    """Return the part of `dst` that a share fills: at this place, or else at the top left."""
    sizes = share.source.valid
    tiles.require_window(build, dst.name, dst.sizes, place or (ZERO, ZERO), sizes)
    part = tiles.window(build, target, place, sizes) if place else dataclasses.replace(target, valid=sizes)
    return _in_core(part, share.core)


def _extracted(
    build: Builder,
    acc: TileValue,
    source: ir.Region,
    starts: tuple[ir.Value, ...],
    target: ir.Region,
    mode: Any,
) -> ir.Region:
    """Return the window of Acc that fills the target's valid region, in both cores for a dual mode."""
    sizes = list(target.valid)
    tiles.require_window(build, acc.name, acc.sizes, starts, sizes)
    if mode in _SPLITS:
        axis, _ = _SPLITS[mode]
        remaining = (Term(build, source.valid[axis]) - starts[axis]).at_least(0)
        sizes[axis] = (Term(build, sizes[axis]) * 2).at_most(remaining).value
    return tiles.window(build, source, starts, sizes)


def _shares(build: Builder, source: ir.Region, target: ir.Region, mode: Any) -> list[_Share]:
    if target.view.allocation.space is L1:
        return [_Share(source, None)]
    cores = [place for place, kind in enumerate(build.cores) if kind is CoreKind.VECTOR]
    if mode not in _SPLITS:
        return [_Share(source, cores[1 if mode is AccToVecMode.SingleModeVec1 else 0])]
    axis, multiple = _SPLITS[mode]
    total = Term(build, source.valid[axis])
    half = total.rounded_up(2 * multiple) // 2
    shares = []
    for number, core in enumerate(cores):
        start = half * number
        size = (total - start).at_least(0).at_most(half)
        part = _along(build, source, axis, start, size)
        spoiled = None
        if not target.strips:
            excess = (half.at_most(target.view.shape[axis]) - size).at_least(0)
            spoiled = _along(build, dataclasses.replace(target, valid=part.valid), axis, size, excess)
        shares.append(_Share(part, core, spoiled))
    return shares


def _along(build: Builder, region: ir.Region, axis: int, start: Term, size: Term) -> ir.Region:
    """Return `size` rows or columns of a region, from `start` on."""
    starts: list[ir.Value] = [ZERO, ZERO]
    starts[axis] = start.value
    valid = list(region.valid)
    valid[axis] = size.value
    return tiles.window(build, region, starts, valid)


def _in_core(region: ir.Region, core: int | None) -> ir.Region:
    return dataclasses.replace(region, view=dataclasses.replace(region.view, core=core))


def _read(build: Builder, acc: ir.Region, target: TensorValue | TileValue, options: Options) -> ir.Value:
    dtype = declared_type(target)
    return read_converted(build, acc, dtype, relu_pre_mode=options.relu_pre_mode, scale=options.scale)


@contextlib.contextmanager
def _instruction(
    build: Builder, name: str, source: ir.Region, options: Options, *operands: TileValue
) -> Iterator[None]:
    """Issue the statements of the block as one instruction on pipe FIX."""
    with build.into([]) as body:
        yield
    with phased(build, Pipe.FIX, options.phase, *operands, options.scale) as phase:
        build.emit(ir.Instruction, tuple(body), f"pl.{name}", Pipe.FIX, source.valid, phase)
