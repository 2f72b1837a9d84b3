"""`pl.simt.cast` for every pair of types and every mode: the right value, or a refusal."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.model.rounding import exact_float, exact_integer
from tests.simt.build import dt, refusal, run, some_of
from tests.support import BF16, any_bits, assert_same_bits, is_float, ordinary, special_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NONE, TRUNC, FOUR = ["none"], ["trunc"], ["rint", "floor", "ceil", "trunc"]
FIVE = [*FOUR, "round"]
CLASSES = [["float16"], [BF16], ["float32"], ["i1", "u1"], ["i2", "u2"], ["i4", "u4", "i8", "u8"]]
TABLE = [
    [NONE, FIVE, NONE, TRUNC, FOUR, FIVE],
    [FIVE, NONE, NONE, TRUNC, FOUR, FIVE],
    [[*NONE, *FIVE, "odd"], NONE + FIVE, NONE, [], [], NONE + FIVE],
    [[], [], [], NONE, NONE, NONE],
    [FOUR, FOUR, [], NONE, NONE, NONE],
    [FIVE, FIVE, NONE + FIVE, NONE, NONE, NONE],
]
CLASS_OF = {np.dtype(name): number for number, names in enumerate(CLASSES) for name in names}


def samples(dtype):
    rng = np.random.default_rng(0)
    patterns = any_bits(rng, 60, dtype)
    if is_float(dtype):
        limits = [
            sign * (2.0**n + step)
            for n in (7, 8, 15, 16, 31, 32, 63, 64)
            for step in (-0.5, 0)
            for sign in (1, -1)
        ]
        ties = [1 + n * 2.0**-bits for bits in (8, 11) for n in (1, 3)]
        extras = np.array([*limits, *ties, *(40 * ordinary(rng, 30, np.float32))]).astype(dtype)
    else:
        ties = [sign * (2**bits + n) for bits in (8, 11, 24) for n in (1, 3) for sign in (1, -1)]
        twice = [2**24 + 2**16 + 1, 2**40 + 1, 2**40 - 1]  # a step through f32 changes these
        extras = np.concatenate(
            [np.array([*ties, 2**62 + 2**38 + 1, *twice]).astype(dtype), patterns >> 4 * dtype.itemsize]
        )
    return np.concatenate([np.array(special_values(dtype), dtype), patterns, extras])


def converted(x, target, mode):
    values = (x.astype(np.float64) if is_float(x.dtype) else x).tolist()
    if is_float(target):
        return np.array([exact_float(v, target, mode.replace("none", "rint")) for v in values]).astype(target)
    if is_float(x.dtype):
        info, finite = np.iinfo(target), [0 if math.isnan(v) else min(max(v, -1e30), 1e30) for v in values]
        whole = [exact_integer(Fraction(v), mode.replace("none", "trunc")) for v in finite]
        values = [min(max(v, info.min), info.max) for v in whole]
    return np.array([v % 2**64 for v in values], np.uint64).astype(target)


def simt_cast(x, target, mode):
    if x.itemsize == 8 and is_float(target) and target.itemsize == 2:
        x = converted(x, np.dtype(np.float32), "rint" if x.dtype == np.uint64 else mode)
    return converted(x, target, mode)


def call(target, mode):
    return f"simt.cast(x[t], {dt(target)}, mode=pl.RoundMode.CAST_{mode.upper()})"


@pytest.mark.parametrize("source", some_of(CLASS_OF, BF16, *map(np.dtype, ("f4", "i1", "i8", "u8"))), ids=str)
@pytest.mark.sampled(2)
def test_every_offered_cast(source, engine):
    x = samples(source)
    offered = {target: modes for target in CLASS_OF if (modes := TABLE[CLASS_OF[source]][CLASS_OF[target]])}
    lines, outputs = [], {}
    for target, modes in offered.items():
        outputs[f"to_{target}"] = np.zeros((len(modes), len(x)), target)
        # One store for all modes, because each store takes its own time to compile.
        lines += [f"to_{target}[b, t] = ({', '.join(call(target, mode) for mode in modes)},)[b]"]
        lines[-1] = f"if b < {len(modes)}:\n    {lines[-1]}"
    got = run("\n".join(lines), len(x), 7, x=x, **outputs)
    for target, modes in offered.items():
        assert_same_bits(got[f"to_{target}"], [simt_cast(x, target, mode) for mode in modes])


@pytest.mark.parametrize("source", CLASS_OF, ids=str)
def test_every_other_cast_is_refused(source):
    for target in CLASS_OF:
        for mode in {"none", "odd", *FIVE} - {*TABLE[CLASS_OF[source]][CLASS_OF[target]]}:
            found = refusal(run, call(target, mode), x=np.zeros(1, source))
            assert (found.code, "pl.simt.cast" in found.message) == ("type", True)
