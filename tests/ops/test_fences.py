"""The fence before an update in place keeps XLA from reading what it has just overwritten."""

import jax
import numpy as np

from npujax.ops.fences import before_update


def test_a_slice_that_is_computed_from_the_same_array_under_another_shape():
    x = np.random.default_rng(0).standard_normal((24, 256), np.float32)

    def shifted(x):
        doubled = 2 * x[:5].reshape(4, 320)
        return jax.lax.dynamic_update_slice(x.ravel(), before_update(doubled.ravel()), (8,))

    expected = x.ravel().copy()
    expected[8:1288] = 2 * x[:5].ravel()
    np.testing.assert_array_equal(jax.jit(shifted)(x), expected)
