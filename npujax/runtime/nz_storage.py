"""The torch storages that `npu_format_cast` has put in the NZ format.

Such a storage holds its matrices row by row, so every torch function gives what it would on a card. Its bytes
are in the card's order only while a kernel is launched on it.
"""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from npujax.ops.sizes import round_up
from npujax.pypto.layouts import BLOCK_BYTES, FRACTAL_LINES
from npujax.runtime.host import as_numpy


class NzSize(NamedTuple):
    """The size of an NZ tensor, without its padding."""

    number: int
    rows: int
    row_bytes: int

    @property
    def padded(self) -> NzSize:
        return NzSize(self.number, round_up(self.rows, FRACTAL_LINES), round_up(self.row_bytes, BLOCK_BYTES))


NZ_STORAGES: weakref.WeakKeyDictionary[Any, NzSize] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def in_device_order(arguments: Iterable[Any]) -> Iterator[None]:
    """Keep the NZ tensors among a launch's arguments in fractals, for the length of the block."""
    with contextlib.ExitStack() as undo:
        if NZ_STORAGES:
            torch = sys.modules["torch"]
            storages = {each.untyped_storage() for each in arguments if isinstance(each, torch.Tensor)}
            for storage in storages.intersection(NZ_STORAGES):
                raw = as_numpy(torch.empty(0, dtype=torch.uint8).set_(storage), "an NZ tensor", None)
                _to_fractals(raw, NZ_STORAGES[storage])
                undo.callback(_to_rows, raw, NZ_STORAGES[storage])
        yield


def _to_fractals(raw: Any, size: NzSize) -> None:
    padded = np.zeros(size.padded, np.uint8)
    padded[:, : size.rows, : size.row_bytes] = raw[: math.prod(size)].reshape(size)
    raw[:] = padded.reshape(size.number, size.padded.rows, -1, BLOCK_BYTES).swapaxes(1, 2).ravel()


def _to_rows(raw: Any, size: NzSize) -> None:
    padded = raw.reshape(size.number, -1, size.padded.rows, BLOCK_BYTES).swapaxes(1, 2).reshape(size.padded)
    raw[: math.prod(size)] = padded[:, : size.rows, : size.row_bytes].flatten()
