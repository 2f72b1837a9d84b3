"""Matrix products, convolutions, scans, sorting and counting."""

import numpy as np

from tests.model.graph.numbers import convert, is_float, unsigned, wide
from tests.model.graph.pointwise import elemwise
from tests.model.graph.structured import implicitly_cast


def _accumulator_type(dtype):
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def _product(op, a, b, init):
    a, b, total = (
        implicitly_cast(op, x, init.dtype).astype(_accumulator_type(init.dtype)) for x in (a, b, init)
    )
    for k in range(a.shape[-1]):
        total = elemwise("add", total, elemwise("mul", a[..., :, k, None], b[..., None, k, :]))
    return convert(total, init.dtype)


def _matmul(swap_a, swap_b):
    def run(frame, op):
        (a, b), (out,) = frame.group(op, "ins"), frame.group(op, "outs")
        return _product(op, a.swapaxes(-1, -2) if swap_a else a, b.swapaxes(-1, -2) if swap_b else b, out)

    return run


def _vector_product(a_axes, b_axes):
    """A matrix product whose operands lack these axes."""

    def run(frame, op):
        (a, b), (out,) = frame.group(op, "ins"), frame.group(op, "outs")
        matrices = np.expand_dims(a, a_axes), np.expand_dims(b, b_axes), np.expand_dims(out, a_axes + b_axes)
        return _product(op, *matrices).reshape(out.shape)

    return run


def _convolution(frame, op):
    (out,) = frame.group(op, "outs")
    x, weights, *bias = (convert(v, _accumulator_type(out.dtype)) for v in frame.group(op, "ins"))
    stride, padding, dilation, groups = (
        int(op.attribute(n)) for n in ("stride", "padding", "dilation", "groups")
    )
    rank = weights.ndim - 2
    x = np.pad(x, [(0, 0)] * (x.ndim - rank) + [(padding, padding)] * rank)
    first_channels = np.arange(len(weights)) // (len(weights) // groups) * weights.shape[1]
    total, per_channel = np.zeros(out.shape, x.dtype), (-1,) + (1,) * rank
    for channel, *taps in np.ndindex(weights.shape[1:]):
        spans = zip(taps, out.shape[-rank:], strict=True)
        window = (slice(tap * dilation, tap * dilation + size * stride, stride) for tap, size in spans)
        total += x[..., first_channels + channel, *window] * weights[:, channel, *taps].reshape(per_channel)
    return convert(total + bias[0].reshape(per_channel) if bias else total, out.dtype)


def _scan(fun):
    def run(frame, op):
        (axis,) = op.integers("cum_dims")
        result = np.array(implicitly_cast(op, frame.values[op.operands[0]], frame.dtype(op.types[-1])))
        if any(size not in (None, have) for size, have in zip(op.types[-1].shape, result.shape, strict=True)):
            raise ValueError(f"line {op.line}: a scan cannot change its input's shape")
        rows = np.moveaxis(result, axis, 0)[:: -1 if op.after("reverse").head == "true" else 1]
        for at in range(1, len(rows)):
            rows[at] = elemwise(fun, rows[at - 1, ...], rows[at, ...])
        return result

    return run


def _sort(frame, op):
    x, axis = np.asarray(frame.values[op.operands[0]]), op.integers("sort_axis")
    _, ranks = np.unique(wide(x) if is_float(x.dtype) else x, return_inverse=True)
    sign = -1 if op.after("descending").head == "true" else 1
    order = np.argsort(sign * ranks.reshape(x.shape), axis, kind="stable")
    return [np.take_along_axis(x, order, axis), order.astype(frame.dtype(op.types[-1]))][: len(op.results)]


def _histogram(frame, op):
    x, *mask = map(np.asarray, frame.get(op.operands))
    values = unsigned(x[mask[0] != 0] if mask else x)
    return np.array([np.sum(values == n) for n in range(op.types[-1].shape[0])], frame.dtype(op.types[-1]))


OPS = {
    **{
        f"linalg.{batch}matmul{suffix}": _matmul(suffix.endswith("a"), suffix.endswith("b"))
        for batch in ("", "batch_")
        for suffix in ("", "_transpose_a", "_transpose_b")
    },
    "linalg.vecmat": _vector_product((0,), ()),
    "linalg.matvec": _vector_product((), (1,)),
    "linalg.dot": _vector_product((0,), (1,)),
    **{f"hfusion.conv{rank}d": _convolution for rank in (1, 2, 3)},
    "hfusion.cumsum": _scan("add"),
    "hfusion.cumprod": _scan("mul"),
    "hfusion.sort": _sort,
    "hfusion.histogram": _histogram,
}
