"""A rule for whole tensors is right by default, though it knows nothing of the fast path's guard."""

import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.lowering import whole
from npujax.lowering.whole.rule import Rule
from npujax.ops import floats
from npujax.ops.arrays import RuleKind
from npujax.ops.dtypes import F32
from tests.numerics.kernels import kernel
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::npujax.KernelWarning")

T = "tensor<4xf32>"
# The new rules stand in for that of an op which takes one float tensor and gives another.
OP = "hfusion.erfinv"
INPUTS = {
    "ordinary": np.float32([0.5, 2, 3, 0]),
    "subnormal argument": np.float32([1e-40, 2, 3, 0]),
    "subnormal inside": np.float32([1e-20, 2, 3, 0]),
}


def root_of_square(frame, node, operands):
    square = frame.math.compute("mul", F32, operands[0], operands[0])
    return [frame.math.compute("sqrt", F32, square)]


def square_in_float64(frame, node, operands):
    return [floats.narrow(floats.widen(operands[0], F32) ** 2, F32)]


def one_where_positive(frame, node, operands):
    """It loses a NaN without a word, as a sort or a search would."""
    return [jnp.where(floats.widen(operands[0], F32) > 0, jnp.float32(1), jnp.float32(0))]


RULES = {
    "through math": (Rule(root_of_square), lambda x: np.sqrt(x * x)),
    "composed": (Rule(root_of_square, RuleKind.COMPOSED), lambda x: np.sqrt(x * x)),
    "in float64": (Rule(square_in_float64), lambda x: x * x),
    "losing NaN": (Rule(one_where_positive), lambda x: np.float32(x > 0)),
}


@pytest.mark.parametrize("between_sums", [False, True], ids=["alone", "between sums"])
@pytest.mark.parametrize(("rule", "expected"), RULES.values(), ids=RULES)
def test_a_rule_with_no_guard_is_exact_on_subnormals(rule, expected, between_sums, monkeypatch):
    monkeypatch.setitem(whole.RULES, OP, rule)
    lines = [f"%result = {OP} %a : {T} -> {T}"]
    if between_sums:
        lines = [
            f"%twice = arith.addf %a, %a : {T}",
            f"%new = {OP} %twice : {T} -> {T}",
            f"%result = arith.addf %new, %new : {T}",
        ]
    program = npujax.parse(kernel([T], T, *lines))
    for x in INPUTS.values():
        assert_same_bits(program(x), 2 * expected(x + x) if between_sums else expected(x))
