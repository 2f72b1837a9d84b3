"""Random divergent programs against the scalar interpreter."""

import os

import numpy as np
import pytest

from tests.model.threads import CELLS, Interpreter, Writer
from tests.simt.build import run
from tests.support import assert_same_bits


@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "4"))))
def test_same_bits_as_the_scalar_interpreter(seed):
    rng, body = np.random.default_rng(seed), Writer(seed).program()
    blocks, threads = int(rng.integers(1, 4)), int(rng.integers(2, 40))
    tensors = {
        "m": rng.integers(-20, 20, CELLS),
        "f": rng.standard_normal(CELLS, dtype=np.float32),
        "ints": np.zeros((blocks * threads, 3), np.int64),
        "reals": np.zeros((blocks * threads, 2), np.float32),
    }
    actual = tensors | run(body, threads, blocks, **tensors)
    expected = {name: tensor.copy() for name, tensor in tensors.items()}
    Interpreter(expected).run(body, blocks, threads)
    for name in tensors:
        assert_same_bits(actual[name], expected[name])
