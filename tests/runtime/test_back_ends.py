"""A GPU runs other instructions than a CPU, and a machine with both may use either."""

import jax
import numpy as np
import pytest

import npujax
from tests.support import FLOATS, assert_same_bits, with_specials

PLATFORMS = sorted({"cpu", jax.default_backend()})


def function(a, b):
    return (a * b + a) / b - a


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
@pytest.mark.parametrize("transform", [lambda program: program, jax.jit], ids=["eager", "jit"])
def test_a_program_gives_the_same_bits_wherever_its_arrays_are(transform, dtype):
    a, b = with_specials(np.random.default_rng(0), (2, 5000), dtype, share=0.4)
    program = transform(npujax.trace(function, *[npujax.spec(5000, dtype=dtype.name)] * 2))
    seen = set()
    for platform in (*reversed(PLATFORMS), *PLATFORMS):
        device = jax.devices(platform)[0]
        result = program(*jax.device_put((a, b), device))
        assert result.devices() == {device}
        assert_same_bits(result, function(a, b))
        seen.add(np.asarray(result).tobytes())
    assert len(seen) == 1  # even the NaNs are alike
