"""The model is the oracle of the other tests, so it is checked too, without npujax."""

import numpy as np
import pytest

from tests import vendor
from tests.model.graph import Split, evaluate
from tests.model.graph.scheduled import run_scheduled
from tests.numerics.cpu_route import both_routes, needs_cpu_route
from tests.numerics.kernels import one_op_kernel, reduce_kernel, split_from_tiling
from tests.random_graphs import random_kernel
from tests.support import assert_same_bits, ordinary


def total(x, **options):
    return evaluate(reduce_kernel(x.shape, [0]), x, **options)[0]


def test_an_outer_axis_adds_pieces_and_then_folds_halves():
    x = ordinary(np.random.default_rng(0), (11, 500), np.float32)
    a, b, c, d = x[0] + x[4] + x[8], x[1] + x[5] + x[9], x[2] + x[6] + x[10], x[3] + x[7]
    assert_same_bits(total(x), (a + c) + (b + d))


def test_the_last_axis_ends_in_neighbouring_pairs():
    x = ordinary(np.random.default_rng(0), (500, 5), np.float32)
    a, b, c, d, e = x.T
    assert_same_bits(evaluate(reduce_kernel(x.shape, [1]), x)[0], ((a + b) + (c + d)) + e)


def test_the_last_axis_folds_down_to_256_bytes():
    x = ordinary(np.random.default_rng(0), (50, 300), np.float32)
    lanes = x[:, :128] + x[:, 128:256]
    lanes[:, :44] += x[:, 256:]
    lanes = lanes[:, :64] + lanes[:, 64:]
    for _ in range(6):
        lanes = lanes[:, ::2] + lanes[:, 1::2]
    assert_same_bits(evaluate(reduce_kernel(x.shape, [1]), x)[0], lanes[:, 0])


def test_a_split_reduce_accumulates_by_lanes():
    x = ordinary(np.random.default_rng(0), (5, 500), np.float32)
    want = (x[0] + x[2] + x[4]) + (x[1] + x[3])
    assert_same_bits(total(x, splits={"%result": Split({0: 2})}), want)


@vendor.needs_compiler
@pytest.mark.parametrize("multi_core", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1500,), [0]),
        ((3, 700), [1]),
        ((301, 9), [0]),
        ((3, 5, 400), [1, 2]),
        ((7, 31, 20), [0, 2]),
        ((1, 9, 700), [0, 1, 2]),
        ((4, 6, 9, 30), [1, 3]),
    ],
)
def test_a_tiling_as_data_gives_the_bits_of_the_compilers_loops(shape, axes, multi_core):
    text, x = reduce_kernel(shape, axes), ordinary(np.random.default_rng(0), shape, np.float32)
    # Counting many buffers makes the tiles small.
    options = f"block-dim=20 max-buffer-count-tuning=200 enable-deterministic-computing={int(not multi_core)}"
    scheduled = vendor.opt(text, "-hfusion-infer-func-fusion-kind", f"-hfusion-auto-schedule={options}")
    (want,), tiling = run_scheduled(scheduled, "kernel", x, multi_core=multi_core)
    split = split_from_tiling(tiling.key, tiling.tile_sizes, axes, tiling.reduce_cores if multi_core else 1)
    assert split.tiles
    assert_same_bits(evaluate(text, x, splits={"%result": split})[0], want)


@vendor.needs_compiler
@needs_cpu_route
@pytest.mark.parametrize("seed", range(10))
def test_the_model_agrees_with_the_compilers_cpu_route(seed):
    families = ("binary", "select", "broadcast", "reduce", "transpose", "reshape")
    kernel = random_kernel(seed, families=families)
    ours, theirs = both_routes(kernel.text, "kernel", kernel.inputs(np.random.default_rng(seed)))
    for pair in zip(ours, theirs, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ("round_mode = #hfusion.round_mode<round>", [3, -3, 44, -44, 0, 127, -128]),
        ("enable_overflow = false", [2, -2, 127, -128, 0, 127, -128]),
        ("enable_overflow = false, cast = #hfusion.type_fn<cast_unsigned>", [2, 0, -1, 0, 0, -1, 0]),
    ],
)
def test_casts_to_an_integer_wrap_or_clamp(attributes, want):
    x = np.array([2.5, -2.5, 300, -300, np.nan, np.inf, -np.inf], np.float32)
    text = one_op_kernel(f"hfusion.cast {{{attributes}}}", x.shape, ["f32"], "i8")
    assert evaluate(text, x)[0].tolist() == want
