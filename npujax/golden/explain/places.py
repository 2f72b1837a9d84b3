"""Finds what the wrong elements have in common: a tile, a core, a tail, a block or a thread.

Each way to group the elements is scored by minimum description length: the bits that it saves in saying which
elements are wrong. Listing 512 wrong elements among 20,000 takes thousands of bits, while "all of tile 3"
takes a few. Scattered errors save none under any grouping, so they get no place.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npujax.golden import numbers
from npujax.golden.case import Output, TileMap
from npujax.golden.numbers import Array
from npujax.targets import UB_ALIGNMENT

_LEAST_SAVING = 10  # a place must save this many bits, which chance does once in a thousand times
_MOST_GROUPS = 1 << 22
_MOST_RANGES = 6  # the most ranges of numbers that a message lists
_FULL = 0.9  # a group is full if this share is wrong, since a wrong value may fall within the tolerance
_REPEAT_BYTES = 256  # that a vector instruction handles in one repeat
_WARP = 32  # threads


@dataclass(frozen=True)
class Place:
    code: str
    text: str
    groups: tuple[int, ...]  # the numbers of the tiles, cores or the like; for a span, its two ends
    wrong: int  # how many of the mask's elements lie here
    size: int


@dataclass(frozen=True)
class _Grouping:
    """One way to sort an output's elements into numbered groups, such as by tile or by row."""

    code: str
    group_of: Callable[[Array], Array]  # takes flat positions, and gives their groups
    sizes: Array  # how many elements each group has
    describe: Callable[[Sequence[int]], str]
    only: int | None = None  # if given, no other group can be a place
    spare: int = -1  # the number of an extra group for the elements that belong to none, or -1
    is_hardware: bool = True  # false for rows, columns and slices


class _Scored(NamedTuple):
    saving: float  # in bits
    place: Place
    is_hardware: bool


def listed(word: str, groups: Sequence[int]) -> str:
    """Return the groups by their ranges, such as `tiles 0-3, 9`."""
    ordered = np.sort(np.asarray(groups))
    gaps = 1 + np.flatnonzero(np.diff(ordered) != 1)
    ranges = np.split(ordered, gaps[:_MOST_RANGES])[:_MOST_RANGES]
    text = ", ".join(f"{each[0]}" if each.size == 1 else f"{each[0]}-{each[-1]}" for each in ranges)
    if gaps.size >= _MOST_RANGES:
        text += f", ... ({len(groups):,} in all)"
    return f"{word}s {text}" if len(groups) > 1 else f"{word} {text}"


def find_places(mask: Array, output: Output, itemsize: int) -> list[Place]:
    """Return the places that best describe the flat `mask`.

    A tile, core, block or thread is preferred to a row, column or span, unless that saves far more.
    """
    count = int(np.count_nonzero(mask))
    if count in (0, mask.size):
        return []
    groupings = list(_groupings(output, itemsize))
    pairs = zip(groupings, _tallies(mask, groupings), strict=True)
    scored = [_Scored(*_best(grouping, tally, mask.size), grouping.is_hardware) for grouping, tally in pairs]
    scored.append(_Scored(*_span(mask, count, output.array.shape), is_hardware=False))
    kept = [each for each in scored if each.saving >= _LEAST_SAVING and 2 * each.place.wrong >= count]
    kept.sort(key=lambda each: -each.saving)
    hardware = [each for each in kept if each.is_hardware]
    if not hardware:
        return [each.place for each in kept[:1]]
    best = hardware[0].place
    places = [
        each.place for each in hardware if (each.place.wrong, each.place.size) == (best.wrong, best.size)
    ]
    if kept[0].saving > hardware[0].saving + 2 * math.log2(mask.size):
        places.append(kept[0].place)
    return places


