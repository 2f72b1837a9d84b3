"""With no option set, `compare` passes every legal form of an output and fails every faulty one.

NPUJAX_FORGERY_SEEDS=1,2,3 runs other seeds, and NPUJAX_FORGERY_SCALE=8 that many times the rows.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from examples import quantiser, rms_norm, tiled_softmax

pytest.importorskip("torch")

from tests.golden.arithmetics import Arithmetic
from tests.golden.forgeries import forge
from tests.golden.operators import KERNELS, TRACED

SEEDS = [int(seed) for seed in os.environ.get("NPUJAX_FORGERY_SEEDS", "0").split(",")]
SCALE = int(os.environ.get("NPUJAX_FORGERY_SCALE", "1"))

# Where library functions work in bfloat16 itself, their 2 ULP come to nearly 5%.
MAY_BE_HARMLESS = {("narrow_softmax", "bfloat16"): {"5% high in output 0"}}


# The vendor's compiler would tile some of these too coarsely, or drop a cast. The goldens are as written.
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(ub-overflow|dropped-cast):npujax.KernelWarning")


class Traced(Arithmetic):
    """The same steps in jax.numpy."""

    def widen(self, x):
        return x.astype("float32")

    def cast(self, x, dtype=None):
        return x.astype(dtype or self.dtype)

    def sum(self, x):
        return x.sum(-1, keepdims=True)

    def matmul(self, a, b):
        return jnp.matmul(a, b, preferred_element_type="float32")

    def call(self, name, x):
        return getattr(jax.lax, name)(x)

    def max(self, x):
        return x.max(-1, keepdims=True)

    def argmax(self, x):
        return x.argmax(-1)

    def join(self, *parts):
        return jnp.concatenate(parts, -1)


def assert_told_apart(forgeries, golden, may_be_harmless=frozenset()):
    assert set(forgeries.harmless) <= may_be_harmless, "these forgeries are no real faults"
    refused = [name for name, form in forgeries.legal.items() if not npujax.compare(form, golden).passed]
    admitted = [name for name, form in forgeries.faulty.items() if npujax.compare(form, golden).passed]
    assert not (refused or admitted), f"legal forms that fail: {refused}; faults that pass: {admitted}"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, operator in TRACED.items() for dtype in operator.dtypes]
)
@pytest.mark.sampled(5)
def test_a_traced_operator(name, dtype, seed, tmp_path):
    forgeries = forge(TRACED[name], dtype, seed, SCALE)
    program = npujax.trace(functools.partial(TRACED[name].compute, Traced(dtype)), *forgeries.inputs)
    golden = npujax.save_golden(tmp_path / "golden", program, *forgeries.inputs)
    assert_told_apart(forgeries, golden, MAY_BE_HARMLESS.get((name, dtype), frozenset()))


def launch_of(name, inputs):
    """Return the example's launch, and all its arguments."""
    x = inputs[0]
    if name == "tiled_softmax":
        return tiled_softmax.softmax[None, 2], [x, x.shape]
    if name == "quantiser":
        return quantiser.quantiser[None, 2], [x, x.shape, (len(x), 1)]
    return rms_norm.rms_norm[None, 2], [*inputs, np.zeros_like(x), len(x), 1e-6]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sampled(1)
def test_an_example_kernel(name, seed, tmp_path):
    (dtype,) = KERNELS[name].dtypes
    forgeries = forge(KERNELS[name], dtype, seed)
    launch, arguments = launch_of(name, forgeries.inputs)
    assert_told_apart(forgeries, npujax.save_golden(tmp_path / "golden", launch, *arguments))
