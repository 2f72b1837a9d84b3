"""A new tile operation is one row and one spelling. Exactness, derivatives and checks come with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.kernel import ir
from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.arrays import ArrayOp, RuleKind
from npujax.ops.elementwise import OPS
from npujax.ops.op import Op
from npujax.pypto import intrinsics
from npujax.pypto.operation import FLOATS
from npujax.pypto.tile_arithmetic import binary, elementwise
from npujax.pypto.types import Intrinsic
from tests.simt.build import tile_function
from tests.support import assert_same_bits

ROWS, WIDTH, VALID = 4, 16, 11


def rounded_twice(math, a, b):
    return [math.apply("sqrt", math.apply("mul", a, b))]


def as_array_op(call, out, lhs, rhs):
    def formula(a, b):
        return [call.build.call("geomean", [a, b], ir.Var(a.dtype, a.shape))]

    target = call.tile(out, *FLOATS)
    elementwise(call, [target], [call.like(lhs, target), call.like(rhs, target)], formula)


def in_float64(a, b):
    return np.sqrt(a.astype(np.float64) * b).astype(np.float32)


def in_float32(a, b):
    return np.sqrt(a * b)


WAYS = {  # the table, its new row, the spelling, and what NumPy makes of it
    "scalar row": (
        OPS,
        Op("geomean", "The geometric mean.", real=lambda a, b: jnp.sqrt(a * b)),
        functools.partial(binary, "geomean", FLOATS),
        in_float64,
    ),
    "array row": (ARRAY_OPS, ArrayOp("geomean", "", rounded_twice), as_array_op, in_float32),
    "fast row": (ARRAY_OPS, ArrayOp("geomean", "", rounded_twice, RuleKind.FAST), as_array_op, in_float32),
}


@pytest.fixture(params=WAYS)
def oracle(request, monkeypatch):
    """Adds `pl.geomean`, and gives its meaning in NumPy."""
    table, row, spelling, in_numpy = WAYS[request.param]
    monkeypatch.setitem(table, "geomean", row)
    monkeypatch.setitem(intrinsics.HANDLERS, "geomean", intrinsics.tile_handler("geomean", spelling))
    monkeypatch.setattr(pl, "geomean", Intrinsic("geomean"), raising=False)
    return in_numpy


def geomean(x, y, synchronised=True):
    body = f"""
        left = tile(0, F32, [{ROWS}, {WIDTH}], [{ROWS}, {VALID}])
        right = tile(1, F32, [{ROWS}, {WIDTH}], [{ROWS}, {VALID}])
        mean = tile(2, F32, [{ROWS}, {WIDTH}], [{ROWS}, {VALID}])
        pl.load(left, x, [0, 0])
        pl.load(right, y, [0, 0])
        {"pl.system.bar_all()" if synchronised else ""}
        pl.geomean(mean, left, right)
        pl.system.bar_all()
        pl.store(out, mean, [0, 0])
    """
    return tile_function(body, x=x, y=y, out=x)


def ordinary(seed):
    return np.random.default_rng(seed).uniform(0.5, 4, (ROWS, VALID)).astype(np.float32)


@pytest.mark.parametrize(
    ("left", "right"), [(1, 1), (1e-20, 1e-20), (1e-42, 1), (1e-42, 1e30), (1e-30, 1e-30), (-1, 1)]
)
@pytest.mark.sampled(12)
def test_its_bits_are_exact_on_subnormals(oracle, engine, left, right):
    x = ordinary(0)
    y = ordinary(1)
    x[1] *= np.float32(left)
    y[1] *= np.float32(right)
    with np.errstate(all="ignore"):
        assert_same_bits(np.asarray(geomean(x, y)(x, y, np.zeros_like(x))["out"]), oracle(x, y))


@pytest.mark.sampled(2)
def test_it_has_a_gradient_that_the_junk_beyond_the_valid_shape_does_not_reach(oracle, engine):
    x = ordinary(0)
    y = ordinary(1)
    function = geomean(x, y)
    slopes = jax.grad(lambda x: function(x, y, np.zeros_like(y))["out"].sum())(x)
    np.testing.assert_allclose(slopes, np.sqrt(y.astype(float) / x) / 2, rtol=1e-6)


def test_the_checker_sees_it(oracle):
    x = ordinary(0)
    assert npujax.check(geomean(x, x), x, x, x) == []
    found = npujax.check(geomean(x, x, synchronised=False), x, x, x)
    assert {finding.code for finding in found} == {"missing-sync"}
    assert all("pl.geomean on V reads" in finding.message for finding in found)
