"""The tile operations that compute: element by element, along an axis, or from one type to another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import BF16, F8E4M3FN, F8E5M2, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64, DType
from npujax.ops.modes import Overflow, Rounding
from npujax.pypto import scalars
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, ZERO, member, stored_type
from npujax.pypto.operation import (
    ALL,
    FLOATS,
    FROM_16_BITS,
    INTEGERS,
    NARROW,
    TO_32_BITS,
    Operation,
    bounded,
    common_bound,
)
from npujax.pypto.terms import Term, values
from npujax.pypto.types import QuantMode, RoundMode

DTypes = tuple[DType, ...]

_PRODUCTS = (*FROM_16_BITS, *FLOATS, BF16)
_16_AND_32_BITS = (I16, U16, I32, U32, *FLOATS, BF16)
_BY_ZERO = ("divide-by-zero", "the divisor is {} at [{}, {}]")
_CASTS = {
    F32: (F32, F16, BF16, I16, I32, I64, F8E4M3FN, F8E5M2),
    F16: (F32, I8, U8, I16, I32),
    BF16: (F32, F16, I32),
    U8: (F16, U16),
    I8: (F16, I16, I32),
    I16: (F16, F32, I32, U32, U8),
    I32: (F32, I64, I16, U16, U8),
    U32: (U8, U16, I16),
    I64: (F32, I32),
    F8E4M3FN: (F32,),
    F8E5M2: (F32,),
}
_WRAPPING_CASTS = {(F16, I8), (F16, U8), (F16, I16), (F32, I16), (I32, I16), (I64, I32)}


def _step(op: str, *operands: ir.Formula) -> ir.Step:
    return ir.Step(op, operands)


def _map(
    call: Operation,
    results: dict[ir.Region, ir.Formula],
    *operands: ir.Region | ir.Value,
    lines: dict[int, int] | None = None,
    **options: Any,
) -> None:
    """Apply formulas over the last result's valid shape. `lines` maps an operand to its axis of size 1."""
    lines, out = lines or {}, list(results)[-1]
    full = [x for number, x in enumerate(operands) if number not in lines and isinstance(x, ir.Region)]
    shape = common_bound(*results, *full)
    call.require_one_layout(*results, *full)

    def fitted(region: ir.Region, flat_axis: int | None = None) -> ir.Region:
        sizes = [ONE if axis == flat_axis else size for axis, size in enumerate(out.valid)]
        narrowed = region if region is out else call.covering(region, *sizes)
        return bounded(narrowed, [1 if axis == flat_axis else size for axis, size in enumerate(shape)])

    inputs = [fitted(x, lines.get(n)) if isinstance(x, ir.Region) else x for n, x in enumerate(operands)]
    divides = any(f == _step("div", 0, 1) for f in results.values()) and not out.view.dtype.is_float
    options = {"in_place": True, "fault": _BY_ZERO if divides else None} | options
    call.emit("map", [fitted(result) for result in results], inputs, *results.values(), **options)


def _tile_or_scalar(call: Operation, given: Any, model: ir.Region) -> ir.Region | ir.Value:
    return call.scalar(given, model.view.dtype) if isinstance(given, ir.Value) else call.like(given, model)


def _unary(op: str, dtypes: DTypes, call: Operation, out: Any, src: Any) -> None:
    target = call.tile(out, *dtypes)
    _map(call, {target: _step(op, 0)}, call.like(src, target))


