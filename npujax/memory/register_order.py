"""Finds the accesses within one call of register code that need a memory barrier between them.

The chip orders such accesses only through registers. So a store is not sure to be over before a later load or
store of its bytes, unless a barrier lies between them or both name the same register.

A *step* is the number of an access or a barrier, in the order of the run.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic, Location, warning
from npujax.memory.arrays import Array
from npujax.memory.events import SyncKind
from npujax.memory.findings import Spellings, line_of

_NEVER = -1


class Touch(NamedTuple):
    """One execution of a load or a store."""

    step: int
    at: Location
    register: str | None


class Hazard(NamedTuple):
    """An access that may overtake an earlier store."""

    missing: SyncKind
    store: Location
    later: Location
    byte_range: tuple[int, int]  # what the two share

    def describe(self, spellings: Spellings, block: int) -> Diagnostic:
        does = "load reads" if self.missing is SyncKind.STORE_TO_LOAD else "store writes"
        start, stop = self.byte_range
        store = line_of(self.store, self.later)
        is_carried = self.store.file == self.later.file and self.store.line >= self.later.line
        when = ", the time before" if is_carried else ""
        message = (
            f"nothing orders two accesses in one call: this {does} bytes {start} to {stop} of UB "
            f"at line {self.later.line}, which the store at {store} writes{when}"
        )
        hint = f"call {spellings.register_barrier(self.missing)} after {store}"
        return warning(
            "missing-mem-bar", message, self.later, help=hint, block=block, byte_range=self.byte_range
        )


class RegisterOrder:
    """Takes the steps of one call on one core. Addresses are bytes of UB, below `size`."""

    def __init__(self, size: int) -> None:
        self.hazards: dict[tuple[Location, Location], Hazard] = {}  # the first for each pair of lines
        self._stored = np.full(size, _NEVER, np.int32)  # for each byte, the step of its last store
        self._loaded = np.full(size, _NEVER, np.int32)
        self._stores: dict[int, Touch] = {}
        self._barriers = {SyncKind.STORE_TO_LOAD: [_NEVER], SyncKind.STORE_TO_STORE: [_NEVER]}

    def barrier(self, step: int, kind: SyncKind) -> None:
        self._barriers[kind].append(step)

    def load(self, load: Touch, addresses: Array) -> Array:
        """Check a load, and return those of its bytes that the call has not stored."""
        stored = self._stored[addresses]
        is_pending = stored > self._barriers[SyncKind.STORE_TO_LOAD][-1]
        self._report(SyncKind.STORE_TO_LOAD, load, addresses[is_pending])
        self._loaded[addresses] = load.step
        unstored: Array = addresses[stored == _NEVER]
        return unstored

    def store(self, store: Touch, addresses: Array, latest_load: int) -> None:
        """Check a store, whose value needs the load at step `latest_load`.

        It cannot overtake that load, nor so the stores that a barrier puts before that load. A store whose
        bytes have been loaded since is left to the check of that load.
        """
        load_barriers = self._barriers[SyncKind.STORE_TO_LOAD]
        before_load = load_barriers[bisect.bisect(load_barriers, latest_load) - 1]
        finished = max(before_load, self._barriers[SyncKind.STORE_TO_STORE][-1])
        is_pending = self._stored[addresses] > np.maximum(self._loaded[addresses], finished)
        self._report(SyncKind.STORE_TO_STORE, store, addresses[is_pending])
        self._stored[addresses] = store.step
        self._stores[store.step] = store

    def _report(self, missing: SyncKind, later: Touch, addresses: Array) -> None:
        if not addresses.size:
            return
        steps = self._stored[addresses]
        for step in np.unique(steps).tolist():
            store = self._stores[step]
            if store.register is None or store.register != later.register:
                shared = addresses[steps == step]
                hazard = Hazard(missing, store.at, later.at, (int(shared.min()), int(shared.max()) + 1))
                self.hazards.setdefault((store.at, later.at), hazard)
