"""A sweep does not resume across a change of its kernel or reference."""

import functools
import re

import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.sweeps.fingerprints import code_of
from npujax.sweeps.subjects import subject_of
from tests.sweeps import kernels


def typed(text):
    exec(text, names := {})
    return names["f"]


def closed_over(value):
    return lambda x: x * value


def scaling(factor):
    @pl.vector_function(mode="simt", max_threads=8)
    def each(x, out):
        out[pl.simt.thread_idx().x] = x[pl.simt.thread_idx().x] * factor

    @pl.jit
    def kernel(x: pl.Tensor[[8], pl.DT_FP32], out: pl.Tensor[[8], pl.DT_FP32]):
        with pl.section_vector():
            each[8](x, out)

    return kernel


@pytest.mark.parametrize(
    "version",
    [
        lambda n: code_of(functools.partial(kernels.add, out=n)),
        lambda n: code_of(closed_over(np.full(3, n))),
        lambda n: code_of(closed_over(closed_over(n))),
        lambda n: code_of(typed(f"def f(x): return x + {n}")),
        lambda n: code_of(typed(f"EPS = {n}\ndef g(x): return x + EPS\ndef f(x): return g(f(x))")),
        lambda n: subject_of(scaling(n), {}).identity,
    ],
)
def test_a_change_is_seen(version):
    assert version(2.0) == version(2.0) != version(3.0)
    assert not re.search(" at 0x[0-9a-f]{6}", version(2.0))  # the next process must agree


def test_force_with_failed_discards_nothing(tmp_path):
    program, cases = npujax.parse(kernels.binary("add")), [((3,), (4,))]
    npujax.sweep(program, cases, out=tmp_path)
    with pytest.raises(npujax.Error, match="would discard"):
        npujax.sweep(program, cases, out=tmp_path, force=True, failed=True)
    assert "kept 1 results" in str(npujax.sweep(program, cases, out=tmp_path))


def test_under_higher_limits_only_the_cases_that_met_one_are_redone(tmp_path):
    program, cases = npujax.parse(kernels.binary("add")), [((3,), (3,)), ((300,), (300,))]

    def swept(**options):
        report = npujax.sweep(program, cases, out=tmp_path, workers=1, **options)
        return [record.cause.split(" ")[0] for record in report.results], report.notes

    assert swept(max_bytes=1000) == (["", "limit"], ())
    assert swept(max_bytes=1000, tiles_per_step=1) == (["", "limit"], ("kept 2 results of an earlier run",))
    causes, notes = swept(max_ops=99)
    assert "limit" not in causes and notes == ("kept 1 results of an earlier run",)
    with pytest.raises(npujax.Error, match="another kernel"):
        swept(saturate=True)
