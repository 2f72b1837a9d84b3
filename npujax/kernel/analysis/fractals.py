"""Finds the fractal tiles whose order of bytes no statement can observe.

If every access to a buffer sees one and the same matrix, then any order of its elements gives the same
results. An engine may keep such a tile row by row, and saves two rearrangements at each use.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from npujax.kernel import ir
from npujax.kernel.analysis.buffers import Buffer, Layout
from npujax.ops.dtypes import DType


class _Matrix(NamedTuple):
    """How an access sees a whole fractal tile."""

    dtype: DType
    shape: ir.Shape
    strip_axis: int
    strip_width: int


def unobserved_fractals(statements: Iterable[ir.Statement], layout: Layout) -> frozenset[Buffer]:
    """Return the buffers that are always seen as the same fractal matrix, and always written whole."""
    seen: dict[Buffer, set[_Matrix | None]] = defaultdict(set)
    for statement in statements:
        for effect in statement.effects():
            seen[layout[effect.view.allocation]].add(_matrix(statement, effect))
    found = set()
    for buffer, matrices in seen.items():
        if len(matrices) > 1:
            continue
        (matrix,) = matrices
        if matrix and _slots_coincide_or_lie_apart(buffer, matrix):
            found.add(buffer)
    return frozenset(found)


def _matrix(statement: ir.Statement, effect: ir.Effect) -> _Matrix | None:
    """Return how an access sees its tile, or None if it may be to a part of it, or with another pitch."""
    if not isinstance(statement, ir.ReadRegion | ir.WriteRegion | ir.Transfer):
        return None
    region = statement.tile if isinstance(statement, ir.Transfer) else statement.region
    view = region.view
    strips = region.strips
    if effect.view != view or strips is None or view.shape != region.whole:
        return None
    line_count = view.shape[1 - strips.axis]
    if not ir.is_constant(strips.pitch, line_count):
        return None
    is_all_valid = all(map(ir.is_constant, region.valid, view.shape))
    if effect.kind is not ir.EffectKind.READ and not is_all_valid:
        return None
    return _Matrix(view.dtype, view.shape, strips.axis, strips.width)


def _slots_coincide_or_lie_apart(buffer: Buffer, matrix: _Matrix) -> bool:
    size = math.prod(matrix.shape) * matrix.dtype.itemsize
    addresses = sorted({address for allocation in buffer.allocations for address in allocation.addresses})
    return all(second - first >= size for first, second in itertools.pairwise(addresses))
