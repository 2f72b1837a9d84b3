"""Lets XLA's CPU back end read a large NumPy array where it lies.

XLA takes only memory that starts at a multiple of 64 bytes, and JAX copies any other. So the compiled program
is given the memory from the last such address on, and the array's offset in it. The offset is a run-time
value, so one compilation serves wherever the array starts.
"""

from __future__ import annotations

import functools
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.sizes import ceil_div
from npujax.runtime.sinking import Deferred, call_with_deferred

Result = TypeVar("Result")

ALIGNMENT = 64  # bytes
LARGE_BYTES = 512 << 10  # a smaller array is copied in about the time that a call takes anyway
# Where a fusion reads a slice at several places, LLVM forgets that a scalar offset is constant, loads it for
# each element, and vectorises nothing. An offset that is the sum of several numbers in memory escapes that.
_TERMS = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shifted:
    """An array that starts at an offset into `memory`. The rest of `memory` is never used."""

    memory: Any  # flat, aligned and read-only
    offset_terms: Any  # their sum is the offset, in elements
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype[Any] = field(metadata={"static": True})

    def sliced(self, reader: int) -> jax.Array:
        """Return the array. Each positive number `reader` gives the same values by different equations.

        XLA would merge equal slices, and copy one that has many readers, even in every step of a loop.
        """
        terms = lax.max(self.offset_terms, np.int32(-reader))
        offset = sum(terms[number] for number in range(_TERMS))
        size = math.prod(self.shape)
        elements = lax.dynamic_slice(self.memory, (offset,), (size,), allow_negative_indices=False)
        if elements.dtype != self.dtype:
            elements = lax.bitcast_convert_type(elements, self.dtype)
        return elements.reshape(self.shape)


def is_large_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes >= LARGE_BYTES


def shifted(array: Any) -> Any:
    """Return a large NumPy array as a `Shifted`, and anything else as it is."""
    if not is_large_numpy(array):
        return array
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    address = array.ctypes.data
    start = address - address % ALIGNMENT
    # Memory is mapped in whole pages. Those of the array hold `start`, and `end` is kept inside them too.
    # Short of that limit, the length does not depend on the address: a new one would need a compilation.
    end_of_pages = ceil_div(address + array.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    end = min(start + array.nbytes + ALIGNMENT, end_of_pages)
    interface = {"version": 3, "typestr": "|u1", "shape": (end - start,), "data": (start, True)}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    offset_terms = np.zeros(_TERMS, np.int32)
    offset_terms[0] = (address - start) // array.itemsize
    return Shifted(memory.view(_moved_as(array.dtype)), offset_terms, array.shape, array.dtype)


@functools.cache
def _moved_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which to slice. XLA would take a narrow float through float32, and change a NaN."""
    is_narrow_float = dtype.itemsize < 4 and jnp.issubdtype(dtype, np.floating)
    return np.dtype(f"u{dtype.itemsize}") if is_narrow_float else dtype


def call_unshifted(function: Callable[[Sequence[jax.Array]], Result], arguments: Sequence[Any]) -> Result:
    """Trace `function` on the arrays for which the arguments stand."""
    if not any(isinstance(argument, Shifted) for argument in arguments):
        return function(arguments)
    readers = itertools.count(1)

    def sliced(x: Shifted) -> jax.Array:
        return x.sliced(next(readers))

    deferred = [Deferred(sliced, x) if isinstance(x, Shifted) else x for x in arguments]
    return call_with_deferred(function, deferred)
