"""The rules by which a label passes from a value to its users, in graphs and in kernels alike.

A label says how far a faultless device may differ from the golden. `x + y` is exact, `exp(x + y)` is
ulp-bounded, and a float sum of that is order-dependent. `ops/accuracy.py` lists the ops that every device
computes alike.
"""

from collections.abc import Iterable

from npujax.diagnostics import Location
from npujax.golden.case import Label
from npujax.ops import accuracy

# For each rounding mode that has one, the op that rounds to a whole number in it. They share their names.
WHOLE_NUMBER_OPS = {name: name for name in accuracy.TO_WHOLE_NUMBER}
# These ops do not magnify an error of one in an integer, so their results are still `quantised`.
_KEEP_DISTANCE = frozenset({"add", "sub", "neg", "abs", "maximum", "minimum", "relu"})
_KINDS = ("exact", "ulp-bounded", "order-dependent")  # from the strictest to the loosest

UNTOUCHED = Label("exact", moved=True)


def named(what: str, at: Location | None) -> str:
    return f"{what} at line {at.line}" if at else what


def joined(labels: Iterable[Label]) -> Label:
    """Return the label of a value that depends on values with these labels."""
    labels = list(labels) or [UNTOUCHED]
    loosest = max(labels, key=lambda label: _KINDS.index(label.kind))
    quantised = any(label.quantised for label in labels)
    moved = all(label.moved for label in labels)
    return Label(loosest.kind, loosest.because, quantised, moved)


def after_op(label: Label, op: str, place: str, *, gives_float: bool) -> Label:
    """Return the label of an op's result, given the joined label of its operands. `place` names the op."""
    if gives_float and op not in accuracy.REPRODUCIBLE:
        label = joined([label, Label("ulp-bounded", place)])
    return Label(label.kind, label.because, label.quantised and op in _KEEP_DISTANCE)


def after_cast(label: Label, *, from_float: bool, to_integer: bool) -> Label:
    quantised = to_integer and (from_float or label.quantised)
    return Label(label.kind, label.because, quantised, label.moved)


def unordered(label: Label, place: str) -> Label:
    """Return the label of a result whose terms the device combines in an order of its own."""
    label = joined([label, Label("order-dependent", place)])
    return Label(label.kind, label.because)
