"""A large reduce is cut into passes over memory, which must keep its order."""

import numpy as np
import pytest

import npujax
from tests.numerics.checks import assert_same_results, modelled
from tests.numerics.kernels import reduce_kernel
from tests.support import BF16, FLOATS, assert_same_bits, ordinary

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::npujax.KernelWarning")


@pytest.mark.parametrize(
    ("shape", "axes", "options"),
    [
        ((24, 3001), [1], {}),
        ((300, 65), [1], {}),
        ((70, 300), [0], {}),
        ((20, 37, 130), [1, 2], {}),
        ((40, 1100), [1], {"tile_sizes": [1, 1000]}),
        ((40, 2900), [1], {"tile_sizes": [1, 1000]}),
        ((40, 4100), [1], {"tile_sizes": [1, 1000]}),
        ((40, 9999), [1], {"tile_sizes": [1, 1000]}),
        ((8, 200, 256), [1], {}),
    ],
)
@pytest.mark.sampled(3)
def test_a_sum_of_any_length_keeps_the_vendors_order(shape, axes, options):
    text = reduce_kernel(shape, axes)
    program = npujax.parse(text, **options)
    x = ordinary(np.random.default_rng(0), shape, np.float32)
    assert_same_results(program(x), modelled(program, text, [x]))


@pytest.mark.parametrize("element", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(("combiner", "sign"), [("maximumf", 1), ("minimumf", -1), ("maxnumf", 1)])
@pytest.mark.sampled(2)
def test_an_extremum_orders_zeros_and_treats_a_nan_as_its_op_does(combiner, sign, element):
    program = npujax.parse(reduce_kernel((100, 201), [1], element, combiner, "%empty"))
    x = np.full((100, 201), -1.0)
    x[:98, 7] = -0.0
    x[np.arange(50), 4 * np.arange(50)] = 0.0
    x[98] = -np.inf
    x[99, 200] = 3
    expected = np.array([0.0] * 50 + [-0.0] * 48 + [-np.inf, 3])
    dtype = FLOATS[element]
    assert_same_bits(program((sign * x).astype(dtype)), (sign * expected).astype(dtype))
    x[99, 3] = np.nan
    expected[99] = 3 if combiner == "maxnumf" else np.nan
    assert_same_bits(program((sign * x).astype(dtype)), (sign * expected).astype(dtype))


@pytest.mark.parametrize("dtype", [FLOATS["f32"], BF16], ids=str)
def test_a_square_is_right_for_each_small_number_alone(dtype):
    program = npujax.trace(lambda x: x * x, npujax.spec(67, dtype=dtype.name))
    for place, exponent in enumerate(range(-133, -45, 2)):
        x = np.zeros(67, dtype)
        x[place] = -1.5 * 2.0**exponent
        assert_same_bits(program(x), x * x)
