"""A call whose arguments are like those of an earlier one, and need not be examined again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.ops.dtypes import F32, DType
from npujax.pypto.parameters import Argument
from npujax.pypto.vf.reach import NEEDED
from npujax.runtime.kernels.storage import Aliases

if TYPE_CHECKING:
    from npujax.ops.faults import Outcome

_LARGEST_SINGLE = float(np.finfo(np.float32).max)


def likeness(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return all that binding looks at, but for the values of scalars and where in memory the arrays lie."""
    return tuple([(type(x), getattr(x, "shape", None), getattr(x, "dtype", None)) for x in arguments])


def aliases_among(described: Sequence[Argument]) -> Aliases:
    return tuple((number, each.same_as) for number, each in enumerate(described) if each.same_as is not None)


@dataclass(frozen=True)
class Repeat:
    run: Callable[[Sequence[Any]], Outcome]
    described: tuple[Argument, ...]
    numbers: tuple[tuple[int, DType], ...]  # the arguments that are Python numbers; others pass as they are
    outputs: dict[str, int]  # each with the number of its argument

    def finish(self, arguments: Sequence[Any]) -> dict[str, Any] | None:
        """Return the outputs by name, or raise the fault. Return None if the call needs a closer look."""
        from npujax.ops.faults import NO_FAULT, raise_faults

        arrays = list(arguments)
        for position, dtype in self.numbers:
            number = arrays[position]
            if dtype == F32 and type(number) is float and abs(number) <= _LARGEST_SINGLE:
                arrays[position] = np.float32(number)
            elif dtype.kind in ("int", "uint") and dtype.limits[0] <= number <= dtype.limits[1]:
                arrays[position] = dtype.numpy.type(number)
            elif dtype == F32 and type(number) is int and abs(number) <= 2**24:
                arrays[position] = np.float32(number)
            else:
                return None
        outcome = self.run(arrays)
        assert outcome.faults is not None
        if outcome.faults.site.item() != NO_FAULT:
            if outcome.faults.diagnostics[0].subcode in NEEDED:
                return None
            raise_faults(outcome.faults)
        return dict(zip(self.outputs, outcome.results, strict=True))
