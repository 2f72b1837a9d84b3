"""Seeded random kernels give the same bits and faults on both engines, and so catch a fault in any pass."""

import collections
import os

import pytest

from tests.simt.random_kernels.cases import FEATURES, random_case
from tests.simt.random_kernels.comparison import compare, left_to_grid
from tests.simt.random_kernels.plants import PLANTS

KERNELS = 6 * int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "4"))
# The dense engine takes at least this share. For the rest, the grid is only compared with itself.
DENSE_SHARE = 0.9


@pytest.mark.parametrize("seed", range(KERNELS))
@pytest.mark.sampled(4)
def test_both_engines_give_the_same_bits_and_faults(seed):
    comparison = compare(seed)
    assert not comparison.difference, str(comparison)


@pytest.mark.exhaustive
def test_the_kernels_have_every_feature_and_the_dense_engine_takes_enough_of_them():
    cases = [random_case(seed) for seed in range(40)]
    assert {feature for case in cases for feature in case.features} == set(FEATURES)
    reasons = collections.Counter(map(left_to_grid, cases))
    assert reasons[None] >= DENSE_SHARE * len(cases), reasons


def test_each_plant_still_fits_the_source_of_its_pass():
    for plant in PLANTS.values():
        assert plant.faulty_code().co_name == plant.function.__name__


@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.sampled(3)
def test_a_planted_fault_is_caught(name, unoptimised):
    plant = PLANTS[name]
    features = plant.features.split()
    planted = compare(plant.seed, *features, plant=plant)
    assert planted.difference, f"this kernel no longer catches it, so see plants.py:\n{planted}"
    sound = compare(plant.seed, *features)
    assert not sound.difference, str(sound)
