"""Orders the work in each loop as the compiler's pass `hfusion-reorder-ops` does after tiling.

The order decides which buffers are live together, and so how much UB the kernel needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npujax.autoschedule.allocation.tasks import Task
from npujax.autoschedule.allocation.tiles import TaskLoop
from npujax.graph.ops import role
from npujax.graph.ops.row import Role


@dataclass(frozen=True)
class Phase:
    """One of the ops that the compiler makes of a task. A split reduce, or a store in a loop, has several."""

    task: Task
    name: str  # start, accumulate, main or write back


Work = Phase | TaskLoop


def in_loops(tasks: Sequence[Task]) -> dict[TaskLoop | None, list[Work]]:
    """Return the work of each loop in order; None is the top level. `tasks` come from `find_tasks`."""
    needs: dict[TaskLoop | None, dict[Work, dict[Work, None]]] = defaultdict(dict)
    parents: dict[Work, TaskLoop | None] = {}
    for task in tasks:
        for phase, loop, earlier in _phases(task):
            parents[phase] = loop
            work: Work = phase
            while True:  # a loop needs whatever its contents need from outside
                # Popping and inserting again moves a loop to where its last op would stand.
                own = needs[loop].pop(work, {})
                needs[loop][work] = own
                own.update(dict.fromkeys(filter(None, (_within(other, loop, parents) for other in earlier))))
                own.pop(work, None)
                if loop is None:
                    break
                parents[loop] = loop.parent
                work = loop
                loop = loop.parent
    return {loop: _breadth_first(block) for loop, block in needs.items()}


def _phases(task: Task) -> Iterator[tuple[Phase, TaskLoop | None, list[Work]]]:
    """Yield each phase of a task, with its loop and the phases that it needs."""
    operands: list[Work] = [Phase(producer, "main") for producer, _ in filter(None, task.operands)]
    if task.reduction:
        start, accumulate = Phase(task, "start"), Phase(task, "accumulate")
        yield start, task.accumulator_loop, []
        yield accumulate, task.accumulates_in, [*operands, start]
        operands = [accumulate]
    yield Phase(task, "main"), task.loop, operands
    if role(task.node) is Role.STORE and task.loop:
        yield Phase(task, "write back"), task.loop, [Phase(task, "main")]


def _within(work: Work, loop: TaskLoop | None, parents: dict[Work, TaskLoop | None]) -> Work | None:
    """Return `work`, or the loop around it, that lies directly in `loop`; None if `work` is outside."""
    while parents[work] is not loop:
        outer = parents[work]
        if outer is None:
            return None
        work = outer
    return work


def _breadth_first(needs: dict[Work, dict[Work, None]]) -> list[Work]:
    """Order work breadth first. The compiler never moves a loop, so loops and their users stay last."""
    users: dict[Work, list[Work]] = {work: [] for work in needs}
    for work, earlier in needs.items():
        for other in earlier:
            users[other].append(work)
    waiting = {
        work: len(earlier) + (1 if isinstance(work, TaskLoop) else 0) for work, earlier in needs.items()
    }
    queue = [work for work in needs if not waiting[work]]
    for work in queue:
        for user in users[work]:
            waiting[user] -= 1
            if not waiting[user]:
                queue.append(user)
    return queue + [work for work in needs if waiting[work]]
