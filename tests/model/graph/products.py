"""Matrix products, convolutions, scans, sorting and counting."""

import numpy as np

from tests.model.graph.numbers import convert, is_float, unsigned, wide
from tests.model.graph.pointwise import elemwise
from tests.model.graph.structured import implicitly_cast


def _accumulator_type(dtype):
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def _matmul(swap_a, swap_b):
    def run(frame, op):
        (a, b), (out,) = frame.group(op, "ins"), frame.group(op, "outs")
        a, b, total = (implicitly_cast(op, x, _accumulator_type(out.dtype)) for x in (a, b, out))
        a, b = a.swapaxes(-1, -2) if swap_a else a, b.swapaxes(-1, -2) if swap_b else b
        for k in range(a.shape[-1]):
            total = elemwise("add", total, elemwise("mul", a[..., :, k, None], b[..., None, k, :]))
        return convert(total, out.dtype)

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
        rows = np.moveaxis(result, axis, 0)[:: -1 if op.after("reverse").head == "true" else 1]
        for at in range(1, len(rows)):
            rows[at] = elemwise(fun, rows[at - 1, ...], rows[at, ...])
        return result

    return run


def _sort(frame, op):
    x, axis = np.asarray(frame.values[op.operands[0]]), op.integers("sort_axis")
    keys = (~np.signbit(wide(x)), wide(x)) if is_float(x.dtype) else (x,)
    ascending = np.take_along_axis(x, np.lexsort(keys, axis), axis)
    return np.flip(ascending, axis) if op.after("descending").head == "true" else ascending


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
    **{f"hfusion.conv{rank}d": _convolution for rank in (1, 2, 3)},
    "hfusion.cumsum": _scan("add"),
    "hfusion.cumprod": _scan("mul"),
    "hfusion.sort": _sort,
    "hfusion.histogram": _histogram,
}
