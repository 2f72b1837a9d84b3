"""Defines the ops that cut tensors apart or join them: slices, elements, concat, pad and interleave."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from npujax.diagnostics import error
from npujax.graph import dims
from npujax.graph.bodies import split_captures
from npujax.graph.dims import Shape
from npujax.graph.ir import INDEX, Node, Type, Value
from npujax.graph.mlir import forms
from npujax.graph.mlir.templates import Template
from npujax.graph.ops import attributes, checks
from npujax.graph.ops.regions import check_scalar_body
from npujax.graph.ops.row import Inference, Op, Role
from npujax.graph.ops.tensor import given_sizes

T = TypeVar("T")

WINDOW = ("static_offsets", "static_sizes", "static_strides")
RESIZING = ("tensor.concat", "tensor.pad", "hfusion.interleave", "hfusion.deinterleave")
MARGINS = ("static_low", "static_high")


def mixed(node: Node, names: Sequence[str], operands: Sequence[T]) -> list[list[int | T]]:
    """Return the named lists of sizes, with each None replaced by the next index operand.

    `operands` parallels the node's inputs: it holds their values, or their arrays.
    """
    dynamic: Iterator[T] = iter(operands[2 if node.op == "tensor.insert_slice" else 1 :])
    return [[next(dynamic) if size is None else size for size in node.attrs[name]] for name in names]


def _as_sizes(node: Node, items: Sequence[int | Value], known: Inference) -> Shape:
    return tuple(item if isinstance(item, int) else known.integer(item, node) for item in items)


def _check_lists(node: Node, names: Sequence[str], whole: Value, given: Sequence[Value]) -> None:
    for name in names:
        if len(node.attrs[name]) != whole.type.rank:
            what = f"{len(node.attrs[name])} {name.removeprefix('static_')}"
            raise error("shape", f"{node.op} has {what}, but {whole} is {whole.type}", node.at)
    wanted = sum(node.attrs[name].count(None) for name in names)
    checks.count(node, len(node.inputs) - len(given) + wanted)
    checks.indices(node, given)


def _part_and_whole(node: Node) -> tuple[Value, Value]:
    part, whole = (node.result, *node.inputs)[:2] if node.op == "tensor.extract_slice" else node.inputs[:2]
    return part, whole


def kept_axes(node: Node) -> tuple[int, ...]:
    """Return the axes of the whole tensor that the slice keeps. It may drop some of size 1."""
    part = _part_and_whole(node)[0].type
    kept: list[int] = []
    for axis, size in enumerate(node.attrs["static_sizes"]):
        left = part.shape[len(kept) :]
        if size != 1 or left[:1] == (1,) or len(left) == len(node.attrs["static_sizes"]) - axis:
            kept.append(axis)
    if len(kept) != part.rank:
        raise error("shape", f"the sizes of {node.op} do not give {part}", node.at)
    return tuple(kept)


def _check_slice(node: Node) -> None:
    tensors = 1 if node.op == "tensor.extract_slice" else 2
    checks.count(node, max(tensors, len(node.inputs)))
    part, whole = _part_and_whole(node)
    checks.tensors(node, (part, whole))
    checks.one_element_type(node, (part, whole, node.result))
    _check_lists(node, WINDOW, whole, node.inputs[tensors:])
    kept_axes(node)


def _window(node: Node, known: Inference) -> Shape:
    """Return the slice's shape. An offset or a stride that an operand gives is checked at run time."""
    whole = _part_and_whole(node)[1]
    offsets, written, strides = mixed(node, WINDOW, node.inputs)
    sizes = _as_sizes(node, written, known)
    for axis, (first, size, stride) in enumerate(zip(offsets, sizes, strides, strict=True)):
        known.require_at_most(0, size, node, "a size cannot be negative")
        if isinstance(first, int) and isinstance(stride, int):
            what = f"the slice must lie within axis {axis} of {whole}"
            extent = known.shape(whole)[axis]
            last = first + (size - 1) * stride
            low, high = (first, last) if stride >= 0 else (last, first)
            known.require_at_most(0, dims.select(size, low, 0), node, what)
            known.require_at_most(dims.select(size, high + 1, 0), extent, node, what)
    return tuple(sizes[axis] for axis in kept_axes(node))


def _inserted(node: Node, known: Inference) -> list[Shape]:
    part, whole = node.inputs[:2]
    for axis, sizes in enumerate(zip(known.shape(part), _window(node, known), strict=True)):
        known.require_equal(*sizes, node, f"axis {axis} of {part} must have the slice's size")
    return [known.shape(whole)]


def _check_element(node: Node) -> None:
    first = 1 if node.op == "tensor.extract" else 2
    checks.count(node, max(first, len(node.inputs)))
    whole = node.inputs[first - 1]
    element = node.result if first == 1 else node.inputs[0]
    checks.tensors(node, [whole])
    checks.count(node, first + whole.type.rank)
    checks.indices(node, node.inputs[first:])
    _check_elements(node, whole, [element])
    checks.one_element_type(node, [whole, node.result])


def _check_elements(node: Node, tensor: Value, elements: Sequence[Value]) -> None:
    for element in elements:
        if element.type != tensor.type.element:
            raise error("type", f"{element} is {element.type}, which is no element of {tensor.type}", node.at)


def _check_from_elements(node: Node) -> None:
    checks.tensors(node, node.results)
    _check_elements(node, node.result, node.inputs)


def _listed(node: Node, known: Inference) -> list[Shape]:
    shape = given_sizes(node, node.result.type.shape, (), known)
    checks.count(node, math.prod(shape))
    return [shape]


def _check_alike(node: Node) -> None:
    checks.count(node, max(len(node.inputs), 1))
    checks.alike(node, *node.inputs, *node.results)


