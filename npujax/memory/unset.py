"""Finds reads of UB that is undefined: nothing wrote it, or it lies outside the last valid region."""

from __future__ import annotations

import numpy as np

from npujax.diagnostics import Diagnostic, warning
from npujax.memory.cells import Pieces
from npujax.memory.events import Array, Findings, Site, lane_details, line_of

_NEVER_WRITTEN, _WRITTEN, _PADDING = 0, 1, 2  # a negative state numbers the site that left it undefined


class Unset:
    """Of one stretch of UB."""

    def __init__(self, pieces: Pieces, findings: Findings) -> None:
        self._pieces, self._findings = pieces, findings
        self._states = np.zeros(pieces.count, np.int32)
        self._spoilers: dict[Site, int] = {}

    def access(self, site: Site, pieces: Array, who: Array) -> None:
        if site.kind in ("spoil", "outdate"):
            states = self._states[pieces]
            is_lost = states == _WRITTEN if site.kind == "outdate" else states > _NEVER_WRITTEN
            self._states[pieces[is_lost]] = -self._spoilers.setdefault(site, len(self._spoilers) + 1)
        if site.kind in ("read", "atomic") and (is_unset := self._states[pieces] < _WRITTEN).any():
            lanes = who[is_unset]
            count = 1 + int(np.count_nonzero(lanes[1:] != lanes[:-1]))
            key = ("uninitialized", site.at.file, site.at.line)
            self._findings.add(key, count, lambda: self._describe(site, pieces[is_unset], lanes))
        if site.kind in ("write", "atomic"):
            self._states[pieces] = _PADDING if site.pads else _WRITTEN

    def _describe(self, site: Site, pieces: Array, lanes: Array) -> Diagnostic:
        own = pieces[lanes == lanes.min()]
        state = self._states[own.min()]
        place, details = self._pieces.spelled(site, own[self._states[own] == state])
        why, hint = (
            "which nothing has written",
            "UB starts undefined: write it first, or narrow the valid shape",
        )
        if state != _NEVER_WRITTEN:
            spoiler = list(self._spoilers)[-state - 1]
            why = f"which {spoiler.action} at {line_of(spoiler.at, site.at)} left undefined"
            hint = (
                "only a result's valid region is defined: narrow the valid shape here too, or use pl.fillpad"
            )
        message = f"{site.action} reads {place}, {why}"
        return warning("uninitialized", message, site.at, help=hint, **details, **lane_details(lanes.min()))
