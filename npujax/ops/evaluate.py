"""The one place where ops are evaluated, for graphs and both kernel engines.

It owns the guard of the fast path (see `guard`), so no rule and no engine can leave it out: operands are
guarded before arithmetic, and a NaN is flagged wherever it would otherwise be lost.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npujax.diagnostics import Location
from npujax.ops import casts, elementwise, floats, guard
from npujax.ops.arrays import ArrayOp, Encoded, RuleKind
from npujax.ops.batching import anywhere
from npujax.ops.dtypes import DType
from npujax.ops.modes import Overflow, Rounding
from npujax.ops.numerics import Numerics, Path
from npujax.ops.xla import has_nan

Mask = jax.Array | None  # the elements that matter; None stands for all
Arrays = Sequence[jax.Array]


@dataclass
class Evaluator:
    """Evaluates ops on one path, and collects the flags that call for a second, exact run.

    An `active` mask broadcasts against the operands. Elsewhere they may hold anything: it raises no flag,
    and reaches no derivative.
    """

    numerics: Numerics
    needs_exact: list[jax.Array] = field(default_factory=list)  # of any shapes; one true element is enough
    find_nans: Callable[[jax.Array, DType], jax.Array] = floats.is_nan  # it may reduce as it searches
    at: Location | None = None  # of the op whose rule is running, for its refusals
    payloads: Iterator[int] = field(default_factory=itertools.count)  # numbers the NaNs that `read` makes

    @property
    def is_fast(self) -> bool:
        return self.numerics.path is Path.FAST

    def nested(self) -> Evaluator:
        """Return one for the body of a loop or a `vmap`, whose flags the caller must carry out."""
        return dataclasses.replace(self, needs_exact=[])

    def take_flags(self) -> list[jax.Array]:
        """Return the flags so far, and forget them."""
        flags = self.needs_exact
        self.needs_exact = []
        return flags

    def from_memory(self, array: jax.Array, dtype: DType) -> Encoded:
        """Return elements of a buffer, which `Numerics.for_memory` has encoded, as an operand."""
        return Encoded(array, dtype, is_raw=self.is_fast and dtype.is_float)

    def to_memory(self, x: Encoded, active: Mask = None) -> jax.Array:
        """Return the bits to store. In memory a NaN is only a NaN, so a computed one is flagged now."""
        if not x.is_raw:
            self._flag_nans(x, active)
        return x.array

    def flagged(self, x: Encoded, flags: jax.Array) -> Encoded:
        """Return a float of the fast path with NaN where `flags` are set, so that it raises them later."""
        x = self.for_arithmetic(x)
        return x.moved(floats.nan_where(flags, x.array, x.dtype))

    def constant(self, value: Any, dtype: DType) -> Encoded:
        """Return a number that `dtype` can represent as an operand."""
        if dtype.is_float:
            return self.from_memory(self.numerics.for_memory.constant(value, dtype), dtype)
        return Encoded(jnp.asarray(np.asarray(value, dtype.numpy)), dtype)

    def for_arithmetic(self, x: Encoded) -> Encoded:
        """Return the form that every computed value has. A loop needs it for what it carries."""
        return Encoded(guard.guarded(x.array, x.dtype), x.dtype) if x.is_raw else x

    def apply(self, name: str, *operands: Encoded, active: Mask = None) -> Encoded:
        """Apply a row of `elementwise.OPS` to operands of one type, which broadcast against each other."""
        op = elementwise.OPS[name]
        dtype = operands[0].dtype
        inputs = [self._without_junk(self.for_arithmetic(x), active) for x in operands]
        if op.result:
            for x in inputs:
                self._flag_nans(x, active)
        result = elementwise.apply(self.numerics, name, dtype, *(x.array for x in inputs))
        if op.bitwise and not op.keeps_magnitude:  # nextafter(0, 1) is tiny
            return self.for_arithmetic(self.from_memory(result, dtype))
        return Encoded(result, op.result or dtype)

    def cast(
        self,
        x: Encoded,
        dtype: DType,
        rounding: Rounding = Rounding.RINT,
        overflow: Overflow = Overflow.WRAP,
        active: Mask = None,
    ) -> Encoded:
        if x.is_raw and not dtype.is_float:  # the exact cast is as cheap, and needs no search for a NaN
            integers = casts.cast(self.numerics.exact, x.array, x.dtype, dtype, rounding, overflow)
            return Encoded(integers, dtype)
        x = self.for_arithmetic(x)
        if not dtype.is_float:
            self._flag_nans(x, active)
        return Encoded(casts.cast(self.numerics, x.array, x.dtype, dtype, rounding, overflow), dtype)

    def bitcast(self, x: Encoded, dtype: DType, at: Location | None = None, active: Mask = None) -> Encoded:
        """Read the bits as another type of the same width. `at` locates a refused derivative."""
        bits = casts.bitcast(self.numerics.for_memory, self.to_memory(x, active), x.dtype, dtype, at)
        return self.from_memory(bits, dtype)

    def select(self, condition: jax.Array, chosen: Encoded, otherwise: Encoded) -> Encoded:
        chosen, otherwise = self._in_one_form([chosen, otherwise])
        return chosen.moved(jnp.where(condition, chosen.array, otherwise.array))

    def concatenate(self, parts: Sequence[Encoded], axis: int) -> Encoded:
        parts = self._in_one_form(parts)
        return parts[0].moved(jnp.concatenate([part.array for part in parts], axis))

    def call(
        self,
        op: ArrayOp,
        operands: Sequence[Encoded],
        attributes: Mapping[str, Any],
        active: Mask = None,
        at: Location | None = None,
    ) -> list[Encoded]:
        """Run the rule of an array op. Unless the op is elementwise, `active` must be one flag for all."""
        if op.kind is RuleKind.MOVES:
            return list(op.rule(self, *self._in_one_form(operands), **attributes))
        if op.kind is RuleKind.EXACT:
            math = Evaluator(self.numerics.for_memory, at=at)
            inputs = [Encoded(self.to_memory(x, active), x.dtype) for x in operands]
            results = op.rule(math, *(self._without_junk(x, active) for x in inputs), **attributes)
            return [self.from_memory(result.array, result.dtype) for result in results]
        math = dataclasses.replace(self.nested(), at=at)
        inputs = [self._without_junk(self.for_arithmetic(x), active) for x in operands]
        results = op.rule(math, *inputs, **attributes)
        for flags in math.needs_exact:
            self._flag(flags, active)
        if op.kind is RuleKind.FAST and not all(result.dtype.is_float for result in results):
            for x in inputs:
                self._flag_nans(x, active)
        return [self.for_arithmetic(result) for result in results]

    def require_ordinary(self, x: Encoded, active: Mask = None) -> None:
        """Flag tiny, infinite and NaN elements. The back end's own sum of any others is exact."""
        self._flag(is_extraordinary(x), active)

    # The rest serves graphs. Their values pass from op to op with no memory between, and their rules work on
    # plain arrays, which are raw only in a rule that moves them.

    def from_argument(self, array: ArrayLike, dtype: DType) -> Encoded:
        """Return a caller's array as an operand. It stays raw for as long as it is only moved."""
        if self.is_fast and dtype.is_float:
            return self.from_memory(lax.bitcast_convert_type(array, floats.storage_type(dtype)), dtype)
        return Encoded(self.numerics.encode(array, dtype), dtype)

    def to_result(self, x: Encoded) -> jax.Array:
        """Return an array for the caller, and flag any NaN in it that was computed."""
        result = self.numerics.decode(jnp.asarray(x.array), x.dtype)
        if not x.is_raw:
            self.check_result(result)
        return result

    def check_result(self, result: jax.Array) -> None:
        """Flag any NaN in a decoded array whose floats may have been computed."""
        if self.is_fast and jnp.issubdtype(result.dtype, jnp.floating):
            self.needs_exact.append(has_nan(result))

    def read(self, x: Encoded) -> jax.Array:
        """Return a plain array for one reader to compute with.

        Each reader gets a guard of its own, with its own NaN: XLA would keep a shared one in memory.
        """
        if not x.is_raw:
            return x.array
        return guard.guarded(_hidden(x).array, x.dtype, next(self.payloads))

    def square(self, x: Encoded) -> Encoded:
        """Return a float times itself. The guard of the product serves for the operand too."""
        array = _hidden(x).array
        return Encoded(elementwise.apply(self.numerics, "mul", x.dtype, array, array), x.dtype)

    def compute(self, name: str, dtype: DType, *arrays: jax.Array) -> jax.Array:
        """Do as `apply` does, on plain arrays of type `dtype`."""
        return self.apply(name, *(Encoded(array, dtype) for array in arrays)).array

    def call_on_arrays(
        self,
        rule: Callable[[Evaluator, Arrays], Arrays],
        kind: RuleKind,
        operands: Sequence[Encoded],
        result_types: Sequence[DType],
    ) -> list[Encoded]:
        """Do as `call` does, for a `rule(math, arrays)` that takes and returns plain arrays."""

        def prepared(x: Encoded) -> Encoded:
            if kind is RuleKind.MOVES:
                return x
            return _hidden(x) if kind is RuleKind.EXACT else Encoded(self.read(x), x.dtype)

        def typed_rule(math: Evaluator, *inputs: Encoded) -> list[Encoded]:
            arrays = rule(math, [x.array for x in inputs])
            moves_raw_bits = any(x.is_raw for x in inputs)
            wrap = math.from_memory if moves_raw_bits else Encoded
            return [wrap(array, dtype) for array, dtype in zip(arrays, result_types, strict=True)]

        distinct = {id(x): x for x in operands}  # so that `x * x` has one guard
        inputs = {key: prepared(x) for key, x in distinct.items()}
        op = ArrayOp("rule", "A rule of a graph op.", typed_rule, kind)
        return self.call(op, [inputs[id(x)] for x in operands], {})

    def call_fast_first(
        self, rule: Callable[[Evaluator, Arrays], jax.Array], arrays: Arrays, dtype: DType
    ) -> jax.Array:
        """Return `rule(math, arrays)` without a tangent, computed on the fast path if these arrays allow it.

        This is for a costly rule that turns floats into floats of the same type, float32 or wider.
        """
        if self.is_fast:
            return rule(self, arrays)
        arrays = [self.numerics.without_tangent(x, dtype) for x in arrays]
        exact = Evaluator(self.numerics.exact)
        if self.numerics.native:
            return rule(exact, arrays)
        fast = Evaluator(self.numerics.on(Path.FAST))
        result = rule(fast, [guard.guarded(x, dtype) for x in arrays])
        flags = map(jnp.any, fast.needs_exact)
        needs_exact = functools.reduce(jnp.logical_or, flags, jnp.isnan(result))
        return lax.cond(anywhere(needs_exact), lambda: rule(exact, arrays), lambda: result)

    def _in_one_form(self, operands: Sequence[Encoded]) -> list[Encoded]:
        """Return operands whose floats may be mixed: all raw, or else all guarded."""
        if all(x.is_raw for x in operands if x.dtype.is_float):
            return list(operands)
        return [self.for_arithmetic(x) for x in operands]

    def _without_junk(self, x: Encoded, active: Mask) -> Encoded:
        """Put 1 in inactive elements: their zero cotangent, times an infinite slope, would be NaN."""
        if active is None or self.numerics.path is not Path.TANGENT or not x.dtype.is_float:
            return x
        return x.moved(jnp.where(active, x.array, 1))

    def _flag_nans(self, x: Encoded, active: Mask) -> None:
        if self.is_fast and x.dtype.is_float:
            self._flag(self.find_nans(x.array, x.dtype), active)

    def _flag(self, flags: jax.Array, active: Mask) -> None:
        self.needs_exact.append(flags if active is None else flags & active)


def _hidden(x: Encoded) -> Encoded:
    """Hide raw bits from XLA, which drops `+ 0.0` and regroups sums if an argument is constant."""
    return x.moved(lax.optimization_barrier(x.array)) if x.is_raw else x


def is_extraordinary(x: Encoded) -> jax.Array:
    """Return where a float is tiny, infinite or NaN."""
    is_not_finite = floats.magnitude_bits(x.array, x.dtype) >= floats.overflow_bits(x.dtype)
    return guard.is_tiny(x.array, x.dtype) | is_not_finite
