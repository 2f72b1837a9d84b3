"""The four paths on which a program is traced, and how each encodes floats.

XLA cannot be trusted with floats: it flushes subnormals, fuses a product into a sum, and regroups. So one
program is traced in up to four ways. Integers and booleans are the same in all of them.

EXACT defines the result. A float is its raw bits (see `floats`), and most ops go through float64 and are
rounded by hand. It is right for every input, and takes several times as long as plain JAX.

FAST is tried first. It has the same encoding, but uses float32 instructions. A non-zero value so small that
the CPU might flush it becomes NaN (see `guard`), and NaN spreads. A run that shows no NaN has the exact
path's bits. Any other sets `needs_exact`, and `runtime.attempts` repeats it on the exact path.

TANGENT gives derivatives. A float is a real float32 or float64, which has the exact path's value and carries
the tangent of the same program over the real numbers.

INTERVAL judges a device's results. A float is the range of all values that a faultless device may compute,
packed into a complex number (see `intervals`).

Arrays enter through `Numerics.encode` and leave through `Numerics.decode`. In between, anyone may move their
elements (slice, select, scatter), but only this package computes with them. Trace with 64-bit types enabled.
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
    FAST = auto()
    EXACT = auto()
    TANGENT = auto()
    INTERVAL = auto()


@dataclass(frozen=True)
class Numerics:
    """A path, with everything else that decides how floats are computed on it."""

    path: Path = Path.EXACT
    float64: bool = False  # compute every float in float64, whatever its declared type
    chip: Chip = dataclasses.field(default_factory=Chip)
    native: bool = False  # off the fast path: float32 instructions will do, as no subnormal would be flushed
    always_exact: bool = False  # not even a part of the run may take the fast path
    choice: Choice | None = None  # on the interval path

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
        """The numerics in which every bit is kept, as in a kernel's memory: never those of the fast path."""
        return self.exact if self.path is Path.FAST else self

    @property
    def has_fast_path(self) -> bool:
        return not (self.float64 or self.chip.saturates or self.always_exact)

    @property
    def in_float32(self) -> bool:
        """Whether arithmetic uses float32 instructions, which are cheap to compile and to run."""
        return self.native or self.path is Path.FAST

    def computed_in(self, dtype: DType) -> DType:
        """Return the type that results declared as `dtype` are rounded to."""
        return F64 if self.float64 and dtype.is_float else dtype

    def encoded_type(self, dtype: DType) -> np.dtype[Any]:
        """Return the element type of the JAX array that encodes values of `dtype`."""
        dtype = self.computed_in(dtype)
        if self.path is Path.TANGENT and dtype.is_float:
            return _real_type(dtype)
        if self.path is Path.INTERVAL and dtype.is_float:
            return intervals.ENCODED_TYPE
        return floats.storage_type(dtype)

    def encode(self, array: ArrayLike, dtype: DType) -> jax.Array:
        """Encode an array of `dtype`'s NumPy type or, in float64 mode, of any float type."""
        x = jnp.asarray(array)
        if not dtype.is_float:
            return lax.optimization_barrier(x)
        if self.path is Path.TANGENT:
            return self.with_tangent(self.exact.encode(lax.stop_gradient(x), dtype), x, dtype)
        if self.path is Path.INTERVAL:
            return intervals.point(self.exact.encode(x, dtype))
        given = F64 if x.dtype == jnp.float64 else dtype
        # XLA drops `+ 0.0` and regroups `a + c1 + c2` if it can see that an operand is constant.
        raw = lax.optimization_barrier(lax.bitcast_convert_type(x, floats.storage_type(given)))
        if self.float64:
            return floats.widen(raw, given)
        return guard.guarded(raw, dtype) if self.path is Path.FAST else raw

    def constant(self, value: Any, dtype: DType) -> jax.Array:
        """Encode a number, or an array of numbers, that `dtype` can represent."""
        array = np.asarray(value, dtype.numpy)
        if not dtype.is_float and not array.ndim:
            return jnp.asarray(array)  # in plain sight, so that XLA can drop the test of a divisor for zero
        if self.path is Path.INTERVAL and not array.ndim:
            return self.decisions.settled(intervals.constant(array, dtype))
        return self.encode(floats.literal(array), dtype)

    def decode(self, encoded: jax.Array, dtype: DType) -> jax.Array:
        """Return an array of the NumPy type of `computed_in(dtype)`. Intervals stay encoded."""
        numpy_type = self.computed_in(dtype).numpy
        if self.path is Path.INTERVAL:
            return encoded
        if self.path is Path.TANGENT:
            return encoded.astype(numpy_type)
        if encoded.dtype == numpy_type:
            return encoded
        if self.path is Path.EXACT:
            # XLA would convert first and broadcast after, as floats, which changes a NaN. Zeros stop it.
            encoded ^= (lax.iota(jnp.int32, encoded.size) >> 31).astype(encoded.dtype).reshape(encoded.shape)
        return lax.bitcast_convert_type(encoded, numpy_type)

    def with_tangent(self, exact: jax.Array, real: jax.Array, dtype: DType) -> jax.Array:
        """Encode for the tangent path the value of `exact` with the tangent of `real`."""
        dtype = self.computed_in(dtype)
        value = exact if dtype == F64 else floats.to_float32(exact, dtype)
        return _with_tangent(value, jnp.broadcast_to(real.astype(value.dtype), value.shape))

    def without_tangent(self, encoded: jax.Array, dtype: DType) -> jax.Array:
        """Return a value of the tangent path as the exact path encodes it, and any other as it is."""
        if self.path is not Path.TANGENT:
            return encoded
        dtype = self.computed_in(dtype)
        value = lax.stop_gradient(encoded)
        return floats.from_float32(value, dtype) if dtype.is_float and dtype != F64 else value


def _real_type(dtype: DType) -> np.dtype[Any]:
    return F64.numpy if dtype == F64 else F32.numpy


@jax.custom_jvp
def _with_tangent(value: jax.Array, real: jax.Array) -> jax.Array:
    return value


@_with_tangent.defjvp
def _with_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_tangent(*primals), tangents[1]
