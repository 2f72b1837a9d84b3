"""The `Inspector` of a PyPTO Pro kernel. What needs JAX is imported when it is first used."""

from __future__ import annotations

import dataclasses
import functools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Error
from npujax.golden import kernel_labels, kernel_recipes
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Label
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.inputs import Recipe
from npujax.golden.inspector import Inspector, source_digest
from npujax.golden.numbers import Array
from npujax.kernel.analysis import MAX_TENSOR_BYTES, Analysis
from npujax.ops.dtypes import DType
from npujax.pypto.types import StorageType
from npujax.runtime.kernels.call import Call
from npujax.runtime.kernels.function import KernelFunction

if TYPE_CHECKING:
    from npujax.golden.atomics import NoOrder, Replay, Undecided

_LONG_KERNEL = 1000  # with this many statements, each cause takes several seconds to compile


@dataclass(frozen=True, eq=False)
class KernelInspector(Inspector):
    runnable: KernelFunction

    max_tensor_bytes = MAX_TENSOR_BYTES

    def _call(self) -> Call:
        return self.runnable.describe(self.arguments)

    def _analysis(self) -> Analysis:
        return self._call().analysis

    def special_recipes(self) -> dict[int, Recipe]:
        return kernel_recipes.special_recipes(self._analysis())

    def identity(self) -> dict[str, Any]:
        analysis = self._analysis()
        places = (analysis.module.at, *(statement.at for statement in analysis.statements))
        files = dict.fromkeys(at.file for at in places)
        constants = self.runnable.variant.constants
        types = self.runnable.variant.definition.datatype
        return {
            "kind": "pypto",
            "name": self.runnable.name,
            "file": Path(analysis.module.at.file).name,
            "sha256": source_digest("".join(line for file in files for line in linecache.getlines(file))),
            "tiling_key": {name: int(x) for name, x in constants.items() if name not in types.values()},
            "datatype": {parameter: _type_name(constants[name]) for parameter, name in types.items()},
            **self.runnable.variant.launch_extents(self.runnable.options.blocks),
        }

    def writers(self) -> Sequence[Array] | None:
        try:
            by_output = self.runnable.writers(*self.arguments)
        except Error:  # too large to trace
            return None
        return [np.stack(pair).astype(np.int32) for pair in by_output.values()]

    def labels(self) -> list[Label]:
        from npujax.golden.atomics import order_dependent

        analysis = self._analysis()
        pairs = zip(kernel_labels.labels(analysis), order_dependent(analysis), strict=True)
        return [dataclasses.replace(label, reordered=reordered) for label, reordered in pairs]

    def bounds(self) -> list[Bound] | None:
        from npujax.golden.bounds.kernels import kernel_bounds

        call = self._call()
        # On intervals a constant such as 1 / 3 stands for all that round to it, and an argument is exact.
        instances = functools.partial(self.runnable.instances, call, lifts_fractions=False)
        return kernel_bounds(call.analysis, self.runnable.options, self.arguments, instances)

    def find_order(self, actuals: Sequence[Array | None]) -> Replay | NoOrder | Undecided:
        from npujax.golden.atomics import find_order

        return find_order(self.runnable, self.arguments, actuals)

    def bounds_in(self, order: Replay) -> list[Bound] | None:
        from npujax.golden.bounds.kernels import kernel_bounds

        return kernel_bounds(order.analysis, self.runnable.options, order.arrays)

    def trace_nonfinite(self, outputs: Mapping[int, Array]) -> list[str]:
        from npujax.golden.explain.nonfinite import in_kernel

        return [in_kernel(self.runnable, self._call(), output) for output in outputs.values()]

    def summed_outputs(self) -> set[int]:
        from npujax.golden.explain.kernel_faults import summed_outputs

        return summed_outputs(self._analysis())

    def hypotheses(
        self, base: Outputs, actuals: Outputs
    ) -> tuple[Iterator[Hypothesis], Iterator[Hypothesis]]:
        from npujax.golden.explain.kernel_hypotheses import KernelHypotheses

        hypotheses = KernelHypotheses(self.runnable, self._call(), base, actuals)
        return hypotheses.causes(self.run), hypotheses.magnifiers()

    def shortlist(self, base: Outputs, actuals: Outputs) -> Iterator[Hypothesis] | None:
        from npujax.golden.explain.kernel_hypotheses import KernelHypotheses

        if len(self._analysis().statements) < _LONG_KERNEL:
            return None
        return KernelHypotheses(self.runnable, self._call(), base, actuals).gross_causes(self.run)


def _type_name(dtype: DType | StorageType) -> str:
    return dtype.to_string() if isinstance(dtype, StorageType) else dtype.numpy.name
