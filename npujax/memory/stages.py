"""Finds the tiles that an early stage of a pipeline overwrites before a later one has read them.

No flag is missing there: the accesses are ordered, but not as the serial loop has them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from npujax.diagnostics import Diagnostic, warning
from npujax.memory.arrays import Array
from npujax.memory.events import WRITES, Access, Event, Memory, Site, SyncCall, SyncKind
from npujax.memory.findings import Findings, line_of
from npujax.memory.lanes import Topology, core_of, count_lanes
from npujax.memory.segments import Segments

_OUTSIDE = -1  # the iteration of work that belongs to no stage


def find_overwrites(
    events: Sequence[Event], segments: Mapping[Memory, Segments], topology: Topology, findings: Findings
) -> None:
    """Add a finding for each read by a stage of what an earlier stage has written for a later iteration."""
    if not any(isinstance(event, SyncCall) and event.kind is SyncKind.STAGE_START for event in events):
        return
    stages = _Stages(topology, findings)
    for event in events:
        if isinstance(event, SyncCall):
            stages.call(event)
        else:
            stages.access(event, segments[event.site.memory])


class _Stages:
    """The stage that each core is in, and the one that last wrote each segment of on-chip memory."""

    def __init__(self, topology: Topology, findings: Findings) -> None:
        self._topology = topology
        self._findings = findings
        self._iterations = np.full(topology.core_count, _OUTSIDE)
        self._lags = np.zeros(topology.core_count, int)  # how far the stage runs behind the core's first
        self._writes: dict[Segments, _Writes] = {}

    def call(self, call: SyncCall) -> None:
        cores = call.cores
        if call.kind is SyncKind.STAGE_START:
            self._iterations[cores], self._lags[cores] = call.ids
        elif call.kind is SyncKind.STAGE_END:
            self._iterations[cores] = _OUTSIDE

    def access(self, access: Access, memory: Segments) -> None:
        site = access.site
        if not site.memory.is_on_chip or site.kind not in ("read", *WRITES):
            return
        if memory not in self._writes:
            self._writes[memory] = _Writes(memory.count)
        writes = self._writes[memory]
        segments, lanes = memory.touched(access)
        iterations = self._iterations[core_of(lanes)]
        lags = self._lags[core_of(lanes)]
        if site.kind in WRITES:
            writes.iterations[segments] = iterations
            writes.lags[segments] = lags
            writes.sites[segments] = site
            return
        is_from_later = (writes.iterations[segments] > iterations) & (iterations != _OUTSIDE)
        is_lost = is_from_later & (writes.lags[segments] < lags)
        if is_lost.any():
            self._findings.add_lazily(
                ("overwritten", site.at, site.memory),
                count_lanes(lanes[is_lost]),
                lambda: self._describe(site, memory, segments[is_lost], lanes[is_lost]),
            )

    def _describe(self, site: Site, memory: Segments, segments: Array, lanes: Array) -> Diagnostic:
        lane = lanes.min()
        core = core_of(lane)
        own = segments[lanes == lane]
        first = own.min()
        writes = self._writes[memory]
        writer = writes.sites[first]
        place, details = memory.describe(site, own)
        name, _ = site.locate(details["byte_range"][0])
        reader = self._topology.on_core(site.action, core)
        message = (
            f"{reader} reads {place} for iteration {self._iterations[core]}, "
            f"but {writer.action} at {line_of(writer.at, site.at)} has already overwritten it "
            f"for iteration {writes.iterations[first]}"
        )
        lead = self._lags[core] - writes.lags[first]
        hint = (
            f"the writing stage is ahead by {lead}, and nothing adds slots to a tile for that: "
            f"give {name.partition('[')[0]} at least {lead + 1} slots and use them in turn, or lower preload"
        )
        details |= self._topology.details(lane)
        return warning("too-few-slots", message, site.at, help=hint, **details)


class _Writes:
    """The last write to each segment of one memory."""

    def __init__(self, segments: int) -> None:
        self.iterations = np.full(segments, _OUTSIDE)
        self.lags = np.zeros(segments, int)
        self.sites = np.full(segments, None, object)
