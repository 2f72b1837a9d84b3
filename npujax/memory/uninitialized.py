"""Finds reads of on-chip memory that nothing has written, or that an operation has left undefined."""

from __future__ import annotations

import numpy as np

from npujax.diagnostics import Diagnostic, warning
from npujax.memory.arrays import Array
from npujax.memory.events import INVALIDATIONS, WRITES, Site
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.memory.lanes import Topology, core_of, count_lanes
from npujax.memory.segments import Segments

# The states of a segment. `_PADDING` is defined like `_DATA`, but a narrower load leaves it defined. Each
# site that invalidates has a negative state of its own, so that a finding can name the cause.
_NEVER_WRITTEN, _DATA, _PADDING = range(3)


class UninitializedReads:
    """The state of each segment of one on-chip memory."""

    def __init__(
        self, segments: Segments, topology: Topology, findings: Findings, spellings: Spellings
    ) -> None:
        self._segments = segments
        self._topology = topology
        self._findings = findings
        self._spellings = spellings
        self._states = np.full(segments.count, _NEVER_WRITTEN, np.int32)
        self._invalid_states: dict[Site, int] = {}  # the negative state of each such site

    def access(self, site: Site, segments: Array, lanes: Array) -> None:
        """Check a read, or record a write or an invalidation. The arrays come from `Segments.touched`."""
        if site.kind in INVALIDATIONS:
            self._invalidate(site, segments)
        if site.kind in ("read", "atomic"):
            self._read(site, segments, lanes)
        if site.kind in WRITES:
            self._states[segments] = _PADDING if site.survives_narrower_load else _DATA

    def _invalidate(self, site: Site, segments: Array) -> None:
        states = self._states[segments]
        keeps_padding = site.kind == "invalidate_data"
        is_lost = states == _DATA if keeps_padding else states >= _DATA
        unused_state = -1 - len(self._invalid_states)
        self._states[segments[is_lost]] = self._invalid_states.setdefault(site, unused_state)

    def _read(self, site: Site, segments: Array, lanes: Array) -> None:
        is_undefined = self._states[segments] < _DATA
        if is_undefined.any():
            readers = lanes[is_undefined]
            key = ("uninitialized", site.at.file, site.at.line)
            self._findings.add_lazily(
                key, count_lanes(readers), lambda: self._describe(site, segments[is_undefined], readers)
            )

    def _describe(self, site: Site, segments: Array, lanes: Array) -> Diagnostic:
        """Return the finding for the lowest lane. It names the segments that share its first one's cause."""
        lane = lanes.min()
        own = segments[lanes == lane]
        state = self._states[own.min()]
        place, details = self._segments.describe(site, own[self._states[own] == state])
        if state == _NEVER_WRITTEN:
            why = "nothing has written"
            hint = f"{site.memory.space.name} starts undefined: write it first, or narrow the valid shape"
        else:
            cause = next(other for other, its_state in self._invalid_states.items() if its_state == state)
            why = f"{cause.action} at {line_of(cause.at, site.at)} left undefined"
            hint = (
                "only a result's valid region is defined: narrow the valid shape here too, "
                f"or use {self._spellings.pad_tile}"
            )
        message = f"{self._topology.on_core(site.action, core_of(lane))} reads {place}, which {why}"
        details |= self._topology.details(lane)
        return warning("uninitialized", message, site.at, help=hint, **details)
