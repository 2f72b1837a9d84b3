"""Runs the slice of a call for one core, and lists its accesses with the bytes that count."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npujax.kernel import ir
from npujax.kernel.footprints import evaluation, liveness
from npujax.kernel.footprints.evaluation import NO, YES, Known
from npujax.kernel.footprints.liveness import Edge, Node
from npujax.kernel.footprints.slicing import Slice
from npujax.memory.arrays import Array
from npujax.memory.events import SyncKind


class Step(NamedTuple):
    """One execution of a load or a store."""

    statement: ir.Load | ir.Store
    offset: int  # the value of its view's offset
    elements: Array  # those that it stores, or whose lanes are used; they count from that offset
    latest_load: int  # the number of the last step that loaded something which this one needs; -1 if none


class _Access(NamedTuple):
    statement: ir.Load | ir.Store
    offset: int
    elements: Array
    active: Array
    node: Node  # a load's result, or what a store needs


def replay(code: Slice, inputs: Sequence[int], observations: Iterator[Array]) -> list[Step | SyncKind]:
    """Return the accesses and barriers of a call, in order.

    `observations` has the value of each observed variable, each time that the call defines one.
    """
    run = _Run(code, observations)
    for variable, number in zip(code.inputs, inputs, strict=True):
        run.values[variable] = evaluation.from_integers(np.int64(number), variable.dtype)
    with np.errstate(all="ignore"):  # integers wrap, and a masked lane may divide by zero
        run.execute(code.body)
    liveness.propagate(run.nodes)
    return [_step(each) if isinstance(each, _Access) else each for each in run.steps]


def _step(access: _Access) -> Step:
    """Return an access with only its active lanes and, if it is a load, only the used ones."""
    node = access.node
    is_kept = access.active
    if isinstance(access.statement, ir.Load):
        is_kept = is_kept & (False if node.used is None else node.used)
    elements, is_kept = np.broadcast_arrays(access.elements, is_kept)
    return Step(access.statement, access.offset, elements[is_kept], node.latest_load)


class _Run:
    """Computes addresses and masks, and makes a node for each value that stems from a load."""

    def __init__(self, code: Slice, observations: Iterator[Array]) -> None:
        self.values: dict[ir.Value, Known] = {}
        self.nodes: list[Node] = []
        self.steps: list[_Access | SyncKind] = []
        self._code = code
        self._observations = observations
        self._node_of: dict[ir.Value, Node | None] = {}
        self._masks: list[ir.Value] = []  # those of the `Where`s around the present statement

    def execute(self, body: ir.Body) -> ir.Label | None:
        """Run a body, and return the label that it jumps to, if any."""
        for statement in body:
            label = self._statement(statement)
            if label:
                return label
        return None

    def _statement(self, statement: ir.Statement) -> ir.Label | None:
        match statement:
            case ir.Assign() if self._masks:
                self._masked_assignment(statement)
            case ir.Pure() | ir.Call():
                self._compute(statement)
            case ir.Load():
                self._load(statement)
            case ir.Store():
                self._store(statement)
            case ir.Sync():
                self.steps.append(statement.kind)
            case ir.Where():
                self._masks.append(statement.mask)
                self.execute(statement.body)
                self._masks.pop()
            case ir.If():
                holds = self._decision(statement.condition) == YES
                return self.execute(statement.then if holds else statement.otherwise)
            case ir.For():
                return self._loop(statement)
            case ir.Scope():
                label = self.execute(statement.body)
                return None if label is statement.label else label
            case ir.Exit():
                return statement.label
            case _:
                raise TypeError(f"register code has no {type(statement).__name__}")
        return None

    def _loop(self, loop: ir.For) -> ir.Label | None:
        positions = range(*(int(self._decision(bound)) for bound in loop.operands()))
        for count, position in enumerate(positions):
            self.values[loop.result] = loop.result.dtype.numpy.type(position)
            self.values[loop.count] = loop.count.dtype.numpy.type(count)
            label = self.execute(loop.body)
            if label:
                return None if label is loop.label else label
        return None

    def _value(self, value: ir.Value) -> Known:
        if isinstance(value, ir.Const):
            return evaluation.constant(value)
        return self.values[value] if value in self.values else evaluation.unknown(value)

    def _decision(self, value: ir.Value) -> Known:
        """Return a scalar that decides a branch or an address. Whatever it stems from is used."""
        node = self._node_of.get(value)
        if node:
            node.use(np.ones((), bool))
        return self._value(value)

    def _compute(self, statement: ir.Pure | ir.Call) -> None:
        operands = [self._value(operand) for operand in statement.operands()]
        for result in statement.results():
            if result in self._code.loaded:
                self._follow(statement, result, operands)
            if result in self._code.observed:
                self._observe(result)
            elif statement in self._code.evaluated:
                self.values[result] = evaluation.evaluate(statement, operands)

    def _observe(self, variable: ir.Var) -> None:
        numbers = next(self._observations).reshape(variable.shape)
        self.values[variable] = evaluation.from_integers(numbers, variable.dtype)

    def _follow(self, statement: ir.Statement, result: ir.Var, operands: Sequence[Known]) -> None:
        """Note which loaded values the result stems from, and how."""
        nodes = [self._node_of.get(operand) for operand in statement.operands()]
        edges = [
            Edge(node, liveness.pullback_of(statement, number, operands))
            for number, node in enumerate(nodes)
            if node
        ]
        self._node_of[result] = self._node(result.shape, edges)
        if isinstance(statement, ir.Assign) and not result.shape:  # such a count may outlive the call
            self._decision(result)

    def _node(self, shape: ir.Shape, edges: Sequence[Edge]) -> Node | None:
        """Return the node of a value with these edges. One that only repeats another's lanes is that one."""
        if not edges:
            return None
        first, pullback = edges[0]
        if len(edges) == 1 and pullback is liveness.same_lanes and first.shape == shape:
            return first
        node = Node(shape, edges, max(operand.latest_load for operand, _ in edges))
        self.nodes.append(node)
        return node

    def _mask(self) -> Array:
        """Return where all the masks around the present statement hold."""
        mask: Array = np.asarray(YES)
        for each in self._masks:
            mask = np.minimum(mask, self._value(each))
        return mask

    def _edges(self, values: Sequence[ir.Value], pullback: liveness.Pullback) -> list[Edge]:
        return [Edge(node, pullback) for node in map(self._node_of.get, values) if node]

    def _masked_assignment(self, statement: ir.Assign) -> None:
        result = statement.result
        mask = self._mask()
        edges = [
            *self._edges([statement.value], liveness.unless(mask, NO)),
            *self._edges([result], liveness.unless(mask, YES)),
            *self._edges(self._masks, liveness.same_lanes),
        ]
        self._node_of[result] = self._node(result.shape, edges)
        if statement in self._code.evaluated:
            new = self._value(statement.value)
            self.values[result] = evaluation.selected(result, mask, new, self._value(result))

    def _load(self, load: ir.Load) -> None:
        result = load.result
        self._node_of[result] = self._access(load, result.shape, load.index)
        if result in self._code.observed:
            self._observe(result)

    def _store(self, store: ir.Store) -> None:
        operands = (*store.index, store.value)
        shape = np.broadcast_shapes(*(each.shape for each in (*operands, *self._masks)))
        node = self._access(store, shape, operands)
        node.used = np.ones(shape, bool)

    def _access(self, statement: ir.Load | ir.Store, shape: ir.Shape, operands: Sequence[ir.Value]) -> Node:
        """Add a step. Return a node that uses all lanes of its masks, and the active lanes of `operands`."""
        mask = self._mask()
        edges = self._edges(operands, liveness.unless(mask, NO))
        edges += self._edges(self._masks, liveness.same_lanes)
        if isinstance(statement, ir.Load):
            latest_load = len(self.steps)
        else:
            latest_load = max((operand.latest_load for operand, _ in edges), default=-1)
        node = Node(shape, edges, latest_load)
        self.nodes.append(node)
        view = statement.view
        parts = zip(statement.index, view.strides, strict=True)
        elements = sum(self._value(part).astype(np.int64) * stride for part, stride in parts)
        offset = int(self._decision(view.offset))
        self.steps.append(_Access(statement, offset, np.asarray(elements), mask == YES, node))
        return node
