"""Finds the pieces of a memory to which every write of a run stores the same value."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.memory.cells import Pieces
from npujax.memory.events import BLOCK_SHIFT, CORE, Access, Array, block_of, thread_of
from npujax.memory.order import Order


class Constants:
    """Of one memory, whose writes were recorded with their values."""

    def __init__(self, pieces: Pieces, accesses: Sequence[tuple[int, Access]]) -> None:
        """Each access comes with its tick."""
        writes = [(tick, access) for tick, access in accesses if access.values is not None]
        touched = np.concatenate([pieces.touched(access)[0] for _, access in writes])
        values = np.concatenate([access.values for _, access in writes if access.values is not None])
        some_value = np.zeros(pieces.count, np.int64)
        some_value[touched] = values
        self.is_constant = np.zeros(pieces.count, bool)
        self.is_constant[touched] = True
        self.is_constant[touched[values != some_value[touched]]] = False
        for _, access in accesses:
            if access.values is None and access.site.kind in ("write", "atomic"):
                self.is_constant[pieces.touched(access)[0]] = False

        chosen = self.is_constant[touched]
        sizes = [access.who.size for _, access in writes]
        self._pieces = touched[chosen]
        self._who = np.concatenate([access.who for _, access in writes])[chosen]
        self._ticks = np.repeat([tick for tick, _ in writes], sizes)[chosen]
        self._pipes = np.repeat([access.site.pipe for _, access in writes], sizes)[chosen]
        self._by_lane = np.unique(_keys(self._pieces, self._who), return_index=True)
        self._by_core = np.unique(_keys(self._pieces, _core_of(self._who)), return_index=True)

    def is_settled(self, pieces: Array, who: Array, pipe: int, order: Order) -> Array:
        """Whether each reader is sure to see the one value, because it or its core has stored it before."""
        if not self._pieces.size:
            return np.zeros(pieces.size, bool)
        has_own, own = _first_write(self._by_lane, _keys(pieces, who))
        has_cores, cores = _first_write(self._by_core, _keys(pieces, _core_of(who)))
        done = np.maximum(order.known[block_of(who), pipe, self._pipes[cores]], order.epoch)
        follows_own: Array = has_own & (thread_of(who) >= 0) & (self._ticks[own] < order.tick)
        return follows_own | (has_cores & (self._ticks[cores] <= done))


def _core_of(who: Array) -> Array:
    return (block_of(who) << BLOCK_SHIFT) + CORE


def _keys(pieces: Array, who: Array) -> Array:
    return (pieces.astype(np.int64) << 32) + who


def _first_write(table: tuple[Array, Array], keys: Array) -> tuple[Array, Array]:
    """Whether the table has each key, and the number of its first write."""
    known, firsts = table
    places = np.searchsorted(known, keys).clip(max=known.size - 1)
    return known[places] == keys, firsts[places]
