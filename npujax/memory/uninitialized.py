"""Finds uses of on-chip memory that holds no defined value. `causes.py` lists how that can come about."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic, Location, warning
from npujax.memory.arrays import Array, ragged_indices
from npujax.memory.carrying import Carrying
from npujax.memory.causes import NEVER_WRITTEN, Invalidated, Misplaced, PassedOn, Unwritten
from npujax.memory.events import INVALIDATIONS, WRITES, Access, Site
from npujax.memory.findings import Findings, Spellings
from npujax.memory.lanes import Topology, core_of, count_lanes
from npujax.memory.pitches import Pitches
from npujax.memory.segments import Segments, describe_cells
from npujax.targets import L0C, Pipe

# The states of a segment, besides the negative number of a cause. `_MIXED` means that each cell has a state
# of its own. `_PADDING` is defined like `_DATA`, but a narrower load leaves it defined.
_MIXED, _DATA, _PADDING = range(3)


class _Undefined(NamedTuple):
    """The ranges of undefined cells that an access reads."""

    starts: Array
    stops: Array
    states: Array
    lanes: Array


class UninitializedReads:
    """The state of each segment of one on-chip memory."""

    def __init__(
        self,
        segments: Segments,
        accesses: Sequence[Access],
        topology: Topology,
        carrying: Carrying,
        findings: Findings,
        spellings: Spellings,
    ) -> None:
        self._segments = segments
        self._topology = topology
        self._carrying = carrying
        self._causes = carrying.causes
        self._findings = findings
        self._spellings = spellings
        self._states = np.full(segments.count, NEVER_WRITTEN, np.int32)
        has_fractals = any(each.matrices and each.matrices.pitches is not None for each in accesses)
        self._pitches = Pitches(segments) if has_fractals else None

    @functools.cached_property
    def _cell_states(self) -> Array:
        """For the cells of mixed segments: the number of a cause, or 0 if it is defined."""
        return np.zeros(self._segments.memory.cells, np.int32)

    def access(self, access: Access, segments: Array, lanes: Array) -> None:
        """Check a read, or record a write or an invalidation. The arrays come from `Segments.touched`."""
        site = access.site
        if site.kind in INVALIDATIONS:
            self._invalidate(site, segments)
        if site.kind == "read" and site.carries:
            self._pass_on(access, segments, lanes)
        elif site.kind in ("read", "atomic"):
            self._use(access, segments, lanes)
        if site.kind in WRITES:
            self._write(access, segments, lanes)

    def _invalidate(self, site: Site, segments: Array) -> None:
        states = self._states[segments]
        is_lost = states >= _MIXED
        if site.kind == "invalidate_data":
            is_lost &= states != _PADDING
        self._states[segments[is_lost]] = self._causes.number(Invalidated(site))

    def _write(self, access: Access, segments: Array, lanes: Array) -> None:
        site = access.site
        self._states[segments] = _PADDING if site.survives_narrower_load else _DATA
        if self._pitches:
            self._pitches.write(access, segments, lanes)
        if not site.carries or self._carrying.is_idle:
            return
        matrices = access.matrices
        assert matrices
        for number, lane in enumerate(matrices.lanes.tolist()):
            result = self._carrying.result(site, lane, matrices.shapes[number])
            if result is not None:
                self._states[segments[lanes == lane]] = _MIXED
                self._cell_states[matrices.cells(number)] = result[..., None]

    def _pass_on(self, access: Access, segments: Array, lanes: Array) -> None:
        """Hand the undefined elements of an operand to its instruction."""
        site = access.site
        matrices = access.matrices
        assert matrices
        states = self._states[segments]
        found: dict[int, Array] = {}
        for lane in np.unique(lanes[states < _DATA]).tolist():
            is_accumulator = site.pipe is Pipe.M and site.memory.space is L0C
            if is_accumulator and (states[lanes == lane] == NEVER_WRITTEN).all():
                self._report_unset_accumulator(site, segments[lanes == lane], lane)
            else:
                found[lane] = self._operand(access, int(matrices.number_of(lane)))
        for number, cause, is_misplaced in self._pitches.misplaced(access) if self._pitches else ():
            lane = int(matrices.lanes[number])
            found[lane] = np.where(is_misplaced, self._causes.number(cause), found.get(lane, 0))
        self._carrying.read(site, matrices.lanes, {lane: x for lane, x in found.items() if x.any()})

    def _operand(self, access: Access, number: int) -> Array:
        """Return the matrix that one core reads, with the cause of each undefined element."""
        assert access.matrices
        site = access.site
        cells = access.matrices.cells(number)
        states = self._states[self._segments.holding(cells)]
        is_mixed = states == _MIXED
        if is_mixed.any():
            states = np.where(is_mixed, self._cell_states[cells], states)
        matrix: Array = states.min(axis=-1, initial=0)
        tile, _ = site.locate(site.memory.byte(int(access.matrices.tile_starts[number])))
        for state in np.unique(matrix[matrix < 0]).tolist():
            cause = self._causes[state]
            if isinstance(cause, Unwritten | Invalidated):
                matrix[matrix == state] = self._causes.number(PassedOn(site, tile, cause))
        return matrix

    def _use(self, access: Access, segments: Array, lanes: Array) -> None:
        """Report a read whose values count: it computes with them, or stores them in a tensor."""
        mismatches = list(self._pitches.misplaced(access)) if self._pitches else []
        for number, cause, _ in mismatches:
            assert access.matrices
            self._report_misplaced(cause, access.matrices.lanes[[number]])
        is_suspect = self._states[segments] < _DATA
        if mismatches or not is_suspect.any():
            return
        undefined = self._undefined(segments[is_suspect], lanes[is_suspect])
        if not undefined.states.size:
            return
        worst = undefined.states.min()
        worst_cause = self._causes[worst]
        if isinstance(worst_cause, Misplaced):
            self._report_misplaced(worst_cause, undefined.lanes[undefined.states == worst])
            return
        site = access.site
        at = access.line_at(site.memory.byte(undefined.starts[0])) if access.line_at else site.at
        key = ("uninitialized", at.file, at.line)
        self._findings.add_lazily(
            key, count_lanes(undefined.lanes), lambda: self._describe(site, at, undefined)
        )

    def _undefined(self, segments: Array, lanes: Array) -> _Undefined:
        """Return the undefined parts of some segments. A mixed one is taken cell by cell."""
        starts = self._segments.first_cell(segments)
        stops = self._segments.first_cell(segments + 1)
        states = self._states[segments]
        is_mixed = states == _MIXED
        if not is_mixed.any():
            return _Undefined(starts, stops, states, lanes)
        entries, steps = ragged_indices(np.where(is_mixed, stops - starts, 1))
        is_mixed = is_mixed[entries]
        starts = starts[entries] + steps
        stops = np.where(is_mixed, starts + 1, stops[entries])
        states = np.where(is_mixed, self._cell_states[starts], states[entries])
        return _Undefined(*(each[states < 0] for each in (starts, stops, states, lanes[entries])))

    def _describe(self, site: Site, at: Location, undefined: _Undefined) -> Diagnostic:
        """Return the finding for the lowest lane. It names the cells that share its first one's cause."""
        lane = undefined.lanes.min()
        starts, stops, states, _ = (each[undefined.lanes == lane] for each in undefined)
        state = states[starts.argmin()]
        place, details = describe_cells(site, starts[states == state], stops[states == state])
        cause = self._causes[state]
        assert not isinstance(cause, Misplaced)
        if isinstance(cause, PassedOn):
            hint = f"write all of {cause.tile} that counts, or narrow the valid shapes to drop the rest"
        elif site.is_register_code:
            hint = "write those elements first, or mask their lanes off in the store or the reduction"
        elif isinstance(cause, Unwritten):
            hint = f"{site.memory.space.name} starts undefined: write it first, or narrow the valid shape"
        else:
            hint = (
                "only a result's valid region is defined: narrow the valid shape here too, "
                f"or use {self._spellings.pad_tile}"
            )
        message = (
            f"{self._topology.on_core(site.action, core_of(lane))} reads {place}, which {cause.words(at)}"
        )
        details |= self._topology.details(lane)
        return warning("uninitialized", message, at, help=hint, **details)

    def _report_misplaced(self, cause: Misplaced, lanes: Array) -> None:
        key = ("layout", cause.write.site.at, cause.read.site.at)
        block = int(self._topology.block_of(core_of(lanes[0])))
        self._findings.add_lazily(key, count_lanes(lanes), lambda: cause.describe(self._spellings, block))

    def _report_unset_accumulator(self, site: Site, segments: Array, lane: int) -> None:
        place, details = self._segments.describe(site, segments)
        message = f"{site.action} adds to {place}, which nothing has written"
        hint = f"L0C starts undefined: begin the sum with {self._spellings.first_product}"
        finding = warning(
            "uninitialized", message, site.at, help=hint, **details, **self._topology.details(lane)
        )
        self._findings.add(("uninitialized", site.at.file, site.at.line), 1, finding)
