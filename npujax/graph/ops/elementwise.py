"""Defines the elementwise `linalg` and `hfusion` ops, such as `elemwise_binary`, `cast` and `store`.

These are the ops that the compiler fuses. Most take their function as the attribute `fun`, which the tables
here map to scalar operations.
"""

from collections.abc import Callable, Mapping

from npujax.diagnostics import error
from npujax.graph import formula
from npujax.graph.formula import Apply, Bitcast, Cast, Expr, Function, Select, on_floats, on_integers
from npujax.graph.ir import Node
from npujax.graph.mlir import forms
from npujax.graph.ops import attributes
from npujax.graph.ops.attributes import Attribute
from npujax.graph.ops.row import Indexing, Op, Role
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.modes import Overflow, Rounding


def _same_names(names: str) -> dict[str, Function]:
    return {name: on_floats(name) for name in names.split()}


LINALG_UNARY = _same_names("exp log abs ceil floor reciprocal round sqrt rsqrt tanh erf") | {
    "negf": on_floats("neg"),
    "square": Function("square"),
}
LINALG_BINARY = {
    **{name: Function(name) for name in ("add", "sub", "mul", "div")},
    "div_unsigned": on_integers("div", unsigned=True),
    "max_signed": Function("maximum"),
    "min_signed": Function("minimum"),
    "max_unsigned": Function("maximum", unsigned=True),
    "min_unsigned": Function("minimum", unsigned=True),
    "powf": on_floats("pow"),
}
HFUSION_UNARY = {
    **_same_names("sqrt rsqrt tanh sin cos tan atan erf log2 log10 log1p exp2 expm1"),
    **_same_names("asin acos asinh acosh atanh sinh cosh lgamma"),
    "relu": Function("relu"),
    "rec": Function("reciprocal"),
    "vnot": on_integers("not"),
    "absi": on_integers("abs"),
    "ilogb": on_floats("logb"),
    "nearbyint": on_floats("rint"),
}
HFUSION_BINARY = {
    **_same_names("atan2 copysign"),
    "vor": on_integers("or"),
    "vand": on_integers("and"),
    "vxor": on_integers("xor"),
    "minf": on_floats("minimum"),
    "maxf": on_floats("maximum"),
    "minnumf": on_floats("minnum"),
    "maxnumf": on_floats("maxnum"),
    "powf": on_floats("pow"),
    "powi": on_integers("powi"),
    "mod": Function("rem"),
    "modui": Function("rem", unsigned=True),
    "shli": on_integers("shl"),
    "shrsi": on_integers("shr"),
    "shrui": on_integers("shr", unsigned=True),
    "ldexp": on_floats("ldexp"),
    "floordivsi": on_integers("floordiv"),
    "ceildivsi": on_integers("ceildiv"),
    "ceildivui": on_integers("ceildiv", unsigned=True),
    "divfhp": on_floats("div"),
}
COMPARISONS = {
    **{f"v{name}": Function(name, gives_bool=True) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"vu{name}": on_integers(name, unsigned=True, gives_bool=True) for name in ("lt", "le", "gt", "ge")},
}
ATOMICS = {
    "add": Function("add"),
    "max": Function("maximum"),
    "min": Function("minimum"),
    "umax": on_integers("maximum", unsigned=True),
    "umin": on_integers("minimum", unsigned=True),
    **{name: on_integers(name) for name in ("and", "or", "xor")},
}
ON_BOOLEANS = {"add": on_integers("or"), "mul": on_integers("and")}  # as linalg defines them
_TO_WHOLE_NUMBER = {
    rounding: "round_odd" if rounding == Rounding.ODD else str(rounding) for rounding in Rounding
}


def pointwise(node: Node) -> Indexing:
    """Return the loops of an op whose operands each have the result's shape or are a single element."""
    loops = tuple(range(node.results[0].type.rank))
    operands = [loops if value.type.rank else () for value in node.inputs] + [loops] * len(node.outs)
    return Indexing(len(loops), tuple(operands), (loops,) * len(node.results))


def converted_inputs(node: Node) -> list[Expr]:
    """Return the inputs cast to the destination's type, as a named `linalg` op casts them."""
    inputs = formula.operands_of(node)[: len(node.inputs)]
    dtype = node.result.type.dtype
    if node.attrs.get("cast") == "bitcast":
        return [bitcast(node, x, dtype) for x in inputs]
    return [formula.convert(x, dtype, unsigned=node.attrs.get("cast") == "cast_unsigned") for x in inputs]


def bitcast(node: Node, x: Expr, dtype: DType) -> Expr:
    if x.dtype.bits != dtype.bits:
        raise error("type", f"a bitcast needs types of one width, not {x.dtype} and {dtype}", node.at)
    return Bitcast(dtype, (x,))


def _by_function(table: Mapping[str, Function]) -> Callable[[Node], Expr]:
    def meaning(node: Node) -> Expr:
        spelling = node.attrs["fun"]
        function = ON_BOOLEANS.get(spelling) if node.result.type.dtype == BOOL else None
        return (function or table[spelling])(node, spelling, converted_inputs(node))

    return meaning


