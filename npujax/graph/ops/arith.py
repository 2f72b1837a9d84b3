"""Defines the ops of MLIR's `arith` and `math` dialects, which work on scalars and on tensors."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from npujax.diagnostics import error
from npujax.graph import dims, formula
from npujax.graph.dims import Dim
from npujax.graph.formula import Cast, Constant, Expr, Function, on_floats, on_integers
from npujax.graph.ir import Node
from npujax.graph.mlir import forms
from npujax.graph.mlir.constants import constant_bytes
from npujax.graph.mlir.cursor import Literal
from npujax.graph.ops import attributes
from npujax.graph.ops.elementwise import bitcast, pointwise, select
from npujax.graph.ops.row import Inference, Op, Role
from npujax.ops.dtypes import BOOL, DType
from npujax.ops.modes import Rounding

_LIBRARY = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh"

UNARY = {
    **{
        f"math.{name}": on_floats(name)
        for name in f"{_LIBRARY} acosh atanh erf floor ceil trunc round".split()
    },
    "arith.negf": on_floats("neg"),
    "math.absf": on_floats("abs"),
    "math.absi": on_integers("abs"),
    "math.roundeven": on_floats("rint"),
}
BINARY = {
    **{f"arith.{name}f": on_floats(name) for name in ("add", "sub", "mul", "div", "rem")},
    **{f"arith.{name}f": on_floats(name) for name in ("maximum", "minimum", "maxnum", "minnum")},
    **{f"arith.{name}i": on_integers(name) for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{f"arith.{name}si": on_integers(name) for name in ("div", "rem", "shr", "ceildiv", "floordiv")},
    **{f"arith.{name}ui": on_integers(name, unsigned=True) for name in ("div", "rem", "shr", "ceildiv")},
    "arith.maxsi": on_integers("maximum"),
    "arith.minsi": on_integers("minimum"),
    "arith.maxui": on_integers("maximum", unsigned=True),
    "arith.minui": on_integers("minimum", unsigned=True),
    "math.atan2": on_floats("atan2"),
    "math.copysign": on_floats("copysign"),
    "math.powf": on_floats("pow"),
    "math.ipowi": on_integers("powi"),
}
_COMBINING = ("add", "mul", "maximum", "minimum", "maxnum", "minnum", "and", "or", "xor")
COMBINERS: dict[str, Function] = {
    name: function for name, function in BINARY.items() if function.name in _COMBINING
}
# The ops that shape inference can evaluate on symbolic sizes.
_AS_SIZES: dict[str, Callable[..., Dim]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": dims.truncating_div,
    "arith.remsi": lambda a, b: a - b * dims.truncating_div(a, b),
    "arith.remui": lambda a, b: a - b * dims.floor_div(a, b),
    **dict.fromkeys(("arith.divui", "arith.floordivsi"), dims.floor_div),
    **dict.fromkeys(("arith.ceildivsi", "arith.ceildivui"), dims.ceil_div),
    **dict.fromkeys(("arith.maxsi", "arith.maxui"), dims.maximum),
    **dict.fromkeys(("arith.minsi", "arith.minui"), dims.minimum),
    **{f"arith.{name}": operator.pos for name in ("index_cast", "index_castui", "extsi", "extui", "trunci")},
}

# In MLIR's order, because the generic form gives a predicate by its number.
_INTEGER_PREDICATES = {
    name: on_integers(name[-2:], unsigned=name.startswith("u"), gives_bool=True)
    for name in ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
}
_FLOAT_PREDICATES = {
    "false": None,
    **{f"o{name}": on_floats(name, gives_bool=True) for name in ("eq", "gt", "ge", "lt", "le")},
    **{name: on_floats(name, gives_bool=True) for name in ("one", "ord", "ueq", "ugt", "uge", "ult", "ule")},
    "une": on_floats("ne", gives_bool=True),
    "uno": on_floats("uno", gives_bool=True),
    "true": None,
}
_ROUNDINGS = {
    "to_nearest_even": Rounding.RINT,
    "downward": Rounding.FLOOR,
    "upward": Rounding.CEIL,
    "toward_zero": Rounding.TRUNC,
    "to_nearest_away": Rounding.ROUND,
}


def _wrapped(size: Dim, dtype: DType, *, unsigned: bool) -> Dim:
    """Wrap a size into an integer type. No size comes near the range of 64 bits."""
    if dtype.bits == 64:
        return size
    span = 1 << dtype.bits
    return size - span * dims.floor_div(size + (0 if unsigned else span // 2), span)


def _row(name: str, form: forms.Form, inputs: int, meaning: Callable[[Node], Expr], **attrs: Any) -> Op:
    def as_size(node: Node, known: Inference) -> Dim:
        sizes = (_wrapped(known.integer(v, node), v.type.dtype, unsigned="ui" in name) for v in node.inputs)
        return _wrapped(_AS_SIZES[name](*sizes), node.result.type.dtype, unsigned=False)

    integer = as_size if name in _AS_SIZES else None
    return Op(
        name,
        Role.ELEMENTWISE,
        form,
        inputs,
        attrs=attrs,
        indexing=pointwise,
        formula=meaning,
        integer=integer,
    )


def _function(name: str, inputs: int, function: Function) -> Op:
    return _row(name, forms.same_type, inputs, lambda node: function(node, name, formula.operands_of(node)))


def _comparison(name: str, predicates: dict[str, Any]) -> Op:
    def meaning(node: Node) -> Expr:
        predicate = node.attrs["predicate"]
        function = predicates[predicate]
        return (
            function(node, name, formula.operands_of(node))
            if function
            else Constant(predicate == "true", BOOL)
        )

    return _row(name, forms.comparison, 2, meaning, predicate=attributes.keyword(predicates))


def _conversion(name: str, from_float: bool, to_float: bool, **attrs: Any) -> Op:
    def meaning(node: Node) -> Expr:
        (x,) = formula.operands_of(node)
        target = node.result.type.dtype
        fails_to_widen = ".ext" in name and target.bits <= x.dtype.bits
        fails_to_narrow = ".trunc" in name and target.bits >= x.dtype.bits
        is_backwards = fails_to_widen or fails_to_narrow
        if is_backwards or (x.dtype.is_float, target.is_float) != (from_float, to_float):
            raise error("type", f"{name} does not convert {x.dtype} to {target}", node.at)
        if "roundingmode" in attrs:
            return Cast(target, (x,), _ROUNDINGS[node.attrs["roundingmode"]])
        return formula.convert(x, target, unsigned="ui" in name)

    return _row(name, forms.conversion, 1, meaning, **attrs)


def _complete_constant(node: Node, draft: forms.Draft) -> Node:
    value = node.attrs["value"]
    declared = node.result.type
    written = value if isinstance(value, Literal) else Literal(str(value).lower(), declared)
    if written.type != declared:
        raise error("type", f"the value is {written.type}, but the result is {declared}", node.at)
    return node.replace(attrs={"value": constant_bytes(written.text, declared, node.at)})


def constant_elements(node: Node) -> np.ndarray[Any, Any]:
    """Return a constant's elements in its shape, or with rank 0 if one stands for all."""
    declared = node.result.type
    elements = np.frombuffer(node.attrs["value"], declared.dtype.numpy)
    return elements.reshape(() if elements.size == 1 else [size or 0 for size in declared.shape])


