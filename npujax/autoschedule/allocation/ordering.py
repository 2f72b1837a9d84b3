"""The order of work in each loop, which decides what is live together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npujax.autoschedule.allocation.tasks import Task
from npujax.autoschedule.allocation.tiles import Loop
from npujax.graph.ops import role
from npujax.graph.ops.row import Role


@dataclass(frozen=True)
class Phase:
    """A split reduce and a store in a loop are several ops to the compiler."""

    task: Task
    name: str  # start, accumulate, main or write back


Work = Phase | Loop


def in_loops(tasks: Sequence[Task]) -> dict[Loop | None, list[Work]]:
    """`tasks` come depth first from the stores, as tiling leaves them."""
    needs: dict[Loop | None, dict[Work, dict[Work, None]]] = defaultdict(dict)
    homes: dict[Work, Loop | None] = {}
    for task in tasks:
        for phase, loop, earlier in _phases(task):
            homes[phase] = loop
            work: Work = phase
            while True:  # a loop needs whatever its contents need from outside
                own = needs[loop][work] = needs[loop].pop(work, {})  # and stands where its last op would
                own.update((found, None) for other in earlier if (found := _within(other, loop, homes)))
                own.pop(work, None)
                if loop is None:
                    break
                homes[loop], work, loop = loop.parent, loop, loop.parent
    return {loop: _breadth_first(block) for loop, block in needs.items()}


def _phases(task: Task) -> Iterator[tuple[Phase, Loop | None, list[Work]]]:
    operands: list[Work] = [Phase(producer, "main") for producer, _ in filter(None, task.operands)]
    if task.reduction:
        start, accumulate = Phase(task, "start"), Phase(task, "accumulate")
        yield start, task.accumulator_loop, []
        yield accumulate, task.accumulates_in, [*operands, start]
        operands = [accumulate]
    yield Phase(task, "main"), task.loop, operands
    if role(task.node) is Role.STORE and task.loop:
        yield Phase(task, "write back"), task.loop, [Phase(task, "main")]


def _within(work: Work, loop: Loop | None, homes: dict[Work, Loop | None]) -> Work | None:
    """`work`, or the loop around it, that lies directly in `loop`."""
    while homes[work] is not loop:
        if (outer := homes[work]) is None:
            return None
        work = outer
    return work


def _breadth_first(needs: dict[Work, dict[Work, None]]) -> list[Work]:
    """The compiler's reordering never moves a loop, so loops and what follows from them stay, at the end."""
    users: dict[Work, list[Work]] = {work: [] for work in needs}
    for work, earlier in needs.items():
        for other in earlier:
            users[other].append(work)
    waiting = {work: len(earlier) + isinstance(work, Loop) for work, earlier in needs.items()}
    queue = [work for work in needs if not waiting[work]]
    for work in queue:
        for user in users[work]:
            waiting[user] -= 1
            if not waiting[user]:
                queue.append(user)
    return queue + [work for work in needs if waiting[work]]
