"""Tilings equal the compiler's in every field."""

import pytest

import npujax
from tests import corpus, vendor
from tests.autoschedule import replay
from tests.numerics.kernels import DEVICE, kernel, reduce_kernel, tensor

SHARES = 4


def tiling_of(text, *shapes, **options):
    (entry,) = npujax.parse(text, **options).plan(*shapes).kernels
    planned = entry.to_dict()
    return planned["tiling"]


@corpus.needs_corpus
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.sampled(1)
def test_recorded_tilings(share):
    cases = list(corpus.cases("schedule").items())[share::SHARES]
    compared = [each for case in cases for each in replay.recorded(*case)]
    assert len(compared) > 200
    assert [each for each in compared if not each.agrees] == []


@vendor.needs_compiler
@pytest.mark.parametrize("name", replay.PASSES)
@pytest.mark.sampled(1)
def test_random_kernels_against_the_live_compiler(name):
    compared = list(filter(None, (replay.live_by_seed(seed, name) for seed in range(380, 410))))
    assert len(compared) > 15
    assert [each for each in compared if not each.agrees] == []


SUM_OF_SQUARES = f"""
func.func @f(%x: tensor<1024x1000xf16>) -> tensor<1024xf32> {DEVICE} {{
  %all = tensor.empty() : tensor<1024x1000xf32>
  %row = tensor.empty() : tensor<1024xf32>
  %wide = hfusion.cast ins(%x : tensor<1024x1000xf16>)
      outs(%all : tensor<1024x1000xf32>) -> tensor<1024x1000xf32>
  %square = linalg.elemwise_binary {{fun = #linalg.binary_fn<mul>}}
      ins(%wide, %wide : tensor<1024x1000xf32>, tensor<1024x1000xf32>)
      outs(%all : tensor<1024x1000xf32>) -> tensor<1024x1000xf32>
  %sum = linalg.reduce {{arith.addf}} ins(%square : tensor<1024x1000xf32>) outs(%row : tensor<1024xf32>)
      dimensions = [1]
  return %sum : tensor<1024xf32>
}}"""


@pytest.mark.parametrize(
    ("options", "rows", "size"),
    [
        ({}, 16, 32736),
        ({"multi_buffer": True}, 16, 32736),
        ({"count_buffer_dma_opt": True}, 13, 28064),
        ({"max_buffer_count_tuning": 2}, 12, 24544),
    ],
)
def test_each_buffer_option_as_the_compiler_answers(options, rows, size):
    assert tiling_of(SUM_OF_SQUARES, block_dim=20, **options) == {
        "key": 0,
        "tile_sizes": [rows, 1008],
        "parallel_cores": 20,
        "reduce_cores": 1,
        "buffer_bytes": size,
    }


@pytest.mark.parametrize(("shape", "tiles"), [((5, 3, 4), [5, 8, 4]), ((5, 3, 8), [5, 3, 8])])
def test_a_stride_is_aligned_by_a_whole_block_of_elements(shape, tiles):
    source, result = tensor(shape[1:], "f32"), tensor(shape, "f32")
    line = f"%result = linalg.broadcast ins(%a : {source}) outs(%empty : {result}) dimensions = [0]"
    assert tiling_of(kernel([source], result, line))["tile_sizes"] == tiles


@pytest.mark.parametrize("shape", [(1, 1), (37, 3), (70001, 3), (5, 16376), (5, 16377), (300, 100000)])
def test_one_symbolic_tiling_serves_every_shape(shape):
    dynamic = reduce_kernel(("?", "?"), [0, 1])
    padded = reduce_kernel(shape, [0, 1])
    assert tiling_of(dynamic, shape)["key"] == tiling_of(padded)["key"]
    assert tiling_of(dynamic, shape)["tile_sizes"][0] == tiling_of(padded)["tile_sizes"][0]


def test_a_plan_without_shapes_has_the_expressions():
    program = npujax.parse(reduce_kernel(("?", 3), [0]))
    (planned,) = program.plan().to_dict()["kernels"]
    assert planned["tiling"] is None
    assert "tile0 = min(2047, size0)" in planned["expressions"]
    assert "size0 = max(1, a.0)" in str(program.plan())


@pytest.mark.parametrize(("target", "cores"), [("Ascend910B1", 48), ("ascend910b4", 40), ("310B1", 1)])
def test_the_target_gives_the_default_cores(target, cores):
    (planned,) = npujax.parse(SUM_OF_SQUARES, target=target).plan().to_dict()["kernels"]
    assert planned["tiling"]["parallel_cores"] == cores
    assert [(loop["grid"], loop["cores"]) for loop in planned["cores"]] == [([64], cores)]


@vendor.needs_compiler
@pytest.mark.parametrize("name", replay.PASSES)
def test_symbol_analysis_as_the_compiler_does_it(name):
    kernels = (replay.kernel_and_argument(seed, name)[0] for seed in range(0, 48, 4))
    compared = [replay.live(each, f"-{name}=block-dim=20 enable-symbol-analysis=true") for each in kernels]
    assert len(list(filter(None, compared))) > 5
    assert [each for each in compared if each and not each.agrees] == []
