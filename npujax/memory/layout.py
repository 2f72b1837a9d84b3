"""Gives buffers addresses in UB, so that no two overlap while both are live."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.targets import UB_ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    shape: tuple[int, ...]
    logical_bytes: int
    padded_bytes: int  # with the gaps that align its rows; a multiple of the alignment
    first: int  # the steps at which it is live, both included
    last: int
    line: int | None = None
    reused_by: tuple[str, ...] = ()  # results that are computed in place, over it


@dataclass(frozen=True)
class Layout:
    capacity: int
    buffers: tuple[Buffer, ...]
    offsets: tuple[int, ...]

    @property
    def peak(self) -> int:
        return _height(self.buffers, self.offsets)

    def busiest(self) -> list[Buffer]:
        """The buffers that are live at the step where they take the most."""
        totals = _live_bytes(self.buffers)
        step = totals.index(max(totals))
        return [buffer for buffer in self.buffers if buffer.first <= step <= buffer.last]

    def to_dict(self) -> dict[str, Any]:
        buffers = [
            {
                "name": buffer.name,
                "dtype": buffer.dtype,
                "shape": list(buffer.shape),
                "offset": offset,
                "logical_bytes": buffer.logical_bytes,
                "padded_bytes": buffer.padded_bytes,
                "live": [buffer.first, buffer.last],
                "line": buffer.line,
                "reused_by": list(buffer.reused_by),
            }
            for buffer, offset in zip(self.buffers, self.offsets, strict=True)
        ]
        return {"capacity": self.capacity, "peak": self.peak, "buffers": buffers}


def aligned(size: int) -> int:
    return -(-size // UB_ALIGNMENT) * UB_ALIGNMENT


def lay_out(buffers: Sequence[Buffer], capacity: int) -> Layout:
    """Take the lowest address that is free, in order of time. If gaps then cost the fit, try other orders."""
    buffers = sorted(buffers, key=lambda buffer: buffer.first)
    offsets = _in_order_of_time(buffers)
    if _height(buffers, offsets) > max(capacity, *_live_bytes(buffers)):
        orders = (lambda b: -b.padded_bytes, lambda b: b.first - b.last, lambda b: -b.last)
        tries = [offsets, *(_in_order(buffers, order) for order in orders)]
        offsets = min(tries, key=lambda offsets: _height(buffers, offsets))
    return Layout(capacity, tuple(buffers), tuple(offsets))


def _height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    return max((offset + b.padded_bytes for b, offset in zip(buffers, offsets, strict=True)), default=0)


def _live_bytes(buffers: Sequence[Buffer]) -> list[int]:
    changes = [0] * (max((buffer.last for buffer in buffers), default=0) + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.padded_bytes
        changes[buffer.last + 1] -= buffer.padded_bytes
    return list(itertools.accumulate(changes))


def _lowest_gap(size: int, neighbours: Iterable[tuple[int, Buffer]]) -> int:
    offset = 0
    for start, buffer in sorted(neighbours, key=lambda placed: placed[0]):
        if offset + size <= start:
            break
        offset = max(offset, start + buffer.padded_bytes)
    return offset


def _in_order_of_time(buffers: Sequence[Buffer]) -> list[int]:
    offsets: list[int] = []
    live: list[tuple[int, Buffer]] = []
    for buffer in buffers:
        live = [placed for placed in live if placed[1].last >= buffer.first]
        offsets.append(_lowest_gap(buffer.padded_bytes, live))
        live.append((offsets[-1], buffer))
    return offsets


def _in_order(buffers: Sequence[Buffer], key: Any) -> list[int]:
    offsets: dict[int, int] = {}
    for number, buffer in sorted(enumerate(buffers), key=lambda item: key(item[1])):
        placed = ((offset, buffers[other]) for other, offset in offsets.items())
        neighbours = (
            item for item in placed if item[1].first <= buffer.last and buffer.first <= item[1].last
        )
        offsets[number] = _lowest_gap(buffer.padded_bytes, neighbours)
    return [offsets[number] for number in range(len(buffers))]
