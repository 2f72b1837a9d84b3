"""Round trips of casts: `compiled` mode and the warning of the default mode follow the vendor's compiler."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import npujax
from tests import vendor

F8 = jnp.float8_e4m3fn
# A function, its narrow type in MLIR, and whether the compiler drops that type.
CASES = {
    "e4m3": (lambda x: x.astype(F8).astype(jnp.float32) + 1, "f8E4M3FN", True),
    "e5m2": (lambda x: x.astype(jnp.float8_e5m2).astype(jnp.float32) + 1, "f8E5M2", True),
    "reshaped": (lambda x: x.astype(F8).reshape(64, 16).astype(jnp.float32) + 1, "f8E4M3FN", True),
    "into a bf16 op": (lambda x: x.astype(F8).astype(jnp.bfloat16) * 3, "f8E4M3FN", True),
    "i8": (lambda x: x.astype(jnp.int8).astype(jnp.float32) + 1, "i8", True),
    "transposed": (lambda x: x.astype(F8).T.astype(jnp.float32) + 1, "f8E4M3FN", False),
    "bf16": (lambda x: x.astype(jnp.bfloat16).astype(jnp.float32) + 1, "bf16", False),
    "f16": (lambda x: x.astype(jnp.float16).astype(jnp.float32) + 1, "f16", False),
    "i16": (lambda x: x.astype(jnp.int16).astype(jnp.float32) + 1, "i16", False),
}


def traced(name, **options):
    return npujax.trace(CASES[name][0], npujax.spec(16, 64, dtype="float32"), **options)


@pytest.mark.parametrize("name", CASES)
def test_both_modes_warn_of_a_round_trip_that_is_dropped(name):
    is_dropped = CASES[name][2]
    assert [found.code for found in npujax.check(traced(name))] == ["dropped-cast"] * is_dropped
    rewrites = npujax.check(traced(name, mode="compiled"))
    assert [found.code for found in rewrites if "dropped" in found.message] == ["rewrite"] * is_dropped


@vendor.needs_compiler
@pytest.mark.parametrize("name", CASES)
def test_the_compiler_drops_those_and_no_others(name):
    _, narrow, is_dropped = CASES[name]
    passes = ("-hacc-append-device-spec=target=Ascend910B1", "-lower-hfusion-pipeline")
    assert (f"x{narrow}>" not in vendor.opt(traced(name).to_mlir(), *passes)) == is_dropped


def test_the_default_mode_rounds_and_compiled_mode_does_not():
    x = np.random.default_rng(0).uniform(-5, 5, (16, 64)).astype(np.float32)
    assert np.array_equal(traced("e4m3")(x), x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) + 1)
    with pytest.warns(npujax.KernelWarning, match="dropped"):
        assert np.array_equal(traced("e4m3", mode="compiled")(x), x + 1)


def test_casts_that_only_the_compiler_adds_get_no_warning_in_the_default_mode():
    assert npujax.check(npujax.trace(lambda x: (x + x) * x, npujax.spec(64, dtype="int8"))) == []
