"""Generated cases reach the edges of the tiling, and a failing one is shrunk."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.sweeps.kinds import batcher_of
from npujax.sweeps.selection import select
from tests.sweeps import kernels


def generated(program, count, **keywords):
    return select(batcher_of(program), count, **keywords)


def tiling(program, *shapes):
    return program.plan(*shapes).kernels[0].tiling


def test_the_edges_are_what_their_labels_say():
    program = npujax.load(kernels.RMS_NORM)
    selected = generated(program, 900)
    shapes = {label: case.sizes[0] for case in selected.cases for label in case.edges}
    assert not selected.missed_edges

    def at(rows, columns):
        return tiling(program, (rows, columns), (columns,))

    rows, columns = shapes["least x.1 with tiling key 1"]
    assert (at(rows, columns - 1)["key"], at(rows, columns)["key"]) == (0, 1)
    assert shapes["largest x.1 with tiling key 0"] == (rows, columns - 1)
    for axis in (0, 1):
        shape = shapes[f"a last tile of one element on axis {axis}"]
        assert shape[axis] > 1 and shape[axis] % at(*shape)["tile_sizes"][axis] == 1
    for label, tiles in (("largest x.0 with fewer tiles than", 47), ("least x.0 with more tiles than", 49)):
        shape = shapes[f"{label} cores"]
        assert -(-shape[0] // at(*shape)["tile_sizes"][0]) == tiles
    assert shapes["unaligned rows"][1] % 8 and shapes["x.0 is 0"][0] == shapes["x.1 is 0"][1] == 0
    at_the_key = {str(case.recipes[0]) for case in selected.cases if case.sizes[0] == (rows, columns)}
    assert {"uniform", "normal", "uniform:-0.001,0.001", "uniform+outliers"} < at_the_key


def test_cases_are_seeded_bounded_and_continue_a_shorter_sweep():
    program = npujax.load(kernels.RMS_NORM)
    short, long, other = (
        generated(program, n, seed=s, max_elements=2000) for n, s in ((60, 0), (90, 0), (60, 1))
    )
    assert short.cases == long.cases[:60]
    assert [case.sizes for case in short.cases] != [case.sizes for case in other.cases]
    assert max(np.prod(case.sizes[0]) for case in long.cases) <= 2000
    assert "elements" in short.missed_edges["least x.1 with tiling key 1"]


def test_sizes_fit_a_graphs_reshapes():
    program = npujax.trace(lambda x: jnp.exp(x.reshape(-1)), npujax.spec("N", 4, dtype="float32"))
    for case in generated(program, 30, max_elements=999).cases:
        assert program.plan(*case.sizes).kernels and case.sizes[0][1] == 4


def test_a_bug_at_a_tiling_key_boundary_is_caught_and_shrunk():
    program = npujax.parse(kernels.ROW_SUM)
    least = next(n for n in itertools.count(1, 8) if tiling(program, (1, n))["key"])

    def reference(x):
        return x[:, : x.shape[1] - (x.shape[1] == least)].astype(np.float64).sum(1)

    report = npujax.sweep(program, 8, reference=reference, shapes={"x": "NxD"}, max_elements=4 * least)
    assert {record.shapes for record in report.failures} == {f"x=1x{least}", f"x=3x{least}"}
    assert f"shrunk to x=1x{least}:" in str(report)


def test_shrinking_finds_the_least_failing_size():
    def reference(a, b, out):
        return a + b + (len(a) > 41)

    program = npujax.parse(kernels.binary("add"))
    report = npujax.sweep(program, 12, reference=reference, max_elements=256)
    assert [record.shrunk.partition(":")[0] for record in report.failures if record.shrunk] == [
        "a=42 b=42 out=42"
    ]


Vector = pl.Tensor[[pl.STATIC], pl.DT_FP32]


@pl.jit
def counted(x: Vector, out: Vector, count: pl.DT_INT8):
    out[0] = x[count - 1]


@pl.jit
def in_sixteens(x: Vector, out: Vector):
    rows = pl.make_tensor(x, [1 - x.shape[0] % 16, 16])
    out[0] = rows[0, 0]


@pl.jit
def first_element(x: Vector, out: Vector):
    out[0] = x[0]


@pytest.mark.parametrize(
    ("program", "keywords", "is_valid"),
    [
        (first_element, {}, lambda n: n > 0),
        (counted, {"shapes": {"x": "N"}, "scalars": {"count": "N"}}, lambda n: 0 < n < 128),
        (in_sixteens, {}, lambda n: n > 0 and n % 16 == 0),
        (npujax.parse(kernels.binary("add"), max_bytes=1600), {}, lambda n: n <= 100),
    ],
    ids=["empty", "a count's type", "the kernel's own rule", "max_bytes"],
)
def test_no_case_is_generated_that_a_launch_must_refuse(program, keywords, is_valid):
    lengths = {case.sizes[0][0] for case in generated(program, 200, **keywords).cases}
    assert len(lengths) > 4 and all(map(is_valid, lengths))


def test_shrinking_keeps_to_sizes_that_a_launch_accepts():
    def reference(x, out):
        return np.ones_like(x)

    report = npujax.sweep(in_sixteens, 1, reference=reference, max_elements=64)
    assert report.results[0].shrunk.startswith("x=16 out=16:")
    assert "a launch refuses it" in report.missed_edges["x.0 is 1"]


def test_a_kernel_that_no_size_suits_still_gets_cases_that_say_why():
    report = npujax.sweep(first_element, 2, target="Ascend910B4")
    assert report.counts["error"] == 2 and "need an Ascend 950" in report.results[0].diagnostics


def test_a_lookup_gets_valid_indices_and_no_empty_table():
    specs = npujax.spec("N", 4, dtype="float32"), npujax.spec("K", dtype="int32")
    report = npujax.sweep(npujax.trace(lambda x, i: x[i], *specs), 12, max_elements=32, workers=1)
    assert report.passed, report
    assert "no index is valid" in report.missed_edges["x.0 is 0"]
    assert "i.0 is 0" in report.edges
    one = npujax.parse(
        """func.func @f(%x: tensor<?xf32>, %i: index) -> f32 {
          %y = tensor.extract %x[%i] : tensor<?xf32>
          return %y : f32
        }"""
    )
    assert all(case.sizes[0] != (0,) for case in generated(one, 30, max_elements=32).cases)
