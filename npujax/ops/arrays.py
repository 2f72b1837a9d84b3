"""The row that defines an op on whole arrays, and the typed array that rules and engines pass around."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import jax
import numpy as np

from npujax.ops.dtypes import DType


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Encoded:
    """An array in the form that `Numerics.encode` gives it, with its element type.

    On the fast path a float is either *raw* or *guarded*. A raw one has the bits that memory had, and must be
    guarded before any arithmetic. In a guarded one, a NaN means that the exact path is needed. `Evaluator`
    converts between the two, so other code only passes `is_raw` on.
    """

    array: jax.Array
    dtype: DType = field(metadata={"static": True})
    is_raw: bool = field(default=False, metadata={"static": True})

    @staticmethod
    def static(size: float, dtype: DType) -> Encoded:
        """Return an integer scalar whose value a rule can see."""
        return Encoded(np.asarray(size, dtype.numpy), dtype)  # type: ignore[arg-type]

    def moved(self, array: jax.Array) -> Encoded:
        """Return a rearrangement of these elements: a slice, a transpose or a broadcast."""
        return replace(self, array=array)

    @property
    def static_size(self) -> int | None:
        """The value of an integer scalar that is known before the run, or None."""
        return int(self.array) if isinstance(self.array, np.ndarray) else None


class RuleKind(Enum):
    """How the evaluator treats a rule on the fast path."""

    # It computes on the exact path even in a fast run. This is slow, and right whatever the rule does.
    EXACT = auto()
    # Its operands are guarded. It promises that a NaN in a float that it drops could not change a result.
    FAST = auto()
    # Its operands are guarded. It promises to do nothing with floats but move them and pass them to `math`.
    COMPOSED = auto()
    # It promises to do nothing with floats but move them, so raw bits pass through.
    MOVES = auto()


@dataclass(frozen=True)
class ArrayOp:
    """An op such as a reduction or a sort.

    `rule(math, *operands, **attributes)` returns the results. `math` is an `Evaluator` for the arithmetic,
    and operands and results are `Encoded`. A rule sees neither lanes nor memory.
    """

    name: str
    doc: str
    rule: Callable[..., Sequence[Encoded]]
    kind: RuleKind = RuleKind.EXACT
    is_piecewise_linear: bool = False  # then its derivative is finite at zero, and can be taken in float32

    @property
    def has_finite_slopes(self) -> bool:
        return self.is_piecewise_linear or self.kind is RuleKind.MOVES
