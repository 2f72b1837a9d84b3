"""The `Runnable` of an HFusion graph, which users also call as a function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, announce
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Module
from npujax.graph.moves import may_drop_floats
from npujax.runtime.arrays import is_traced
from npujax.runtime.graphs.dropped_casts import dropped_casts
from npujax.runtime.graphs.fused import FusedGraph, fuse_graph
from npujax.runtime.graphs.options import GraphOptions
from npujax.runtime.graphs.plan import entry_of
from npujax.runtime.graphs.signature import Signature, parameters_of, signature_of, sizes_of, typed_arguments
from npujax.runtime.graphs.sized import SizedGraph
from npujax.runtime.plan import Plan
from npujax.runtime.runnable import OutputType, Parameter
from npujax.targets import find_target

if TYPE_CHECKING:
    from npujax.ops.faults import Faults, Outcome
    from npujax.ops.numerics import Numerics
    from npujax.runtime.executable import Computation, Executable

_SIGNATURES_KEPT = 256


class Program:
    """What `npujax.load`, `parse` and `trace` return. Call it with every argument of its MLIR function."""

    def __init__(self, module: Module, options: GraphOptions) -> None:
        self.module = module
        self.options = options  # as the user gave them; `fused.options` also has the module's target
        if options.target is None and module.target:
            options = options.updated(target=find_target(module.target))
        self.fused: FusedGraph = fuse_graph(module, options)
        self._sized = functools.lru_cache(_SIGNATURES_KEPT)(self.at)
        self._executable = functools.lru_cache(_SIGNATURES_KEPT)(self._new_executable)
        self._last_call: dict[Any, Executable] = {}  # by the types of its arguments, if they need no checking

    def __repr__(self) -> str:
        entry = self.module.entry
        arguments = ", ".join(f"{arg}: {arg.type}" for arg in entry.args)
        results = ", ".join(str(value.type) for value in entry.results)
        return f"<npujax.Program @{entry.name}({arguments}) -> ({results})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A sweep's worker is sent the module and the options, and compiles for itself."""
        return Program, (self.module, self.options)

    def __deepcopy__(self, memo: Any) -> Program:
        """A program never changes, and a copy of a traced one would lose its derivatives."""
        return self

    def __call__(self, *arguments: Any) -> Any:
        """Return one array, or a tuple of them. This works under `jax.jit`, `vmap`, `grad` and `jvp`."""
        outcome = self.run(*arguments)
        for finding in self.fused.warnings:
            announce(finding, stacklevel=2)
        if outcome.faults is not None:
            from npujax.ops.faults import raise_faults

            raise_faults(outcome.faults)
        return self._packed(outcome.results)

    def with_faults(self, *arguments: Any) -> tuple[Any, Faults]:
        from npujax.lowering.frame import NO_SITES, Findings

        outcome = self.run(*arguments)
        return self._packed(outcome.results), outcome.faults or Findings.nothing().faults(NO_SITES)

    def to_mlir(self) -> str:
        """Return the graph as it was read or traced, as text that the vendor's compiler accepts."""
        from npujax.graph.mlir.printer import rejections, to_mlir

        for finding in rejections(self.module):
            announce(finding, stacklevel=2)
        return to_mlir(self.module)

    # The methods of `Runnable`.

    @property
    def name(self) -> str:
        return self.module.entry.name

    def with_options(self, **options: Any) -> Program:
        """Return the same graph with some options changed."""
        return Program(self.module, self.options.updated(**options)) if options else self

    def parameters(self, *described: Any) -> list[Parameter]:
        return parameters_of(self.fused)

    def outputs(self, *described: Any) -> list[OutputType]:
        sized = self.sized(described)
        return [
            OutputType(declared.name.removeprefix("%"), declared.type.dtype, sized.shape(value))
            for declared, value in zip(self.module.entry.results, self.fused.graph.results, strict=True)
        ]

    def flattened(self, *described: Any) -> Sequence[Any]:
        return described

    def arrays(self, *arguments: Any) -> list[np.ndarray[Any, Any]]:
        return [np.asarray(array) for array in typed_arguments(self.fused, arguments)]

    def plan(self, *arguments: Any) -> Plan:
        """Give each argument's shape, an array, or a scalar. With none, dynamic tilings stay expressions."""
        sized = self._sized_if_known(arguments)
        options = self.fused.options
        entries = tuple(entry_of(kernel, sized) for kernel in self.fused.kernels)
        return Plan(
            self.fused.graph.name, options.chip.name, options.mode, entries, lambda: self.findings(sized)
        )

    def ir_text(self, *described: Any) -> str:
        from npujax.graph.mlir.printer import to_mlir

        return to_mlir(self.module).rstrip()

    def check(self, *described: Any) -> list[Diagnostic]:
        if not described or any(isinstance(given, tuple) for given in described):
            return self.findings(self._sized_if_known(described))
        found = self.findings(self.sized(typed_arguments(self.fused, described)))
        if any(finding.severity == "error" for finding in found):
            return found
        faults = self.run(*described).faults
        return found + faults.diagnostics if faults else found

    def run(self, *arguments: Any) -> Outcome:
        try:
            types = tuple([(type(given), given.shape, given.dtype) for given in arguments])
        except AttributeError:
            types = None
        executable = self._last_call.get(types)
        if executable:
            return executable(*arguments)
        arrays = typed_arguments(self.fused, arguments)
        executable = self._executable(signature_of(self.fused, arrays))
        pairs = zip(arrays, arguments, strict=True)
        are_as_given = all(array is given and not is_traced(array) for array, given in pairs)
        if types and are_as_given and not self.fused.shapes.size_arguments:
            self._last_call = {types: executable}
        return executable(*arrays)

    # What only a graph has.

    def sized(self, described: Sequence[Any]) -> SizedGraph:
        """Return the graph at the sizes of these arguments or shapes. The latest sizes are kept."""
        return self._sized(signature_of(self.fused, described))

    def at(self, signature: Signature) -> SizedGraph:
        """Return the graph at the sizes of a signature, or refuse them. Nothing is kept."""
        sizes = sizes_of(self.fused, signature)
        if self.module.origin:
            self.module.origin.check(signature)
        self.fused.shapes.check(sizes)
        return SizedGraph(self.fused, sizes)

    def as_written(self) -> Program:
        """Return the same module in `source` mode, without the schedule, which is for the compiled graph."""
        options = dataclasses.replace(self.options, mode="source", scheduler=None, tile_sizes=None)
        return Program(self.module, options)

    def findings(self, sized: SizedGraph) -> list[Diagnostic]:
        """Return the errors and warnings that are known without running."""
        if sized.sizes is None:
            return list(self.findings_at_any_size)
        return list(dict.fromkeys([*sized.faults, *self.findings_at_any_size]))

    @cached_property
    def findings_at_any_size(self) -> list[Diagnostic]:
        """The findings that need no sizes. The vendor's compiler lays out UB, and overflows, without any."""
        fused = self.fused
        is_compiled = self.options.mode == "compiled"
        if is_compiled and not (self.options.scheduler or self.options.tile_sizes):
            return [*fused.compiler_overflows, *fused.warnings]
        options = dataclasses.replace(fused.options, mode="compiled", scheduler=None, tile_sizes=None)
        compiled = fuse_graph(self.module, options)
        overflows = [dataclasses.replace(found, severity="warning") for found in compiled.compiler_overflows]
        dropped = [] if is_compiled else dropped_casts(self.module, compiled.warnings)
        return [*fused.warnings, *overflows, *dropped]

    def _sized_if_known(self, described: Sequence[Any]) -> SizedGraph:
        """With no arguments, take the declared shapes, or leave the sizes open if any is dynamic."""
        if described:
            return self.sized(described)
        shapes = [arg.type.shape for arg in self.fused.graph.args]
        if self.fused.shapes.size_arguments or any(None in shape for shape in shapes):
            return SizedGraph(self.fused, None)
        return self.sized(shapes)

    def _packed(self, results: Sequence[Any]) -> Any:
        """Return the results as a call does: as the traced function's dict or named tuple, if it had one."""
        named = self.module.origin and self.module.origin.packed(results)
        if named:
            return named
        return results[0] if len(results) == 1 else results

    def _new_executable(self, signature: Signature) -> Executable:
        from npujax.ops.numerics import Numerics
        from npujax.runtime.executable import Executable

        sized = self._sized(signature)
        if sized.faults:
            raise Error(*sized.faults)
        graph = self.fused.graph
        # The fast path starts a NaN-ignoring reduce from an infinity, which only a reduce of nothing shows.
        has_empty_tensor = any(0 in sized.shape(value) for value in graph.values())
        return Executable(
            sized.lowered,
            Numerics.of(self.fused.options),
            try_fast=not has_empty_tensor,
            differentiated=self._tangent_path(signature),
            native_slopes=not any(map(may_drop_floats, nodes_within(graph))),
        )

    def _tangent_path(self, signature: Signature) -> Computation | None:
        """Return what to differentiate in place of this graph, if its own derivatives would be wrong."""
        from npujax.ops.faults import Outcome

        origin = self.module.origin

        def as_traced(numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
            assert origin is not None
            return Outcome(origin.differentiable(arrays, float64=numerics.float64), None)

        def as_written(numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
            return self.as_written()._executable(signature)(*arrays)._replace(faults=None)

        if origin:  # a graph holds values only: not `stop_gradient`, nor a function's own derivative rule
            return as_traced
        if self.options.mode == "compiled":  # an expansion's clamps and bit tricks have slopes of their own
            return as_written
        return None
