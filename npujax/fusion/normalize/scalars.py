"""MLIR's folds of `arith` and `math` ops, such as `x + 0` and ops on constants.

The compiler applies them during every pass, so most rule sets here start with ROWS.
"""

from __future__ import annotations

import math

from npujax.fusion.normalize.constants import Elements, evaluated
from npujax.fusion.normalize.rewriting import Row
from npujax.fusion.normalize.terms import Site, Term
from npujax.graph.ops import OPS
from npujax.ops.dtypes import DType


def _arith(names: str) -> list[str]:
    return [f"arith.{name}" for name in names.split()]


# The right operand that leaves the left one as it is.
_NEUTRAL: dict[str, float] = {
    **dict.fromkeys(_arith("addi subi ori xori shli shrsi shrui"), 0),
    **dict.fromkeys(_arith("muli divsi divui ceildivsi ceildivui floordivsi mulf divf"), 1),
    "arith.andi": -1,
    "arith.addf": -0.0,
    "arith.subf": 0.0,
    **dict.fromkeys(_arith("maximumf maxnumf"), -math.inf),
    **dict.fromkeys(_arith("minimumf minnumf"), math.inf),
}
_IDEMPOTENT = _arith("andi ori maxsi maxui minsi minui maximumf minimumf maxnumf minnumf")
_COMMUTATIVE = [*_IDEMPOTENT, *_arith("addi muli xori addf mulf")]
# For each op, the ops that it undoes: truncf(extf(x)) folds to x.
_UNDOES = {
    "arith.negf": _arith("negf"),
    "arith.truncf": _arith("extf"),
    "arith.trunci": _arith("extsi extui"),
    "arith.bitcast": _arith("bitcast"),
}


def constant_like_result(site: Site, elements: Elements) -> Term:
    return site.plain("arith.constant", [], site.node.result.type, value=elements.tobytes())


def _on_constants(site: Site) -> Term | None:
    operands = [elements for elements in (x.elements for x in site.inputs) if elements is not None]
    formula = OPS[site.node.op].formula
    if formula is None or len(operands) < len(site.node.inputs):
        return None
    elements = evaluated(formula(site.node), operands, may_round=False)
    return None if elements is None else constant_like_result(site, elements)


def _neutral_operand(site: Site) -> Term | None:
    x, y = site.inputs
    neutral = _NEUTRAL[site.node.op]
    number = -1 if y.number is True and neutral == -1 else y.number
    return x if number == neutral and math.copysign(1, number) == math.copysign(1, neutral) else None


def _absorbing_zero(site: Site) -> Term | None:
    return site.inputs[1] if site.inputs[1].number == 0 else None


def _same_operands(site: Site) -> Term | None:
    x, y = site.inputs
    if x.value is not y.value:
        return None
    if site.node.op in _IDEMPOTENT:
        return x
    return None if None in x.type.shape else site.term(site.constant(0, x.type))


def _constant_to_the_right(site: Site) -> list[Term] | None:
    x, y = site.inputs
    return site.clone([y, x]) if x.elements is not None and y.elements is None else None


def _undone(site: Site) -> Term | None:
    original = site.inputs[0].source(*_UNDOES[site.node.op])
    return original if original and original.type == site.node.result.type else None


def _decided_select(site: Site) -> Term | None:
    condition, a, b = site.inputs
    if a.value is b.value or condition.number is True:
        return a
    return b if condition.number is False else None


ROWS: tuple[Row, ...] = (
    (
        " ".join(name for name, op in OPS.items() if op.formula and name.startswith(("arith.", "math."))),
        _on_constants,
    ),
    (" ".join(_NEUTRAL), _neutral_operand),
    ("arith.muli arith.andi", _absorbing_zero),
    (" ".join([*_IDEMPOTENT, "arith.subi", "arith.xori"]), _same_operands),
    (" ".join(_COMMUTATIVE), _constant_to_the_right),
    (" ".join(_UNDOES), _undone),
    ("arith.select", _decided_select),
)


def identity(combiner: str, dtype: DType) -> float:
    """Return the start value that leaves the result of a reduce as it is."""
    low, high = (0, 0) if dtype.is_float else dtype.limits
    extremes = {"arith.maxsi": low, "arith.minsi": high, "arith.maxui": 0, "arith.minui": -1}
    return (_NEUTRAL | extremes)[combiner]
