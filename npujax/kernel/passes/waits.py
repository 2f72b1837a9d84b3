"""Lets a cross-core set overtake a wait on another pipe, as it does on the chip.

The chip stalls only the pipe of a wait, but an engine stalls the whole core. So a wait that a set may
overtake is only noted where it stands. It is then *pending*, and the core stalls at the first statement that
needs its pipe:

    if i > 0: wait(FIX, flag)           if i > 0: is_pending = True; awaited = flag
    move(left, l1)                      move(left, l1)
    set(MTE1, other)                    set(MTE1, other)
    store(out, acc)                     if is_pending: wait(FIX, awaited); is_pending = False
                                        store(out, acc)
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from npujax.kernel import ir
from npujax.kernel.builder import FALSE, TRUE
from npujax.memory.events import SyncKind, queues_of
from npujax.ops.dtypes import BOOL
from npujax.targets import Pipe

Waits = frozenset[ir.Sync]


def delay_waits(module: ir.Module) -> ir.Module:
    """Return the module with the stall of each wait that may be overtaken as late as possible."""
    waits = [each for each in ir.walk(module.body) if isinstance(each, ir.Sync) and each.stalls]
    if not waits:
        return module
    flow = _Flow(module.body)
    delayed = {wait: _Delayed(wait) for wait in waits if wait in flow.overtaken}
    if not delayed:
        return module

    def rewrite(body: ir.Body) -> ir.Body:
        result: list[ir.Statement] = []
        for statement in body:
            due = [wait for wait in delayed if wait in flow.due[statement]]
            result += [delayed[wait].stall() for wait in due]
            if isinstance(statement, ir.Sync) and statement in delayed:
                result += delayed[statement].issue()
            else:
                result.append(statement.map_bodies(rewrite))
        return tuple(result)

    definitions = (statement for each in delayed.values() for statement in each.definitions())
    return dataclasses.replace(module, body=(*definitions, *rewrite(module.body)))


class _Delayed:
    """The statements that take the place of one wait."""

    def __init__(self, wait: ir.Sync) -> None:
        self._wait = wait
        self._at = wait.at
        self._is_pending = ir.Var(BOOL, name="is_pending")
        self._flag = ir.Var(wait.ids[0].dtype, name="awaited")

    def definitions(self) -> ir.Body:
        no_flag = ir.Const(0, self._flag.dtype)
        return ir.Let(self._at, self._is_pending, FALSE), ir.Let(self._at, self._flag, no_flag)

    def issue(self) -> ir.Body:
        return (
            dataclasses.replace(self._wait, part=ir.WaitPart.ISSUE),
            ir.Assign(self._at, self._is_pending, TRUE),
            ir.Assign(self._at, self._flag, self._wait.ids[0]),
        )

    def stall(self) -> ir.Statement:
        wait = dataclasses.replace(self._wait, ids=(self._flag,), part=ir.WaitPart.STALL, origin=object())
        return ir.If(self._at, self._is_pending, (wait, ir.Assign(self._at, self._is_pending, FALSE)))


class _Flow:
    """Follows the waits that may be pending along every path, as if all were delayed."""

    def __init__(self, body: ir.Body) -> None:
        self.overtaken: set[ir.Sync] = set()  # those that may be pending at a set
        self.due: dict[ir.Statement, Waits] = defaultdict(frozenset)  # those that must pass before it
        self._at_labels: dict[ir.Label, Waits] = defaultdict(frozenset)  # those pending at a jump to it
        self._after_body(body, frozenset())

    def _after_body(self, body: ir.Body, pending: Waits) -> Waits:
        for statement in body:
            pending = self._after(statement, pending)
        return pending

    def _after(self, statement: ir.Statement, pending: Waits) -> Waits:
        """Return the waits that may be pending after a statement, given those before it."""
        if isinstance(statement, ir.Exit):
            self._at_labels[statement.label] |= pending
            return frozenset()
        if isinstance(statement, ir.If | ir.Scope | ir.For | ir.While) and _is_worth_entering(statement):
            return self._after_compound(statement, pending)
        due = frozenset(wait for wait in pending if _holds_back(wait, statement))
        self.due[statement] |= due
        pending -= due
        if isinstance(statement, ir.Sync) and statement.kind is SyncKind.CROSS_CORE_SET:
            self.overtaken |= pending
        elif isinstance(statement, ir.Sync) and statement.stalls:
            pending |= {statement}
        return pending

    def _after_compound(self, statement: ir.If | ir.Scope | ir.For | ir.While, pending: Waits) -> Waits:
        if isinstance(statement, ir.If):
            return self._after_body(statement.then, pending) | self._after_body(statement.otherwise, pending)
        after = self._after_body(statement.body, pending)
        if isinstance(statement, ir.Scope):
            return after | self._at_labels[statement.label]
        while not after <= pending:  # one iteration leaves them to the next
            pending |= after
            after = self._after_body(statement.body, pending)
        return pending | self._at_labels[statement.label]


def _is_worth_entering(statement: ir.Statement) -> bool:
    """Whether it has cross-core calls, or jumps out. Otherwise a stall before it is as good as one in it."""
    kinds = {inner.kind for inner in ir.walk((statement,)) if isinstance(inner, ir.Sync)}
    has_flags = SyncKind.CROSS_CORE_SET in kinds or SyncKind.CROSS_CORE_WAIT in kinds
    return has_flags or bool(ir.escapes((statement,)))


def _holds_back(wait: ir.Sync, statement: ir.Statement) -> bool:
    """Whether a wait must pass before a statement.

    Only its own pipe matters. Another pipe can follow the wait only through a flag, a mutex, a barrier or a
    phase, and each of those takes a later statement on the wait's pipe.
    """
    (pipe,) = wait.pipes
    if pipe is Pipe.S or statement is wait:
        return True
    if isinstance(statement, ir.Sync) and statement.stalls:
        # The waits of one pipe may pass in any order, but those of two must take a flag's sets in turn.
        return statement.pipes != wait.pipes and _may_share_flag(wait, statement)
    return any(pipe in _pipes_needed(inner) for inner in ir.walk_outside_instructions((statement,)))


def _may_share_flag(one: ir.Sync, other: ir.Sync) -> bool:
    match one.ids, other.ids:
        case (ir.Const(first),), (ir.Const(second),):
            return bool(first % ir.CROSS_CORE_IDS == second % ir.CROSS_CORE_IDS)
    return True


def _pipes_needed(statement: ir.Statement) -> tuple[Pipe, ...]:
    match statement:
        case ir.Sync():
            return queues_of(statement.kind, statement.pipes)
        case ir.Instruction():
            return (statement.pipe,)
        case ir.Launch():
            return (Pipe.V,)
        case ir.Barrier():
            return tuple(Pipe)
        case _:
            return ()
