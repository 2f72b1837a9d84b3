"""The tile operations that compute element by element. Each is a formula over the arrays that it reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, BOOL, F16, I8, I16, I32, U8, U16, U32
from npujax.ops.sizes import ceil_div
from npujax.pypto import scalars
from npujax.pypto.objects import ONE, ZERO
from npujax.pypto.operation import (
    ALL,
    FLOATS,
    FROM_16_BITS,
    INTEGERS,
    NARROW,
    TO_32_BITS,
    DTypes,
    Operation,
    bounded,
    common_bound,
)
from npujax.pypto.terms import Term, values

PRODUCTS = (*FROM_16_BITS, *FLOATS, BF16)
_16_AND_32_BITS = (I16, U16, I32, U32, *FLOATS, BF16)


class Line(NamedTuple):
    """An operand with one row or one column, which is broadcast along that axis."""

    region: ir.Region
    flat_axis: int


Operand = ir.Region | Line | ir.Value
Formula = Callable[..., Sequence[ir.Value]]  # from an array for each operand to one for each result


def elementwise(
    call: Operation,
    results: Sequence[ir.Region],
    operands: Sequence[Operand],
    formula: Formula,
    *,
    in_place: bool = True,
    scratch: ir.Region | None = None,
) -> None:
    """Emit an instruction that applies a formula over the valid shape of its last result."""
    out = results[-1]
    tiles = [*results, *(operand for operand in operands if isinstance(operand, ir.Region))]
    shape = common_bound(*tiles)
    call.require_one_layout(*tiles)

    def fitted(region: ir.Region, flat_axis: int | None = None) -> ir.Region:
        sizes = [ONE if axis == flat_axis else size for axis, size in enumerate(out.valid)]
        part = region if region is out else call.valid_part(region, *sizes)
        return bounded(part, [1 if axis == flat_axis else size for axis, size in enumerate(shape)])

    def fitted_operand(operand: Operand) -> ir.Region | ir.Value:
        if isinstance(operand, Line):
            return fitted(operand.region, operand.flat_axis)
        return fitted(operand) if isinstance(operand, ir.Region) else operand

    inputs = [fitted_operand(operand) for operand in operands]
    outputs = [fitted(result) for result in results]
    with call.instruction(in_place=in_place):
        arrays = [call.read(operand) for operand in inputs]
        with call.build.where(call.build.inside(outputs[-1])):
            computed = formula(*arrays)
        for region, array in zip(outputs, computed, strict=True):
            call.write(region, array)
        if scratch:
            call.use_as_scratch(scratch)


def _applying(call: Operation, op: str) -> Formula:
    """Return the formula that is one row of the op tables."""
    build = call.build

    def formula(*arrays: ir.Value) -> list[ir.Value]:
        if op == "div" and not arrays[0].dtype.is_float:
            divisor = arrays[1]
            row, column = (build.iota(I32, arrays[0].shape, axis) for axis in (0, 1))
            message = "the divisor is {2} at [{0}, {1}]"
            is_safe = build.test("ne", divisor, 0)
            build.require([is_safe], "divide-by-zero", message, (row, column, divisor), index_rank=2)
        return [build.apply(op, *arrays)]

    return formula


def _unary(op: str, dtypes: DTypes, call: Operation, out: Any, src: Any) -> None:
    target = call.tile(out, *dtypes)
    elementwise(call, [target], [call.like(src, target)], _applying(call, op))


def binary(op: str, dtypes: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    target = call.tile(out, *dtypes)
    operands = [call.like(lhs, target), call.like_or_scalar(rhs, target)]
    elementwise(call, [target], operands, _applying(call, op))


def _with_scalar(op: str, dtypes: DTypes, call: Operation, out: Any, src: Any, scalar: Any) -> None:
    binary(op, dtypes, call, out, src, scalars.scalar(call.build, scalar, "the last operand"))


def _multiply_add(call: Operation, a: ir.Value, b: ir.Value, addend: ir.Value) -> ir.Value:
    if addend.dtype.is_float:
        return call.build.apply("fma", a, b, addend)
    return call.build.apply("add", call.build.apply("mul", a, b), addend)


def _mul_add_dst(call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    target = call.tile(out, *PRODUCTS)
    operands = [target, call.like(lhs, target), call.like(rhs, target)]
    elementwise(call, [target], operands, lambda old, a, b: [_multiply_add(call, a, b, old)])


def _fused_mul_add(then_relu: bool, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    def formula(old: ir.Value, factor: ir.Value, addend: ir.Value) -> list[ir.Value]:
        total = _multiply_add(call, old, factor, addend)
        return [call.build.apply("relu", total) if then_relu else total]

    target = call.tile(out, *_16_AND_32_BITS)
    elementwise(call, [target], [target, call.like(lhs, target), call.like(rhs, target)], formula)


def _axpy(call: Operation, out: Any, src: Any, alpha: Any) -> None:
    def formula(old: ir.Value, *factors: ir.Value) -> list[ir.Value]:
        widened = [call.build.cast(factor, old.dtype) for factor in factors]
        return [call.build.apply("fma", *widened, old)]

    target = call.tile(out, *FLOATS)
    source = call.like(src, target, *dict.fromkeys((F16, target.view.dtype)))
    elementwise(call, [target], [target, source, call.scalar(alpha, source.view.dtype)], formula)


def _addc(call: Operation, out: Any, a: Any, b: Any, c: Any) -> None:
    add = partial(call.build.apply, "add")
    target = call.tile(out, *_16_AND_32_BITS)
    operands = [call.like(given, target) for given in (a, b, c)]
    elementwise(call, [target], operands, lambda x, y, z: [add(add(x, y), z)])


def _xor(call: Operation, out: Any, lhs: Any, rhs: Any, tmp: Any) -> None:
    target = call.tile(out, *NARROW)
    operands = [call.like(lhs, target), call.like(rhs, target)]
    scratch = call.physical_part(call.like(tmp, target), *target.valid)
    elementwise(call, [target], operands, _applying(call, "xor"), scratch=scratch)


def _then_relu(op: str, dtypes: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    """The chip leaves the result of `op` in `lhs`."""

    def formula(a: ir.Value, b: ir.Value) -> list[ir.Value]:
        result = call.build.apply(op, a, b)
        return [result, call.build.apply("relu", result)]

    target = call.tile(out, *dtypes)
    first = call.like(lhs, target)
    elementwise(call, [first, target], [first, call.like(rhs, target)], formula)


def _expand(op: str, call: Operation, out: Any, src: Any, vector: Any, *, dim: Any = ZERO) -> None:
    target = call.tile(out, *TO_32_BITS)
    flat_axis = 1 - call.choice(dim, "dim", (0, 1))
    line = call.tile(vector, target.view.dtype)
    call.require_line(line, target, flat_axis)
    elementwise(call, [target], [call.like(src, target), Line(line, flat_axis)], _applying(call, op))


def _expands(call: Operation, out: Any, scalar: Any) -> None:
    target = call.tile(out, *ALL)
    value = call.scalar(scalar, target.view.dtype)
    with call.instruction():
        call.write(target, value, is_padding=True)


def _fill_index(call: Operation, out: Any, start: Any) -> None:
    build = call.build
    target = call.tile(out, I32)
    rows = target.valid[0]
    message = "pl.fill_index fills one row, but {} are valid"
    build.require(values(Term(build, rows) <= 1), "out-of-bounds", message, (rows,))
    first = call.scalar(scalars.integer(build, start, "start"), I32)
    with call.instruction():
        call.write(target, build.apply("add", first, build.iota(I32, target.view.shape, axis=1)))


def _partial(op: str, dtypes: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    """Where only one operand is valid, the result is that operand."""
    build = call.build
    target = call.tile(out, *dtypes)
    sources = [call.tile(given, target.view.dtype) for given in (lhs, rhs)]
    call.require_one_layout(target, *sources)
    rows, columns = target.valid
    covers = [(Term(build, x.valid[0]) >= rows) & (Term(build, x.valid[1]) >= columns) for x in sources]
    message = f"one operand of pl.{call.name} must be valid in all the [{{}}, {{}}] of {target.name}"
    build.require(values(covers[0] | covers[1]), "out-of-bounds", message, target.valid)
    parts = [bounded(call.clipped(source, rows, columns), target.view.shape) for source in sources]
    with call.instruction(in_place=True):
        left, right = map(call.read, parts)
        has_left, has_right = map(build.inside, parts)
        has_both = build.apply("and", has_left, has_right)
        with build.where(has_both):
            combined = build.apply(op, left, right)
        call.write(target, build.select(has_both, combined, build.select(has_left, left, right)))


def _mask_bytes(call: Operation, mask: Any, model: ir.Region) -> ir.Region:
    """Return the bytes of a mask tile that hold a bit for each valid element of `model`."""
    build = call.build
    region = call.tile(mask, *INTEGERS)
    view = region.view
    if region.inner_axis != 1:
        raise build.refuse("type", f"the mask {region.name} must be an ND tile")
    width = view.dtype.itemsize
    shape = (view.shape[0], view.shape[1] * width)
    offset = Term(build, view.offset) * width
    as_bytes = ir.View(view.allocation, U8, shape, (view.strides[0] * width, 1), offset.value)
    valid = (region.valid[0], (Term(build, region.valid[1]) * width).value)
    region = ir.Region(as_bytes, valid, region.name, shape if region.whole else None)
    used = call.physical_part(region, model.valid[0], (Term(build, model.valid[1]) + 7) // 8)
    return bounded(used, (model.view.shape[0], ceil_div(model.view.shape[1], 8)))


def _matching(call: Operation, given: Any, model: ir.Region) -> ir.Region | ir.Value:
    """Return a scalar, or the part of a tile that pairs with the model's valid elements."""
    operand = call.like_or_scalar(given, model)
    if isinstance(operand, ir.Region):
        return bounded(call.valid_part(operand, *model.valid), model.view.shape)
    return operand


