"""Random divergent programs against the scalar interpreter."""

import os

import numpy as np
import pytest

from npujax.simt.dense import indices
from tests.model.strided import StridedWriter
from tests.model.threads import CELLS, Interpreter, Writer
from tests.simt.build import run
from tests.support import assert_same_bits

PROGRAMS = int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "4"))


@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.sampled(1)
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


@pytest.mark.parametrize("seed", range(2 * PROGRAMS))
@pytest.mark.sampled(3)
def test_a_dense_program_gives_the_same_bits_as_the_scalar_interpreter(seed, programs, monkeypatch):
    rng = np.random.default_rng(seed)
    blocks, threads = int(rng.integers(1, 4)), int(rng.choice([3, 4, 8, 16]))
    size = blocks * threads * int(rng.integers(2, 10)) + int(rng.choice([0, 0, 1, 5]))
    body = StridedWriter(seed, blocks, threads, size).program()
    tensors = {name: rng.standard_normal(size, dtype=np.float32) for name in "ac"}
    tensors |= {name: rng.integers(0, size, size) for name in "mw"}
    tensors |= {"ints": np.zeros(blocks * threads, np.int64), "reals": np.zeros(blocks * threads, np.float32)}
    if seed % 3 == 2:
        tensors["a"][::5] *= 1e-39
    if seed % 2:  # as on a large grid, where few values can be tabled and a proof may fail
        monkeypatch.setattr(indices, "MAX_ENTRIES", 16)
    count = int(rng.integers(size + 1))
    actual = tensors | run(body, threads, blocks, n=np.int64(count), **tensors)
    assert programs[0] is not None or seed % 2
    expected = {name: tensor.copy() for name, tensor in tensors.items()}
    Interpreter(expected).run(f"n = {count}\n{body}", blocks, threads)
    for name in tensors:
        assert_same_bits(actual[name], expected[name])
