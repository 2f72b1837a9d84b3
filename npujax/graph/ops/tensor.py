"""Defines the ops that create, measure and reshape tensors: `tensor.empty`, `dim` and the two reshapes."""

import math
from collections.abc import Iterable, Sequence

from npujax.diagnostics import error
from npujax.graph import dims
from npujax.graph.dims import Dim, Shape
from npujax.graph.ir import Node, Type, Value
from npujax.graph.mlir import forms
from npujax.graph.ops import attributes
from npujax.graph.ops.row import Inference, Op, Role


def given_sizes(
    node: Node, static: Sequence[int | None], operands: Iterable[Value], known: Inference
) -> Shape:
    """Fill each None of `static` from the next of `operands`."""
    dynamic = [known.integer(value, node) for value in operands]
    if len(dynamic) != static.count(None):
        raise error(
            "shape", f"{node.op} has {static.count(None)} dynamic sizes, but is given {len(dynamic)}", node.at
        )
    for size in dynamic:
        known.require_at_most(0, size, node, "a size cannot be negative")
    return tuple(dynamic.pop(0) if size is None else size for size in static)


def _dim(node: Node, known: Inference) -> Dim:
    shape = known.shape(node.inputs[0])
    axis = known.integer(node.inputs[1], node)
    if not isinstance(axis, int):
        raise error("unsupported", "tensor.dim of an axis that is not a constant", node.at)
    if not 0 <= axis < len(shape):
        raise error("shape", f"{node.inputs[0].type} has no axis {axis}", node.at)
    return shape[axis]


def _check_groups(node: Node, few: Type, many: Type) -> None:
    groups = node.attrs["reassociation"]
    if few.dtype != many.dtype or not (few.is_tensor and many.is_tensor):
        raise error("type", f"{node.op} cannot turn {node.inputs[0].type} into {node.result.type}", node.at)
    in_order = [axis for group in groups for axis in group] == list(range(many.rank))
    if len(groups) != few.rank or not all(groups) or (groups and not in_order):
        raise error(
            "shape", f"the groups {[list(group) for group in groups]} do not map {many} to {few}", node.at
        )


def _collapsed(node: Node, known: Inference) -> list[Shape]:
    _check_groups(node, node.result.type, node.inputs[0].type)
    shape = known.shape(node.inputs[0])
    groups = node.attrs["reassociation"]
    if not groups:
        known.require_equal(math.prod(shape), 1, node, "only one element collapses to rank 0")
    return [tuple(math.prod(shape[axis] for axis in group) for group in groups)]


def _expanded(node: Node, known: Inference) -> list[Shape]:
    """Return the shape of an `expand_shape`, and require each group to multiply to its source axis."""
    declared = node.result.type
    source = known.shape(node.inputs[0])
    groups = node.attrs["reassociation"]
    _check_groups(node, node.inputs[0].type, declared)
    written = node.attrs["static_output_shape"]
    shape: list[Dim] = list(
        declared.shape if written is None else given_sizes(node, written, node.inputs[1:], known)
    )
    if len(shape) != declared.rank:
        raise error("shape", f"output_shape has {len(shape)} sizes, but the result is {declared}", node.at)
    for size, group in zip(source or (1,), groups or (range(len(shape)),), strict=True):
        unknown = [axis for axis in group if shape[axis] is None]  # older files have no output_shape
        rest = math.prod(shape[axis] for axis in group if axis not in unknown)
        if len(unknown) > 1 or (unknown and rest == 0):
            raise error("shape", "these dynamic sizes need an output_shape", node.at)
        for axis in unknown:
            shape[axis] = dims.floor_div(size, rest)
        known.require_equal(
            size, math.prod(shape[axis] for axis in group), node, "an axis must equal its expansion"
        )
    return [tuple(shape)]


OPS = (
    Op(
        "tensor.empty",
        Role.EMPTY,
        forms.empty,
        shapes=lambda node, known: [given_sizes(node, node.result.type.shape, node.inputs, known)],
    ),
    Op("tensor.dim", Role.OTHER, forms.dim, 2, shapes=lambda node, known: [()], integer=_dim),
    Op(
        "tensor.collapse_shape",
        Role.RESHAPE,
        forms.reshape,
        1,
        attrs={"reassociation": attributes.groups()},
        shapes=_collapsed,
    ),
    Op(
        "tensor.expand_shape",
        Role.RESHAPE,
        forms.reshape,
        attrs={"reassociation": attributes.groups(), "static_output_shape": attributes.sizes(None)},
        shapes=_expanded,
    ),
)
