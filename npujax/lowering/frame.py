"""The context in which a node is lowered: its evaluator, its sizes, and the faults found so far."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from npujax.diagnostics import Diagnostic, diagnostic
from npujax.graph import dims
from npujax.graph.dims import Sizes
from npujax.graph.ir import Node, Value
from npujax.graph.shapes import Shapes
from npujax.ops.arrays import Encoded, RuleKind
from npujax.ops.evaluate import Arrays, Evaluator
from npujax.ops.faults import NO_FAULT, Faults
from npujax.ops.numerics import Numerics

_DIVISION = 0
_BOUNDS = 1
_INT32_MAX = 2**31 - 1
_NO_SITE = _INT32_MAX  # stands for no fault, and sorts after every real site


@dataclass(frozen=True, eq=False)
class Sites:
    """Turns a fault into a diagnostic.

    Compiled code can report only integers, so it names the faulting node by its *site*: its position in
    `nodes`, which includes the nodes in bodies.
    """

    nodes: tuple[Node, ...]

    @cached_property
    def numbers(self) -> Mapping[Value, int]:
        return {value: number for number, node in enumerate(self.nodes) for value in node.results}

    def __call__(self, site: int, details: Sequence[int]) -> Diagnostic:
        node = self.nodes[site]
        kind, position, index, size = details
        where = f"element {position} (counted row by row)"
        if kind == _DIVISION:
            message = f"{node.results[0]} divides an integer by zero at {where}"
            return diagnostic("divide-by-zero", message, node.at, index=(position,))
        message = f"{node.op} is given the index {index} at {where}, but the axis has {size} elements"
        return diagnostic("out-of-bounds", message, node.at, index=(index,))


NO_SITES = Sites(())


class Findings(NamedTuple):
    """Whether a part of the run needs the exact path, and its first fault. A loop can carry this."""

    needs_exact: jax.Array
    site: jax.Array
    details: jax.Array  # the kind of fault, the element's position, and an index with the size of its axis

    @staticmethod
    def nothing() -> Findings:
        return Findings(jnp.zeros((), bool), jnp.int32(_NO_SITE), jnp.zeros(4, jnp.int32))

    @property
    def position(self) -> jax.Array:
        return self.details[1]

    def joined(self, other: Findings) -> Findings:
        """Return both findings as one. The earliest node and element win, whatever the tiling."""
        is_first = (self.site < other.site) | ((self.site == other.site) & (self.position <= other.position))
        return Findings(
            self.needs_exact | other.needs_exact,
            jnp.where(is_first, self.site, other.site),
            jnp.where(is_first, self.details, other.details),
        )

    def faults(self, sites: Sites) -> Faults:
        return Faults(jnp.where(self.site == _NO_SITE, NO_FAULT, self.site), self.details, sites)


@dataclass
class Frame:
    """One trace of a program or of a loop's body."""

    math: Evaluator
    shapes: Shapes
    sizes: Sizes  # the value of each size symbol in the arrays' shapes, as an int
    true_sizes: Sizes  # equal to `sizes`, or, if the arrays are padded, the run-time sizes without padding
    sites: Sites
    faults: list[Findings] = dataclasses.field(default_factory=list)

    @property
    def numerics(self) -> Numerics:
        return self.math.numerics

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(dims.evaluate(size, self.sizes) for size in self.shapes.shape(value))

    def true_shape(self, value: Value) -> tuple[int | jax.Array, ...]:
        return tuple(dims.evaluate(size, self.true_sizes) for size in self.shapes.shape(value))

    def call(
        self, node: Node, rule: Callable[[Frame, Arrays], Arrays], kind: RuleKind, operands: Sequence[Encoded]
    ) -> list[Encoded]:
        """Return the node's results, which the evaluator gets from `rule(frame, arrays)`."""

        def in_frame(math: Evaluator, arrays: Arrays) -> Arrays:
            return rule(dataclasses.replace(self, math=math), arrays)

        result_types = [value.type.dtype for value in node.results]
        return self.math.call_on_arrays(in_frame, kind, operands, result_types)

    def check_division(self, node: Node, by_zero: jax.Array, positions: jax.Array) -> None:
        """Report the first division by zero. Both arrays are by lane, and `positions` is row-major."""
        first = jnp.min(jnp.where(by_zero, positions, _INT32_MAX), initial=_INT32_MAX)
        self._fault(node, jnp.any(by_zero), _DIVISION, first, 0, 0)

    def check_bounds(self, node: Node, indices: jax.Array, size: int) -> jax.Array:
        """Report any index outside 0 to `size` - 1. Return them all as int32, clamped into that range."""
        flat = jnp.ravel(indices).astype(jnp.int64)
        if flat.size:
            outside = (flat < 0) | (flat >= size)
            first = jax.lax.argmax(outside, 0, jnp.int32)
            index = flat[first].clip(-_INT32_MAX, _INT32_MAX)
            self._fault(node, jnp.any(outside), _BOUNDS, first, index, size)
        return flat.clip(0, max(size - 1, 0)).astype(jnp.int32).reshape(jnp.shape(indices))

    def _fault(self, node: Node, failed: jax.Array, *details: Any) -> None:
        site = jnp.where(failed, jnp.int32(self.sites.numbers[node.results[0]]), jnp.int32(_NO_SITE))
        numbers = jnp.stack([jnp.asarray(detail).astype(jnp.int32) for detail in details])
        self.faults.append(Findings(jnp.zeros((), bool), site, numbers))

    def findings(self) -> Findings:
        """Return all that this frame has found so far."""
        found = Findings.nothing()
        for fault in self.faults:
            found = found.joined(fault)
        flags = [found.needs_exact, *map(jnp.any, self.math.needs_exact)]
        return found._replace(needs_exact=jnp.any(jnp.stack(flags)))

    def loop(
        self,
        count: int | jax.Array,
        body: Callable[[Frame, jax.Array, Any], Any],
        state: Any,
        unroll: int = 1,
    ) -> Any:
        """Run `state = body(frame, step, state)` for each int32 step below `count`.

        Return the last state. Loops nest deeply, so this adds only one call to Python's stack for the body.
        """
        traced: list[Frame] = []

        def step(_: jax.Array, carry: tuple[Any, jax.Array, Findings]) -> tuple[Any, jax.Array, Findings]:
            state, number, found = carry
            traced.append(self._nested())
            state = body(traced[-1], number, state)
            return state, number + 1, traced[-1]._added_to(found)

        # The loop's own counter is 64-bit, which a 32-bit caller's vmap cannot slice with.
        start = (state, jnp.int32(0), Findings.nothing())
        state, _, found = jax.lax.fori_loop(0, count, step, start, unroll=unroll if unroll > 1 else None)
        self._carry_out(traced, found)
        return state

    def when(self, condition: jax.Array, body: Callable[[Frame, Any], Any], state: Any) -> Any:
        """Return `body(frame, state)` if the condition holds, and otherwise the state."""
        traced: list[Frame] = []

        def taken(state: Any, found: Findings) -> tuple[Any, Findings]:
            traced.append(self._nested())
            state = body(traced[-1], state)
            return state, traced[-1]._added_to(found)

        state, found = jax.lax.cond(condition, taken, lambda *same: same, state, Findings.nothing())
        self._carry_out(traced, found)
        return state

    def _nested(self) -> Frame:
        return dataclasses.replace(self, math=self.math.nested(), faults=[])

    def _added_to(self, found: Findings) -> Findings:
        return found.joined(self.findings()) if self.math.needs_exact or self.faults else found

    def _carry_out(self, traced: list[Frame], found: Findings) -> None:
        """Add to this frame the faults of a body that these frames have traced, and its need to be exact."""
        if any(frame.math.needs_exact for frame in traced):
            self.math.needs_exact.append(found.needs_exact)
        if any(frame.faults for frame in traced):
            self.faults.append(found)
