"""Finds the accesses of register code whose elements are runs of neighbours, which move many times faster."""

from __future__ import annotations

import math

import numpy as np

from npujax.kernel import ir
from npujax.kernel.analysis.alignment import Alignments, alignment_of
from npujax.kernel.analysis.buffers import Buffer, Layout
from npujax.kernel.analysis.linear import Linear, LinearForms

SHORTEST_RUN = 8


def run_lengths(body: ir.Body, layout: Layout) -> dict[ir.Statement, int]:
    """Return the length of the runs of each access that has them.

    Each run starts at a multiple of that length, which also divides the size of a core's copy of the buffer.
    So a run lies wholly inside that copy or wholly outside it. No two runs of one access are the same.
    """
    forms = LinearForms(body)
    alignments = Alignments(body)
    calls = (each for each in ir.walk(body) if isinstance(each, ir.Instruction) and each.is_register_code)
    accesses = (each for call in calls for each in ir.walk(call.body) if isinstance(each, ir.Load | ir.Store))
    lengths = {}
    for access in accesses:
        address = forms.of_address(access)
        if address is not None:
            buffer = layout[access.view.allocation]
            lengths[access] = _run_length(address, alignments, buffer, access.view.dtype.itemsize)
    return {access: length for access, length in lengths.items() if length >= SHORTEST_RUN}


def _run_length(address: Linear, alignments: Alignments, buffer: Buffer, itemsize: int) -> int:
    """Return the largest power of two that is a length of runs, as `run_lengths` describes them."""
    places = address.constant.ravel() - buffer.start // itemsize
    if len(np.unique(places)) < len(places):
        return 1
    # The lanes at which a stretch of neighbours begins.
    firsts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1)]
    shifts = [factor * alignments.of(variable) for variable, factor in address.terms.items()]
    multiples = [*firsts, len(places), *places[firsts], *shifts, buffer.bytes // itemsize]
    return alignment_of(math.gcd(*map(int, multiples)))
