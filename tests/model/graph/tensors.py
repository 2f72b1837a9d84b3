"""Ops that make or move tensors and compute nothing."""

import ast

import numpy as np


class Unfilled(np.ndarray):
    """A `tensor.empty`, or a view of one. It reads as zeros."""


def _empty(frame, op):
    declared, dynamic = op.types[-1], iter(frame.get(op.operands))
    shape = [int(next(dynamic)) if size is None else size for size in declared.shape]
    return np.broadcast_to(np.zeros((), frame.dtype(declared)), shape).view(Unfilled)


def _first(frame, op):
    return frame.values[op.operands[0]]


def _collapse(frame, op):
    x = _first(frame, op)
    groups = ast.literal_eval(op.groups("[")[0].text)
    return x.reshape([int(np.prod([x.shape[axis] for axis in group])) for group in groups])


def _expand(frame, op):
    x = _first(frame, op)
    if op.after("output_shape"):
        return x.reshape(frame.mixed(op.after("output_shape")))
    shape = list(op.types[-1].shape)
    for size, group in zip(x.shape, ast.literal_eval(op.groups("[")[0].text), strict=True):
        known = int(np.prod([shape[axis] or 1 for axis in group]))
        for axis in group:
            shape[axis] = shape[axis] or size // known
    return x.reshape(shape)


def _window(frame, op, shape):
    offsets, sizes, strides = map(frame.mixed, op.groups("["))
    for offset, size, stride, extent in zip(offsets, sizes, strides, shape, strict=True):
        if size < 0 or (size and not 0 <= offset <= offset + (size - 1) * stride < extent):
            raise IndexError(f"line {op.line}: the slice leaves {shape}")
    bounds = zip(offsets, sizes, strides, strict=True)
    return (*(slice(offset, offset + size * stride, stride) for offset, size, stride in bounds), ...)


def _extract_slice(frame, op):
    x = _first(frame, op)
    piece, wanted = x[_window(frame, op, x.shape)], list(op.types[-1].shape)
    shape = []
    for run, size in zip(op.groups("[")[1].inside[::2], piece.shape, strict=True):
        if wanted and wanted[0] == (None if run.head[0] == "%" else size):
            wanted.pop(0)
            shape.append(size)
    return piece.reshape(shape)


def _insert_slice(frame, op):
    piece, target = frame.get(op.operands[:2])
    target = np.array(target)
    window = target[_window(frame, op, target.shape)]
    window[...] = piece.reshape(window.shape)
    return target


def _position(op, indices, shape):
    if not all(0 <= index < size for index, size in zip(indices, shape, strict=True)):
        raise IndexError(f"line {op.line}: the index leaves {shape}")
    return tuple(map(int, indices))


def _extract(frame, op):
    x, *indices = frame.get(op.operands)
    return x[_position(op, indices, x.shape)]


def _insert(frame, op):
    value, target, *indices = frame.get(op.operands)
    target = np.array(target)
    target[_position(op, indices, target.shape)] = value
    return target


def _pad(frame, op):
    x = np.asarray(_first(frame, op))
    sides = list(zip(frame.mixed(op.after("low")), frame.mixed(op.after("high")), x.shape, strict=True))
    shape = [low + size + high for low, high, size in sides]
    (filler,) = frame.run(op.body, np.indices(shape, sparse=True))
    padded = np.array(np.broadcast_to(filler, shape))
    # A negative amount crops.
    kept = tuple(slice(max(-low, 0), size + min(high, 0)) for low, high, size in sides)
    padded[tuple(slice(max(low, 0), low + size + min(high, 0)) for low, high, size in sides)] = x[kept]
    return padded


def _broadcast(frame, op):
    x, out = frame.get(op.operands)
    return np.broadcast_to(np.expand_dims(x, tuple(op.integers("dimensions"))), out.shape)


def _interleave(frame, op):
    stacked = np.stack(frame.get(op.operands), axis=-1)
    return stacked.reshape(*stacked.shape[:-2], -1)


def _deinterleave(frame, op):
    channel = op.after("channel").text.strip("<>")
    return [_first(frame, op)[..., start::2] for start in ((0, 1) if channel == "all" else (int(channel),))]


def _gather(frame, op):
    x, indices, _ = map(np.asarray, frame.get(op.operands))
    axis = op.integers("axis")
    if ((indices < 0) | (indices >= x.shape[axis])).any():
        raise IndexError(f"line {op.line}: an index leaves {x.shape}")
    return np.take_along_axis(x, indices.astype(np.int64), axis)


def _arange(frame, op):
    (out,) = frame.group(op, "outs")
    (offset,) = frame.mixed(op.after("offset")) if op.after("offset") else (0,)
    terms = zip(frame.mixed(op.after("strides")), np.indices(out.shape), strict=True)
    return (offset + sum(stride * index for stride, index in terms)).astype(out.dtype)


def _dim(frame, op):
    x, axis = frame.get(op.operands)
    return np.int64(x.shape[int(axis)] if axis < x.ndim else -1)  # some modules ask, and never use the answer


OPS = {
    "tensor.empty": _empty,
    "tensor.cast": _first,
    "tensor.dim": _dim,
    "tensor.collapse_shape": _collapse,
    "tensor.expand_shape": _expand,
    "tensor.reshape": lambda frame, op: np.reshape(*frame.get(op.operands)),
    "tensor.from_elements": lambda frame, op: np.stack(frame.get(op.operands)).reshape(op.types[-1].shape),
    "tensor.splat": lambda frame, op: np.broadcast_to(_first(frame, op), op.types[-1].shape),
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.extract": _extract,
    "tensor.insert": _insert,
    "tensor.concat": lambda frame, op: np.concatenate(frame.get(op.operands), op.integers("dim")),
    "tensor.pad": _pad,
    "linalg.broadcast": _broadcast,
    "linalg.transpose": lambda frame, op: _first(frame, op).transpose(op.integers("permutation")),
    "hfusion.flip": lambda frame, op: np.flip(_first(frame, op), op.integers("flip_axis")),
    "hfusion.interleave": _interleave,
    "hfusion.deinterleave": _deinterleave,
    "hfusion.gather": _gather,
    "hfusion.arange": _arange,
}
