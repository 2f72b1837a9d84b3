"""The rules of the compiler's pass `hfusion-normalize-ops`, which expands ops that the vector unit lacks.

An expansion has its own rounding errors and its own temporaries, so it changes both results and tiling. The
rules are in the modules of this package. For one op they are tried in the order given here.
"""

from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.expansions import (
    arithmetic,
    bits,
    casts,
    exponentials,
    indices,
    special,
    trigonometry,
    widening,
)
from npujax.fusion.normalize.expansions.series import in_f32
from npujax.fusion.normalize.rewriting import Row, RuleSet, Warnings, rewritten
from npujax.graph.ir import Graph

ELEMENTWISE = "linalg.elemwise_unary linalg.elemwise_binary hfusion.elemwise_unary hfusion.elemwise_binary"

_SIN = "sin reduces its argument in f32, which fails for |x| past about 1e7"
_COS = "cos reduces its argument in f32, which fails for |x| past about 1e7"
_TAN = "tan reduces its argument in f32, which fails for |x| past about 1e5"
_ATAN = "atan clamps |x| to 1e4, and so stays 1e-4 short of pi/2"
_ATAN2 = (
    "atan2 becomes a short polynomial, off by up to 0.5%; it gives 0 for NaN, and ignores the sign of zero"
)
_SINH = "sinh gives x itself for |x| < 0.1, which is off by up to 0.2%"
_TANH = "tanh becomes (exp(2x) - 1) / (exp(2x) + 1), which loses the digits of a small x"
_ATANH = "atanh becomes a log(1 + ...), which loses the digits of a small x"
_EXPM1 = "expm1 becomes exp(x) - 1, which loses the digits of a small x"
_BESSEL = "cyl_bessel_i0 multiplies by exp(|x|), so it overflows past 88.7 and gives NaN for an infinite x"

