"""The options of a graph: the shared ones, and those of fusion."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from npujax.autoschedule.scheduler import Scheduler
from npujax.diagnostics import error
from npujax.fusion.options import FusionOptions
from npujax.options import FOR_KERNELS, FUSION_OPTIONS, Options


@dataclass(frozen=True)
class GraphOptions(Options):
    fusion: FusionOptions = field(default_factory=FusionOptions)

    def updated(self, **given: Any) -> GraphOptions:
        for name in (*FOR_KERNELS, "tiling_key", "datatype", "grid", "threads"):
            if given.pop(name, None) is not None:
                raise error("usage", f"the option {name} is for PyPTO Pro kernels; graphs do not take it")
        for_fusion = {name: given.pop(name, None) for name in FUSION_OPTIONS}
        fusion = {name: value for name, value in for_fusion.items() if value is not None}
        scheduler = given.get("scheduler")
        if isinstance(scheduler, type) and issubclass(scheduler, Scheduler):
            try:
                given["scheduler"] = scheduler()
            except TypeError as problem:
                raise error("usage", f"cannot make a {scheduler.__name__}: {problem}") from None
        elif scheduler is not None and not isinstance(scheduler, Scheduler):
            raise error("usage", f"scheduler must be an npujax.autoschedule.Scheduler, not {scheduler!r}")
        shared = super().updated(**given)
        assert isinstance(shared, GraphOptions)
        return dataclasses.replace(shared, fusion=dataclasses.replace(self.fusion, **fusion))

    def suggested_names(self) -> list[str]:
        return [*super().suggested_names(), *FUSION_OPTIONS]
