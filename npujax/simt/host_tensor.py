"""A caller's large array as a traced run sees it. Only the pages that the run writes are copied."""

from __future__ import annotations

import numpy as np

from npujax.memory.arrays import Array
from npujax.ops.sizes import ceil_div

_PAGE_BYTES = 1024
_NOT_COPIED = -1


class HostTensor:
    """A copy-on-write view of an array. Addresses count elements of any width, in row-major order."""

    def __init__(self, array: Array) -> None:
        self._array = array
        # For each page of the array, the row of `_pages` that has its copy, or `_NOT_COPIED`.
        self._slots = np.full(ceil_div(array.nbytes, _PAGE_BYTES), _NOT_COPIED, np.int32)
        self._pages = np.empty((0, _PAGE_BYTES), np.uint8)
        self._used = 0

    def read(self, addresses: Array, width: int) -> Array:
        """Return a row of `width` bytes for each address."""
        addresses = addresses.clip(0, self._array.nbytes // width - 1)
        pages, places = np.divmod(addresses, _PAGE_BYTES // width)
        distinct, numbers = np.unique(pages, return_inverse=True)
        elements: Array = self._contents(distinct).view(f"u{width}")[numbers, places]
        return elements.view(np.uint8).reshape(-1, width)

    def write(self, addresses: Array, width: int, raw: Array) -> None:
        """Write a row of `width` bytes at each address that lies inside the array."""
        is_inside = (addresses >= 0) & (addresses < self._array.nbytes // width)
        pages, places = np.divmod(addresses[is_inside], _PAGE_BYTES // width)
        fresh = np.unique(pages[self._slots[pages] == _NOT_COPIED])
        end = self._used + fresh.size
        if end > len(self._pages):
            self._pages = np.pad(self._pages, ((0, end), (0, 0)))
        self._pages[self._used : end] = self._contents(fresh)
        self._slots[fresh] = np.arange(self._used, end)
        self._used = end
        self._pages.view(f"u{width}")[self._slots[pages], places] = raw.view(f"u{width}")[is_inside]

    def _contents(self, pages: Array) -> Array:
        """Return a row of bytes for each page, from its copy if it has one."""
        per_page = _PAGE_BYTES // self._array.itemsize
        elements = np.minimum(pages[:, None] * per_page + np.arange(per_page), self._array.size - 1)
        contents: Array = self._array.flat[elements].view(np.uint8)
        slots = self._slots[pages]
        contents[slots != _NOT_COPIED] = self._pages[slots[slots != _NOT_COPIED]]
        return contents
