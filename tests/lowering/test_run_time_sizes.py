"""Extents and tile sizes as run-time values: one compilation serves many shapes, with the same bits."""

import dataclasses

import jax
import numpy as np
import pytest

import npujax
from npujax.ops.numerics import Numerics
from tests.numerics.checks import modelled
from tests.numerics.kernels import reduce_kernel
from tests.support import assert_same_bits, ordinary

CASES = {
    "unsplit": (reduce_kernel((8, "?"), [1]), [(8, n) for n in (1, 63, 64, 130, 777)], {}),
    "split": (reduce_kernel(("?", 3), [0]), [(n, 3) for n in (1, 37, 2047, 2048, 9000)], {}),
    "cores": (reduce_kernel(("?", 3), [0]), [(n, 3) for n in (5, 4100, 9000)], {"deterministic": False}),
    "two axes": (reduce_kernel(("?", "?"), [0, 1]), [(1, 9), (50, 70), (200, 100)], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_one_compilation_for_many_shapes(name):
    text, shapes, options = CASES[name]
    program = npujax.parse(text, **options)
    sized = [program.sized([shape]) for shape in shapes]
    plans = [each.lowered.steps[-1] for each in sized]
    symbols = list(plans[0].sizes)
    rooms = {symbol: max(plan.sizes[symbol] for plan in plans) for symbol in symbols}
    roomy = dataclasses.replace(plans[0], sizes=rooms)
    lowered = dataclasses.replace(sized[0].lowered, steps=[roomy], sizes=rooms)

    @jax.jit
    def run(x, sizes):
        true = dict(zip(symbols, sizes, strict=True))
        return lowered(Numerics(), [x], {None: true, roomy: true}).results[0]

    for shape, plan in zip(shapes, plans, strict=True):
        x = ordinary(np.random.default_rng(0), shape, np.float32)
        padded = np.pad(x, [(0, n) for n in np.max(shapes, 0) - shape], constant_values=np.nan)
        with jax.enable_x64(True):
            actual = run(padded, [np.int32(plan.sizes[symbol]) for symbol in symbols])
        assert_same_bits(actual, modelled(program, text, [x])[0])
    assert run._cache_size() == 1
