"""Which ops a faultless device may compute otherwise, and how that passes from a value to its users."""

from collections.abc import Iterable

from npujax.diagnostics import Location
from npujax.golden.case import Label

# Their float results are exact or correctly rounded on the chip. It approximates every other op.
EXACT_OPS = frozenset(
    """add sub mul fma square neg abs copysign maximum minimum maxnum minnum relu rint round floor ceil trunc
    round_odd ldexp nextafter""".split()  # noqa: SIM905
)
WHOLE_NUMBER_OPS = {"rint": "rint", "round": "round", "floor": "floor", "ceil": "ceil", "trunc": "trunc"}
# An integer that is off by one stays so through these.
_KEEP_DISTANCE = frozenset({"add", "sub", "neg", "abs", "maximum", "minimum", "relu"})
_KINDS = ("exact", "ulp-bounded", "order-dependent")

UNTOUCHED = Label("exact", moved=True)


def named(what: str, at: Location | None) -> str:
    return f"{what} at line {at.line}" if at else what


def joined(labels: Iterable[Label]) -> Label:
    labels = list(labels) or [UNTOUCHED]
    loosest = max(labels, key=lambda label: _KINDS.index(label.kind))
    quantised, moved = any(each.quantised for each in labels), all(each.moved for each in labels)
    return Label(loosest.kind, loosest.because, quantised, moved)


def after_op(label: Label, op: str, place: str, *, gives_float: bool) -> Label:
    if gives_float and op not in EXACT_OPS:
        label = joined([label, Label("ulp-bounded", place)])
    return Label(label.kind, label.because, label.quantised and op in _KEEP_DISTANCE)


def after_cast(label: Label, *, from_float: bool, to_integer: bool) -> Label:
    quantised = to_integer and (from_float or label.quantised)
    return Label(label.kind, label.because, quantised, label.moved)


def unordered(label: Label, place: str) -> Label:
    label = joined([label, Label("order-dependent", place)])
    return Label(label.kind, label.because)
