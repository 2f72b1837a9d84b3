"""Runs the rule of an array op on many sets of operands at once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from npujax.kernel import ir
from npujax.ops.array_ops import ARRAY_OPS
from npujax.ops.arrays import Encoded
from npujax.ops.evaluate import Evaluator


def call_for_each(
    math: Evaluator,
    statement: ir.Call,
    shared: Mapping[int, Encoded],
    own: Mapping[int, Encoded],
    active: jax.Array,
    rank: int,
) -> list[Encoded]:
    """Call the rule for each position along the first `rank` axes of `active` and of the `own` operands.

    The keys of `shared` and `own` are places among the operands.
    """
    op = ARRAY_OPS[statement.op]

    def one_call(arrays: dict[int, Encoded], is_active: jax.Array) -> tuple[list[Encoded], list[jax.Array]]:
        inner = math.nested()
        by_place = {**shared, **arrays}
        operands = [by_place[place] for place in sorted(by_place)]
        return inner.call(op, operands, statement.attributes, is_active, statement.at), inner.needs_exact

    all_calls: Any = one_call
    for _ in range(rank):
        all_calls = jax.vmap(all_calls)
    results, flags = all_calls(dict(own), active)
    math.needs_exact += flags
    return list(results)