def filled_places(mask: Array, ignored: Array, output: Output, itemsize: int) -> list[Place]:
    """Return the tiles, tails or blocks that the flat `mask` fills, apart from the `ignored` elements."""
    count = int(np.count_nonzero(mask))
    total = mask.size - int(np.count_nonzero(ignored))
    if not count:
        return []
    if count >= _FULL * total:
        return [Place("all", "the whole output", (), count, total)]
    groupings = list(_groupings(output, itemsize))
    tallies = zip(groupings, _tallies(mask, groupings), _tallies(ignored, groupings), strict=True)
    filled = []
    for grouping, tally, left_out in tallies:
        place = _filled(dataclasses.replace(grouping, sizes=grouping.sizes - left_out), tally, total)
        if place:
            filled.append(place)
    if not filled and not output.tiles and output.writers is None:  # a run of memory stands for a tile
        saving, span = _span(mask, count, output.array.shape)
        first, last = span.groups
        size = span.size - int(np.count_nonzero(ignored[first:last]))
        return [span] if saving >= _LEAST_SAVING and count >= _FULL * size else []
    return sorted(filled, key=lambda place: -place.wrong)


def _tallies(mask: Array, groupings: Sequence[_Grouping]) -> list[Array]:
    """Return, for each grouping, how many of the mask's elements lie in each group."""
    counts = [np.zeros(len(each.sizes), np.int64) for each in groupings]
    for start, (part,) in numbers.chunks(mask, size=1 << 20):
        positions = start + np.flatnonzero(part)
        if not positions.size:
            continue
        for each, tally in zip(groupings, counts, strict=True):
            tally += np.bincount(each.group_of(positions), minlength=len(tally))
    return counts


def _bits(wrong: Array | int, size: Array | int) -> Array:
    """Return the bits that it takes to say which of `size` elements are the `wrong` ones."""
    parts = np.stack(np.broadcast_arrays(wrong, size - wrong)).astype(np.float64)
    return -(parts * np.log2(np.maximum(parts, 1) / np.maximum(size, 1))).sum(0)


def _place(grouping: _Grouping, tally: Array, groups: Array) -> Place:
    chosen = tuple(sorted(groups.tolist()))
    wrong = int(tally[groups].sum())
    size = int(grouping.sizes[groups].sum())
    return Place(grouping.code, grouping.describe(chosen), chosen, wrong, size)


def _best(grouping: _Grouping, tally: Array, total: int) -> tuple[float, Place]:
    """Return the most bits that naming some of the groups saves, and those groups as a place."""
    count = int(tally.sum())
    density = tally / np.maximum(grouping.sizes, 1)
    order = np.argsort(-density, kind="stable")[: np.count_nonzero(tally)]
    order = order[order != grouping.spare]
    if not order.size:
        return 0, _place(grouping, tally, np.zeros(1, int))
    # Leave the elements with no writer out, or "all the threads" would stand out against them as a place.
    if 0 <= grouping.spare < len(tally):
        count -= int(tally[grouping.spare])
        total -= int(grouping.sizes[grouping.spare])
    # Element n of each array below is for the place that the n + 1 densest groups make.
    naming = _bits(np.arange(1, len(order) + 1), len(tally)) + np.log2(np.arange(2, len(order) + 2))
    if grouping.only is not None:
        order = np.array([grouping.only])
        naming = np.zeros(1)
    wrong = tally[order].cumsum()
    size = grouping.sizes[order].cumsum()
    savings = _bits(count, total) - _bits(wrong, size) - _bits(count - wrong, total - size) - naming
    # A place must stand out: ten times as dense as the rest, and not merely a large part of the whole.
    savings[(wrong * (total - size) < 10 * (count - wrong) * size) | (size == total)] = 0
    return float(savings.max()), _place(grouping, tally, order[: savings.argmax() + 1])


