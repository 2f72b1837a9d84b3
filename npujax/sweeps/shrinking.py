"""Finds small sizes at which a failing case still fails in the same way."""

import dataclasses
from collections.abc import Callable

from npujax.diagnostics import Error
from npujax.sweeps.cases import Case
from npujax.sweeps.harness import Task
from npujax.sweeps.records import Record
from npujax.sweeps.space import Point, Space

_MOST_RUNS = 200
_MOST_COMPILED_RUNS = 24  # the limit if each run may cost a compilation


def shrunk(space: Space, case: Case, cause: str, run: Callable[[Task], Record]) -> Case:
    """Return the case with smaller sizes that still fail for `cause`, though perhaps not the smallest.

    It tries 1 for each size, and then bisects.
    """
    best = space.point(case.sizes)
    tried: set[Point] = set()
    bucket = space.batcher.place(case.sizes)  # its padded extents serve every smaller shape
    most = _MOST_RUNS if bucket.padded and space.batcher.can_pad else _MOST_COMPILED_RUNS

    def case_at(point: Point) -> Case:
        return dataclasses.replace(case, sizes=space.sizes(point), edges=())

    def improves(axis: int, size: int) -> bool:
        """Try `best` with this size on one axis, and keep the point if it still fails."""
        nonlocal best, bucket
        fitted = space.accepted((*best[:axis], size, *best[axis + 1 :]))
        if not fitted:
            return False
        point, _ = fitted
        if point in tried or len(tried) >= most or sum(point) >= sum(best):
            return False
        tried.add(point)
        try:
            own_bucket = space.batcher.place(space.sizes(point))
        except Error:
            return False
        if own_bucket.keys != bucket.keys:
            return False  # the key is part of the cause
        if own_bucket.padded and bucket.padded:
            bucket = space.batcher.widened(bucket, own_bucket)
            own_bucket = bucket
        if run(Task(own_bucket, (case_at(point),), is_shrinking=True)).cause != cause:
            return False
        best = point
        return True

    for axis in range(len(best)):
        improves(axis, 1)
    for _ in range(2):  # a size may shrink further once another has
        for axis in sorted(range(len(best)), key=lambda axis: -best[axis]):
            passing = 0
            while passing + 1 < best[axis]:
                middle = (passing + best[axis]) // 2
                if not improves(axis, middle):
                    passing = middle
    return case_at(best)
