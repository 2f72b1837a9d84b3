"""Finds small sizes at which a failing case still fails in the same way."""

import dataclasses
from collections.abc import Callable

from npujax.diagnostics import Error
from npujax.sweeps.cases import Case
from npujax.sweeps.engine import Task
from npujax.sweeps.records import Record
from npujax.sweeps.space import Point, Space

_MOST_TRIALS, _MOST_COMPILED_TRIALS = 200, 24


def shrunk(space: Space, case: Case, cause: str, run: Callable[[Task], Record]) -> Case:
    """Try 1 for each size, and then bisect. The result fails, though a smaller failure may lie elsewhere."""
    best, tried = space.point(case.sizes), set[Point]()
    home = space.subject.place(case.sizes)  # its rooms serve every smaller shape
    most = _MOST_TRIALS if home.rooms else _MOST_COMPILED_TRIALS

    def at(point: Point) -> Case:
        return dataclasses.replace(case, sizes=space.sizes(point), edges=())

    def improves(axis: int, size: int) -> bool:
        nonlocal best, home
        fitted = space.accepted((*best[:axis], size, *best[axis + 1 :]))
        if not fitted or fitted[0] in tried or len(tried) >= most or sum(fitted[0]) >= sum(best):
            return False
        tried.add(point := fitted[0])
        try:
            own = space.subject.place(space.sizes(point))
        except Error:
            return False
        if own.keys != home.keys:
            return False  # the key is part of the cause
        if own.rooms and home.rooms:
            own = home = space.subject.widened(home, own)
        if run(Task(own, (at(point),), is_trial=True)).cause != cause:
            return False
        best = point
        return True

    for axis in range(len(best)):
        improves(axis, 1)
    for _ in range(2):  # one size may have held another up
        for axis in sorted(range(len(best)), key=lambda axis: -best[axis]):
            passing = 0
            while passing + 1 < best[axis]:
                middle = (passing + best[axis]) // 2
                passing = passing if improves(axis, middle) else middle
    return at(best)
