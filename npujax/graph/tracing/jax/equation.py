"""One equation of a jaxpr, with its operands already translated, as the rule for its primitive sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npujax.graph.tracing.emitter import Array, Emitter, Shape
from npujax.ops.dtypes import DType


@dataclass(frozen=True)
class Equation:
    name: str  # of the JAX primitive
    inputs: Sequence[Array]
    params: Mapping[str, Any]
    shapes: Sequence[Shape]  # of the results
    dtype: DType  # of the first result

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


Rule = Callable[[Emitter, Equation], Array | Sequence[Array]]
