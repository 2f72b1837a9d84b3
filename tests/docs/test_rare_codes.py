"""Diagnostics that ordinary kernels never meet arise as docs/diagnostics.md says."""

import jax.numpy as jnp
import numpy as np
import pytest

import npujax

CAST = """
func.func @f(%x: tensor<2xf32>) -> tensor<2xi32> {
  %out = tensor.empty() : tensor<2xi32>
  %y = hfusion.cast {NAME = #hfusion.round_mode<floor>} ins(%x : tensor<2xf32>) outs(%out : tensor<2xi32>)
      -> tensor<2xi32>
  return %y : tensor<2xi32>
}
"""


def codes(program):
    return [(found.code, found.severity) for found in npujax.check(program)]


def test_a_misnamed_attribute_is_reported_and_has_no_effect():
    x = np.float32([1.75, -1.25])
    right, wrong = (npujax.parse(CAST.replace("NAME", name)) for name in ("round_mode", "mode"))
    assert codes(right) == [] and codes(wrong) == [("ignored-attribute", "warning")]
    np.testing.assert_array_equal(right(x), np.floor(x))
    with pytest.warns(npujax.KernelWarning, match="ignored-attribute"):
        np.testing.assert_array_equal(wrong(x), np.rint(x))


def test_several_reduces_spread_over_cores_are_reported():
    program = npujax.trace(lambda x: (jnp.sum(x, 1), jnp.max(x, 1)), npujax.spec(2, 100_000, dtype="float32"))
    assert ("multi-core-reduce", "warning") not in codes(program)
    assert ("multi-core-reduce", "warning") in codes(program.with_options(deterministic=False))


def test_a_golden_whose_float64_run_passes_a_limit_has_no_reference(tmp_path):
    program = npujax.trace(lambda x: x + x, npujax.spec(1000, dtype="float16"), max_bytes=8000)
    x = np.arange(1000, dtype=np.float16)
    with pytest.warns(npujax.KernelWarning, match=r"\[no-float64\]"):
        golden = npujax.save_golden(tmp_path / "golden", program, x)
    np.testing.assert_array_equal(golden.outputs[0], x + x)
    assert list(golden.references) == [None]


def test_an_unexpected_exception_is_the_error_of_its_case(monkeypatch):
    def run_out_of_memory(*arguments, **keywords):
        raise MemoryError

    program = npujax.trace(lambda x: x + x, npujax.spec("N", dtype="float32"))
    monkeypatch.setattr("npujax.sweeps.judging.against_float64", run_out_of_memory)
    (result,) = npujax.sweep(program, [(8,)]).results
    assert (result.status, result.cause) == ("error", "internal")
