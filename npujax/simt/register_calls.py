"""Turns the integers that a traced run sends for each call of register code into that call's footprint."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from npujax.diagnostics import Diagnostic, warning
from npujax.kernel import ir
from npujax.kernel.footprints.summary import Footprint, Overrun, Part, footprint_of
from npujax.memory.arrays import Array
from npujax.memory.events import Access, Site
from npujax.memory.findings import Findings, Spellings
from npujax.memory.lanes import Topology, core_of


class RegisterCalls:
    """The calls of one traced run."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._observations: dict[int, list[bytes]] = defaultdict(list)  # by lane, in the call under way
        self._faulty: list[tuple[ir.Instruction, Footprint, Array]] = []  # with the lanes that made the call

    def observe(self, lanes: Array, numbers: Array) -> None:
        """Keep the value of an observed variable, given a row for each lane."""
        for lane, row in zip(lanes.tolist(), numbers, strict=True):
            self._observations[lane].append(row.tobytes())

    def finish(self, call: ir.Instruction, lanes: Array, inputs: Array) -> Iterator[tuple[Part, Array]]:
        """Yield the parts of a call's footprints, each with the lanes that share it."""
        groups: dict[tuple[bytes, tuple[bytes, ...]], list[int]] = defaultdict(list)
        for lane, row in zip(lanes.tolist(), inputs, strict=True):
            groups[row.tobytes(), tuple(self._observations.pop(lane, ()))].append(lane)
        for numbers, members in groups.items():
            footprint = footprint_of(call, *numbers)
            own_lanes = np.array(members, lanes.dtype)
            if footprint.hazards or footprint.overruns:
                self._faulty.append((call, footprint, own_lanes))
            for part in footprint.parts:
                yield part, own_lanes

    def findings(self, spellings: Spellings) -> list[Diagnostic]:
        """Return the warnings about what happens within a call."""
        found = Findings()
        for call, footprint, lanes in self._faulty:
            block = int(self._topology.block_of(core_of(lanes[0])))
            for hazard in footprint.hazards:
                found.add((hazard.store, hazard.later), lanes.size, hazard.describe(spellings, block))
            for overrun in footprint.overruns:
                found.add(overrun.load.at, lanes.size, _describe(call, overrun, block))
        return found.merged()


def access_of(site: Site, part: Part, lanes: Array) -> Access:
    """Return the access that each of some cores makes to its own copy of UB."""
    memory = site.memory
    copies = core_of(lanes).astype(np.int64) * memory.cells_per_copy
    starts = np.add.outer(copies, (part.starts - memory.start) // memory.cell_bytes)
    stops = np.add.outer(copies, (part.stops - memory.start) // memory.cell_bytes)
    return Access(
        site, np.repeat(lanes, part.starts.size), starts.ravel(), stops.ravel(), line_at=part.line_at
    )


def as_declared(view: ir.View, tiles: Sequence[ir.Allocation]) -> ir.View:
    """Return a view by which findings name a tile's elements, though its pointer may range over all of UB."""
    if view.allocation in tiles:
        return view
    declared = (tile for tile in tiles if (tile.name, tile.at) == (view.allocation.name, view.allocation.at))
    return dataclasses.replace(view, allocation=next(declared, view.allocation))


def _describe(call: ir.Instruction, overrun: Overrun, block: int) -> Diagnostic:
    view = overrun.load.view
    message = (
        f"{call.name} uses element {overrun.element} of {view.allocation.name}, which has {view.shape[0]} "
        "elements, so it gets whatever lies beside the tile"
    )
    hint = "keep those lanes out of the mask of the store or the reduction, or make the tile larger"
    return warning("outside-tile", message, overrun.load.at, help=hint, block=block)
