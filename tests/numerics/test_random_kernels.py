"""Seeded random kernels give the model's bits, however they are called."""

import functools

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

import npujax
from tests import vendor
from tests.numerics.checks import assert_same_results, modelled, through_compiler
from tests.numerics.kernels import layer_norm, softmax
from tests.random_graphs import random_kernel
from tests.support import FLOATS, any_bits, ordinary, with_specials

# Counting many buffers makes tiles small, so that small tensors get ragged tails and split reduces.
SMALL_TILES = {"block_dim": 20, "max_buffer_count_tuning": 150}
# A few special values leave most sums finite; many meet each other.
DRAWS = (
    ordinary,
    functools.partial(with_specials, share=0.003),
    functools.partial(with_specials, share=0.3),
    any_bits,
)


def cases(first_seed, count):
    return [(element, first_seed + 100 * at + n) for at, element in enumerate(FLOATS) for n in range(count)]


def input_sets(kernel, seed):
    rng = np.random.default_rng(seed)
    return [kernel.inputs(rng, draw) for draw in DRAWS]


@pytest.mark.exhaustive
class UnderTransforms(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(cases(0, 2))
    def test_one_call(self, element, seed):
        kernel = random_kernel(seed, floats=[element], integers=["i32"])
        program = npujax.parse(kernel.text, **SMALL_TILES)
        call = self.variant(lambda *arguments: program(*arguments))
        for inputs in input_sets(kernel, seed):
            assert_same_results(call(*inputs), modelled(program, kernel.text, inputs))

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(cases(1000, 1))
    def test_a_batch_of_ordinary_and_special_inputs(self, element, seed):
        kernel = random_kernel(seed, floats=[element], integers=["i32"])
        program = npujax.parse(kernel.text, **SMALL_TILES)
        sets = input_sets(kernel, seed)
        want = [modelled(program, kernel.text, inputs) for inputs in sets]
        got = self.variant(jax.vmap(program))(*map(np.stack, zip(*sets, strict=True)))
        assert_same_results(got, map(np.stack, zip(*want, strict=True)))


@pytest.mark.parametrize("tiles_per_step", [1, None])
@pytest.mark.parametrize(("element", "seed"), cases(2000, 1))
@pytest.mark.sampled(2)
def test_any_number_of_tiles_a_step(element, seed, tiles_per_step):
    kernel = random_kernel(seed, elements=20_000, floats=[element], integers=[])
    program = npujax.parse(kernel.text, tiles_per_step=tiles_per_step, **SMALL_TILES)
    for inputs in input_sets(kernel, seed):
        assert_same_results(program(*inputs), modelled(program, kernel.text, inputs))


@pytest.mark.parametrize("seed", range(3000, 3004))
@pytest.mark.sampled(1)
def test_mixed_types_and_dynamic_shapes(seed):
    kernel = random_kernel(seed, dynamic=seed % 2 == 0)
    program = npujax.parse(kernel.text, **SMALL_TILES)
    for inputs in input_sets(kernel, seed):
        assert_same_results(program(*inputs), modelled(program, kernel.text, inputs))


@vendor.needs_compiler
@pytest.mark.parametrize(
    ("write", "shape"), [(layer_norm, (3, 9001)), (softmax, (2, 20_001)), (softmax, (301, 77))]
)
def test_the_bits_are_those_of_the_compilers_own_loops(write, shape):
    """Here nothing that npujax planned reaches the model."""
    text, rng = write(*shape), np.random.default_rng(0)
    shapes = [shape, shape[1:], shape[1:]] if write is layer_norm else [shape]
    inputs = [ordinary(rng, each, np.float32) for each in shapes]
    reference = through_compiler(
        text, "-hfusion-infer-func-fusion-kind", "-hfusion-auto-schedule=block-dim=20"
    )
    assert_same_results(npujax.parse(text, block_dim=20)(*inputs), reference(*inputs))


@vendor.needs_compiler
@pytest.mark.parametrize(("element", "seed"), cases(5000, 1))
@pytest.mark.sampled(1)
def test_compiled_mode_gives_the_bits_of_the_compilers_whole_pipeline(element, seed):
    kernel = random_kernel(seed, floats=[element])
    reference = through_compiler(kernel.text, "-lower-hfusion-pipeline=block-dim=20")
    program = npujax.parse(kernel.text, mode="compiled", block_dim=20)
    for inputs in input_sets(kernel, seed):
        assert_same_results(program(*inputs), reference(*inputs))
