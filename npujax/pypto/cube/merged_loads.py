"""The loads into L1 that merge two axes of a tensor into one of the tile. Those of MX scales do so too."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto import layouts, tiles, windows
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, TensorValue
from npujax.pypto.tensors import require_inside
from npujax.pypto.terms import Term, dot, values
from npujax.pypto.windows import Request
from npujax.targets import L1, Pipe

_PAIR = 2  # the scales that lie side by side along a tensor's last axis


class _Merging(NamedTuple):
    """Along the tile's axis `merged`, index `i` means `[i // n, i % n]` of `outer` and `inner`, of size n."""

    merged: int
    outer: int
    inner: int
    plain: int  # the tensor's axis for the tile's other one


def is_merged(request: Request) -> bool:
    has_three_axes = isinstance(request.order, tuple) and len(request.order) == 3
    return request.tile.space is L1 and (has_three_axes or request.tile.layout in layouts.FOR_SCALES)


def load(build: Builder, request: Request) -> None:
    tile = request.tile
    tensor = request.tensor
    if tensor.is_nz or tile.is_packed:
        raise build.refuse("unsupported", "a load that merges axes takes no NZ tensor, and no 4-bit type")
    axes = _scale_axes(build, request) if tile.layout in layouts.FOR_SCALES else _given_axes(build, request)
    region = tiles.region(build, tile)
    view = _checked_view(build, request, axes, region)
    with (
        build.auto_locked(Pipe.MTE2, tiles.mutex_ids(build, tile)),
        build.instruction("pl.load", Pipe.MTE2, region.valid),
    ):
        offsets = _offsets(build, tensor, axes, region.view.shape)
        with build.where(build.inside(region)):
            elements = build.load(view, offsets)
        build.emit(ir.WriteRegion, region, elements)


def _checked_view(build: Builder, request: Request, axes: _Merging, region: ir.Region) -> ir.View:
    """Return a flat view of the tensor from the load's first element on, and require the load to fit."""
    tile = request.tile
    tensor = request.tensor
    group = tensor.sizes[axes.inner]
    first_check = len(build.statements)
    starts = windows.starts_of(build, request)
    if request.by_tiles:
        starts[axes.outer] *= Term(build, tile.sizes[axes.merged]) // group
        starts[axes.plain] *= tile.sizes[1 - axes.merged]
    count = Term(build, region.valid[axes.merged])
    extents: list[ir.Value] = [ONE] * len(starts)
    extents[axes.outer] = (count.rounded_up(group) // group).value
    extents[axes.inner] = count.at_most(group).value
    extents[axes.plain] = region.valid[1 - axes.merged]
    windows.require_extents(build, request, tensor.sizes, starts, extents, region)
    offset = build.copy((dot(build, starts, tensor.strides) + tensor.view.offset).value)
    view = dataclasses.replace(tensor.view, dtype=tile.view.dtype, shape=(1,), strides=(1,), offset=offset)
    require_inside(build, view, tuple(extents), tensor.pitches, "the load")
    build.check_only_if(tiles.has_elements(build, region), first_check)
    return view


def _offsets(build: Builder, tensor: TensorValue, axes: _Merging, shape: ir.Shape) -> ir.Value:
    """Return for each element of a tile how far it lies from the first one in the tensor."""
    group = tensor.sizes[axes.inner]
    merged = build.iota(I64, shape, axes.merged)
    plain = build.iota(I64, shape, 1 - axes.merged)
    outer = build.apply("mul", build.apply("floordiv", merged, group), tensor.pitches[axes.outer])
    inner = build.apply("mul", build.apply("mod", merged, group), tensor.pitches[axes.inner])
    across = build.apply("mul", plain, tensor.pitches[axes.plain])
    return build.apply("add", build.apply("add", outer, inner), across)


def _given_axes(build: Builder, request: Request) -> _Merging:
    """Read `order=[s, g, d]`, which merges the rows, or `[d, g, s]`, which merges the columns."""
    first, middle, last = windows.axes_of(build, request, 3)
    if first < middle < last:
        return _Merging(0, first, middle, last)
    if first > max(middle, last):
        return _Merging(1, min(middle, last), max(middle, last), first)
    message = f"an order of three axes ascends, or descends to transpose, but is {[first, middle, last]}"
    raise build.refuse("shape", message)


def _scale_axes(build: Builder, request: Request) -> _Merging:
    """The tensor is `[M, K/64, 2]` for a ZZ tile and `[K/64, N, 2]` for an NN one, or their transpose."""
    tensor = request.tensor
    pairs = len(tensor.sizes) - 1
    hint = "declare it [M, K // 64, 2] for the left operand, and [K // 64, N, 2] for the right one"
    if pairs < 2:
        raise build.refuse("shape", f"the scales {tensor.name} need three axes or more", help=hint)
    message = f"the last axis of the scales {tensor.name} must hold a pair, but has {{}} elements"
    size = tensor.sizes[pairs]
    build.require(values(Term(build, size).equals(_PAIR)), "shape", message, (size,), hint)
    axes = (pairs - 2, pairs - 1) if request.order is None else windows.axes_of(build, request, 2)
    if pairs in axes:
        raise build.refuse(
            "shape", f"order cannot name the last axis of {tensor.name}, which holds the pairs"
        )
    merged = 1 if request.tile.layout is layouts.ZZ else 0
    return _Merging(merged, axes[merged], pairs, axes[1 - merged])
