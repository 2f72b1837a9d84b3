"""The checker against a brute-force model, on random kernels with random statements switched off."""

import os
import re

import numpy as np
import pytest

import npujax
from tests.model.happens_before import BLOCKS, CELLS, Model, Writer
from tests.simt.build import cell, ints


@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUJAX_RANDOM_PROGRAMS", "2"))))
@pytest.mark.sampled(1)
def test_races_and_sync_faults_equal_the_models(seed):
    writer = Writer(seed)
    rng = np.random.default_rng(seed)
    kernel = cell(writer.source())["kernel"]
    verdicts = set()
    for _ in range(40):
        on = rng.random(256) < rng.uniform(0.1, 1)
        found = npujax.check(kernel[BLOCKS], ints(1, CELLS), ints(2), on)
        model = Model(writer.steps, on)
        races = {
            frozenset(map(int, re.findall(r"at line (\d+)", each.message)))
            for each in found
            if each.code in ("data-race", "missing-sync")
        }
        assert races == model.races()
        assert {each.line for each in found if each.code == "unpaired-sync"} == model.unpaired
        verdicts.add(bool(races))
    assert True in verdicts
