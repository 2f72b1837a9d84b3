"""Seeded random kernels give the same bits and faults on both engines."""

import collections
import os

import pytest

from npujax.kernel import ir
from npujax.simt.dense import partial_evaluator
from tests.simt.random_kernels.cases import FEATURES, random_case
from tests.simt.random_kernels.comparison import compare, first_difference, left_to_grid

KERNELS = 6 * int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "4"))
# The dense engine takes at least this share. For the rest, the grid is only compared with itself.
DENSE_SHARE = 0.3


@pytest.mark.parametrize("seed", range(KERNELS))
@pytest.mark.sampled(4)
def test_both_engines_give_the_same_bits_and_faults(seed):
    comparison = compare(seed)
    assert not comparison.difference, str(comparison)


def test_the_kernels_have_every_feature_and_the_dense_engine_takes_enough_of_them():
    cases = [random_case(seed) for seed in range(46)]
    assert {feature for case in cases for feature in case.features} == set(FEATURES)
    reasons = collections.Counter(map(left_to_grid, cases))
    assert reasons[None] >= DENSE_SHARE * len(cases), reasons


def ignore_checks(monkeypatch):
    monkeypatch.setitem(partial_evaluator._HANDLERS, ir.Require, lambda state, statement: None)


def ignore_assignments(monkeypatch):
    monkeypatch.setitem(partial_evaluator._HANDLERS, ir.Assign, lambda state, statement: None)


@pytest.mark.parametrize(
    ("plant", "features"),
    [
        (ignore_checks, ["grid_stride", "bad_data_index"]),
        (ignore_assignments, ["one_item", "short_loop"]),
    ],
)
@pytest.mark.sampled(1)
def test_a_planted_fault_is_caught(plant, features):
    assert first_difference(range(8), *features, plant=plant)
