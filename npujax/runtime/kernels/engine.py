"""Says which engine would run a call, and why, without importing JAX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from npujax.kernel.analysis import Analysis
from npujax.kernel.analysis.loops import ITERATIONS_PER_STEP
from npujax.runtime.arrays import is_traced
from npujax.runtime.kernels.call import Shaped
from npujax.simt import selection
from npujax.simt.declined import Declined
from npujax.simt.dense.state import LaunchConfig


@dataclass(frozen=True)
class EngineReport:
    name: Literal["dense", "grid"]
    reasons: tuple[str, ...]

    def lines(self) -> list[str]:
        first, *others = self.reasons
        return [f"{self.name}: {first}", *others]


def report_engine(
    analysis: Analysis, arrays: Sequence[Any], blocks: int, max_steps: int, order_seed: int | None
) -> EngineReport:
    parameters = analysis.module.parameters
    constants = []
    unknown = []
    for number, variable in selection.specialisation_constants(analysis).items():
        if isinstance(arrays[number], Shaped) or is_traced(arrays[number]):
            unknown.append(parameters[number].name)
        else:
            constants.append((variable, int(np.asarray(arrays[number]))))
    config = LaunchConfig(blocks, tuple(constants), ITERATIONS_PER_STEP * max_steps, order_seed is not None)
    chosen = selection.choose(analysis, config)
    notes = []
    if unknown and not selection.declined_for_any_scalars(analysis):
        notes.append(f"a launch may choose otherwise, since it knows {', '.join(unknown)}")
    if isinstance(chosen, Declined):
        return EngineReport("grid", (str(chosen), *notes))
    fallbacks = [f"but {launch.name} runs on the grid: {why}" for launch, why in chosen.fallbacks.items()]
    return EngineReport("dense", ("it is large, and can run on whole arrays", *fallbacks, *notes))
