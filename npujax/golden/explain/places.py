"""Finds what the wrong elements have in common: a tile, a core, a tail, a block or a thread.

Each way to group the elements is scored by the bits that it saves in describing which are wrong.
Scattered errors save none under any grouping, so they get no place.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npujax.golden import numbers
from npujax.golden.case import Output, TileMap
from npujax.golden.numbers import Array
from npujax.targets import UB_ALIGNMENT

_LEAST_SAVING = 10  # bits: by chance, once in a thousand times
_MOST_GROUPS = 1 << 22
_FULL = 0.9  # of a group; a wrong value may still fall within the tolerance
_REPEAT_BYTES, _WARP = 256, 32


@dataclass(frozen=True)
class Place:
    code: str
    text: str
    groups: tuple[int, ...]  # the numbers of the tiles, cores, blocks and so on
    wrong: int  # of the elements asked about, how many lie here
    size: int


@dataclass(frozen=True)
class _Grouping:
    code: str
    group_of: Callable[[Array], Array]  # from row-major positions
    sizes: Array
    describe: Callable[[Sequence[int]], str]
    only: int | None = None  # the one group that means something
    spare: int = -1  # the group of the elements that belong to none
    is_hardware: bool = True


def listed(word: str, groups: Sequence[int]) -> str:
    """Such as `tiles 0-3, 9`."""
    ordered = np.sort(np.asarray(groups))
    starts = np.flatnonzero(np.diff(ordered, prepend=-2) != 1)
    ends = [*starts[1:7], len(ordered)]
    runs = [(ordered[start], ordered[end - 1]) for start, end in zip(starts[:6], ends, strict=False)]
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in runs)
    return f"{word}{'s' * (len(groups) > 1)} {text}" + f", ... ({len(groups):,} in all)" * (len(starts) > 6)


def find_places(mask: Array, output: Output, itemsize: int) -> list[Place]:
    """The places that best describe the flat `mask`."""
    total, count = mask.size, int(np.count_nonzero(mask))
    if count in (0, total):
        return []
    groupings = list(_groupings(output, itemsize))
    counts = _tallies(mask, groupings)
    scored = [
        (*_best(each, tally, total), each.is_hardware) for each, tally in zip(groupings, counts, strict=True)
    ]
    scored.append((*_span(mask, count, output.array.shape), False))
    kept = sorted(
        (x for x in scored if x[0] >= _LEAST_SAVING and 2 * x[1].wrong >= count), key=lambda x: -x[0]
    )
    hardware = [(saving, place) for saving, place, is_hardware in kept if is_hardware]
    places = [
        place
        for _, place in hardware
        if (place.wrong, place.size) == (hardware[0][1].wrong, hardware[0][1].size)
    ]
    if kept and (not hardware or kept[0][0] > hardware[0][0] + 2 * math.log2(total)):
        places.append(kept[0][1])
    return places


def filled_places(mask: Array, mute: Array, output: Output, itemsize: int) -> list[Place]:
    """The tiles, tails or blocks that the flat `mask` fills, leaving out the `mute` elements."""
    count, total = int(np.count_nonzero(mask)), mask.size - int(np.count_nonzero(mute))
    if not count:
        return []
    if count >= _FULL * total:
        return [Place("all", "the whole output", (), count, total)]
    groupings = list(_groupings(output, itemsize))
    filled = [
        place
        for each, tally, left_out in zip(
            groupings, _tallies(mask, groupings), _tallies(mute, groupings), strict=True
        )
        if (place := _filled(dataclasses.replace(each, sizes=each.sizes - left_out), tally, total))
    ]
    if not filled and not output.tiles and output.writers is None:  # a run of memory stands for a tile
        saving, span = _span(mask, count, output.array.shape)
        size = span.size - int(np.count_nonzero(mute[span.groups[0] : span.groups[1]]))
        return [span] if saving >= _LEAST_SAVING and count >= _FULL * size else []
    return sorted(filled, key=lambda place: -place.wrong)


def _tallies(mask: Array, groupings: Sequence[_Grouping]) -> list[Array]:
    counts = [np.zeros(len(each.sizes), np.int64) for each in groupings]
    for start, (part,) in numbers.chunks(mask, size=1 << 20):
        positions = start + np.flatnonzero(part)
        for each, tally in zip(groupings, counts, strict=True) if positions.size else ():
            tally += np.bincount(each.group_of(positions), minlength=len(tally))
    return counts


def _bits(wrong: Array | int, size: Array | int) -> Array:
    """What it takes to say which of `size` elements are the `wrong` ones."""
    parts = np.stack(np.broadcast_arrays(wrong, size - wrong)).astype(np.float64)
    return -(parts * np.log2(np.maximum(parts, 1) / np.maximum(size, 1))).sum(0)


def _place(grouping: _Grouping, tally: Array, groups: Array) -> Place:
    chosen = tuple(sorted(groups.tolist()))
    wrong, size = int(tally[groups].sum()), int(grouping.sizes[groups].sum())
    return Place(grouping.code, grouping.describe(chosen), chosen, wrong, size)


def _best(grouping: _Grouping, tally: Array, total: int) -> tuple[float, Place]:
    count, density = int(tally.sum()), tally / np.maximum(grouping.sizes, 1)
    order = np.argsort(-density, kind="stable")[: np.count_nonzero(tally)]
    if not (order := order[order != grouping.spare]).size:
        return 0, _place(grouping, tally, np.zeros(1, int))
    if 0 <= grouping.spare < len(tally):  # or every thread together would stand out from the cells of none
        count -= int(tally[grouping.spare])
        total -= int(grouping.sizes[grouping.spare])
    naming = _bits(np.arange(1, len(order) + 1), len(tally)) + np.log2(np.arange(2, len(order) + 2))
    if grouping.only is not None:
        order, naming = np.array([grouping.only]), np.zeros(1)
    wrong, size = tally[order].cumsum(), grouping.sizes[order].cumsum()
    savings = _bits(count, total) - _bits(wrong, size) - _bits(count - wrong, total - size) - naming
    # A place must stand out: ten times as dense as the rest, and not merely a large part of the whole.
    savings[(wrong * (total - size) < 10 * (count - wrong) * size) | (size == total)] = 0
    return float(savings.max()), _place(grouping, tally, order[: savings.argmax() + 1])


def _filled(grouping: _Grouping, tally: Array, total: int) -> Place | None:
    chance = -grouping.sizes * _FULL * math.log2(tally.sum() / total)
    naming = math.log2(len(tally)) if grouping.only is None else 0
    groups = np.flatnonzero(
        (tally >= _FULL * grouping.sizes) & (chance >= naming + _LEAST_SAVING / 2) & (tally > 0)
    )
    groups = groups[groups != grouping.spare] if grouping.only is None else groups[groups == grouping.only]
    is_unit = grouping.is_hardware and grouping.code not in ("thread", "warp")
    return _place(grouping, tally, groups) if groups.size and is_unit else None


def _span(mask: Array, count: int, shape: tuple[int, ...]) -> tuple[float, Place]:
    first, last = int(mask.argmax()), mask.size - 1 - int(mask[::-1].argmax())
    saving = _bits(count, mask.size) - _bits(count, last - first + 1) - 2 * math.log2(mask.size)
    text = f"the run of elements from {index_of(first, shape)} to {index_of(last, shape)}"
    return float(saving), Place("span", text, (first, last), count, last - first + 1)


def index_of(position: int, shape: tuple[int, ...]) -> list[int]:
    return [int(each) for each in np.unravel_index(position, shape)]


def tile_of(tiles: TileMap, positions: Array) -> Array:
    number = np.zeros_like(positions)
    for axis, size, count in zip(tiles.axes, tiles.sizes, tiles.grid, strict=True):
        number = number * count + _along(positions, tiles.shape, axis) // size
    return number


def maker_of(output: Output, position: int) -> str:
    """Who writes one element, or nothing if that is not known."""
    if output.writers is not None:
        block, thread = (int(each.flat[position]) for each in output.writers)
        return "no block" if block < 0 else f"block {block}" + f", thread {thread}" * (thread >= 0)
    if output.tiles:
        tile = int(tile_of(output.tiles, np.asarray(position)))
        return f"tile {tile}, core {tile % output.tiles.cores}"
    return ""


def _along(positions: Array, shape: tuple[int, ...], axis: int) -> Array:
    return positions // math.prod(shape[axis + 1 :]) % shape[axis]


def _marked(
    code: str, text: str, shape: tuple[int, ...], axis: int, start: int, period: int = 0
) -> _Grouping:
    """The elements from `start` on along an axis or, given a period, within each stretch of that length."""
    extent, period = shape[axis], period or shape[axis]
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
    width, total = shape[-1], output.array.size
    for block_bytes in (UB_ALIGNMENT, _REPEAT_BYTES):
        tail = width % (block_bytes // itemsize)
        if 0 < tail < width and (block_bytes == UB_ALIGNMENT or tail != width % (UB_ALIGNMENT // itemsize)):
            what = (
                f"row tails: the last {tail} of each row's {width:,}"
                if total > width
                else f"tail: the last {tail}"
            )
            text = f"the unaligned {what} elements, past the last whole {block_bytes} bytes"
            yield _marked("row-tail", text, shape, len(shape) - 1, width - tail)
    if output.tiles:
        yield from _by_tiles(output.tiles, itemsize)
    if output.writers is not None:
        yield from _by_writers(output.writers)
    for axis, extent in enumerate(shape if total > max(shape) else ()):
        if 1 < extent <= _MOST_GROUPS:
            word = ("row", "column")[axis] if len(shape) == 2 else f"axis {axis} at position"
            yield _Grouping(
                word if len(shape) == 2 else "slice",
                lambda positions, axis=axis: _along(positions, shape, axis),  # type: ignore[misc]
                np.full(extent, total // extent),
                lambda groups, word=word: listed(word, groups),  # type: ignore[misc]
                is_hardware=False,
            )


def _by_tiles(tiles: TileMap, itemsize: int) -> Iterator[_Grouping]:
    shape, count, cores = tiles.shape, math.prod(tiles.grid), tiles.cores
    if not 1 < count <= _MOST_GROUPS:
        return
    sizes = np.array([math.prod(n for axis, n in enumerate(shape) if axis not in tiles.axes)])
    for axis, size in zip(tiles.axes, tiles.sizes, strict=True):
        sizes = np.outer(sizes, np.minimum(shape[axis] - np.arange(0, shape[axis], size), size)).ravel()
        if shape[axis] > size and (tail := shape[axis] % size):
            start = shape[axis] - tail
            text = f"the tail of axis {axis}: the short last tile, {tail:,} of {size:,} long, from {start:,}"
            yield _marked("tail", text, shape, axis, start)
        if axis == len(shape) - 1 and shape[axis] > size > (tail := size % (UB_ALIGNMENT // itemsize)) > 0:
            text = f"the unaligned end of each tile: its last {tail} elements"
            yield _marked("tile-end", text, shape, axis, size - tail, size)

    def describe(groups: Sequence[int]) -> str:
        text = f"{listed('tile', groups)} of {count:,}"
        if len(groups) == 1:
            starts = {
                axis: n * size
                for axis, size, n in zip(
                    tiles.axes, tiles.sizes, index_of(groups[0], tiles.grid), strict=True
                )
            }
            spans = {
                axis: f"{starts[axis]}:{min(starts[axis] + size, shape[axis])}"
                for axis, size in zip(tiles.axes, tiles.sizes, strict=True)
            }
            text += f", [{', '.join(spans.get(axis, ':') for axis in range(len(shape)))}]"
        return f"{text}, on {listed('core', sorted({tile % cores for tile in groups}))}"

    yield _Grouping("tile", lambda positions: tile_of(tiles, positions), sizes, describe)
    if cores > 1:
        shares = np.bincount(np.arange(count) % cores, sizes).astype(np.int64)
        yield _Grouping(
            "core",
            lambda positions: tile_of(tiles, positions) % cores,
            shares,
            lambda groups: f"the tiles of {listed('core', groups)}",
        )


def _by_writers(writers: Array) -> Iterator[_Grouping]:
    blocks, threads = writers.reshape(2, -1)

    def grouping(code: str, labels: Array, text: str) -> _Grouping:
        labels = np.where(labels < 0, spare := int(labels.max()) + 1, labels)
        return _Grouping(
            code,
            labels.__getitem__,
            np.bincount(labels),
            lambda groups: text.format(listed(code, groups)),
            spare=spare,
        )

    if (unwritten := blocks < 0).any():
        text = "the cells that the kernel never writes, where the device's memory started otherwise"
        labels = unwritten.astype(np.int8)
        yield _Grouping("not-written", labels.__getitem__, np.bincount(labels), lambda groups: text, only=1)
    yield grouping("block", blocks, "what {} should write")
    yield grouping("thread", threads, "what {} of each block should write")
    if threads.max() >= _WARP:
        yield grouping("warp", threads // _WARP, "what {} of each block should write")