def _joined(node: Node, known: Inference) -> list[Shape]:
    axis = checks.axis(node, node.attrs["dim"])
    shape = list(checks.same_sizes(node, known, node.inputs, but=axis))
    shape[axis] = sum(known.shape(value)[axis] for value in node.inputs)
    return [tuple(shape)]


def _complete_pad(node: Node, draft: forms.Draft) -> Node:
    """Drop a region that only yields a value from outside. That value stays as the last input."""
    body = node.body
    if body is None:
        raise error("syntax", "tensor.pad needs a region", node.at)
    if body.nodes or node.attrs.get("captures") != 1 or body.results != body.args[-1:]:
        return node
    return node.replace(body=None, attrs={name: node.attrs[name] for name in MARGINS})


def _check_pad(node: Node) -> None:
    own = split_captures(node, node.inputs)[0] if node.body else node.inputs[:-1]
    if not own:
        checks.count(node, len(node.inputs) + 1)
    checks.alike(node, own[0], node.result)
    _check_lists(node, MARGINS, own[0], own[1:])
    if node.body:
        check_scalar_body(node, [INDEX] * node.result.type.rank, loops=0)
    else:
        _check_elements(node, node.result, node.inputs[-1:])


def _padded(node: Node, known: Inference) -> list[Shape]:
    low, high = (_as_sizes(node, items, known) for items in mixed(node, MARGINS, node.inputs))
    shape = tuple(map(sum, zip(low, known.shape(node.inputs[0]), high, strict=True)))
    for size in shape:
        known.require_at_most(0, size, node, "a size cannot be negative")
    return [shape]


def _interleaved(node: Node, known: Inference) -> list[Shape]:
    checks.axis(node, 0)
    *leading, last = checks.same_sizes(node, known, node.inputs)
    return [(*leading, 2 * last)]


def _deinterleaved(node: Node, known: Inference) -> list[Shape]:
    checks.axis(node, 0)
    channel = node.attrs["channelIndex"]
    *leading, last = known.shape(node.inputs[0])
    if len(node.results) != {0: 1, 1: 1, -1: 2}.get(channel):
        raise error("syntax", "channel<0> and channel<1> have one result, and channel<all> has two", node.at)
    half = dims.floor_div(last, 2)
    known.require_equal(last, 2 * half, node, f"the last axis of {node.inputs[0]} must be even")
    return [(*leading, half)] * len(node.results)


def _flipped(node: Node, known: Inference) -> list[Shape]:
    checks.axis(node, node.attrs["flip_axis"], -node.result.type.rank)
    return [known.shape(node.inputs[0])]


def _second(types: list[Any]) -> list[Type]:
    return [types[1]]


_WINDOW = " ".join(f"[{name}]" for name in WINDOW)
_WINDOW_ATTRS = dict.fromkeys(WINDOW, attributes.sizes())
LISTED = Template("%* {} : types -> results")

OPS = (
    Op(
        "tensor.extract_slice",
        Role.OTHER,
        Template(f"% {_WINDOW} {{}} : type0 to results"),
        attrs=_WINDOW_ATTRS,
        check=_check_slice,
        shapes=lambda node, known: [_window(node, known)],
    ),
    Op(
        "tensor.insert_slice",
        Role.OTHER,
        Template(f"% into % {_WINDOW} {{}} : type0 into type1", _second),
        attrs=_WINDOW_ATTRS,
        check=_check_slice,
        shapes=_inserted,
        inits=lambda node: (1,),
    ),
    Op(
        "tensor.extract",
        Role.OTHER,
        Template("% [%] {} : type0", lambda types: [types[0].element]),
        check=_check_element,
        shapes=lambda node, known: [()],
    ),
    Op(
        "tensor.insert",
        Role.OTHER,
        Template("% into % [%] {} : type1", _second),
        check=_check_element,
        shapes=lambda node, known: [known.shape(node.inputs[1])],
        inits=lambda node: (1,),
    ),
    Op(
        "tensor.from_elements",
        Role.OTHER,
        Template("%* {} : results"),
        check=_check_from_elements,
        shapes=_listed,
    ),
    Op(
        "tensor.splat",
        Role.OTHER,
        Template("% {} : results"),
        1,
        check=_check_from_elements,
        shapes=lambda node, known: [given_sizes(node, node.result.type.shape, (), known)],
    ),
    Op(
        "tensor.cast",
        Role.OTHER,
        forms.conversion,
        1,
        check=_check_alike,
        shapes=lambda node, known: [known.shape(node.inputs[0])],
    ),
    Op(
        "tensor.concat",
        Role.OTHER,
        Template("dim (dim) %* {} : (types) -> results"),
        attrs={"dim": attributes.integer()},
        check=_check_alike,
        shapes=_joined,
    ),
    Op(
        "tensor.pad",
        Role.OTHER,
        Template("% nofold? low [static_low] high [static_high] region {} : type0 to results"),
        has_body=True,
        attrs=dict.fromkeys(MARGINS, attributes.sizes()),
        complete=_complete_pad,
        check=_check_pad,
        shapes=_padded,
    ),
    Op("hfusion.interleave", Role.OTHER, LISTED, 2, check=_check_alike, shapes=_interleaved),
    Op(
        "hfusion.deinterleave",
        Role.OTHER,
        Template("% channel <channelIndex> {} : type0 -> results"),
        1,
        None,
        attrs={"channelIndex": attributes.integer()},
        check=_check_alike,
        shapes=_deinterleaved,
    ),
    Op(
        "hfusion.flip",
        Role.OTHER,
        Template("% {} : type0 flip_axis= -> results"),
        1,
        attrs={"flip_axis": attributes.integer()},
        check=_check_alike,
        shapes=_flipped,
    ),
)
