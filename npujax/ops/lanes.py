"""The array ops that move the lanes of registers. Each array has one axis."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax.ops.arrays import ArrayOp, Encoded, RuleKind
from npujax.ops.dtypes import DType
from npujax.ops.evaluate import Evaluator
from npujax.ops.indexing import take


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


OPS = (
    ArrayOp("move_lanes", "Each lane from a fixed lane of the inputs, or zero.", _move_lanes, RuleKind.MOVES),
    ArrayOp("regroup_bytes", "The same bytes as integers of another width.", _regroup_bytes, RuleKind.MOVES),
)