def _filled(grouping: _Grouping, tally: Array, total: int) -> Place | None:
    """Return the groups that are nearly full of wrong elements, and too large to be so by chance."""
    if not grouping.is_hardware or grouping.code in ("thread", "warp"):
        return None
    # The bits of evidence in a full group.
    surprise = -grouping.sizes * _FULL * math.log2(tally.sum() / total)
    naming = math.log2(len(tally)) if grouping.only is None else 0
    is_full = (tally >= _FULL * grouping.sizes) & (tally > 0)
    groups = np.flatnonzero(is_full & (surprise >= naming + _LEAST_SAVING / 2))
    groups = groups[groups != grouping.spare] if grouping.only is None else groups[groups == grouping.only]
    return _place(grouping, tally, groups) if groups.size else None


def _span(mask: Array, count: int, shape: tuple[int, ...]) -> tuple[float, Place]:
    """Return the bits that naming the first and the last wrong element saves, and the place between them."""
    first = int(mask.argmax())
    last = mask.size - 1 - int(mask[::-1].argmax())
    saving = _bits(count, mask.size) - _bits(count, last - first + 1) - 2 * math.log2(mask.size)
    text = f"the run of elements from {index_of(first, shape)} to {index_of(last, shape)}"
    return float(saving), Place("span", text, (first, last), count, last - first + 1)


def index_of(position: int, shape: tuple[int, ...]) -> list[int]:
    return [int(each) for each in np.unravel_index(position, shape)]


def tile_of(tiles: TileMap, positions: Array) -> Array:
    """Return the number of the tile that holds each row-major position."""
    number = np.zeros_like(positions)
    for axis, size, count in zip(tiles.axes, tiles.sizes, tiles.grid, strict=True):
        number = number * count + _along(positions, tiles.shape, axis) // size
    return number


def maker_of(output: Output, position: int) -> str:
    """Return the block and thread, or the tile and core, that write an element; empty if that is unknown."""
    if output.writers is not None:
        block, thread = (int(each.flat[position]) for each in output.writers)
        if block < 0:
            return "no block"
        return f"block {block}" if thread < 0 else f"block {block}, thread {thread}"
    if output.tiles:
        tile = int(tile_of(output.tiles, np.asarray(position)))
        return f"tile {tile}, core {tile % output.tiles.cores}"
    return ""