def _compare(op: str, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    build = call.build
    first = call.tile(lhs, *ALL)
    target = _mask_bytes(call, out, first)
    second = _matching(call, rhs, first)
    with call.instruction():
        left, right = map(call.read, (first, second))
        is_valid = build.inside(first)
        with build.where(is_valid):
            holds = build.test(op, left, right)
        call.write_call(target, "pack_bits", build.apply("and", holds, is_valid))


def _select(call: Operation, out: Any, mask: Any, lhs: Any, rhs: Any, tmp: Any) -> None:
    target = call.tile(out, *ALL)
    call.tile(tmp)
    operands = [_mask_bytes(call, mask, target), _matching(call, lhs, target), _matching(call, rhs, target)]
    shape = target.view.shape
    with call.instruction(in_place=True):
        packed, chosen, otherwise = map(call.read, operands)
        bits = call.build.call("unpack_bits", [packed], ir.Var(BOOL, shape), width=shape[1])
        call.write(target, call.build.select(bits, chosen, otherwise))


_BINARY = {"add": ALL, "sub": ALL, "mul": PRODUCTS, "div": (*FROM_16_BITS, *FLOATS)}
_EXPANSIONS = {"sub": "sub", "mul": "mul", "div": "div", "max": "maximum", "min": "minimum"}

OPERATIONS: dict[str, Callable[..., None]] = {
    **{op: partial(binary, op, dtypes) for op, dtypes in _BINARY.items()},
    **{f"{op}s": partial(_with_scalar, op, _BINARY[op]) for op in ("add", "sub", "mul")},
    "and_": partial(binary, "and", NARROW),
    "xor": _xor,
    **{op: partial(binary, op, INTEGERS) for op in ("shl", "shr")},
    **{op: partial(_unary, op, FLOATS) for op in ("exp", "log", "sqrt", "rsqrt")},
    "recip": partial(_unary, "reciprocal", FLOATS),
    "abs": partial(_unary, "abs", (*FLOATS, I8, I16, I32)),
    "neg": partial(_unary, "neg", PRODUCTS),
    "relu": partial(_unary, "relu", (*FLOATS, I32)),
    **{f"expand_{name}": partial(_expand, op) for name, op in _EXPANSIONS.items()},
    **{f"row_expand_{op}": partial(_expand, op) for op in ("sub", "mul", "div")},
    **{f"col_expand_{op}": partial(_expand, op, dim=ONE) for op in ("sub", "mul")},
    "expands": _expands,
    **{op: partial(_compare, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    "select": _select,
    "axpy": _axpy,
    "addc": _addc,
    "mul_add_dst": _mul_add_dst,
    "fused_mul_add": partial(_fused_mul_add, False),
    "fused_mul_add_relu": partial(_fused_mul_add, True),
    "add_relu": partial(_then_relu, "add", (*FLOATS, I32)),
    "sub_relu": partial(_then_relu, "sub", FLOATS),
    "partadd": partial(_partial, "add", ALL),
    "partmul": partial(_partial, "mul", TO_32_BITS),
    "partmax": partial(_partial, "maximum", ALL),
    "partmin": partial(_partial, "minimum", ALL),
    "fill_index": _fill_index,
}
