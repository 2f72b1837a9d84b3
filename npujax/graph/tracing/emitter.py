"""The arrays of a traced function, and the builder that gives them their constants, sizes and shapes.

Broadcasts stay implicit for as long as possible, so that an op on a broadcast row is computed once for the
row.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import Error, error
from npujax.graph.affine import AffineMap, Binary, Variable
from npujax.graph.builder import Builder
from npujax.graph.ir import INDEX, Type, Value
from npujax.graph.tracing.sizes import Minimum, parsed
from npujax.ops.dtypes import BY_NUMPY, F32, F64, DType
from npujax.options import Options, past_limit

Shape = tuple[Any, ...]  # ints, and the framework's symbolic sizes: see `sizes`

_SIZE_OPS = {"Add": "addi", "Sub": "subi", "Mult": "muli", "min": "minsi", "max": "maxsi"}


@dataclass(frozen=True)
class Array:
    """`base`, broadcast to `shape`. The broadcast is only written out for an op that needs it."""

    base: Value  # a scalar or a tensor
    shape: Shape
    axes: tuple[int, ...]  # where the axes of `base` lie, in ascending order

    @staticmethod
    def of(value: Value, shape: Iterable[Any] = ()) -> Array:
        return Array(value, tuple(shape), tuple(range(value.type.rank)))

    @property
    def dtype(self) -> DType:
        return self.base.type.dtype

    @property
    def is_scalar(self) -> bool:
        return not self.base.type.is_tensor


def tensor_type(dtype: DType, shape: Iterable[Any]) -> Type:
    return Type(dtype, tuple(size if isinstance(size, int) else None for size in shape))


class Emitter(Builder):
    """Collects the nodes of one trace. Equal constants, sizes and broadcasts are emitted once."""

    def __init__(self, args: Sequence[Value], options: Options, *, keeps_f64: bool) -> None:
        super().__init__()
        self._options = options
        self._keeps_f64 = keeps_f64
        self.minimums: list[Minimum] = []
        self.numbers: dict[Value, np.ndarray[Any, Any]] = {}  # the scalars that are constants
        self.joined: dict[Array, Sequence[Array]] = {}  # the parts of what was joined along its last axis
        self._scalars: dict[tuple[Type, bytes], Value] = {}
        self._sizes: dict[str, Value] = {}
        self._tensors: dict[Array, Value] = {}
        self._axes = {name: (arg, axis) for arg in args[::-1] for axis, name in enumerate(arg.axis_names)}

    def refusal(self, what: str, hint: str | None = None) -> Error:
        return error("unsupported", f"{what} cannot be traced into a graph", self.at, help=hint)

    def check_count(self) -> None:
        if len(self.nodes) > self._options.max_ops:
            raise past_limit("max_ops", self._options, "the traced function has more ops", self.at)

    def element_type(self, dtype: Any) -> DType:
        """Return the graph's type for a NumPy type. Without `keeps_f64`, float64 becomes float32."""
        if dtype not in BY_NUMPY:
            raise self.refusal(f"the type {dtype}")

        return F32 if BY_NUMPY[dtype] == F64 and not self._keeps_f64 else BY_NUMPY[dtype]

    def require(self, size: Any, least: int, what: str) -> None:
        """Record that `what` needs a symbolic size to be at least `least`, for a check at each call."""
        if not isinstance(size, int):
            self.minimums.append(Minimum(str(size), least, what, self.at))

    def scalar(self, number: Any, declared: Type) -> Value:
        element = np.asarray(number).astype(declared.dtype.numpy)
        key = (declared, element.tobytes())
        if key not in self._scalars:
            (self._scalars[key],) = self.add("arith.constant", [], [declared], value=key[1])
            self.numbers[self._scalars[key]] = element
        return self._scalars[key]

    def number(self, number: Any, dtype: DType) -> Array:
        return Array.of(self.scalar(number, Type(dtype, is_tensor=False)))

    def elements(self, array: np.ndarray[Any, Any]) -> Array:
        """Return a constant array. One whose elements are all equal is a broadcast scalar."""
        dtype = self.element_type(array.dtype)
        first = array.ravel()[:1]
        if array.size and array.tobytes() == first.tobytes() * array.size:
            return Array(self.number(first[0], dtype).base, array.shape, ())
        declared = Type(dtype, array.shape)
        return Array.of(self.add("arith.constant", [], [declared], value=array.tobytes())[0], array.shape)

    def size(self, size: Any) -> Value:
        """Return an int or a symbolic size as a value of type `index`."""
        return self._size(parsed(size))

    def _size(self, term: ast.expr) -> Value:
        text = ast.unparse(term)
        if text not in self._sizes:
            self._sizes[text] = self._computed_size(term)
        return self._sizes[text]

    def _computed_size(self, term: ast.expr) -> Value:
        match term:
            case ast.Constant(value):
                return self.scalar(value, INDEX)
            case ast.Name(name):
                arg, axis = self._axes[name]
                return self.add("tensor.dim", [arg, self.scalar(axis, INDEX)], [INDEX])[0]
            case ast.UnaryOp(ast.USub(), operand):
                return self._size(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                return self.size("*".join([f"({ast.unparse(base)})"] * power))
            case ast.BinOp(left, operator, right):
                name = type(operator).__name__
                parts = [left, right]
            case ast.Call(ast.Name(name), parts):
                pass
            case _:
                raise self.refusal(f"the size {ast.unparse(term)}")
        if name in _SIZE_OPS:
            return self.add(f"arith.{_SIZE_OPS[name]}", list(map(self._size, parts)), [INDEX])[0]
        division = AffineMap(0, 2, (Binary(name, Variable(0), Variable(1)),))
        return self.add("affine.apply", list(map(self._size, parts)), [INDEX], map=division)[0]

    def mixed(self, **lists: Sequence[Any]) -> tuple[list[Value], dict[str, Any]]:
        """Split lists of ints, symbolic sizes and index values into an op's operands and attributes."""
        dynamic = [item for items in lists.values() for item in items if not isinstance(item, int)]
        attrs = {name: tuple(n if isinstance(n, int) else None for n in lists[name]) for name in lists}
        return [item if isinstance(item, Value) else self.size(item) for item in dynamic], attrs

    def empty(self, dtype: DType, shape: Shape) -> Value:
        return self.add("tensor.empty", self.mixed(sizes=shape)[0], [tensor_type(dtype, shape)])[0]

    def filled(self, number: Any, dtype: DType, shape: Shape) -> Value:
        return self.into("linalg.fill", [self.number(number, dtype).base], self.empty(dtype, shape))

    def computed(self, op: str, inputs: Sequence[Value], dtype: DType, shape: Shape, **attrs: Any) -> Array:
        """Add an op that takes no destination."""
        return Array.of(self.add(op, inputs, [tensor_type(dtype, shape)], **attrs)[0], shape)

    def tensor(self, x: Array) -> Value:
        """Return `x` as a tensor of its whole shape, with its broadcast written out."""
        if x not in self._tensors:
            own = tuple(x.shape[axis] for axis in x.axes)
            added = tuple(axis for axis in range(len(x.shape)) if axis not in x.axes)
            if x.is_scalar:
                value = self.into("linalg.fill", [x.base], self.empty(x.dtype, x.shape))
            elif all(x.shape[axis] == 1 for axis in added):
                value = self.reshaped(x.base, own, x.shape)
            else:
                value = self.into(
                    "linalg.broadcast", [x.base], self.empty(x.dtype, x.shape), dimensions=added
                )
            self._tensors[x] = value
        return self._tensors[x]

    def element(self, x: Array) -> Value:
        """Return an array of one element as a scalar."""
        if x.is_scalar:
            return x.base
        first = [self.scalar(0, INDEX)] * x.base.type.rank
        return self.add("tensor.extract", [x.base, *first], [x.base.type.element])[0]

    def broadcast(self, x: Array, shape: Shape, places: Sequence[int]) -> Array:
        """Put axis i of `x` at `places[i]`. Axes of size 1 stretch."""
        kept = [axis for axis in x.axes if x.shape[axis] == shape[places[axis]]]
        base = self.reshaped(x.base, *(tuple(x.shape[axis] for axis in axes) for axes in (x.axes, kept)))
        return Array(base, tuple(shape), tuple(places[axis] for axis in kept))

    def transposed(self, x: Array, order: Sequence[int]) -> Array:
        shape = tuple(x.shape[axis] for axis in order)
        own = [axis for axis in order if axis in x.axes]
        base = x.base
        if own != sorted(own):
            out = self.empty(x.dtype, tuple(x.shape[axis] for axis in own))
            base = self.into("linalg.transpose", [base], out, permutation=tuple(map(x.axes.index, own)))
        return Array(base, shape, tuple(map(order.index, own)))

    def reshaped(self, value: Value, old: Shape, new: Shape) -> Value:
        """Reshape with a collapse and then an expansion, each of which groups as few axes as it can."""
        if old == new:
            return value
        cuts = [(0, 0)]  # where both shapes can be cut, because the axes before hold equally many elements
        for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
            if i > cuts[-1][0] and j > cuts[-1][1] and math.prod(old[:i]) == math.prod(new[:j]) != 0:
                cuts.append((i, j))
        ends = zip(*cuts, (len(old), len(new)), strict=True)
        merged, split = (tuple(tuple(range(*pair)) for pair in itertools.pairwise(side)) for side in ends)
        if not (old and new):
            merged = split = ()
        middle = [math.prod(old[axis] for axis in group) for group in merged]
        if len(middle) < len(old):
            declared = tensor_type(value.type.dtype, middle)
            (value,) = self.add("tensor.collapse_shape", [value], [declared], reassociation=merged)
        if len(middle) < len(new):
            sizes, attrs = self.mixed(static_output_shape=new)
            declared = tensor_type(value.type.dtype, new)
            (value,) = self.add(
                "tensor.expand_shape", [value, *sizes], [declared], reassociation=split, **attrs
            )
        return value
