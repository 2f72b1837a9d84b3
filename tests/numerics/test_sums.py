"""The tiling and the cores decide the bits of a sum."""

import itertools

import numpy as np
import pytest

import npujax
from tests import vendor
from tests.model.graph import Split, evaluate
from tests.model.graph.scheduled import run_scheduled
from tests.numerics.kernels import reduce_kernel
from tests.support import FLOATS, assert_same_bits, ordinary


def values(shape, element="f32"):
    return ordinary(np.random.default_rng(0), shape, FLOATS[element])


@pytest.mark.parametrize(
    ("element", "shape", "axis", "tilings"),
    [
        ("f32", (16, 5003), 1, [(1, 520), (1, 1000), (1, 4096)]),
        ("f16", (16, 5003), 1, [(1, 528), (1, 4096)]),
        ("bf16", (1001, 32), 0, [(7, 32), (64, 32)]),
    ],
)
def test_a_forced_tile_changes_a_sum_as_the_model_predicts(element, shape, axis, tilings):
    text, x = reduce_kernel(shape, [axis], element), values(shape, element)
    sums = [np.asarray(npujax.parse(text, tile_sizes=tiles)(x)) for tiles in tilings]
    for tiles, got in zip(tilings, sums, strict=True):
        assert_same_bits(got, evaluate(text, x, splits={"%result": Split({axis: tiles[axis]})})[0])
    assert all((a != b).any() for a, b in itertools.combinations(sums, 2))


@pytest.mark.parametrize("start", ["%empty", "5.0", "%b"])
def test_a_split_sum_keeps_its_init(start):
    text = reduce_kernel((6, 700), [1], start=start)
    inputs = [values((6, 700)), values((6,))][: 1 + (start == "%b")]
    got = npujax.parse(text, tile_sizes=(1, 96))(*inputs)
    assert_same_bits(got, evaluate(text, *inputs, splits={"%result": Split({1: 96})})[0])


def test_lanes_past_the_end_of_an_axis_do_not_disturb_a_maximum():
    text, x = reduce_kernel((6, 70), [1], combiner="maximumf", start="%empty"), -1 - np.abs(values((6, 70)))
    assert_same_bits(npujax.parse(text, tile_sizes=(1, 64))(x), x.max(axis=1))


@vendor.needs_compiler
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 150_001), [1]), ((30_011, 24), [0]), ((3, 5, 60_000), [1, 2]), ((5, 3, 40_000), [0, 2])],
)
def test_a_sum_on_many_cores_has_the_bits_of_the_compilers_loops(shape, axes):
    text, x = reduce_kernel(shape, axes), values(shape)
    options = "-hfusion-auto-schedule=block-dim=20 enable-deterministic-computing=false"
    scheduled = vendor.opt(text, "-hfusion-infer-func-fusion-kind", options)
    (want,), tiling = run_scheduled(scheduled, "kernel", x, multi_core=True)
    assert tiling.reduce_cores > 1
    assert_same_bits(npujax.parse(text, block_dim=20, deterministic=False)(x), want)


def test_cores_add_into_the_destination_in_core_order():
    text, x, start = reduce_kernel((30_011, 24), [0], start="%b"), values((30_011, 24)), values((24,))
    program = npujax.parse(text, block_dim=20, deterministic=False)
    (kernel,) = program.plan().to_dict()["kernels"]
    tiles, cores = {0: kernel["tiling"]["tile_sizes"][0]}, kernel["tiling"]["reduce_cores"]
    (want,), (on_one_core,) = (
        evaluate(text, x, start, splits={"%result": Split(tiles, n)}) for n in (cores, 1)
    )
    assert (want != on_one_core).any()
    assert_same_bits(program(x, start), want)
