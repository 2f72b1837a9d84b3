"""Ops that give a boolean."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from npujax.ops import subnormals
from npujax.ops.dtypes import BOOL
from npujax.ops.op import Function, Op


def _float_test(name: str, function: Function, doc: str) -> Op:
    unflushed = partial(subnormals.compared, function)
    return Op(name, doc, real=function, single=function, unflushed=unflushed, result=BOOL)


def _comparison(name: str, function: Function, doc: str) -> Op:
    return replace(_float_test(name, function, doc), integer=function)


OPS = (
    _comparison("eq", jnp.equal, "Equal; false for NaN."),
    _comparison("ne", jnp.not_equal, "Not equal; true for NaN."),
    _comparison("lt", jnp.less, "Less; false for NaN."),
    _comparison("le", jnp.less_equal, "Less or equal; false for NaN."),
    _comparison("gt", jnp.greater, "Greater; false for NaN."),
    _comparison("ge", jnp.greater_equal, "Greater or equal; false for NaN."),
    _float_test("one", lambda a, b: (a < b) | (a > b), "Less or greater; false for NaN."),
    _float_test("ueq", lambda a, b: ~((a < b) | (a > b)), "Equal, or either is NaN."),
    _float_test("ult", lambda a, b: ~(a >= b), "Less, or either is NaN."),
    _float_test("ule", lambda a, b: ~(a > b), "Less or equal, or either is NaN."),
    _float_test("ugt", lambda a, b: ~(a <= b), "Greater, or either is NaN."),
    _float_test("uge", lambda a, b: ~(a < b), "Greater or equal, or either is NaN."),
    _float_test("ord", lambda a, b: (a == a) & (b == b), "Neither is NaN."),
    _float_test("uno", lambda a, b: (a != a) | (b != b), "Either is NaN."),
    _float_test("isnan", jnp.isnan, "Is NaN."),
    _float_test("isinf", jnp.isinf, "Is an infinity."),
    _float_test("signbit", jnp.signbit, "Has its sign bit set, as -0 and some NaNs do."),
    _float_test("isfinite", jnp.isfinite, "Is neither NaN nor an infinity."),
)
