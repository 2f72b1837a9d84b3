"""The scalar functions of `pl.simt`: which types each takes, and its row of the op tables."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import element_type
from npujax.pypto.types import RoundMode

HALVES = (F16, BF16)
FLOATS = (F16, BF16, F32)
WORDS = (I32, U32, I64, U64)
INTEGERS = (I8, U8, I16, U16, *WORDS)
_PAIR = ("lhs", "rhs")


def check_type(build: Builder, name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        names = ", ".join(allowed_type.name for allowed_type in allowed)
        raise build.refuse("type", f"pl.simt.{name} takes {names}, not {'bool' if dtype == BOOL else dtype}")


@dataclass(frozen=True)
class Function:
    """The handler of one scalar function."""

    name: str
    dtypes: tuple[DType, ...]  # those that its operands may have
    op: str = ""  # the row of the op tables, if that is not `name`
    parameters: tuple[str, ...] = ("value",)
    gives: DType | None = None  # the op's result, where it is not the operands' type
    then: Callable[[Builder, ir.Value], ir.Value] | None = None  # converts the op's result
    doc: str = ""  # what it gives, if the row does not say all

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in ("build", *self.parameters)])

    def __call__(self, build: Builder, *given: Any) -> ir.Value:
        operands = operands_of(build, self.name, self.dtypes, *given)
        result = build.apply(self.op or self.name, *operands, result=self.gives)
        return self.then(build, result) if self.then else result


def operands_of(build: Builder, name: str, allowed: tuple[DType, ...], *given: Any) -> list[ir.Value]:
    """Return the operands of a function in their one type, or refuse them."""
    values = [scalars.scalar(build, value, f"an operand of pl.simt.{name}") for value in given]
    dtype = _operand_type(values)
    check_type(build, name, dtype, allowed)
    return [scalars.adopt(build, x, dtype, f"each operand of pl.simt.{name}") for x in values]


def _operand_type(values: list[ir.Value]) -> DType:
    """Return the type that all operands must have. Literals yield to typed values, and integers to floats."""
    typed = [value for value in values if not scalars.is_literal(value)] or values
    floats = [value for value in typed if value.dtype.is_float]
    return (floats or typed)[0].dtype


def _as_i32(build: Builder, value: ir.Value) -> ir.Value:
    return build.convert(value, I32)


def _exponent_as_i32(build: Builder, exponent: ir.Value) -> ir.Value:
    is_nan = build.test("isnan", exponent)
    return build.select(is_nan, ir.Const(I32.limits[0], I32), _as_i32(build, exponent))


def _negated(build: Builder, value: ir.Value) -> ir.Value:
    return build.apply("not", value)


def _rectified(build: Builder, value: ir.Value) -> ir.Value:
    return build.apply("relu", value)


def _unordered(name: str, opposite: str, sign: str) -> Function:
    """Return a comparison that is also true of NaN, as the negation of its opposite."""
    return Function(name, HALVES, opposite, _PAIR, BOOL, _negated, f"Whether a {sign} b, or either is NaN.")


def _each(names: str, dtypes: tuple[DType, ...], **fields: Any) -> list[Function]:
    return [Function(name, dtypes, **fields) for name in names.split()]


FUNCTIONS = (
    Function("abs", (*FLOATS, I32, I64)),
    Function("min", FLOATS + INTEGERS, "minnum", _PAIR),
    Function("max", FLOATS + INTEGERS, "maxnum", _PAIR),
    Function("fma", FLOATS, parameters=(*_PAIR, "addend")),
    *_each("sqrt rsqrt exp exp2 exp10 log log2 log10 sin cos floor ceil trunc", FLOATS),
    Function("log1p", (F32,), "log1p_plus_zero"),
    Function("tanh", FLOATS, "tanh_plus_zero"),
    *_each("isnan isinf", FLOATS, gives=BOOL),
    Function("isfinite", (F16, F32), gives=BOOL),
    Function("popcount", (U32, U64), then=_as_i32),
    Function("mul_hi", WORDS, parameters=_PAIR),
    Function("fmod", (F32,), "rem", _PAIR),
    Function("max_nan", HALVES, "maximum", _PAIR),
    Function("min_nan", HALVES, "minimum", _PAIR),
    Function("rcp", HALVES, "reciprocal"),
    *_each("expm1 cbrt rcbrt tan atan asin acos sinpi cospi tanpi sinh cosh asinh acosh atanh logb", (F32,)),
    Function("atan2", (F32,), parameters=("y", "x")),
    Function("ilogb", (F32,), "logb", then=_exponent_as_i32),
    Function("signbit", (F32,), gives=BOOL, then=_as_i32),
    Function("copysign", (F32,), parameters=("magnitude", "sign")),
    Function("nextafter", (F32,), parameters=("value", "direction")),
    Function("brev", (U32, U64)),
    *_each("clz ffs", (I32, I64), then=_as_i32),
    Function("byte_perm", (U32,), parameters=(*_PAIR, "selector")),
    *_each("mul24 hadd rhadd", (I32, U32), parameters=_PAIR),
    Function("fma_relu", HALVES, "fma", (*_PAIR, "addend"), then=_rectified, doc="The ReLU of fma."),
    _unordered("leu", "gt", "<="),
    _unordered("geu", "lt", ">="),
    _unordered("ltu", "ge", "<"),
    _unordered("gtu", "le", ">"),
    *_each("pow hypot rhypot fdim remainder", (F32,), parameters=_PAIR),
    *_each("norm3d rnorm3d", (F32,), parameters=("x", "y", "z")),
    *_each("norm4d rnorm4d", (F32,), parameters=("x", "y", "z", "w")),
    *_each("erf erfc erfinv erfcinv erfcx tgamma lgamma normcdf normcdfinv", (F32,)),
    *_each("cyl_bessel_i0 cyl_bessel_i1 j0 j1 y0 y1", (F32,)),
)

_FOUR_MODES = "RINT FLOOR CEIL TRUNC"
_FIVE_MODES = "RINT ROUND FLOOR CEIL TRUNC"
# The rounding modes of `pl.simt.cast`, for each pair of types. A later row overrides an earlier one.
CAST_MODES = {
    (source, target): modes.split()
    for sources, targets, modes in (
        (HALVES, HALVES, _FIVE_MODES),
        ((F16,), (F16,), "NONE"),
        ((BF16,), (BF16,), "NONE"),
        (FLOATS, (F32,), "NONE"),
        (HALVES, (I8, U8), "TRUNC"),
        (HALVES, (I16, U16), _FOUR_MODES),
        (HALVES, WORDS, _FIVE_MODES),
        ((F32,), (F16,), f"NONE {_FIVE_MODES} ODD"),
        ((F32,), (BF16, *WORDS), f"NONE {_FIVE_MODES}"),
        (INTEGERS, INTEGERS, "NONE"),
        ((I16, U16), HALVES, _FOUR_MODES),
        (WORDS, HALVES, _FIVE_MODES),
        (WORDS, (F32,), f"NONE {_FIVE_MODES}"),
    )
    for source in sources
    for target in targets
}


def cast(build: Builder, value: Any, dtype: Any, *, mode: Any = RoundMode.CAST_NONE) -> ir.Value:
    source = scalars.scalar(build, value).dtype
    target = element_type(build, dtype)
    if not isinstance(mode, RoundMode):
        raise build.refuse("type", "mode must be a member of pl.RoundMode")
    modes = CAST_MODES.get((source, target))
    if modes is None:
        raise build.refuse("type", f"pl.simt.cast does not convert {scalars.kind_of(value)} to {target}")
    chosen = mode.name.removeprefix("CAST_")
    if chosen not in modes:
        hint = f"pass one of mode=pl.RoundMode.CAST_{', CAST_'.join(modes)}"
        raise build.refuse("type", f"pl.simt.cast from {source} to {target} has no {mode.name}", help=hint)
    if chosen == "NONE":
        return scalars.typed(build, value, target)
    if source in (I64, U64) and target in HALVES:  # it goes through f32, and so rounds twice
        first = Rounding.RINT if source == U64 else Rounding[chosen]
        value = build.define(ir.Cast, F32, value, first, Overflow.SATURATE)
    return build.define(ir.Cast, target, value, Rounding[chosen], Overflow.SATURATE)


def bitcast(build: Builder, value: Any, dtype: Any) -> ir.Value:
    source = scalars.scalar(build, value).dtype
    target = element_type(build, dtype)
    if source.is_float == target.is_float or source.bits != target.bits:
        hint = "it pairs f16 or bf16 with i16 or u16, and f32 with i32 or u32"
        raise build.refuse("type", f"pl.simt.bitcast does not read {source} as {target}", help=hint)
    return build.define(ir.Bitcast, target, value)


HANDLERS: dict[str, Callable[..., Any]] = {f.name: f for f in FUNCTIONS} | {"cast": cast, "bitcast": bitcast}
