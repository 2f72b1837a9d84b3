"""Library functions as float64 polynomials, for operands of float32 or less.

They vectorise, where XLA's own mostly call the C library for each element. None divides, since XLA would keep
a quotient with several readers in memory. They need no care for results beyond float32's range.

Their errors are a few ULP of float64, so a few operands in 2**32 could round to another float32 than they do
with XLA's own. None does, as `bench.conformance.series` shows: run it after any change here, even to the
order of two steps. A back end may or may not fuse a product into a sum, so tests/ops/test_series.py tries the
hardest operands both ways. `pow` has too many operands to try, so it gives bounds.
"""

from npujax.ops.series.exponentials import exp, exp2
from npujax.ops.series.logarithms import log, log1p, log2, log10
from npujax.ops.series.powers import pow_bounds, with_small_powers
from npujax.ops.series.sigmoids import erf, tanh
from npujax.ops.series.trigonometry import cos, sin

__all__ = [
    "cos",
    "erf",
    "exp",
    "exp2",
    "log",
    "log1p",
    "log2",
    "log10",
    "pow_bounds",
    "sin",
    "tanh",
    "with_small_powers",
]
