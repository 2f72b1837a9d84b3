"""`npujax.check` and `npujax.with_faults` give a kernel's faults as values."""

import jax
import numpy as np
import pytest

import npujax
from tests.simt.build import cell, ints, refusal, simt_kernel

X = np.int32([5, 6, 7, 8])


@pytest.fixture(scope="module")
def gather():
    return simt_kernel("out[i] = x[index[i]]", 2, x=X, index=X, out=X)


def codes(found):
    return [(finding.code, finding.severity) for finding in found]


def test_check_returns_errors_and_warnings_and_changes_no_argument(gather):
    out = ints(4)
    assert npujax.check(gather, X, X - 5, out, block_dim=2) == []
    for launch in (gather[None, 2], npujax.as_function(gather, 2)):
        (found,) = npujax.check(launch, X, X - 4, out)
        assert (found.code, found.block, found.thread, found.index) == ("out-of-bounds", 1, 1, (4,))
    assert not out.any()
    assert codes(npujax.check(gather, block_dim=65)) == [("launch", "warning")]
    assert codes(npujax.check(gather, X, X, out, block_dim=65536)) == [("launch", "error")]


def test_check_returns_static_faults_and_raises_for_a_wrong_call(gather):
    assert codes(npujax.check(simt_kernel("x[0] = x[0.5]", x=X), X)) == [("type", "error")]
    assert codes(npujax.check(cell("@pl.jit\ndef k(x):\n    pass")["k"], X)) == [("type", "error")]
    assert refusal(npujax.check, gather, X, X).code == "usage"
    assert refusal(npujax.check, gather, X, X, ints(5)).code == "shape"
    assert refusal(npujax.check, gather, X, X, X + 0.5).code == "type"
    assert refusal(npujax.check, gather, X, X, X, blocks=2).code == "usage"


def test_check_sees_overlapping_arrays_as_one_memory_unless_it_is_given_a_function(gather):
    both = ints(5)
    assert codes(npujax.check(gather[2], both[:4], X - 5, both[1:])) == [("data-race", "error")]
    assert npujax.check(npujax.as_function(gather, 2), both[:4], X - 5, both[1:]) == []


def test_with_faults_flags_each_member_of_a_batch(gather):
    batched = jax.jit(jax.vmap(npujax.with_faults(npujax.as_function(gather, 2)), (None, 0, None)))
    results, faults = batched(X, np.int32([[0, 1, 9, 3], [3, 2, 1, 0], [-1, 0, 0, 0]]), ints(4))
    assert faults.failed.tolist() == [True, False, True]
    assert [(found.block, found.index) for found in faults.diagnostics] == [(1, (9,)), (0, (-1,))]
    assert results["out"][1].tolist() == [8, 7, 6, 5]
    assert "as_function" in refusal(npujax.with_faults, gather).help
