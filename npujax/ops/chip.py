"""What a chip does to floats beyond IEEE arithmetic, as far as its vendor documents it."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.ops.dtypes import BF16, F8E4M3FN, F8E5M2, F16, DType
from npujax.options import Options
from npujax.targets import Target

_FLUSHING_ON_950 = frozenset({"exp", "log", "sqrt", "rsqrt", "div", "reciprocal"})


@dataclass(frozen=True)
class Chip:
    flushing_ops: frozenset[str] = frozenset()  # they take and give a subnormal as a zero of its sign
    saturating_arithmetic: frozenset[DType] = frozenset()  # an infinity becomes the largest number, NaN zero
    saturating_casts: frozenset[DType] = frozenset()

    @property
    def saturates(self) -> bool:
        return bool(self.saturating_arithmetic or self.saturating_casts)


def chip_of(target: Target, options: Options) -> Chip:
    if options.mode == "float64":
        return Chip()
    is_950 = target.family == "950"
    flushing = _FLUSHING_ON_950 if is_950 and options.mode == "compiled" else frozenset()
    if not options.saturate:
        return Chip(flushing)
    if is_950:
        return Chip(flushing, frozenset({F16}), frozenset({F16, BF16, F8E4M3FN, F8E5M2}))
    return Chip(flushing, frozenset({F16, BF16}), frozenset({F16, BF16}))
