"""The row that defines one elementwise op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from npujax.ops.dtypes import F64, DType

Function = Callable[..., jax.Array]


def in_float64(function: Function) -> Function:
    """Return a function that needs float64's range or precision, for the tangent path's float32 too."""
    return lambda *operands: function(*(x.astype(F64.numpy) for x in operands)).astype(operands[0].dtype)


@dataclass(frozen=True)
class Op:
    """An op whose operands share one type. It takes floats if it has `real`, integers if it has `integer`.

    `real` is enough on every path. The other functions on floats replace it where it is rough or slow.
    """

    name: str
    doc: str
    real: Function | None = None  # the function itself, on float64; also the source of its derivative
    integer: Function | None = None  # on integers of the operands' own width and signedness
    exact: Function | None = None  # on float64, where `real` would miss a rounding or a special value
    short: Function | None = None  # on float64, in place of both, for operands of float32 or less
    # On the fast path, in place of all three: two float64 numbers between which their result lies.
    bounds: Callable[..., Sequence[jax.Array]] | None = None
    # On the fast path's float32 operands: a mask of the results to turn into NaN, as `guard` requires.
    # Without it, the float64 result is tested, which is slower.
    underflows: Function | None = None
    single: Function | None = None  # on float32: exact, unless the back end flushes a subnormal
    unflushed: Function | None = None  # on float32: exact, even if the back end flushes subnormals
    fast: Function | None = None  # in place of `single`, giving NaN for a non-zero result below TINY
    bitwise: Function | None = None  # on (dtype, *bit patterns) of floats, keeping NaN payloads
    result: DType | None = None  # the result's type, if it is not the operands'
    keeps_magnitude: bool = False  # `bitwise` changes only a sign, so it cannot underflow
    absorbs_nan: bool = False  # a NaN operand may give a number
    chooses: bool = False  # it gives one of its operands, so the chip never saturates it
    divides: bool = False  # an integer zero as the last operand is a fault

    def on_float64(self, dtype: DType) -> Function:
        """Return the function for operands of `dtype` that have been widened to float64."""
        if self.short and dtype != F64:
            return self.short
        function = self.exact or self.real
        assert function is not None, f"{self.name} takes no floats"
        return function