def _along(positions: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Return the index along one axis of each row-major position."""
    return positions // math.prod(shape[axis + 1 :]) % shape[axis]


def _tail(code: str, text: str, shape: tuple[int, ...], axis: int, start: int, period: int = 0) -> _Grouping:
    """Group the elements from `start` on along an axis or, given a period, within each stretch that long."""
    extent = shape[axis]
    period = period or extent
    along = extent // period * (period - start) + max(extent % period - start, 0)
    size = along * math.prod(shape) // extent
    return _Grouping(
        code,
        lambda positions: (_along(positions, shape, axis) % period >= start).astype(np.intp),
        np.array([math.prod(shape) - size, size]),
        lambda groups: text,
        only=1,
    )


def _groupings(output: Output, itemsize: int) -> Iterator[_Grouping]:
    shape = output.array.shape
    yield from _by_row_tails(shape, itemsize)
    if output.tiles:
        yield from _by_tiles(output.tiles, itemsize)
    if output.writers is not None:
        yield from _by_writers(output.writers)
    if output.array.size > max(shape):  # in a vector, each slice would be just one element
        yield from (
            _by_slices(shape, axis) for axis, extent in enumerate(shape) if 1 < extent <= _MOST_GROUPS
        )


def _by_row_tails(shape: tuple[int, ...], itemsize: int) -> Iterator[_Grouping]:
    width = shape[-1]
    seen = set()
    for block_bytes in (UB_ALIGNMENT, _REPEAT_BYTES):
        tail = width % (block_bytes // itemsize)
        if 0 < tail < width and tail not in seen:
            what = f"tail: the last {tail}"
            if math.prod(shape) > width:
                what = f"row tails: the last {tail} of each row's {width:,}"
            text = f"the unaligned {what} elements, past the last whole {block_bytes} bytes"
            yield _tail("row-tail", text, shape, len(shape) - 1, width - tail)
        seen.add(tail)


def _by_slices(shape: tuple[int, ...], axis: int) -> _Grouping:
    if len(shape) == 2:
        code = word = ("row", "column")[axis]
    else:
        code = "slice"
        word = f"axis {axis} at position"
    group_of = functools.partial(_along, shape=shape, axis=axis)
    sizes = np.full(shape[axis], math.prod(shape) // shape[axis])
    return _Grouping(code, group_of, sizes, functools.partial(listed, word), is_hardware=False)


def _by_tiles(tiles: TileMap, itemsize: int) -> Iterator[_Grouping]:
    shape = tiles.shape
    count = math.prod(tiles.grid)
    if not 1 < count <= _MOST_GROUPS:
        return
    sizes = np.array([math.prod(extent for axis, extent in enumerate(shape) if axis not in tiles.axes)])
    for axis, size in zip(tiles.axes, tiles.sizes, strict=True):
        extent = shape[axis]
        sizes = np.outer(sizes, np.minimum(extent - np.arange(0, extent, size), size)).ravel()
        if extent <= size:
            continue
        tail = extent % size
        if tail:
            start = extent - tail
            text = f"the tail of axis {axis}: the short last tile, {tail:,} of {size:,} long, from {start:,}"
            yield _tail("tail", text, shape, axis, start)
        unaligned = size % (UB_ALIGNMENT // itemsize)
        if axis == len(shape) - 1 and 0 < unaligned < size:
            text = f"the unaligned end of each tile: its last {unaligned} elements"
            yield _tail("tile-end", text, shape, axis, size - unaligned, size)
    yield _Grouping("tile", functools.partial(tile_of, tiles), sizes, functools.partial(_tiles_text, tiles))
    if tiles.cores > 1:
        yield _Grouping(
            "core",
            lambda positions: tile_of(tiles, positions) % tiles.cores,
            np.bincount(np.arange(count) % tiles.cores, sizes).astype(np.int64),
            lambda groups: f"the tiles of {listed('core', groups)}",
        )


def _tiles_text(tiles: TileMap, chosen: Sequence[int]) -> str:
    """Return words such as `tile 3 of 41, [1536:2048], on core 3`."""
    text = f"{listed('tile', chosen)} of {math.prod(tiles.grid):,}"
    if len(chosen) == 1:
        spans = [":"] * len(tiles.shape)
        for axis, size, step in zip(tiles.axes, tiles.sizes, index_of(chosen[0], tiles.grid), strict=True):
            spans[axis] = f"{step * size}:{min((step + 1) * size, tiles.shape[axis])}"
        text += f", [{', '.join(spans)}]"
    return f"{text}, on {listed('core', sorted({tile % tiles.cores for tile in chosen}))}"


def _by_writers(writers: Array) -> Iterator[_Grouping]:
    blocks, threads = writers.reshape(2, -1)
    is_unwritten = blocks < 0
    if is_unwritten.any():
        text = "the cells that the kernel never writes, where the device's memory started otherwise"
        group = is_unwritten.astype(np.int8)
        yield _Grouping("not-written", group.__getitem__, np.bincount(group), lambda groups: text, only=1)
    yield _by_writer("block", blocks, "what {} should write")
    yield _by_writer("thread", threads, "what {} of each block should write")
    if threads.max() >= _WARP:
        yield _by_writer("warp", threads // _WARP, "what {} of each block should write")


def _by_writer(code: str, writers: Array, template: str) -> _Grouping:
    """Group the elements by the number of their writer, which is negative for an element that has none."""
    spare = int(writers.max()) + 1
    group = np.where(writers < 0, spare, writers)
    sizes = np.bincount(group)

    def describe(groups: Sequence[int]) -> str:
        if len(groups) == np.count_nonzero(sizes[:spare]):  # a list of all the writers would single none out
            return "all that the kernel writes"
        return template.format(listed(code, groups))

    return _Grouping(code, group.__getitem__, sizes, describe, spare=spare)