OPS = (
    *(_function(name, 1, function) for name, function in UNARY.items()),
    *(_function(name, 2, function) for name, function in BINARY.items()),
    _function("math.fma", 3, on_floats("fma")),
    _comparison("arith.cmpi", _INTEGER_PREDICATES),
    _comparison("arith.cmpf", _FLOAT_PREDICATES),
    _row("arith.select", forms.selection, 3, select),
    _row(
        "arith.bitcast",
        forms.conversion,
        1,
        lambda node: bitcast(node, formula.operands_of(node)[0], node.result.type.dtype),
    ),
    _conversion("arith.extf", True, True),
    _conversion("arith.truncf", True, True, roundingmode=attributes.keyword(_ROUNDINGS, "to_nearest_even")),
    *(_conversion(f"arith.{name}", True, False) for name in ("fptosi", "fptoui")),
    *(_conversion(f"arith.{name}", False, True) for name in ("sitofp", "uitofp")),
    *(_conversion(f"arith.{name}", False, False) for name in ("extsi", "extui", "trunci")),
    *(_conversion(f"arith.{name}", False, False) for name in ("index_cast", "index_castui")),
    Op(
        "arith.constant",
        Role.CONSTANT,
        forms.constant,
        0,
        attrs={"value": attributes.literal()},
        complete=_complete_constant,
        shapes=lambda node, known: [node.result.type.shape],
        integer=lambda node, known: int(constant_elements(node)),
    ),
)
