"""Computes tensor sizes for the rewrites, as constants or as index values.

A dynamic size is traced back through the ops that made the tensor, as MLIR's folds of `tensor.dim` do. Equal
sizes then end up as one value, which lets equal ops merge as they do in the compiler. The rules at the end
are those folds and the pass `fold-tensor-empty`.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from npujax.fusion.layout.editor import Editor, Rules, Step
from npujax.fusion.layout.groups import Extents
from npujax.graph.affine import AffineMap, Binary, Term, Variable
from npujax.graph.ir import INDEX, Type, Value
from npujax.graph.ops.arith import constant_elements

Size: TypeAlias = int | Value

EMPTY = "tensor.empty"
CONSTANT = "arith.constant"
DIM = "tensor.dim"
EXPAND = "tensor.expand_shape"
COLLAPSE = "tensor.collapse_shape"
EXTRACT_SLICE = "tensor.extract_slice"
INSERT_SLICE = "tensor.insert_slice"

_DEPTH = 16  # a size is traced back through this many ops, and then left as a tensor.dim for a later rewrite


def with_shape(declared: Type, shape: Sequence[int | None]) -> Type:
    return Type(declared.dtype, tuple(shape), True, declared.is_index)


def static(sizes: Sequence[Size]) -> Extents:
    return tuple(size if isinstance(size, int) else None for size in sizes)


def dynamic(sizes: Sequence[Size]) -> list[Value]:
    return [size for size in sizes if isinstance(size, Value)]


def mixed(extents: Sequence[int | None], values: Sequence[Value]) -> list[Size]:
    """Return `extents` with each None replaced by the next of `values`, undoing `static` and `dynamic`."""
    remaining = iter(values)
    return [next(remaining) if size is None else size for size in extents]


def as_value(editor: Editor, size: Size) -> Value:
    return editor.add(CONSTANT, (), INDEX, value=np.int64(size).tobytes()) if isinstance(size, int) else size


def as_constant(editor: Editor, value: Value) -> int | None:
    step = editor.made_by(value, CONSTANT)
    return int(constant_elements(step.node())) if step else None


def product(editor: Editor, sizes: Sequence[Size], divisor: int = 1) -> Size:
    """Return the product of `sizes` divided by `divisor`, which must divide it. Constant factors cancel."""
    scale = Fraction(math.prod(size for size in sizes if isinstance(size, int)), divisor)
    factors: list[Value] = []
    for value in dynamic(sizes):
        step = editor.producer(value)
        if step and "scale" in step.attrs:  # an earlier product: its inputs times its scale
            factors += step.inputs
            scale *= step.attrs["scale"]
        else:
            factors.append(value)
    if not factors or (len(factors) == 1 and scale == 1):
        return factors[0] if factors else int(scale)
    term: Term = Variable(0)
    others: list[Term] = [*map(Variable, range(1, len(factors))), scale.numerator]
    for factor in others:
        term = term if factor == 1 else Binary("*", term, factor)
    term = term if scale.denominator == 1 else Binary("floordiv", term, scale.denominator)
    return editor.add("affine.apply", factors, INDEX, map=AffineMap(0, len(factors), (term,)), scale=scale)


def size_of(editor: Editor, tensor: Value, axis: int, depth: int = _DEPTH) -> Size:
    size = tensor.type.shape[axis]
    if size is not None:
        return size
    step = editor.producer(tensor)
    traced = _traced(editor, step, tensor, axis, depth - 1) if step and depth else None
    if traced is not None:
        return traced
    return editor.add(DIM, (tensor, as_value(editor, axis)), INDEX)


def sizes_of(editor: Editor, tensor: Value) -> list[Size]:
    return [size_of(editor, tensor, axis) for axis in range(tensor.type.rank)]


def expanded_size(editor: Editor, source: Value, axis: int, part: Extents, depth: int = _DEPTH) -> Size:
    """Return the one dynamic size in `part`, which is what `axis` of `source` expands to."""
    return product(editor, [size_of(editor, source, axis, depth)], math.prod(size or 1 for size in part))


def _traced(editor: Editor, step: Step, tensor: Value, axis: int, depth: int) -> Size | None:
    """Return the size of an axis of a step's result in terms of its operands, if that is known."""
    shape = tensor.type.shape
    if step.op == EMPTY:
        return mixed(shape, step.inputs)[axis]
    if len(step.outs) == len(step.results):
        return size_of(editor, step.outs[step.results.index(tensor)], axis, depth)
    if step.op == COLLAPSE:
        group = step.attrs["reassociation"][axis]
        return product(editor, [size_of(editor, step.source, fine, depth) for fine in group])
    if step.op == EXPAND:
        number, group = next(item for item in enumerate(step.attrs["reassociation"]) if axis in item[1])
        part = tuple(shape[fine] for fine in group)
        if part.count(None) == 1 and 0 not in part:
            return expanded_size(editor, step.source, number, part, depth)
        written = step.attrs["static_output_shape"]
        return None if written is None else mixed(written, step.inputs[1:])[axis]
    if step.op == EXTRACT_SLICE and len(step.attrs["static_sizes"]) == len(shape):
        skipped = 1 + step.attrs["static_offsets"].count(None)
        return mixed(step.attrs["static_sizes"], step.inputs[skipped:])[axis]
    return None


def empty(editor: Editor, declared: Type, sizes: Sequence[Size]) -> Value:
    """Add an unfilled tensor. `sizes` has an entry for every axis."""
    unknown = [size for size, known in zip(sizes, declared.shape, strict=True) if known is None]
    return editor.add(EMPTY, [as_value(editor, size) for size in unknown], declared)


def permuted_empty(editor: Editor, like: Value, axes: Sequence[int]) -> Value:
    declared = with_shape(like.type, [like.type.shape[axis] for axis in axes])
    return empty(editor, declared, [size_of(editor, like, axis) for axis in axes])


def _trace_dim(editor: Editor, step: Step) -> bool:
    tensor = step.source
    axis = as_constant(editor, step.inputs[1])
    if axis is None or not 0 <= axis < tensor.type.rank:
        return False
    size: Size | None = tensor.type.shape[axis]
    producer = editor.producer(tensor)
    if size is None and producer:
        size = _traced(editor, producer, tensor, axis, _DEPTH)
    return size is not None and editor.replace(step, as_value(editor, size))


def _view_of_empty(editor: Editor, step: Step) -> bool:
    if not editor.made_by(step.source, EMPTY):
        return False
    shape = step.result.type.shape
    sizes = [
        _traced(editor, step, step.result, axis, _DEPTH) if size is None else size
        for axis, size in enumerate(shape)
    ]
    known = [size for size in sizes if size is not None]
    return len(known) == len(shape) and editor.replace(step, empty(editor, step.result.type, known))


DIM_RULES: Rules = {DIM: [_trace_dim]}
EMPTY_RULES: Rules = {op: [_view_of_empty] for op in (EXPAND, COLLAPSE, EXTRACT_SLICE)}