def _binary(op: str, dtypes: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    target = call.tile(out, *dtypes)
    _map(call, {target: _step(op, 0, 1)}, call.like(lhs, target), _tile_or_scalar(call, rhs, target))


def _with_scalar(op: str, dtypes: DTypes, call: Operation, out: Any, src: Any, scalar: Any) -> None:
    _binary(op, dtypes, call, out, src, scalars.scalar(call.build, scalar, "the last operand"))


def _multiply_add(
    terms: tuple[int, int, int],
    then: str | None,
    dtypes: DTypes,
    call: Operation,
    out: Any,
    lhs: Any,
    rhs: Any,
) -> None:
    """`terms` numbers the two factors and the addend. Operand 0 is what `out` holds."""
    target = call.tile(out, *dtypes)
    if target.view.dtype.is_float:
        formula = _step("fma", *terms)
    else:
        formula = _step("add", _step("mul", *terms[:2]), terms[2])
    if then:
        formula = _step(then, formula)
    _map(call, {target: formula}, target, call.like(lhs, target), call.like(rhs, target))


def _axpy(call: Operation, out: Any, src: Any, alpha: Any) -> None:
    target = call.tile(out, *FLOATS)
    dtype = target.view.dtype
    source = call.like(src, target, *dict.fromkeys((F16, dtype)))
    factors = (ir.Convert(number, dtype, Rounding.RINT) for number in (1, 2))
    formula = _step("fma", *factors, 0)
    _map(call, {target: formula}, target, source, call.scalar(alpha, source.view.dtype))


def _addc(call: Operation, out: Any, a: Any, b: Any, c: Any) -> None:
    target = call.tile(out, *_16_AND_32_BITS)
    _map(call, {target: _step("add", _step("add", 0, 1), 2)}, *(call.like(x, target) for x in (a, b, c)))


def _xor(call: Operation, out: Any, lhs: Any, rhs: Any, tmp: Any) -> None:
    target = call.tile(out, *NARROW)
    first, second, spare = (call.like(x, target) for x in (lhs, rhs, tmp))
    _map(call, {target: _step("xor", 0, 1)}, first, second, scratch=[call.holding(spare, *target.valid)])


def _expands(call: Operation, out: Any, scalar: Any) -> None:
    target = call.tile(out, *ALL)
    call.emit("copy", [target], [call.scalar(scalar, target.view.dtype)])


def _then_relu(op: str, dtypes: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    target, step = call.tile(out, *dtypes), _step(op, 0, 1)
    first = call.like(lhs, target)
    _map(call, {first: step, target: _step("relu", step)}, first, call.like(rhs, target))


def _rounding(build: Builder, mode: Any, source: DType, target: DType) -> Rounding:
    name = member(build, mode, RoundMode, "mode").name.removeprefix("CAST_")
    if name == "NONE" or (name == "ODD" and (source, target) != (F32, F16)):
        name = "TRUNC" if source.is_float and not target.is_float else "RINT"
    return Rounding[name]


def _converted(call: Operation, formula: ir.Formula, source: DType, target: DType, mode: Any) -> ir.Formula:
    if target not in _CASTS.get(source, ()):
        hint = f"from {source} it gives {', '.join(map(str, _CASTS.get(source, ['nothing'])))}"
        raise call.build.refuse("type", f"pl.{call.name} does not convert {source} to {target}", help=hint)
    rounding = _rounding(call.build, mode, source, target)
    if source == target:
        return _step(rounding.value, formula)
    if target in (F8E4M3FN, F8E5M2):
        rounding = Rounding.RINT
    return ir.Convert(formula, target, rounding, _overflow(source, target))


def _overflow(source: DType, target: DType) -> Overflow:
    """Each pair of types sets the chip's saturation flag for itself. It has no effect on f32."""
    if (source, target) in _WRAPPING_CASTS:
        return Overflow.WRAP
    if source.is_float and target.is_float and target != F32:
        return Overflow.FINITE
    return Overflow.SATURATE


def _cast(call: Operation, out: Any, src: Any, *, mode: Any = RoundMode.CAST_ROUND) -> None:
    target, source = call.tile(out, packed=True), call.tile(src, packed=True)
    if out.is_packed or src.is_packed:
        _cast_fp4(call, target, source, out.is_packed, mode)
        return
    pair = (source.view.dtype, target.view.dtype)
    _map(call, {target: _converted(call, 0, *pair, mode)}, source, in_place=pair == (F32, F16))


def _cast_fp4(call: Operation, target: ir.Region, source: ir.Region, packs: bool, mode: Any) -> None:
    if (source if packs else target).view.dtype != BF16:
        raise call.build.refuse("type", "pl.cast converts FP4 only to and from bf16")
    source = call.covering(source, *target.valid)
    pairs, wide = (target, source) if packs else (source, target)
    rows, count = (
        min(pairs.view.shape[0], wide.view.shape[0]),
        min(pairs.view.shape[1], -(-wide.view.shape[1] // 2)),
    )
    in_bytes = (pairs.valid[0], ((Term(call.build, pairs.valid[1]) + 1) // 2).value)
    pairs = bounded(dataclasses.replace(pairs, valid=in_bytes), (rows, count))
    wide = bounded(wide, (rows, 2 * count))
    if packs:
        call.emit("to_fp4", [pairs], [wide], _rounding(call.build, mode, BF16, BF16))
    else:
        call.emit("from_fp4", [wide], [pairs])


def _then_cast(
    formula: ir.Formula,
    dtypes: DTypes,
    call: Operation,
    out: Any,
    lhs: Any,
    rhs: Any,
    *,
    target_type: Any,
    mode: Any = RoundMode.CAST_ROUND,
) -> None:
    target, first = call.tile(out, stored_type(call.build, target_type)), call.tile(lhs, *dtypes)
    converted = _converted(call, formula, first.view.dtype, target.view.dtype, mode)
    _map(call, {first: formula, target: converted}, first, call.like(rhs, first))


def _expand(op: str, call: Operation, out: Any, src: Any, vector: Any, *, dim: Any = ZERO) -> None:
    target, flat_axis = call.tile(out, *TO_32_BITS), 1 - call.choice(dim, "dim", (0, 1))
    line = _line(call, call.tile(vector, target.view.dtype), target, flat_axis)
    _map(call, {target: _step(op, 0, 1)}, call.like(src, target), line, lines={1: flat_axis})


def _line(call: Operation, line: ir.Region, tile: ir.Region, flat_axis: int) -> ir.Region:
    """Refuse a row where a column is meant: `dim` is the reverse of NumPy's axis, and easily mistaken."""
    if line.whole and line.whole[1 - flat_axis] == 1 < min(
        line.whole[flat_axis], tile.view.shape[1 - flat_axis]
    ):
        wanted = ("[1, columns]", "[rows, 1]")[flat_axis]
        hint = "dim=0 has one value for each row, and dim=1 one for each column"
        message = f"pl.{call.name} needs {line.name} as {wanted}, not {list(line.whole)}"
        raise call.build.refuse("shape", message, help=hint)
    return line


def _quant(
    call: Operation, out: Any, src: Any, scale: Any, *, mode: Any = QuantMode.SYM, offset: Any = None
) -> None:
    shifts = member(call.build, mode, QuantMode, "mode") is QuantMode.ASYM
    if shifts != (offset is not None):
        raise call.build.refuse("type", "pl.quant takes an offset with QuantMode.ASYM, and only then")
    target = call.tile(out, U8 if shifts else I8)
    scaled = _step("mul", 0, 1)
    whole = _step("rint", _step("add", scaled, 2) if shifts else scaled)
    columns = [_line(call, call.tile(x, F32), target, 1) for x in (scale, offset)[: 1 + shifts]]
    formula = ir.Convert(whole, target.view.dtype, Rounding.RINT)
    _map(call, {target: formula}, call.tile(src, F32), *columns, lines={1: 1, 2: 1}, in_place=False)


def _dequant(call: Operation, out: Any, src: Any, scale: Any, offset: Any) -> None:
    target = call.tile(out, F32)
    columns = [_line(call, call.tile(x, F32), target, 1) for x in (scale, offset)]
    formula = _step("mul", _step("sub", ir.Convert(0, F32, Rounding.RINT), 2), 1)
    _map(call, {target: formula}, call.tile(src, I8, I16), *columns, lines={1: 1, 2: 1}, in_place=False)


def _partial(op: str, dtypes: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    build, target = call.build, call.tile(out, *dtypes)
    sources = [call.tile(x, target.view.dtype) for x in (lhs, rhs)]
    call.require_one_layout(target, *sources)
    covers = [
        (Term(build, x.valid[0]) >= target.valid[0]) & (Term(build, x.valid[1]) >= target.valid[1])
        for x in sources
    ]
    message = f"one operand of pl.{call.name} must be valid in all the [{{}}, {{}}] of {target.name}"
    build.require(values(covers[0] | covers[1]), "out-of-bounds", message, target.valid)
    clipped = [bounded(_clipped(call, source, *target.valid), target.view.shape) for source in sources]
    call.emit("partial", [target], clipped, op, in_place=True)


def _clipped(call: Operation, region: ir.Region, rows: ir.Value, columns: ir.Value) -> ir.Region:
    first, second = (
        Term(call.build, a).at_most(b) for a, b in zip(region.valid, (rows, columns), strict=True)
    )
    return dataclasses.replace(region, valid=(first.value, second.value))


def _reduce(
    op: str, by_dim: tuple[DTypes, DTypes], call: Operation, out: Any, src: Any, tmp: Any, *, dim: Any = ZERO
) -> None:
    axis = 1 - call.choice(dim, "dim", (0, 1))
    source, finds = call.tile(src, *by_dim[1 - axis]), op.startswith("arg")
    if source.inner_axis == 0:
        hint = "pl.reinterpret reads a DN tile as the ND tile of its transpose; reduce that on the other dim"
        raise call.build.refuse(
            "shape", f"pl.{call.name} reduces ND tiles, but {source.name} is DN", help=hint
        )
    target = _line(call, call.tile(out, *((I32, U32) if finds else (source.view.dtype,))), source, axis)
    call.tile(tmp)
    sizes = [ONE if number == axis else size for number, size in enumerate(source.valid)]
    call.holding(target, *sizes)
    target = _clipped(call, target, *sizes)
    shape = list(common_bound(source, target))
    shape[axis] = source.view.shape[axis]
    line = bounded(target, [1 if number == axis else size for number, size in enumerate(shape)])
    call.emit("find" if finds else "reduce", [line], [bounded(source, shape)], op, axis, over=[source, line])


def _extreme(
    op: str, along_rows: DTypes, call: Operation, out: Any, lhs: Any, rhs: Any, *, dim: Any = None
) -> None:
    if dim is None:
        _binary(op, ALL, call, out, lhs, rhs)
    else:
        _reduce(op, (along_rows, ALL), call, out, lhs, rhs, dim=dim)


def _bits(call: Operation, mask: Any, model: ir.Region) -> ir.Region:
    """The bytes of a mask that hold a bit for each valid element of `model`."""
    region = call.tile(mask, *INTEGERS)
    view, width = region.view, region.view.dtype.itemsize
    if view.strides[1] != 1:
        raise call.build.refuse("type", f"the mask {region.name} must be an ND tile")
    offset, shape = Term(call.build, view.offset) * width, (view.shape[0], view.shape[1] * width)
    as_bytes = ir.View(view.allocation, U8, shape, (view.strides[0] * width, 1), offset.value)
    valid = (region.valid[0], (Term(call.build, region.valid[1]) * width).value)
    region = ir.Region(as_bytes, valid, region.name, shape if region.whole else None)
    used = call.holding(region, model.valid[0], (Term(call.build, model.valid[1]) + 7) // 8)
    return bounded(used, (model.view.shape[0], -(-model.view.shape[1] // 8)))


def _alike(call: Operation, model: ir.Region, given: Any) -> ir.Region | ir.Value:
    operand = _tile_or_scalar(call, given, model)
    if isinstance(operand, ir.Region):
        return bounded(call.covering(operand, *model.valid), model.view.shape)
    return operand


def _compare(op: str, call: Operation, out: Any, lhs: Any, rhs: Any) -> None:
    first = call.tile(lhs, *ALL)
    call.emit("compare", [_bits(call, out, first)], [first, _alike(call, first, rhs)], op)


def _select(call: Operation, out: Any, mask: Any, lhs: Any, rhs: Any, tmp: Any) -> None:
    target = call.tile(out, *ALL)
    call.tile(tmp)
    operands = [_bits(call, mask, target), _alike(call, target, lhs), _alike(call, target, rhs)]
    call.emit("select", [target], operands, in_place=True)


def _fill_index(call: Operation, out: Any, start: Any) -> None:
    target = call.tile(out, I32)
    message = "pl.fill_index fills one row, but {} are valid"
    call.build.require(
        values(Term(call.build, target.valid[0]) <= 1), "out-of-bounds", message, target.valid[:1]
    )
    call.emit("count", [target], [call.scalar(scalars.integer(call.build, start, "start"), I32)])


_BINARY = {"add": ALL, "sub": ALL, "mul": _PRODUCTS, "div": (*FROM_16_BITS, *FLOATS)}
_SUMS = ((I16, I32, I64, U64, *FLOATS), ALL)
_EXPANSIONS = {"sub": "sub", "mul": "mul", "div": "div", "max": "maximum", "min": "minimum"}

OPERATIONS: dict[str, Callable[..., None]] = {
    **{op: partial(_binary, op, dtypes) for op, dtypes in _BINARY.items()},
    **{f"{op}s": partial(_with_scalar, op, _BINARY[op]) for op in ("add", "sub", "mul")},
    "and_": partial(_binary, "and", NARROW),
    "xor": _xor,
    **{op: partial(_binary, op, INTEGERS) for op in ("shl", "shr")},
    **{op: partial(_unary, op, FLOATS) for op in ("exp", "log", "sqrt", "rsqrt")},
    "recip": partial(_unary, "reciprocal", FLOATS),
    "abs": partial(_unary, "abs", (*FLOATS, I8, I16, I32)),
    "neg": partial(_unary, "neg", _PRODUCTS),
    "relu": partial(_unary, "relu", (*FLOATS, I32)),
    "maximum": partial(_extreme, "maximum", (*INTEGERS, *FLOATS)),
    "minimum": partial(_extreme, "minimum", (*NARROW, *FLOATS)),
    "sum": partial(_reduce, "add", _SUMS),
    **{op: partial(_reduce, op, (FLOATS, TO_32_BITS)) for op in ("argmax", "argmin")},
    **{f"expand_{name}": partial(_expand, op) for name, op in _EXPANSIONS.items()},
    "row_sum": partial(_reduce, "add", _SUMS),
    "row_max": partial(_reduce, "maximum", ((*INTEGERS, *FLOATS), ALL)),
    **{f"row_expand_{op}": partial(_expand, op) for op in ("sub", "mul", "div")},
    **{f"col_expand_{op}": partial(_expand, op, dim=ONE) for op in ("sub", "mul")},
    "expands": _expands,
    "cast": _cast,
    **{op: partial(_compare, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    "select": _select,
    "axpy": _axpy,
    "addc": _addc,
    "mul_add_dst": partial(_multiply_add, (1, 2, 0), None, _PRODUCTS),
    "fused_mul_add": partial(_multiply_add, (0, 1, 2), None, _16_AND_32_BITS),
    "fused_mul_add_relu": partial(_multiply_add, (0, 1, 2), "relu", _16_AND_32_BITS),
    "add_relu": partial(_then_relu, "add", (*FLOATS, I32)),
    "sub_relu": partial(_then_relu, "sub", FLOATS),
    **{
        f"{op}_relu_cast": partial(_then_cast, _step("relu", _step(op, 0, 1)), FLOATS)
        for op in ("add", "sub")
    },
    "mul_cast": partial(_then_cast, _step("mul", 0, 1), _PRODUCTS),
    "partadd": partial(_partial, "add", ALL),
    "partmul": partial(_partial, "mul", TO_32_BITS),
    "partmax": partial(_partial, "maximum", ALL),
    "partmin": partial(_partial, "minimum", ALL),
    "quant": _quant,
    "dequant": _dequant,
    "fill_index": _fill_index,
}
