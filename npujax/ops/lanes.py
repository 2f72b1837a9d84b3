"""The array ops that move and combine the lanes of registers. Each array has one axis."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops import extremes, floats, reductions
from npujax.ops.arrays import ArrayOp, Encoded, RuleKind
from npujax.ops.dtypes import BOOL, I32, I64, U16, DType
from npujax.ops.evaluate import Evaluator
from npujax.ops.indexing import take
from npujax.ops.intervals.values import Interval
from npujax.ops.numerics import Path

_BYTE_VALUES = 256


def _move_lanes(math: Evaluator, *inputs: Encoded, sources: tuple[int, ...]) -> list[Encoded]:
    """`sources` number the elements of all inputs end to end. A negative one gives zero."""
    elements = jnp.concatenate([jnp.ravel(x.array) for x in inputs])
    return [inputs[0].moved(_picked(elements, np.array(sources, np.int32)))]


def _picked(elements: jax.Array, sources: np.ndarray) -> jax.Array:
    """Return the elements at `sources`: by slices where they are evenly spaced, since a gather is slow."""
    for period in (1, 2, 4):
        if len(sources) % period == 0 and all(_is_even(sources[k::period]) for k in range(period)):
            columns = [_sliced(elements, sources[k::period]) for k in range(period)]
            return jnp.stack(columns, axis=1).ravel()
    return jnp.where(sources < 0, jnp.zeros((), elements.dtype), take(elements, jnp.asarray(sources)))


def _is_even(sources: np.ndarray) -> bool:
    """Whether the sources rise in equal steps, which may be 0, and only zeros follow them."""
    run = sources[: np.count_nonzero(sources >= 0)]
    steps = np.diff(run)
    return bool((run >= 0).all() and (steps >= 0).all() and (steps == steps[:1]).all())


def _sliced(elements: jax.Array, sources: np.ndarray) -> jax.Array:
    run = sources[sources >= 0]
    if not run.size:
        return jnp.zeros(len(sources), elements.dtype)
    if run[0] == run[-1]:
        picked = jnp.broadcast_to(elements[run[0]], run.shape)
    else:
        picked = lax.slice(elements, (run[0],), (run[-1] + 1,), (run[1] - run[0],))
    return jnp.pad(picked, (0, len(sources) - len(run)))


def _regroup_bytes(math: Evaluator, x: Encoded, *, dtype: DType) -> list[Encoded]:
    """Both types are unsigned integers. The lowest byte comes first."""
    words = jnp.ravel(x.array)
    if dtype.bits > x.dtype.bits:
        words = words.reshape(-1, dtype.bits // x.dtype.bits)
    return [Encoded(lax.bitcast_convert_type(words, dtype.numpy).ravel(), dtype)]


def _take_lanes(math: Evaluator, x: Encoded, positions: Encoded) -> list[Encoded]:
    return [x.moved(take(x.array, positions.array.astype(np.int32)))]


def _counts_below(flags: jax.Array) -> jax.Array:
    return jnp.cumsum(flags, dtype=np.int32) - flags


def _count_below(math: Evaluator, flags: Encoded) -> list[Encoded]:
    return [Encoded(_counts_below(flags.array), I32)]


def _squeeze_lanes(math: Evaluator, x: Encoded, flags: Encoded) -> list[Encoded]:
    targets = jnp.where(flags.array, _counts_below(flags.array), flags.array.size)
    packed = jnp.zeros_like(x.array).at[targets].set(x.array, mode="drop")
    return [x.moved(packed), Encoded(flags.array.sum(dtype=np.int64), I64)]


def _reduce_lanes(math: Evaluator, x: Encoded, *, op: str, count: int) -> list[Encoded]:
    numerics = math.numerics
    groups = x.array.reshape(count, -1)
    if reductions.only_chooses(numerics, op):
        return [x.moved(extremes.extreme(groups, numerics.computed_in(x.dtype), 1, largest=op == "maximum"))]
    if not x.dtype.is_float and op == "add":
        return [x.moved(groups.sum(1, groups.dtype))]
    return [x.moved(reductions.reduce_tile(numerics, op, x.dtype, groups, (1,)))]


def _find_lane(math: Evaluator, x: Encoded, flags: Encoded, *, largest: bool, dtype: DType) -> list[Encoded]:
    """No inactive lane may be better than an active one. NaN is the best, and with no active lane it is 0."""
    numerics = math.numerics
    if not x.dtype.is_float:
        keys = x.array if largest else ~x.array
    else:
        if numerics.path is Path.INTERVAL:
            values = numerics.decisions.keys_for_extreme(Interval.of(x.array), 0, largest=largest)
        else:
            values = numerics.without_tangent(x.array, x.dtype)
        keys = floats.flip_negatives(floats.signed_bits(values))
        is_nan = floats.is_nan(values, numerics.computed_in(x.dtype))
        keys = jnp.where(is_nan, np.iinfo(keys.dtype).max, keys if largest else ~keys)
    is_best = flags.array & (keys == keys.max())
    return [Encoded(jnp.argmax(is_best, keepdims=True).astype(dtype.numpy), dtype)]


def _count_bytes(
    math: Evaluator, x: Encoded, flags: Encoded, *, first: int, size: int, accumulates: bool
) -> list[Encoded]:
    ones = flags.array.astype(np.uint16)
    counts = jnp.zeros(_BYTE_VALUES, np.uint16).at[x.array.astype(np.int32)].add(ones)
    if accumulates:
        counts = counts.cumsum(dtype=np.uint16)
    return [Encoded(counts[first : first + size], U16)]


def _repeated_lanes(math: Evaluator, x: Encoded) -> list[Encoded]:
    """Negative lanes take no part."""
    equals_earlier = jnp.tril(x.array[:, None] == x.array, k=-1).any(axis=1)
    return [Encoded(equals_earlier & (x.array >= 0), BOOL)]


OPS = (
    ArrayOp("repeated_lanes", "Whether each lane equals one before it.", _repeated_lanes),
    ArrayOp("move_lanes", "Each lane from a fixed lane of the inputs, or zero.", _move_lanes, RuleKind.MOVES),
    ArrayOp("regroup_bytes", "The same bytes as integers of another width.", _regroup_bytes, RuleKind.MOVES),
    ArrayOp("take_lanes", "The lane at each position.", _take_lanes, RuleKind.MOVES),
    ArrayOp("squeeze_lanes", "The flagged lanes first, and their count.", _squeeze_lanes, RuleKind.MOVES),
    ArrayOp("count_below", "How many flags are set below each lane.", _count_below),
    ArrayOp(
        "reduce_lanes",
        "Equal groups of lanes, each combined as a tree, neighbours first.",
        _reduce_lanes,
        RuleKind.FAST,
        is_piecewise_linear=True,
    ),
    ArrayOp("find_lane", "The first flagged lane that is the largest or the smallest.", _find_lane),
    ArrayOp("count_bytes", "How many flagged bytes have each value, or at most that.", _count_bytes),
)
