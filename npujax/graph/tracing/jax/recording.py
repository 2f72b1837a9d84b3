"""What a traced JAX function keeps beside its graph: assumed sizes, result names and derivative rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from npujax.diagnostics import Location, error
from npujax.graph.ir import Value
from npujax.graph.tracing.jax.replay import Replay, Setting
from npujax.graph.tracing.sizes import Minimum, evaluated, parsed


@dataclass(frozen=True, eq=False)
class Recording:
    """The `Origin` of a module that was traced from JAX."""

    args: tuple[Value, ...]
    structure: Any  # the JAX tree of results that have names, or None
    minimums: tuple[Minimum, ...]
    replay: Replay | None
    keeps_f64: bool
    at: Location | None

    def check(self, shapes: Sequence[Any]) -> None:
        lengths = self._lengths(shapes)
        for minimum in self.minimums:
            _check_minimum(minimum, lengths)

    def packed(self, results: Sequence[Any]) -> Any:
        return self.structure and self.structure.unflatten(results)

    def differentiable(self, arrays: Sequence[Any], *, float64: bool) -> tuple[Any, ...]:
        if self.replay is None:
            message = "a copy of a traced program has no derivatives"
            raise error("unsupported", message, self.at, help="trace the function again")
        setting = Setting(self._lengths([x.shape for x in arrays]), float64, self.keeps_f64, self.at)
        return tuple(self.replay(setting, [jnp.asarray(x, setting.dtype(x.dtype)) for x in arrays]))

    def _lengths(self, shapes: Sequence[Any]) -> dict[str, int]:
        pairs = zip(self.args, shapes, strict=True)
        return {name: shape[axis] for arg, shape in pairs for axis, name in enumerate(arg.axis_names) if name}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the jaxpr, which cannot be pickled: a sweep sends programs to other processes."""
        return vars(dataclasses.replace(self, replay=None))


def _check_minimum(minimum: Minimum, lengths: dict[str, int]) -> None:
    try:
        size = evaluated(parsed(minimum.size), lengths)
    except ZeroDivisionError:
        raise error("divide-by-zero", "a size is divided by zero", minimum.at) from None
    if size < minimum.least:
        given = ", ".join(f"{name} is {length}" for name, length in lengths.items())
        hint = "JAX traces a named axis as if it were never empty; trace this case with a number in its spec"
        message = f"{minimum.what} needs {minimum.size} >= {minimum.least}, but {given}"
        raise error("shape", message, minimum.at, help=hint)