_HALF_PRECISION: tuple[Row, ...] = (
    ("linalg:log hfusion:powf hfusion:rsqrt hfusion.cumsum hfusion.cumprod", widening.half_in_f32),
    ("linalg.matmul linalg.batch_matmul", widening.half_product),
    ("linalg.reduce", widening.half_sum),
    ("hfusion:rec", arithmetic.reciprocal_in_f32),
)
_LIBRARY: tuple[Row, ...] = (
    ("hfusion:sin", in_f32(trigonometry.sin, _SIN)),
    ("hfusion:cos", in_f32(trigonometry.cos, _COS)),
    ("hfusion:tan", in_f32(trigonometry.tan, _TAN)),
    ("hfusion:asin", in_f32(trigonometry.asin)),
    ("hfusion:acos", in_f32(trigonometry.acos)),
    ("hfusion:atan", in_f32(trigonometry.atan, _ATAN)),
    ("hfusion:atan2", in_f32(trigonometry.atan2, _ATAN2, in_f16_too=True)),
    ("hfusion:sinh", in_f32(exponentials.sinh, _SINH, in_f16_too=True)),
    ("hfusion:tanh", in_f32(exponentials.tanh, _TANH)),
    ("hfusion:acosh", in_f32(exponentials.acosh)),
    ("hfusion:atanh", in_f32(exponentials.atanh, _ATANH)),
    ("hfusion:exp2", in_f32(exponentials.exp2)),
    ("hfusion:expm1", in_f32(exponentials.expm1, _EXPM1)),
    ("hfusion:log2 hfusion:log10", exponentials.log_to_base),
    ("hfusion:log1p", exponentials.log1p),
    ("hfusion:ilogb", exponentials.ilogb),
    ("hfusion:ldexp", exponentials.ldexp),
    ("hfusion:powf", exponentials.power),
    ("hfusion:erf", in_f32(special.erf)),
    ("hfusion.erfinv", in_f32(special.erfinv)),
    ("hfusion:lgamma", in_f32(special.lgamma)),
    ("hfusion.cyl_bessel_i0", in_f32(special.bessel_i0, _BESSEL, in_f16_too=True)),
    ("hfusion.hypot", special.hypot),
    ("hfusion.isinf", bits.isinf),
    ("hfusion.isnan", bits.isnan),
    ("hfusion.signbit", bits.signbit),
    ("hfusion.nextafter", bits.nextafter),
)
_ARITHMETIC: tuple[Row, ...] = (
    ("linalg:negf", arithmetic.negation),
    ("linalg:sub", arithmetic.scalar_minus_tensor),
    ("linalg:mul", arithmetic.times_reciprocal),
    ("linalg:div", arithmetic.one_over),
    ("linalg:floor linalg:ceil", arithmetic.floor_or_ceil),
    ("hfusion:rsqrt", arithmetic.rsqrt),
    ("hfusion:mod hfusion:modui", arithmetic.remainder),
    ("hfusion:powi", arithmetic.integer_power),
    ("hfusion:maxnumf hfusion:minnumf", arithmetic.extremum_of_numbers),
    ("hfusion:vxor", arithmetic.xor_as_not),
    ("hfusion:vxor", arithmetic.xor),
    ("hfusion.mulext", arithmetic.wide_product),
    ("hfusion.compare", arithmetic.integer_comparison),
    ("hfusion.compare", arithmetic.nonzero_as_cast),
)
_CASTS: tuple[Row, ...] = (
    ("hfusion.cast", casts.before_broadcast),
    ("hfusion.cast", casts.before_fill),
    ("hfusion.cast", casts.in_steps),
    ("arith.extf", casts.scalar_round_trip),
)
_CONSTANT_OPERANDS: tuple[Row, ...] = (
    (f"{ELEMENTWISE} hfusion.compare hfusion.select hfusion.cast", arithmetic.with_scalar_constants),
    ("linalg.broadcast", arithmetic.broadcast_as_fill),
)
_NARROW_TYPES: tuple[Row, ...] = (
    ("linalg:mul", arithmetic.product_of_masks),
    ("hfusion.compare", widening.mask_comparison),
    ("hfusion.select", widening.mask_select),
    ("linalg.reduce", widening.mask_reduce),
    ("hfusion.interleave linalg.transpose tensor.concat", widening.masks_in_f16),
    (ELEMENTWISE, widening.byte_function),
    ("hfusion.select hfusion.interleave hfusion.deinterleave", widening.bytes_in_f16),
    ("linalg.reduce", widening.byte_reduce),
    ("hfusion.cumsum hfusion.cumprod", widening.byte_scan),
    ("hfusion.gather", widening.byte_gather),
    ("linalg.broadcast", widening.narrow_broadcast),
    ("tensor.insert_slice", widening.unaligned_insert),
)
_INTEGERS: tuple[Row, ...] = (
    ("linalg:div linalg:div_unsigned", arithmetic.integer_division),
    ("hfusion:floordivsi hfusion:ceildivsi hfusion:ceildivui", arithmetic.rounding_division),
    ("hfusion:shli hfusion:shrsi", arithmetic.shift_by_arithmetic),
    ("hfusion:shli hfusion:shrsi hfusion:shrui", arithmetic.shift_of_bytes),
    ("hfusion.compare", arithmetic.not_equal),
)
_INDICES: tuple[Row, ...] = tuple(
    ("hfusion.reduce_with_index", rule)
    for rule in (
        indices.along_last_axis,
        indices.of_narrow_values,
        indices.with_nan_first,
        indices.with_narrow_indices,
    )
)

_RULES = RuleSet(
    *scalars.ROWS,
    *_HALF_PRECISION,
    *_LIBRARY,
    *_ARITHMETIC,
    *_CASTS,
    *_CONSTANT_OPERANDS,
    *_NARROW_TYPES,
    *_INTEGERS,
    *_INDICES,
)


def normalize_ops(graph: Graph, warnings: Warnings = None) -> Graph:
    return rewritten(graph, _RULES, warnings)
