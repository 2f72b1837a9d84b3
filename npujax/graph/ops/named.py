"""Defines the elementwise ops that have a name of their own, such as `linalg.add` and `hfusion.hypot`.

They are apart from those of `elementwise` because the compiler fuses none of them.
"""

import functools
import math
from collections.abc import Callable

from npujax.diagnostics import error
from npujax.graph import formula
from npujax.graph.dims import Shape
from npujax.graph.formula import Apply, Cast, Constant, Expr, Function, Select, on_floats
from npujax.graph.ir import Node
from npujax.graph.mlir import forms
from npujax.graph.mlir.templates import Template
from npujax.graph.ops import checks, elementwise
from npujax.graph.ops.elementwise import LINALG_BINARY, LINALG_CAST, LINALG_UNARY, named_op
from npujax.graph.ops.row import Inference, Op, Role
from npujax.graph.ops.slices import LISTED
from npujax.ops.dtypes import BOOL, F64

_BINARY = {name: LINALG_BINARY[name] for name in ("add", "sub", "mul", "div", "div_unsigned", "powf")}
_BINARY |= {"max": LINALG_BINARY["max_signed"], "min": LINALG_BINARY["min_signed"]}

# Whether each reads its operands as unsigned. The results are the low and the high half of the product.
WIDE_PRODUCTS = {
    "hfusion.mulext": False,
    "hfusion.mulextui": True,
    "arith.mulsi_extended": False,
    "arith.mului_extended": True,
}


def _linalg(name: str, inputs: int, function: Function) -> Op:
    def meaning(node: Node) -> Expr:
        chosen = elementwise.ON_BOOLEANS.get(name) if node.result.type.dtype == BOOL else None
        return (chosen or function)(node, node.op, formula.operands_of(node)[:inputs])

    return named_op(f"linalg.{name}", inputs, meaning)


def _test(name: str) -> Callable[[Node], Expr]:
    def meaning(node: Node) -> Expr:
        truth = on_floats(name, gives_bool=True)(node, node.op, formula.operands_of(node))
        checks.integers(node, node.results)
        return formula.convert(truth, node.result.type.dtype, unsigned=True)

    return meaning


def _hypot(node: Node) -> Expr:
    checks.count(node, 2, 3)
    _check_floats(node)
    dtype = node.result.type.dtype
    sides = formula.operands_of(node)
    squares: list[Expr] = [Apply("square", F64, (Cast(F64, (x,)),)) for x in sides]
    total = functools.reduce(lambda a, b: Apply("add", F64, (a, b)), squares)
    length: Expr = Cast(dtype, (Apply("sqrt", F64, (total,)),))
    for x in sides:  # as in C, an infinite side wins over NaN
        length = Select(dtype, (Apply("isinf", BOOL, (x,)), Constant(math.inf, dtype), length))
    return length


def _next_after(node: Node) -> Expr:
    return on_floats("nextafter")(node, node.op, formula.operands_of(node))


def _check_floats(node: Node) -> None:
    checks.alike(node, *node.inputs, node.result)
    if not node.result.type.dtype.is_float:
        raise error("type", f"{node.op} takes floats, not {node.result.type.dtype}", node.at)


def _check_wide_product(node: Node) -> None:
    values = (*node.inputs, *node.results)
    checks.integers(node, values)
    checks.one_element_type(node, values)
    checks.one_rank(node, values)


def _of_inputs(node: Node, known: Inference) -> list[Shape]:
    return [checks.same_sizes(node, known, node.inputs)] * len(node.results)


def _hfusion(name: str, inputs: int | None, meaning: Callable[[Node], Expr], form: forms.Form = LISTED) -> Op:
    return Op(
        f"hfusion.{name}", Role.ELEMENTWISE, form, inputs, indexing=elementwise.pointwise, formula=meaning
    )


OPS = (
    *(_linalg(name, 1, function) for name, function in LINALG_UNARY.items()),
    *(_linalg(name, 2, function) for name, function in _BINARY.items()),
    named_op("linalg.select", 3, elementwise.select),
    named_op("linalg.copy", 1, lambda node: elementwise.converted_inputs(node)[0], cast=LINALG_CAST),
    *(_hfusion(name, 1, _test(name)) for name in ("isinf", "isnan", "isfinite")),
    _hfusion("signbit", 1, _test("signbit"), forms.generic),  # it has no syntax of its own
    _hfusion("hypot", None, _hypot),
    _hfusion("nextafter", 2, _next_after),
    *(
        Op(f"hfusion.{name}", Role.OTHER, LISTED, 1, check=_check_floats, shapes=_of_inputs)
        for name in ("erfinv", "cyl_bessel_i0")
    ),
    *(
        Op(
            name,
            Role.OTHER,
            Template("% , % {} : type0", lambda types: types[:1] * 2),
            2,
            2,
            check=_check_wide_product,
            shapes=_of_inputs,
        )
        for name in WIDE_PRODUCTS
    ),
)
