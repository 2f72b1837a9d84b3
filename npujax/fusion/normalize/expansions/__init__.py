"""normalize-ops: the table of ops that the compiler replaces by simpler ones."""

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
from npujax.fusion.normalize.rewriting import Row, Rules, Warnings, rewritten
from npujax.graph.ir import Graph

ELEMENTWISE = "linalg.elemwise_unary linalg.elemwise_binary hfusion.elemwise_unary hfusion.elemwise_binary"

_REDUCED_RANGE = "is reduced to one period in f32, which fails for |x| past {}"

_HALF_PRECISION: tuple[Row, ...] = (
    ("linalg:log hfusion:powf hfusion:rsqrt hfusion.cumsum hfusion.cumprod", widening.half_in_f32),
    ("linalg.matmul linalg.batch_matmul", widening.half_product),
    ("linalg.reduce", widening.half_sum),
    ("hfusion:rec", arithmetic.reciprocal_in_f32),
)
_LIBRARY: tuple[Row, ...] = (
    ("hfusion:sin", in_f32(trigonometry.sin)),
    ("hfusion:cos", in_f32(trigonometry.cos)),
    ("hfusion:tan", in_f32(trigonometry.tan)),
    ("hfusion:asin", in_f32(trigonometry.asin)),
    ("hfusion:acos", in_f32(trigonometry.acos)),
    ("hfusion:atan", in_f32(trigonometry.atan)),
    ("hfusion:atan2", in_f32(trigonometry.atan2)),
    ("hfusion:sinh", in_f32(exponentials.sinh)),
    ("hfusion:tanh", in_f32(exponentials.tanh)),
    ("hfusion:acosh", in_f32(exponentials.acosh)),
    ("hfusion:atanh", in_f32(exponentials.atanh)),
    ("hfusion:exp2", in_f32(exponentials.exp2)),
    ("hfusion:expm1", in_f32(exponentials.expm1)),
    ("hfusion:log2 hfusion:log10", exponentials.log_to_base),
    ("hfusion:log1p", exponentials.log1p),
    ("hfusion:ilogb", exponentials.ilogb),
    ("hfusion:ldexp", exponentials.ldexp),
    ("hfusion:powf", exponentials.power),
    ("hfusion:erf", in_f32(special.erf)),
    ("hfusion.erfinv", in_f32(special.erfinv)),
    ("hfusion:lgamma", in_f32(special.lgamma)),
    ("hfusion.cyl_bessel_i0", in_f32(special.bessel_i0)),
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

_RULES = Rules(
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
