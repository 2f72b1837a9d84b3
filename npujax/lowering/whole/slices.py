"""Cutting tensors apart and putting them together."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from npujax.graph import dims
from npujax.graph.ir import Node, Value
from npujax.graph.ops.slices import MARGINS, WINDOW, mixed
from npujax.lowering.frame import Frame
from npujax.lowering.whole import indices, scalars
from npujax.lowering.whole.rule import Arrays, composed, filled, zeros

AxisIndices = range | jax.Array  # a window's indices along one axis: known now, or checked at run time


def _numbers(frame: Frame, node: Node, items: Sequence[int | Value]) -> list[int]:
    """Return the values of sizes, each of which is a literal or an operand that is known before the run."""
    sizes = (item if isinstance(item, int) else frame.shapes.integer(item, node) for item in items)
    return [dims.evaluate(size, frame.sizes) for size in sizes]


def _spans(frame: Frame, node: Node, operands: Arrays, shape: Sequence[int]) -> list[AxisIndices]:
    """Return the indices that the node's window covers along each axis of a tensor of this shape."""
    offsets, _, strides = mixed(node, WINDOW, operands)
    sizes = _numbers(frame, node, mixed(node, WINDOW, node.inputs)[1])
    spans: list[AxisIndices] = []
    for first, size, stride, extent in zip(offsets, sizes, strides, shape, strict=True):
        if 0 in sizes:
            spans.append(range(0))
        elif isinstance(first, int) and isinstance(stride, int) and stride > 0:
            spans.append(range(first, first + size * stride, stride))
        else:
            spans.append(frame.check_bounds(node, first + stride * jnp.arange(size, dtype=jnp.int64), extent))
    return spans


def _corner(node: Node, spans: Sequence[AxisIndices], shape: Sequence[int]) -> list[jax.Array] | None:
    """Return where the window starts if it is one solid block that could fit, and otherwise None."""
    is_strided = any(stride != 1 for stride in node.attrs["static_strides"])
    is_too_large = any(len(span) > extent for span, extent in zip(spans, shape, strict=True))
    if is_strided or is_too_large:
        return None
    return [jnp.asarray(span[0], jnp.int32) for span in spans]


def _grid(spans: Sequence[AxisIndices]) -> list[jax.Array]:
    axes = [jnp.arange(s.start, s.stop, s.step, jnp.int32) if isinstance(s, range) else s for s in spans]
    return jnp.meshgrid(*axes, indexing="ij", sparse=True)


def _extract_slice(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    whole = operands[0]
    spans = _spans(frame, node, operands, whole.shape)
    ranges = [span for span in spans if isinstance(span, range)]
    if not whole.size or not all(map(len, spans)):
        return [zeros(frame, node.result)]
    if len(ranges) == len(spans):
        ends = [span[-1] + 1 for span in ranges]
        part = lax.slice(whole, [span.start for span in ranges], ends, [span.step for span in ranges])
    else:
        corner = _corner(node, spans, whole.shape)
        if corner is None:
            part = indices.elements(whole, _grid(spans))
        else:
            part = indices.block(whole, corner, list(map(len, spans)))
    return [part.reshape(frame.shape(node.result))]


def _insert_slice(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    whole = filled(frame, node, operands, 1)
    spans = _spans(frame, node, operands, whole.shape)
    if not whole.size or not operands[0].size:
        return [whole]
    part = operands[0].reshape(list(map(len, spans)))
    corner = _corner(node, spans, whole.shape)
    if corner is not None:
        return [indices.with_block(whole, corner, part)]
    return [indices.with_elements(whole, _grid(spans), part)]


def _insert(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    whole = filled(frame, node, operands, 1)
    place = [frame.check_bounds(node, *pair) for pair in zip(operands[2:], whole.shape, strict=True)]
    element = operands[0].reshape([1] * whole.ndim)
    return [indices.with_block(whole, place, element) if whole.size else whole]


def _pad(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    low, high = (_numbers(frame, node, items) for items in mixed(node, MARGINS, node.inputs))
    widths = list(zip(low, high, strict=True))
    if node.body is None:
        return [indices.padded(operands[0], operands[-1], widths)]
    shape = frame.shape(node.result)
    place = [index.astype(jnp.int64) for index in indices.iotas(shape)]
    (border,) = scalars.run_body(frame, node, place, operands, [], shape)
    inside = indices.padded(jnp.ones(operands[0].shape, bool), jnp.zeros((), bool), widths)
    return [jnp.where(inside, indices.padded(operands[0], jnp.zeros((), border.dtype), widths), border)]


def _deinterleave(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    channels = jnp.unstack(operands[0].reshape(*frame.shape(node.results[0]), 2), axis=-1)
    return channels if len(node.results) == 2 else [channels[node.attrs["channelIndex"]]]


def _stacked(frame: Frame, node: Node, operands: Arrays) -> Arrays:
    if not operands:
        return [zeros(frame, node.result)]
    return [jnp.stack(operands, axis=-1).reshape(frame.shape(node.result))]


RULES = composed(
    {
        "tensor.extract_slice": _extract_slice,
        "tensor.insert_slice": _insert_slice,
        "tensor.insert": _insert,
        "tensor.from_elements": _stacked,
        "tensor.splat": lambda frame, node, operands: [
            jnp.broadcast_to(operands[0], frame.shape(node.result))
        ],
        "tensor.cast": lambda frame, node, operands: operands,
        "tensor.concat": lambda frame, node, operands: [lax.concatenate(operands, node.attrs["dim"])],
        "tensor.pad": _pad,
        "hfusion.interleave": _stacked,
        "hfusion.deinterleave": _deinterleave,
        "hfusion.flip": lambda frame, node, operands: [jnp.flip(operands[0], node.attrs["flip_axis"])],
    }
)
