"""Gives buffers addresses in UB, so that no two overlap while both are live."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.ops.sizes import round_up
from npujax.targets import UB_ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    """A value that needs bytes of UB during some steps of a kernel."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    logical_bytes: int
    padded_bytes: int  # includes the gaps that align its rows, and is a multiple of the alignment
    first: int  # it is live from step `first` to step `last`, both included
    last: int
    line: int | None = None
    reused_by: tuple[str, ...] = ()  # the results that are computed in place, in its bytes


@dataclass(frozen=True)
class Layout:
    """The address of each buffer in UB."""

    capacity: int
    buffers: tuple[Buffer, ...]
    offsets: tuple[int, ...]

    @property
    def peak(self) -> int:
        return _height(self.buffers, self.offsets)

    def busiest(self) -> list[Buffer]:
        """Return the buffers that are live at the step with the most live bytes."""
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


_OTHER_ORDERS: tuple[Callable[[Buffer], int], ...] = (
    lambda buffer: -buffer.padded_bytes,  # the largest first
    lambda buffer: buffer.first - buffer.last,  # the longest lived first
    lambda buffer: -buffer.last,  # the last to die first
)


def aligned(size: int) -> int:
    """Return a size in bytes, rounded up to the alignment of UB."""
    return round_up(size, UB_ALIGNMENT)


def lay_out(buffers: Sequence[Buffer], capacity: int) -> Layout:
    """Give each buffer the lowest free address, in the order in which they become live.

    If gaps then make the buffers overflow, try a few other orders and keep the best. The result may still
    exceed `capacity`, even where some layout would fit.
    """
    buffers = sorted(buffers, key=lambda buffer: buffer.first)
    offsets = _in_order_of_time(buffers)
    if _height(buffers, offsets) > max(capacity, *_live_bytes(buffers)):
        tries = [offsets, *(_in_order(buffers, order) for order in _OTHER_ORDERS)]
        offsets = min(tries, key=lambda offsets: _height(buffers, offsets))
    return Layout(capacity, tuple(buffers), tuple(offsets))


def _height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    return max((offset + b.padded_bytes for b, offset in zip(buffers, offsets, strict=True)), default=0)


def _live_bytes(buffers: Sequence[Buffer]) -> list[int]:
    """Return the bytes that are live at each step."""
    changes = [0] * (max((buffer.last for buffer in buffers), default=0) + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.padded_bytes
        changes[buffer.last + 1] -= buffer.padded_bytes
    return list(itertools.accumulate(changes))


def _lowest_gap(size: int, neighbours: Iterable[tuple[int, Buffer]]) -> int:
    """Return the lowest address at which `size` bytes overlap none of the placed buffers."""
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


def _in_order(buffers: Sequence[Buffer], key: Callable[[Buffer], int]) -> list[int]:
    offsets: dict[int, int] = {}
    for number, buffer in sorted(enumerate(buffers), key=lambda item: key(item[1])):
        neighbours = (
            (offset, buffers[other])
            for other, offset in offsets.items()
            if buffers[other].first <= buffer.last and buffer.first <= buffers[other].last
        )
        offsets[number] = _lowest_gap(buffer.padded_bytes, neighbours)
    return [offsets[number] for number in range(len(buffers))]
