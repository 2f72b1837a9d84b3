"""An HFusion graph that can be planned, checked and called."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, announce, error
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Module, Node, Origin, Value
from npujax.graph.moves import may_drop_floats
from npujax.runtime.arrays import is_traced, scalar_argument, tensor_argument
from npujax.runtime.graphs.dropped_casts import dropped_casts
from npujax.runtime.graphs.fused import FusedGraph, fuse_graph
from npujax.runtime.graphs.options import GraphOptions
from npujax.runtime.graphs.sized import SizedGraph
from npujax.runtime.host import as_numpy
from npujax.runtime.parameters import Parameter, uses
from npujax.runtime.plan import Plan
from npujax.targets import find_target

if TYPE_CHECKING:
    from npujax.lowering.program import Lowered
    from npujax.ops.faults import Outcome
    from npujax.ops.numerics import Numerics
    from npujax.runtime.executable import Executable

Signature = tuple[
    tuple[int, ...] | int | None, ...
]  # for each argument its shape, or its value if it is a size

_PLANS_KEPT = 256


@dataclass(frozen=True, eq=False)
class Sized:
    """A program at one set of sizes."""

    plan: SizedGraph
    as_written: Callable[[], Sized] | None = None  # of a program that the compiler's passes have rewritten
    origin: Origin | None = None

    @cached_property
    def lowered(self) -> Lowered:
        from npujax.lowering.frame import Sites
        from npujax.lowering.program import Lowered

        plan, planner = self.plan, self.plan.fused
        steps = [step if isinstance(step, Node) else plan.scheduled[step] for step in planner.in_order()]
        scheduled = (node for kernel in plan.scheduled.values() for node in kernel.schedule.kernel.nodes)
        sites = Sites(tuple(dict.fromkeys((*nodes_within(planner.graph), *scheduled))))
        return Lowered(planner.graph, planner.shapes, steps, plan.sizes or {}, planner.options, sites)

    @cached_property
    def executable(self) -> Executable:
        from npujax.ops.numerics import Numerics
        from npujax.runtime.executable import Executable

        if self.plan.faults:
            raise Error(*self.plan.faults)
        # The fast path starts a NaN-ignoring reduce from an infinity, which only a reduce of nothing shows.
        has_nothing = any(0 in self.plan.shape(value) for value in self.plan.fused.graph.values())
        numerics = Numerics.of(self.plan.fused.options)
        smooth = self._as_traced if self.origin else self._smooth if self.as_written else None
        drops = any(map(may_drop_floats, nodes_within(self.plan.fused.graph)))
        return Executable(
            self.lowered, numerics, try_fast=not has_nothing, smooth=smooth, native_slopes=not drops
        )

    def _as_traced(self, numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
        """A graph holds values only: not `stop_gradient`, nor a function's own derivative rule."""
        from npujax.ops.faults import Outcome

        assert self.origin is not None
        return Outcome(self.origin.differentiable(arrays, float64=numerics.float64), None)

    def _smooth(self, numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
        """An expansion's clamps, selects and bit tricks have slopes of their own, which are not the op's."""
        assert self.as_written is not None
        return self.as_written().executable(*arrays)._replace(faults=None)


class Program:
    """What `npujax.load`, `parse` and `trace` return. Call it with every argument of its MLIR function."""

    def __init__(self, module: Module, options: GraphOptions) -> None:
        self._module = module
        self._options = options
        if options.target is None and module.target:
            options = options.updated(target=find_target(module.target))
        self._planner: FusedGraph = fuse_graph(module, options)
        self._sized = functools.lru_cache(_PLANS_KEPT)(self._at)
        self._ready: dict[Any, Executable] = {}  # the last call, if one like it needs no checking

    def __repr__(self) -> str:
        entry = self._module.entry
        arguments = ", ".join(f"{arg}: {arg.type}" for arg in entry.args)
        results = ", ".join(str(value.type) for value in entry.results)
        return f"<npujax.Program @{entry.name}({arguments}) -> ({results})>"

    def __call__(self, *arguments: Any) -> Any:
        """Return one array, or a tuple of them. This works under `jax.jit`, `vmap`, `grad` and `jvp`."""
        outcome = self._outcome(arguments)
        for finding in self._planner.warnings:
            announce(finding, stacklevel=2)
        if outcome.faults is not None:
            from npujax.ops.faults import raise_faults

            raise_faults(outcome.faults)
        return self._packed(outcome.results)

    def plan(self, *arguments: Any) -> Plan:
        """Give each argument's shape, an array, or a scalar. With none, dynamic tilings stay expressions."""
        graph = self._planner.graph
        if arguments:
            self._check_count(arguments)
            signature = tuple(map(self._described, graph.args, arguments))
        elif self._planner.shapes.size_arguments or any(None in arg.type.shape for arg in graph.args):
            return Plan(SizedGraph(self._planner, None).to_dict, lambda: list(self._of_any_size))
        else:
            signature = tuple(self._described(arg, arg.type.shape) for arg in graph.args)
        return Plan(self._sized(signature).plan.to_dict, functools.partial(self._findings, signature))

    def with_options(self, **options: Any) -> Program:
        """Return the same graph with some options changed."""
        return Program(self._module, self._options.updated(**options)) if options else self

    def to_mlir(self) -> str:
        """The graph as it was read or traced, as text that the vendor's compiler accepts."""
        from npujax.graph.mlir.printer import rejections, to_mlir

        for finding in rejections(self._module):
            announce(finding, stacklevel=2)
        return to_mlir(self._module)

    def _packed(self, results: Sequence[Any]) -> Any:
        named = self._module.origin and self._module.origin.packed(results)
        return named or (results[0] if len(results) == 1 else results)

    def _parameters(self) -> list[Parameter]:
        graph, shapes = self._planner.graph, self._planner.shapes

        def named(size: Any) -> int | str:
            size = shapes.canonical(size)
            return size if isinstance(size, int) else str(size)

        return [
            Parameter(
                arg.name.removeprefix("%"),
                arg.type.dtype,
                tuple(map(named, shapes.shape(arg))) if arg.type.is_tensor else None,
                use,
                str(named(shapes.size_arguments[arg])) if arg in shapes.size_arguments else None,
            )
            for arg, use in uses(graph).items()
        ]

    def _findings(self, signature: Signature) -> list[Diagnostic]:
        """What is known without running."""
        return list(dict.fromkeys([*self._sized(signature).plan.faults, *self._of_any_size]))

    @cached_property
    def _of_any_size(self) -> list[Diagnostic]:
        """The compiler settles its memory before it knows any size."""
        planner = self._planner
        if self._options.mode == "compiled" and not (self._options.scheduler or self._options.tile_sizes):
            return [*planner.compiler_overflows, *planner.warnings]
        options = dataclasses.replace(planner.options, mode="compiled", scheduler=None, tile_sizes=None)
        compiled = fuse_graph(self._module, options)
        overflows = [dataclasses.replace(found, severity="warning") for found in compiled.compiler_overflows]
        is_as_written = self._options.mode != "compiled"
        dropped = dropped_casts(self._module, compiled.warnings) if is_as_written else []
        return [*planner.warnings, *overflows, *dropped]

    def _bind(self, arguments: Sequence[Any]) -> tuple[Signature, list[Any]]:
        self._check_count(arguments)
        graph, float64, arrays = self._planner.graph, self._options.mode == "float64", []
        for arg, given in zip(graph.args, arguments, strict=True):
            convert = (
                tensor_argument if arg.type.is_tensor and not _is_number(arg, given) else scalar_argument
            )
            arrays.append(
                convert(
                    as_numpy(given, arg.name, graph.at), arg.type.dtype, arg.name, graph.at, float64=float64
                )
            )
        return tuple(map(self._described, graph.args, arrays)), arrays

    def _outcome(self, arguments: Sequence[Any]) -> Outcome:
        try:
            described = tuple([(type(given), given.shape, given.dtype) for given in arguments])
        except AttributeError:
            described = None
        if ready := self._ready.get(described):
            return ready(*arguments)
        signature, arrays = self._bind(arguments)
        executable = self._sized(signature).executable
        is_as_given = all(a is b and not is_traced(a) for a, b in zip(arrays, arguments, strict=True))
        if described and is_as_given and not self._planner.shapes.size_arguments:
            self._ready = {described: executable}
        return executable(*arrays)

    def _check_count(self, arguments: Sequence[Any]) -> None:
        graph = self._planner.graph
        if len(arguments) != len(graph.args):
            expected = ", ".join(f"{arg}: {arg.type}" for arg in graph.args)
            message = f"@{graph.name} takes {len(graph.args)} arguments, but got {len(arguments)}"
            raise error("usage", message, graph.at, help=f"it takes {expected}; destinations count too")

    def _described(self, arg: Value, given: Any) -> tuple[int, ...] | int | None:
        at = self._planner.graph.at
        if arg.type.is_tensor:
            shape = () if _is_number(arg, given) else getattr(given, "shape", given)
            if not isinstance(shape, Sequence) or not all(
                isinstance(n, numbers.Integral) and int(n) >= 0 for n in shape
            ):
                raise error("usage", f"{arg} needs an array or a shape, not {given!r}", at)
            return tuple(map(int, shape))
        if arg not in self._planner.shapes.size_arguments:
            return None
        if is_traced(given):
            message = f"{arg} sets a size, so it cannot be traced"
            raise error("unsupported", message, at, help="close over it, or make it a static argument of jit")
        return int(np.asarray(scalar_argument(given, arg.type.dtype, arg.name, at)))

    def _at(self, signature: Signature) -> Sized:
        graph, shapes = self._planner.graph, self._planner.shapes
        sizes: dict[Any, int] = {}
        for arg, given in zip(graph.args, signature, strict=True):
            if isinstance(given, int):
                sizes[shapes.size_arguments[arg]] = given
            elif given is not None:
                fixed = zip(arg.type.shape, given, strict=False)
                if len(given) != arg.type.rank or any(size not in (None, n) for size, n in fixed):
                    raise error("shape", f"{arg} is {arg.type}, but got the shape {given}", graph.at)
                sizes.update(
                    (dim, n)
                    for dim, n in zip(shapes.shape(arg), given, strict=True)
                    if not isinstance(dim, int)
                )
        if origin := self._module.origin:
            origin.check(signature)
        shapes.check(sizes)
        if origin or self._options.mode != "compiled":
            return Sized(SizedGraph(self._planner, sizes), origin=origin)
        return Sized(SizedGraph(self._planner, sizes), lambda: self._as_written()._sized(signature))

    def _as_written(self) -> Program:
        """The same module in `source` mode. A schedule belongs to the compiled graph, so none is kept."""
        options = dataclasses.replace(self._options, mode="source", scheduler=None, tile_sizes=None)
        return Program(self._module, options)


def _is_number(arg: Value, given: Any) -> bool:
    """Whether a Python number stands for a tensor of rank 0."""
    return arg.type.rank == 0 and type(given) in (bool, int, float)