def _copy(node: Node) -> Expr:
    return converted_inputs(node)[0]


def _fill(node: Node) -> Expr:
    if node.inputs[0].type.rank:
        raise error("type", f"linalg.fill takes a scalar, not {node.inputs[0].type}", node.at)
    return _copy(node)


def _store(node: Node) -> Expr:
    kind = node.attrs["atomic_kind"]
    if kind not in ATOMICS:
        return _copy(node)
    return ATOMICS[kind](node, f"atomic {kind}", [formula.operands_of(node)[1], _copy(node)])


def _compare(node: Node) -> Expr:
    spelling = node.attrs["compare_fn"]
    return COMPARISONS[spelling](node, spelling, formula.operands_of(node)[:2])


def select(node: Node) -> Expr:
    condition, a, b = formula.operands_of(node)[:3]
    if condition.dtype != BOOL or a.dtype != b.dtype:
        found = f"{condition.dtype}, {a.dtype} and {b.dtype}"
        raise error("type", f"{node.op} takes an i1 mask and two operands of one type, not {found}", node.at)
    return Select(a.dtype, (condition, a, b))


def _cast(node: Node) -> Expr:
    """Return the formula of `hfusion.cast`. Between equal float types it rounds to a whole number."""
    x = formula.operands_of(node)[0]
    target = node.result.type.dtype
    attrs = node.attrs
    if attrs["cast"] == "bitcast":
        return bitcast(node, x, target)
    wraps = attrs["round_mode"] == "truncwithoverflow"
    rounding = Rounding.TRUNC if wraps else Rounding(attrs["round_mode"])
    if x.dtype == target and target.is_float:
        return Apply(_TO_WHOLE_NUMBER[rounding], target, (x,))
    if target == BOOL:
        return Cast(BOOL, (x,))
    signs = attrs["unsigned_mode"]  # of the source and of the target, such as "si2ui"
    if signs == "si2si" and attrs["cast"] == "cast_unsigned":
        signs = "ui2ui"
    x = formula.read_as(x, unsigned=signs.startswith("ui") or x.dtype == BOOL)
    if target.is_float:
        return Cast(target, (x,), rounding)
    wraps |= attrs["enable_overflow"] and not attrs["enable_saturate"]
    reading = target.unsigned if signs.endswith("ui") else target
    return formula.low_bits(
        Cast(reading, (x,), rounding, Overflow.WRAP if wraps else Overflow.SATURATE), target
    )


def named_op(
    name: str, inputs: int, meaning: Callable[[Node], Expr], role: Role = Role.ELEMENTWISE, **attrs: Attribute
) -> Op:
    return Op(
        name, role, forms.structured, inputs, has_outs=True, attrs=attrs, indexing=pointwise, formula=meaning
    )


LINALG_CAST = attributes.enum("linalg.type_fn", ("cast_signed", "cast_unsigned"), "cast_signed")
_HFUSION_CAST = attributes.enum("hfusion.type_fn", ("cast_signed", "cast_unsigned", "bitcast"), "cast_signed")


def _family(dialect: str, arity: str, table: Mapping[str, Function], default: str) -> Op:
    return named_op(
        f"{dialect}.elemwise_{arity}",
        1 if arity == "unary" else 2,
        _by_function(table),
        fun=attributes.enum(f"{dialect}.{arity}_fn", table, default),
        cast=LINALG_CAST if dialect == "linalg" else _HFUSION_CAST,
    )


OPS = (
    _family("linalg", "unary", LINALG_UNARY, "exp"),
    _family("linalg", "binary", LINALG_BINARY, "add"),
    _family("hfusion", "unary", HFUSION_UNARY, "sqrt"),
    _family("hfusion", "binary", HFUSION_BINARY, "vand"),
    named_op("linalg.fill", 1, _fill),
    named_op(
        "hfusion.compare", 2, _compare, compare_fn=attributes.enum("hfusion.compare_fn", COMPARISONS, "veq")
    ),
    named_op("hfusion.select", 3, select),
    named_op(
        "hfusion.bitcast", 1, lambda node: bitcast(node, formula.operands_of(node)[0], node.result.type.dtype)
    ),
    named_op(
        "hfusion.cast",
        1,
        _cast,
        Role.ELEMENTWISE,
        round_mode=attributes.enum("hfusion.round_mode", (*map(str, Rounding), "truncwithoverflow"), "rint"),
        enable_overflow=attributes.boolean(True),
        enable_saturate=attributes.boolean(False),
        cast=_HFUSION_CAST,
        # This attribute lets the compiler drop the cast.
        **{"arith.fastmath": attributes.enum("arith.fastmath", (), None)},
        unsigned_mode=attributes.enum("hfusion.unsigned_mode", ("si2si", "si2ui", "ui2si", "ui2ui"), "si2si"),
    ),
    named_op("hfusion.load", 1, _copy, Role.LOAD),
    named_op(
        "hfusion.store",
        1,
        _store,
        Role.STORE,
        atomic_kind=attributes.enum("hfusion.atomic_kind", ("none", "xchg", *ATOMICS), "none"),
    ),
)
