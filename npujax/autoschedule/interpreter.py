"""Turns a `Schedule` into the loop nest that runs.

It works back from the kernel's results. Each op asks the producers of its operands for the tiles that it
needs, and each producer is computed in the innermost loop that it is fused into.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from npujax.autoschedule.loops import Cut, Loop
from npujax.autoschedule.nest import Compute, Fold, For, Nest, Part, Reduction, Statement, Tile, Window
from npujax.autoschedule.schedule import Schedule, loops_of_op, reads_gm
from npujax.diagnostics import error
from npujax.graph.ir import Node, Value
from npujax.graph.ops import is_tiled, role
from npujax.graph.ops.row import Role

Result = TypeVar("Result")
# Plain recursion would be as deep as the graph is long, and overflow Python's stack. So the recursive methods
# are generators: `x = yield self.f(...)` stands for `x = self.f(...)`, and `_run` makes the calls.
Resumable = Generator[Any, Any, Result]
Cuts = Mapping[int, Cut]  # an op's axes that are cut at this point of the nest


@dataclass
class _Body:
    """The body of a loop, or of the kernel, while it is being written."""

    loop: Loop | None
    outer: _Body | None
    statements: list[Statement] = field(default_factory=list)
    tiles: dict[tuple[Value, Window], Tile] = field(default_factory=dict)

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        self.tiles.update(((tile.value, tile.window), tile) for tile in statement.results)

    def has(self, cut: Cut | None) -> bool:
        """Whether this loop, or one around it, steps along `cut`."""
        return (
            self.loop is not None
            and self.outer is not None
            and (cut in self.loop.cuts or self.outer.has(cut))
        )


def interpret(schedule: Schedule) -> Nest:
    interpreter = _Interpreter(schedule)
    kernel = schedule.kernel
    args = tuple(interpreter.tile(arg, _whole(arg)) for arg in kernel.args)
    interpreter.top.tiles.update(((tile.value, tile.window), tile) for tile in args)
    results = []
    for value in kernel.results:
        stored = schedule.stores[value].result if value in schedule.stores else value
        interpreter.check_place(stored, None, in_ub=False)
        results.append(_run(interpreter.need(stored, _whole(stored), interpreter.top)).tile)
    copies = (*schedule.loads.values(), *schedule.stores.values())
    origins = {node.result: schedule.origin(node.result) for node in copies}
    return Nest(args, tuple(interpreter.top.statements), tuple(results), origins)


def _run(call: Resumable[Result]) -> Result:
    """Run a generator as a recursive function, on a stack of its own."""
    stack = [call]
    answer = None
    while True:
        try:
            stack.append(stack[-1].send(answer))
            answer = None
        except StopIteration as finished:
            stack.pop()
            answer = finished.value
            if not stack:
                return answer


def _whole(value: Value) -> Window:
    return (None,) * value.type.rank


class _Interpreter:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.top = _Body(None, None)

    def tile(self, value: Value, window: Window) -> Tile:
        return Tile(value, window, self.schedule.shape(value), self.schedule.in_ub(value))

    def check_place(self, value: Value, user: Node | None, *, in_ub: bool) -> None:
        """Raise unless `value` lies in UB, or in GM if `in_ub` is false, as its user needs."""
        if value.type.is_tensor and self.schedule.in_ub(value) != in_ub:
            primitive, place = ("cache_read", "UB") if in_ub else ("cache_write", "GM")
            message = f"{primitive}: {value} is needed in {place}, and nothing brings it there"
            raise error("schedule", message, user.at if user else self.schedule.kernel.at)

    def need(self, value: Value, window: Window, block: _Body) -> Resumable[Part]:
        """Return a window of `value` for use in `block`, after computing it if no enclosing loop has."""
        node = self.schedule.op(value)
        block = self._body_to_compute_in(node, window, block)
        own = tuple(cut if block.has(cut) else None for cut in window)
        if (value, own) not in block.tiles:
            assert node is not None
            if is_tiled(node):
                loops = loops_of_op(node).results[node.results.index(value)]
                cuts = {loop: cut for loop, cut in zip(loops, own, strict=True) if cut}
                yield self._tiled([(each, cuts) for each in self._siblings(node)], block, 0)
            else:
                yield self._compute(node, {}, block)
        return Part(block.tiles[value, own], window)

    def _body_to_compute_in(self, node: Node | None, window: Window, block: _Body) -> _Body:
        """Return the body of the innermost enclosing loop that the op is fused into, or else the top level.

        A reduce is hoisted out of a loop that does not cut its result, where every step would compute the
        same.
        """
        while block.loop and block.outer:
            is_invariant = role(node) is Role.REDUCE and set(block.loop.cuts).isdisjoint(window)
            if node in self.schedule.fused.get(block.loop.name, ()) and not is_invariant:
                break
            block = block.outer
        return block

    def _siblings(self, node: Node) -> list[Node]:
        """Return the ops that share their outermost loop with `node`, itself included."""
        if node not in self.schedule.tiled:
            return [node]
        outermost = self.schedule.tiled[node][0].loop
        return [other for other, nest in self.schedule.tiled.items() if nest[0].loop == outermost]

    def _tiled(self, ops: Sequence[tuple[Node, Cuts]], block: _Body, depth: int) -> Resumable[None]:
        """Compute the ops in their remaining loops. Their first `depth` loops are shared and already open."""

        def next_loop(op: tuple[Node, Cuts]) -> str:
            return next((own.loop for own in self.schedule.tiled.get(op[0], ())[depth:]), "")

        for name, members in itertools.groupby(sorted(ops, key=next_loop), next_loop):
            group = list(members)
            if not name:
                for node, cuts in group:
                    yield self._compute(node, cuts, block)
                continue
            loop = self.schedule.loops[name]
            inner = [
                (node, {**cuts, **dict(zip(self.schedule.tiled[node][depth].axes, loop.cuts, strict=True))})
                for node, cuts in group
            ]
            body = _Body(loop, block)
            if loop.kind == "reduction":
                yield self._reduce(*inner[0], body)
                continue
            yield self._tiled(inner, body, depth + 1)
            yields = tuple(body.tiles[key] for op in inner for key in _result_windows(*op))
            results = tuple(self.tile(*key) for op in group for key in _result_windows(*op))
            block.add(For(loop, tuple(body.statements), yields, results))

    def _operands(self, node: Node, cuts: Cuts, block: _Body, numbers: range) -> Resumable[dict[int, Part]]:
        operands = {}
        tiled = is_tiled(node)
        for number, value in self.schedule.operands(node).items():
            if number in numbers:
                if not reads_gm(node, number):
                    self.check_place(value, node, in_ub=tiled)
                window = tuple(map(cuts.get, loops_of_op(node).operands[number])) if tiled else _whole(value)
                operands[number] = yield self.need(value, window, block)
        return operands

    def _compute(self, node: Node, cuts: Cuts, block: _Body) -> Resumable[None]:
        operands = yield self._operands(node, cuts, block, range(len(node.operands)))
        block.add(Compute(node, operands, tuple(self.tile(*key) for key in _result_windows(node, cuts))))

    def _reduce(self, node: Node, cuts: Cuts, body: _Body) -> Resumable[None]:
        assert body.loop and body.outer
        count = len(node.results)
        inputs = yield self._operands(node, cuts, body, range(count))
        accumulators = tuple(
            Tile(Value(f"{result.name}.lanes", value.type), inputs[0].window, inputs[0].tile.shape, True)
            for value, result in zip(node.inputs, node.results, strict=True)
        )
        reduction = Reduction(body.loop, tuple(body.statements), node, tuple(inputs.values()), accumulators)
        body.outer.add(reduction)
        inits = yield self._operands(node, cuts, body.outer, range(count, 2 * count))
        body.outer.add(Fold(reduction, inits, tuple(self.tile(*key) for key in _result_windows(node, cuts))))


def _result_windows(node: Node, cuts: Cuts) -> list[tuple[Value, Window]]:
    if not is_tiled(node):
        return [(value, _whole(value)) for value in node.results]
    loops = loops_of_op(node).results
    return [(value, tuple(map(cuts.get, own))) for value, own in zip(node.results, loops, strict=True)]
