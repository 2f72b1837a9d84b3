"""What the lowering of one node may ask, and where it reports doubts and faults."""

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
from npujax.ops.dtypes import DType
from npujax.ops.faults import NO_FAULT, Faults
from npujax.ops.numerics import Numerics, Path
from npujax.ops.xla import any_nan

_DIVISION, _BOUNDS = 0, 1
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Sites:
    """Numbers a program's nodes, those in bodies too, and turns a fault's numbers into words."""

    nodes: tuple[Node, ...]

    @cached_property
    def numbers(self) -> Mapping[Value, int]:
        return {value: number for number, node in enumerate(self.nodes) for value in node.results}

    def __call__(self, site: int, details: Sequence[int]) -> Diagnostic:
        node, (kind, position, index, size) = self.nodes[site], details
        where = f"element {position} (counted row by row)"
        if kind == _DIVISION:
            message = f"{node.results[0]} divides an integer by zero at {where}"
            return diagnostic("divide-by-zero", message, node.at, index=(position,))
        message = f"{node.op} is given the index {index} at {where}, but the axis has {size} elements"
        return diagnostic("out-of-bounds", message, node.at, index=(index,))


NO_SITES = Sites(())


class Findings(NamedTuple):
    """What a stretch of the run found, in a form that a loop can carry."""

    doubt: jax.Array
    site: jax.Array
    details: jax.Array

    @staticmethod
    def nothing() -> Findings:
        return Findings(jnp.zeros((), bool), jnp.int32(_INT32_MAX), jnp.zeros(4, jnp.int32))

    def joined(self, other: Findings) -> Findings:
        """Keep the fault of the first node and element, so that batching cannot change which is reported."""
        first = (self.site < other.site) | ((self.site == other.site) & (self.details[1] <= other.details[1]))
        site, details = (jnp.where(first, a, b) for a, b in zip(self[1:], other[1:], strict=True))
        return Findings(self.doubt | other.doubt, site, details)

    def faults(self, sites: Sites) -> Faults:
        return Faults(jnp.where(self.site == _INT32_MAX, NO_FAULT, self.site), self.details, sites)


@dataclass
class Frame:
    """One trace of a program or of a loop's body. A body gets `inner()`, and hands back its `findings()`."""

    numerics: Numerics
    shapes: Shapes
    sizes: Sizes  # of the arrays, as ints
    true_sizes: Sizes  # the same, unless the arrays are padded: then these are run-time values
    sites: Sites
    doubts: list[jax.Array] = dataclasses.field(default_factory=list)
    faults: list[Findings] = dataclasses.field(default_factory=list)
    find_nans: Callable[[jax.Array, DType], jax.Array] = any_nan  # it may give a flag for each of some pieces

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(dims.evaluate(size, self.sizes) for size in self.shapes.shape(value))

    def true_shape(self, value: Value) -> tuple[int | jax.Array, ...]:
        return tuple(dims.evaluate(size, self.true_sizes) for size in self.shapes.shape(value))

    def doubt(self, held: jax.Array, dtype: DType) -> None:
        """Report a float that is about to be dropped, or turned into something other than a float."""
        if self.numerics.path is Path.FAST and dtype.is_float:
            self.doubts.append(self.find_nans(held, dtype))

    def division_by_zero(self, node: Node, lanes: jax.Array, positions: jax.Array) -> None:
        first = jnp.min(jnp.where(lanes, positions, _INT32_MAX), initial=_INT32_MAX)
        self._fault(node, jnp.any(lanes), _DIVISION, first, 0, 0)

    def check_bounds(self, node: Node, indices: jax.Array, size: int) -> jax.Array:
        """Report any index outside 0 to `size` - 1. Return them all as int32, clamped into that range."""
        flat = jnp.ravel(indices).astype(jnp.int64)
        if flat.size:
            outside = (flat < 0) | (flat >= size)
            first = jax.lax.argmax(outside, 0, jnp.int32)
            self._fault(
                node, jnp.any(outside), _BOUNDS, first, flat[first].clip(-_INT32_MAX, _INT32_MAX), size
            )
        return flat.clip(0, max(size - 1, 0)).astype(jnp.int32).reshape(jnp.shape(indices))

    def _fault(self, node: Node, failed: jax.Array, *details: Any) -> None:
        site = jnp.where(failed, jnp.int32(self.sites.numbers[node.results[0]]), jnp.int32(_INT32_MAX))
        numbers = jnp.stack([jnp.asarray(detail).astype(jnp.int32) for detail in details])
        self.faults.append(Findings(jnp.zeros((), bool), site, numbers))

    def inner(self) -> Frame:
        return dataclasses.replace(self, doubts=[], faults=[])

    def findings(self) -> Findings:
        found = Findings.nothing()
        for fault in self.faults:
            found = found.joined(fault)
        return found._replace(doubt=jnp.any(jnp.stack([found.doubt, *map(jnp.any, self.doubts)])))

    def loop(
        self,
        count: int | jax.Array,
        body: Callable[[Frame, jax.Array, Any], Any],
        state: Any,
        unroll: int = 1,
    ) -> Any:
        """Run `state = body(frame, step, state)` for each int32 step below `count`, keeping what it finds."""
        reported: list[Frame] = []

        def step(_: jax.Array, carry: tuple[Any, jax.Array, Findings]) -> tuple[Any, jax.Array, Findings]:
            state, number, found = carry
            reported.append(frame := self.inner())
            state = body(frame, number, state)
            return (
                state,
                number + 1,
                found.joined(frame.findings()) if frame.doubts or frame.faults else found,
            )

        # The loop's own counter is 64-bit, which a 32-bit caller's vmap cannot slice with.
        start = (state, jnp.int32(0), Findings.nothing())
        state, _, found = jax.lax.fori_loop(0, count, step, start, unroll=unroll if unroll > 1 else None)
        if any(frame.doubts for frame in reported):
            self.doubts.append(found.doubt)
        if any(frame.faults for frame in reported):
            self.faults.append(found)
        return state
