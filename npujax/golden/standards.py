"""The precision standards: their names and thresholds. `verdicts.py` applies them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from npujax.diagnostics import did_you_mean, error
from npujax.ops.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, DType

Thresholds = Mapping[str, float]

ROUNDING = "rounding"  # npujax's own verdict, which has no thresholds: see `rounding.py`
GUARD = 1e-7  # keeps relative errors, and ratios of errors, finite


def _by_type(dtype: DType, f16: float, bf16: float, f32: float, e4m3: float, e5m2: float) -> float:
    """Return the figure for `dtype`. No standard lists float64, so it takes that of float32."""
    return {F16: f16, BF16: bf16, F8E4M3FN: e4m3, F8E5M2: e5m2}.get(dtype, f32)


def _precision(dtype: DType) -> float:
    return 2.0 ** _by_type(dtype, -10, -7, -13, -3, -2)


def _mixed(dtype: DType) -> dict[str, float]:
    tolerance = _precision(dtype)
    floor = _by_type(dtype, 0.1, 0.1, 0.01, 1, 1)
    return {"rtol": tolerance, "atol": tolerance, "share": 0.01, "floor": floor, "ulps": 32, "nonfinite": 0}


def _mixed_v1(dtype: DType) -> dict[str, float]:
    return _mixed(dtype) | {
        "rtol": 2.0 ** _by_type(dtype, -9, -6, -10, -2, -1),
        "atol": 2.0 ** _by_type(dtype, -9, -6, -16, -4, -3),
        "floor": _by_type(dtype, 0.1, 1, 0.01, 1, 0.1),
    }


def _mere(dtype: DType) -> dict[str, float]:
    return {"mere": _precision(dtype), "mare": 10 * _precision(dtype), "nonfinite": 0}


def _dual(mare: float, mere: float, rmse: float) -> Callable[[DType], dict[str, float]]:
    return lambda dtype: {
        "mare_ratio": mare,
        "mere_ratio": mere,
        "rmse_ratio": rmse,
        "small_value": 2.0 ** _by_type(dtype, -11, -8, -14, -4, -3),
        "small_error": 2.0 ** _by_type(dtype, -16, -16, -30, -6, -5),
        "small_ratio": 2,
        "skip_small": 0,
        "nonfinite": 0,
        "least_divisor": GUARD,
    }


def _as_in_ttk(published: Callable[[DType], dict[str, float]]) -> Callable[[DType], dict[str, float]]:
    """Return TTK's variant, which floors each ratio's divisor at the small value, and skips small goldens."""

    def thresholds(dtype: DType) -> dict[str, float]:
        own = published(dtype)
        return own | {"skip_small": 1, "least_divisor": own["small_value"]}

    return thresholds


def _ulp(dtype: DType) -> dict[str, float]:
    if dtype.bits >= 32:
        return {"ulps": 32, "share": 0.05, "mean_ulps": 64, "nonfinite": 0}
    return {"ulps": 1, "share": 0.001, "mean_ulps": 0, "nonfinite": 0}


def _tolerance(dtype: DType) -> dict[str, float]:
    figure = _by_type(dtype, 1e-3, 1e-3, 1e-4, 2.0**-3, 2.0**-2)
    return {"rtol": figure, "atol": 1e-8, "share": 1e-4 if dtype.bits >= 32 else 1e-3}


# For each name, the rule that applies to floats, and its thresholds.
_STANDARDS: dict[str, tuple[str, Callable[[DType], dict[str, float]]]] = {
    "exact": ("exact", lambda dtype: {"signed_zeros": 1}),
    "mixed": ("mixed", _mixed),
    "mixed-v1": ("mixed", _mixed_v1),
    "mere": ("mere", _mere),
    "L0": ("dual", _dual(10, 2, 2)),
    "L1": ("dual", _dual(5, 1.5, 1.5)),
    "L2": ("dual", _dual(2, 1.2, 1.2)),
    "ulp": ("ulp", _ulp),
    "tolerance": ("tolerance", _tolerance),
}
_STANDARDS |= {f"{name}-ttk": ("dual", _as_in_ttk(_STANDARDS[name][1])) for name in ("L0", "L1", "L2")}
_OTHER_NAMES = {"mare": "mere", "mere-mare": "mere", "close": "tolerance"} | {
    f"dual-l{level}": f"L{level}" for level in range(3)
}
NAMES = tuple(_STANDARDS)


@dataclass(frozen=True)
class Standard:
    name: str = "mixed"
    overrides: Thresholds = field(default_factory=dict)

    @property
    def rule(self) -> str:
        return _STANDARDS[self.name][0]

    @property
    def wants_float64(self) -> bool:
        """Whether its authors compute the golden in higher precision."""
        return self.rule not in ("exact", "tolerance")

    def thresholds(self, dtype: DType, *, quantised: bool = False) -> dict[str, float]:
        """Return the thresholds for a type. Integers that were `quantised` from floats may be off by one."""
        if dtype.is_float:
            own = _STANDARDS[self.name][1](dtype)
        else:
            own = {"off_by": int(quantised and self.wants_float64)}
            if self.rule == "tolerance":
                own["share"] = 0
        return {name: self.overrides.get(name, value) for name, value in own.items()}


def chosen_standard(
    name: str | None, thresholds: Thresholds, *, has_reference: bool = False
) -> Standard | None:
    """Return the vendor's standard that the user asks for, or None for the default verdict.

    Only the vendor's standards have thresholds and a choice of reference. So giving either of those without a
    name selects `mixed`.
    """
    needs_standard = bool(thresholds) or has_reference
    if name is None:
        return find_standard("mixed", **thresholds) if needs_standard else None
    if str(name).lower() != ROUNDING:
        return find_standard(name, **thresholds)
    if needs_standard:
        message = f"{ROUNDING} has no thresholds, no choice of reference and no second implementation"
        raise error("usage", message, help="name one of the vendor's standards, such as mixed")
    return None


def find_standard(name: str | Standard = "mixed", **overrides: float) -> Standard:
    """Return the standard with this name, in any letter case. A threshold that it lacks is refused."""
    if isinstance(name, Standard):
        return find_standard(name.name, **{**name.overrides, **overrides})
    names = {each.lower(): each for each in NAMES} | _OTHER_NAMES
    key = str(name).lower().replace("_", "-").replace("/", "-")
    if key not in names:
        hint = did_you_mean(key, [ROUNDING, *names]) or f"the standards are {', '.join((ROUNDING, *NAMES))}"
        raise error("usage", f"there is no standard {name!r}", help=hint)
    known = [*_STANDARDS[names[key]][1](F32), "off_by"]
    for threshold, value in overrides.items():
        if threshold not in known:
            message = f"the standard {names[key]} has no threshold {threshold!r}"
            raise error("usage", message, help=f"its thresholds are {', '.join(known)}")
        most = 1 if threshold == "share" else math.inf
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
            raise error("usage", f"{threshold} must be a number from 0 to {most}, not {value!r}")
    return Standard(names[key], {threshold: float(value) for threshold, value in overrides.items()})
