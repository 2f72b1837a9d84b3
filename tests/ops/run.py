"""Runs one op of the tables on NumPy arrays."""

import jax
import numpy as np

from npujax.ops.dtypes import BY_NUMPY
from npujax.ops.elementwise import OPS, apply
from npujax.ops.numerics import Numerics, Path
from tests.support import assert_same_bits


def on_path(path, function, result_type, *arrays, native=False):
    """Call `function(numerics, *encoded)` under jit."""
    numerics = Numerics(path, native=native)

    def encoded_call(*arrays):
        encoded = [numerics.encode(array, BY_NUMPY[array.dtype]) for array in arrays]
        return numerics.decode(function(numerics, *encoded), result_type)

    with jax.enable_x64(True):
        return np.asarray(jax.jit(encoded_call)(*arrays))


def on_both_paths(function, result_type, *arrays):
    """Return the exact result, having checked the others against it wherever they may be used."""
    exact = on_path(Path.EXACT, function, result_type, *arrays)
    fast = on_path(Path.FAST, function, result_type, *arrays)
    if result_type.is_float:
        with np.errstate(invalid="ignore"):
            trusted = fast == fast
    else:
        trusted = np.ones(fast.shape, bool)
        for array in arrays:
            trusted &= on_path(Path.FAST, lambda _, x: x, BY_NUMPY[array.dtype], array) == array
    assert trusted.any()
    assert_same_bits(fast[trusted], exact[trusted])
    native = on_path(Path.EXACT, function, result_type, *arrays, native=True)
    trusted |= jax.default_backend() == "gpu"  # which keeps subnormals
    assert native[trusted].tobytes() == exact[trusted].tobytes()
    return exact


def run_op(name, *arrays):
    dtype = BY_NUMPY[arrays[0].dtype]
    result_type = OPS[name].result or dtype
    return on_both_paths(
        lambda numerics, *encoded: apply(numerics, name, dtype, *encoded), result_type, *arrays
    )
