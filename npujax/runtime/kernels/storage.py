"""The storage behind a launch's arguments. A card is given the address of each first element, and no strides.

An argument that is contiguous, and overlaps no other in part, is simply its own elements. Any other is
replaced by a window: all the bytes that it spans, together with the arguments that it overlaps.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from npujax.diagnostics import Location, error
from npujax.kernel.placement import Placement

Array = np.ndarray[Any, Any]
# Pairs of argument numbers: an argument that is the same memory as earlier ones, and the first of those.
Aliases = tuple[tuple[int, int], ...]


class _Span(NamedTuple):
    start: int  # an address
    end: int  # one past the last byte

    def joined(self, other: _Span) -> _Span:
        return _Span(min(self.start, other.start), max(self.end, other.end))

    def overlaps(self, other: _Span) -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True, eq=False)
class Window:
    """A run of the caller's memory that holds one or more arguments."""

    cells: Array  # flat; of the arguments' type, or bytes where that does not fit them all
    placements: dict[str, Placement]  # by parameter

    def write_changes(self, before: Array, after: Any) -> None:
        """Store only what the kernel changed, since the gaps of a view may belong to another thread."""
        bits = np.dtype(f"u{self.cells.itemsize}")
        new = np.asarray(after).view(bits)
        np.copyto(self.cells.view(bits), new, where=new != before.view(bits))


class Contiguous:
    """The addresses of a launch's contiguous NumPy arrays. They tell a repeated launch what overlaps."""

    def __init__(self, arrays: Mapping[int, Array]) -> None:
        """`arrays` has each array by the number of its argument."""
        self._arrays = arrays
        self._by_span: dict[_Span, list[int]] = {}
        for number, array in arrays.items():
            start = array.ctypes.data
            self._by_span.setdefault(_Span(start, start + array.nbytes), []).append(number)

    @staticmethod
    def of(arguments: Sequence[Any]) -> Contiguous | None:
        """Return None if one of the NumPy arrays is not contiguous."""
        arrays = {number: each for number, each in enumerate(arguments) if isinstance(each, np.ndarray)}
        return Contiguous(arrays) if all(array.flags.c_contiguous for array in arrays.values()) else None

    @property
    def aliases(self) -> Aliases:
        return tuple(
            sorted((number, first) for first, *others in self._by_span.values() for number in others)
        )

    def written(self, outputs: Iterable[int]) -> list[int] | None:
        """Return the numbers of the outputs, and of the arguments that are the same memory as one.

        Return None if one of them is no NumPy array, is read-only, or overlaps another argument in part.
        """
        wanted = set(outputs)
        written = []
        for span, numbers in self._by_span.items():
            if not wanted.isdisjoint(numbers):
                if sum(map(span.overlaps, self._by_span)) > 1:
                    return None
                written += numbers
        is_writable = all(self._arrays[number].flags.writeable for number in written)
        return written if is_writable and wanted.issubset(written) else None


def windows_of(arrays: Mapping[str, Array], at: Location, *, whole_storage: bool) -> list[Window]:
    """Return the windows that these arguments need. With `whole_storage`, each spans all of its storage."""
    spans = {name: _storage(x) if whole_storage else _own_span(x) for name, x in arrays.items()}
    windows = []
    for names, span in _overlapping(spans):
        members = {name: arrays[name] for name in arrays if name in names}
        if not all(x.flags.c_contiguous and _own_span(x) == span for x in members.values()):
            windows.append(_window(members, span, at))
    return windows


def has_more_storage(array: Array) -> bool:
    """Whether it is a view of something larger."""
    return _storage(array) != _own_span(array)


def _own_span(array: Array) -> _Span:
    return _Span(*byte_bounds(array))


def _storage(array: Array) -> _Span:
    """Return the span of the array or the torch storage of which this is a view."""
    torch = sys.modules.get("torch")
    span = _own_span(array)
    owner = array.base
    while owner is not None:
        if isinstance(owner, np.ndarray):
            span = span.joined(_own_span(owner))
        elif torch is not None and isinstance(owner, torch.Tensor):
            storage = owner.untyped_storage()
            span = span.joined(_Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        owner = getattr(owner, "base", None)
    return span


def _overlapping(spans: Mapping[str, _Span]) -> list[tuple[set[str], _Span]]:
    """Group the spans that overlap, and give each group the span of the whole."""
    groups: list[tuple[set[str], _Span]] = []
    for name in sorted(spans, key=spans.__getitem__):
        span = spans[name]
        if groups and span.start < groups[-1][1].end:
            names, earlier = groups.pop()
            groups.append((names | {name}, earlier.joined(span)))
        else:
            groups.append(({name}, span))
    return groups


def _window(members: Mapping[str, Array], span: _Span, at: Location) -> Window:
    start = _aligned_start(members, span.start)
    placements = {}
    for name, array in members.items():
        offset = array.ctypes.data - start
        if not array.dtype.isnative:
            message = f"{name} is a view of storage whose byte order is not the machine's"
            raise error("type", message, at, help="pass a copy, such as np.ascontiguousarray gives")
        if offset % array.itemsize:
            message = f"{name} starts at byte {offset} of its storage, which is no whole element"
            raise error("misaligned", message, at, help="pass a copy, such as .contiguous() gives")
        placements[name] = Placement(name, offset, array.shape, array.strides, array.itemsize)
    is_writable = any(array.flags.writeable for array in members.values())
    size = span.end - start
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (start, not is_writable)}
    cells = np.asarray(SimpleNamespace(__array_interface__=interface, owners=list(members.values())))
    dtype, *others = {array.dtype for array in members.values()}
    # A gap may hold any byte, and a bool would keep only whether it is zero.
    is_uniform = not others and size % dtype.itemsize == 0 and dtype != np.bool_
    return Window(cells.view(dtype) if is_uniform else cells, placements)


def _aligned_start(members: Mapping[str, Array], start: int) -> int:
    """Move `start` so that the widest argument begins a whole number of its elements after it."""
    widest = max(members.values(), key=lambda array: array.itemsize)
    earlier = start - (start - widest.ctypes.data) % widest.itemsize
    if earlier >= min(_storage(array).start for array in members.values()):
        return earlier
    later = earlier + widest.itemsize
    return later if all(later <= _own_span(array).start for array in members.values()) else start
