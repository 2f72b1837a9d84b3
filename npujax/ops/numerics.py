"""The four ways to evaluate floats, and how values are held under each.

Every array and constant enters through `Numerics.hold` and leaves through `Numerics.release`. In between
it is *held*: safe to move (slice, select, scatter), and computed on only through `npujax.ops`.
All of this must be traced with 64-bit types enabled.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npujax.ops import floats, guard
from npujax.ops.chip import Chip, chip_of
from npujax.ops.dtypes import F32, F64, DType
from npujax.ops.intervals import values as intervals
from npujax.ops.intervals.choices import Choice
from npujax.options import Options


class Path(Enum):
    # Native float32. A non-zero value below TINY, which the CPU might flush, turns into NaN, and NaN
    # spreads through every float op. A run that shows no NaN equals exact; any other must be redone.
    FAST = auto()
    # Through float64 and bit patterns: right for every input, at several times the cost.
    EXACT = auto()
    # exact's values, held as real floats that carry the tangents of the real-valued program.
    TANGENT = auto()
    # Not one value, but the range of those that a faultless device may compute: see `intervals`.
    INTERVAL = auto()


@dataclass(frozen=True)
class Numerics:
    path: Path = Path.EXACT
    float64: bool = False  # hold every float in float64
    chip: Chip = dataclasses.field(default_factory=Chip)
    native: bool = False  # off the fast path: float32 instructions will do, as no subnormal would be flushed
    always_exact: bool = False  # not even a piece of the run may take the fast path
    choice: Choice | None = None  # on the INTERVAL path

    @staticmethod
    def of(options: Options) -> Numerics:
        return Numerics(float64=options.mode == "float64", chip=chip_of(options.chip, options))

    @staticmethod
    def on_intervals(chip: Chip, choice: Choice) -> Numerics:
        return Numerics(Path.INTERVAL, float64=True, chip=chip, choice=choice)

    def on(self, path: Path) -> Numerics:
        return dataclasses.replace(self, path=path, choice=None)

    @property
    def decisions(self) -> Choice:
        assert self.choice is not None, "only the INTERVAL path has uncertain floats"
        return self.choice

    @property
    def exact(self) -> Numerics:
        return self.on(Path.EXACT)

    @property
    def for_memory(self) -> Numerics:
        """The numerics of a kernel's memory, which keeps every bit even in a fast run."""
        return self.exact if self.path is Path.FAST else self

    @property
    def has_fast_path(self) -> bool:
        return not (self.float64 or self.chip.saturates or self.always_exact)

    @property
    def in_float32(self) -> bool:
        """Whether arithmetic uses float32 instructions, which are cheap to compile and to run."""
        return self.native or self.path is Path.FAST

    def computed_in(self, dtype: DType) -> DType:
        """The type that results declared as `dtype` are rounded to."""
        return F64 if self.float64 and dtype.is_float else dtype

    def encoded_type(self, dtype: DType) -> np.dtype[Any]:
        dtype = self.computed_in(dtype)
        if self.path is Path.TANGENT and dtype.is_float:
            return _real_type(dtype)
        if self.path is Path.INTERVAL and dtype.is_float:
            return intervals.HELD_TYPE
        return floats.storage_type(dtype)

    def encode(self, array: ArrayLike, dtype: DType) -> jax.Array:
        """Take in an array of `dtype`'s NumPy type or, in float64 mode, of any float type."""
        x = jnp.asarray(array)
        if not dtype.is_float:
            return lax.optimization_barrier(x)
        if self.path is Path.TANGENT:
            return self.with_tangent(self.exact.encode(lax.stop_gradient(x), dtype), x, dtype)
        if self.path is Path.INTERVAL:
            return intervals.point(self.exact.encode(x, dtype))
        given = F64 if x.dtype == jnp.float64 else dtype
        # XLA drops `+ 0.0` and regroups `a + c1 + c2` if it can see that an operand is constant.
        stored = lax.optimization_barrier(lax.bitcast_convert_type(x, floats.storage_type(given)))
        return floats.widen(stored, given) if self.float64 else self.admit(stored, dtype)

    def constant(self, value: Any, dtype: DType) -> jax.Array:
        """Hold a number that `dtype` can represent."""
        array = np.asarray(value, dtype.numpy)
        if self.path is Path.INTERVAL and dtype.is_float and not array.ndim:
            return self.decisions.settled(intervals.constant(array, dtype))
        return self.encode(array, dtype)

    def decode(self, held: jax.Array, dtype: DType) -> jax.Array:
        """Give out an array of the NumPy type of `computed_in(dtype)`. Intervals stay as they are held."""
        numpy_type = self.computed_in(dtype).numpy
        if self.path is Path.INTERVAL:
            return held
        if self.path is Path.TANGENT:
            return held.astype(numpy_type)
        if held.dtype == numpy_type:
            return held
        if self.path is Path.EXACT:
            # XLA would convert first and broadcast after, as floats, which changes a NaN. Zeros stop it.
            held ^= (lax.iota(jnp.int32, held.size) >> 31).astype(held.dtype).reshape(held.shape)
        return lax.bitcast_convert_type(held, numpy_type)

    def admit(self, stored: jax.Array, dtype: DType, payload: int = 0) -> jax.Array:
        """Hold a stored value that may be tiny."""
        return guard.guarded(stored, dtype, payload) if self.path is Path.FAST else stored

    def doubts(self, held: jax.Array, dtype: DType) -> jax.Array | None:
        """The lanes that call for a exact run, or None where there can be none.

        Ask this of every result, and of every float from which an integer or a boolean is computed.
        """
        return floats.is_nan(held, dtype) if self.path is Path.FAST and dtype.is_float else None

    def with_tangent(self, exact: jax.Array, real: jax.Array, dtype: DType) -> jax.Array:
        """Hold, on the tangent path, the value of `exact` with the tangent of `real`."""
        dtype = self.computed_in(dtype)
        value = exact if dtype == F64 else floats.to_float32(exact, dtype)
        return _with_tangent(value, jnp.broadcast_to(real.astype(value.dtype), value.shape))

    def without_tangent(self, held: jax.Array, dtype: DType) -> jax.Array:
        """Return a value of the tangent path as the exact path encodes it, and any other as it is."""
        if self.path is not Path.TANGENT:
            return held
        dtype = self.computed_in(dtype)
        value = lax.stop_gradient(held)
        return floats.from_float32(value, dtype) if dtype.is_float and dtype != F64 else value


def _real_type(dtype: DType) -> np.dtype[Any]:
    return F64.numpy if dtype == F64 else F32.numpy


@jax.custom_jvp
def _with_tangent(value: jax.Array, real: jax.Array) -> jax.Array:
    return value


@_with_tangent.defjvp
def _with_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_tangent(*primals), tangents[1]
