"""Takes a module to kernels with schedulers: all the planning that does not depend on sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from npujax.autoschedule.limits import compiler_overflow
from npujax.autoschedule.lost_inits import without_returned_inits
from npujax.autoschedule.scheduled import SymbolicKernel, run_step
from npujax.diagnostics import Diagnostic, error, warning
from npujax.fusion.kernels import into_kernels
from npujax.fusion.kinds import infer_kind
from npujax.graph.builder import Builder
from npujax.graph.calls import inline_calls
from npujax.graph.generics import with_generics_expanded
from npujax.graph.ir import Graph, Module, Node, Value
from npujax.graph.ops.products import CONVOLUTIONS, MATMULS
from npujax.graph.shapes import Shapes, infer_shapes
from npujax.graph.unfilled import with_unfilled_resolved
from npujax.runtime.graphs.options import GraphOptions

_CUBE_OPS = {*(name for name in MATMULS if "matmul" in name), *CONVOLUTIONS}


@dataclass(frozen=True, eq=False)
class FusedKernel:
    graph: Graph
    planner: SymbolicKernel | None  # None for a cube kernel, which runs whole


@dataclass(frozen=True)
class FusedGraph:
    graph: Graph  # the entry, with its calls inlined
    shapes: Shapes
    kernels: tuple[FusedKernel, ...]
    options: GraphOptions
    warnings: tuple[Diagnostic, ...]

    @property
    def compiler_overflows(self) -> list[Diagnostic]:
        return [
            found for kernel in self.kernels if kernel.planner for found in compiler_overflow(kernel.planner)
        ]

    def in_order(self) -> Iterator[Node | FusedKernel]:
        """The scheduled kernels, and the nodes that run whole between them."""
        scheduled = [kernel for kernel in self.kernels if kernel.planner and kernel.graph.nodes]
        starts = {kernel.graph.nodes[0]: kernel for kernel in scheduled}
        inside = {node for kernel in scheduled for node in kernel.graph.nodes}
        return (starts.get(node, node) for node in self.graph.nodes if node in starts or node not in inside)


def fuse_graph(module: Module, options: GraphOptions) -> FusedGraph:
    split = _in_kernels(module, options)
    graph, kernel_graphs = inline_calls(split)
    graph, unfilled = with_unfilled_resolved(_with_declared_types(graph, module.entry))
    found, shapes, kernels = [*split.warnings, *unfilled], infer_shapes(graph), []
    mixed = [
        graph for graph in split.functions.values() if graph.kind == "SHALLOW_CV" and graph.place != "HOST"
    ]
    callees = ((graph.name, node.attrs.get("callee", "")) for graph in mixed for node in graph.nodes)
    # What the multi-kernel rounds split off is scheduled on its own.
    beside_cubes = {callee for name, callee in callees if not callee.startswith(f"{name}_multi_")}
    for kernel in kernel_graphs:
        kernel = kernel.replace(nodes=tuple(graph.producers[node.results[0]] for node in kernel.nodes))
        if _uses_the_cube(kernel):
            kernels.append(FusedKernel(kernel, None))
            continue
        scheduler = (
            options.scheduler
            if options.scheduler and run_step(options.scheduler.recognises, object, kernel)
            else None
        )
        running, own = kernel, _with_halved_cores(options) if kernel.name in beside_cubes else options
        if options.mode == "compiled":
            running, lost = without_returned_inits(kernel, graph, deterministic=options.deterministic)
            found += lost
        kernels.append(FusedKernel(kernel, SymbolicKernel(running, shapes, own, scheduler)))
    planners = [kernel.planner for kernel in kernels if kernel.planner]
    _check_choices(graph, planners, options)
    found += (finding for planner in planners for finding in _multi_core_warnings(planner))
    return FusedGraph(graph, shapes, tuple(kernels), options, tuple(dict.fromkeys(found)))


def _uses_the_cube(graph: Graph) -> bool:
    return any(node.op in _CUBE_OPS for node in graph.nodes)


def _with_halved_cores(options: GraphOptions) -> GraphOptions:
    """A kernel that also uses the cube is launched on the cube cores, one for two vector cores."""
    cores = options.block_dim or options.chip.vector_cores
    return options.updated(block_dim=max(cores // 2, 1))


def _in_kernels(module: Module, options: GraphOptions) -> Module:
    if options.mode != "compiled":
        module = module.with_each(with_generics_expanded)
        return into_kernels(_offered_whole(module, options), options.fusion)
    from npujax.fusion.layout.pipeline import lowered

    infer_shapes(inline_calls(module)[0])  # the rewrites take for granted that shapes fit together
    module = lowered(_offered_whole(module, options), options.fusion)
    if options.target and options.target.family == "950":
        message = (
            f"{options.target.name} has rewrites of its own, which are not modelled; these are the 910B's"
        )
        module = dataclasses.replace(
            module, warnings=(*module.warnings, warning("rewrite", message, module.entry.at))
        )
    return module


def _with_declared_types(graph: Graph, declared: Graph) -> Graph:
    """The compiler passes i1 arguments and results as i8. Callers still give and get booleans."""
    before, after = Builder(graph.at, "%argument"), Builder(graph.at, "%result")
    args, results = list(graph.args), list(graph.results)
    for number, (arg, original) in enumerate(zip(graph.args, declared.args, strict=True)):
        if arg.type.dtype != original.type.dtype:
            args[number] = Value(original.name, original.type)
            before.add("arith.extui", [args[number]], [arg.type])
            before.nodes[-1] = before.nodes[-1].replace(results=(arg,))
    for number, (result, original) in enumerate(zip(graph.results, declared.results, strict=True)):
        if result.type.dtype != original.type.dtype:
            (results[number],) = after.add("arith.trunci", [result], [original.type])
    return graph.replace(
        args=tuple(args), nodes=(*before.nodes, *graph.nodes, *after.nodes), results=tuple(results)
    )


def _offered_whole(module: Module, options: GraphOptions) -> Module:
    """A user's scheduler that recognises the whole entry takes it as one kernel, unfused."""
    if options.scheduler is None or module.entry.place == "DEVICE":
        return module
    whole, kernels = inline_calls(module)
    if kernels or _uses_the_cube(whole) or not run_step(options.scheduler.recognises, object, whole):
        return module
    kind = infer_kind(whole)
    entry = whole.replace(place="DEVICE", kind="UNKNOWN" if kind.startswith("SHALLOW") else kind)
    return dataclasses.replace(module, entry=entry, functions={entry.name: entry})


def _check_choices(graph: Graph, planners: list[SymbolicKernel], options: GraphOptions) -> None:
    """An option that no kernel takes up would otherwise be ignored in silence."""
    if options.scheduler and not any(planner.scheduler is options.scheduler for planner in planners):
        message = f"{type(options.scheduler).__name__} recognises no kernel of @{graph.name}"
        raise error("usage", message, graph.at)
    if options.tile_sizes is not None and not any(planner.is_forced for planner in planners):
        ranks = " and ".join(sorted({str(len(planner.tiling.tile_sizes)) for planner in planners})) or "no"
        message = (
            f"tile_sizes has {len(options.tile_sizes)} sizes, but @{graph.name} is tiled along {ranks} axes"
        )
        raise error(
            "usage", message, graph.at, help="`npujax plan` shows the anchor: give one size for each axis"
        )


def _multi_core_warnings(planner: SymbolicKernel) -> Iterator[Diagnostic]:
    reduces = planner.info.reduces
    if not planner.options.deterministic and len(reduces) > 1:
        message = (
            "the compiler spreads several reduces over cores without making their stores atomic, "
            "so the device may lose parts of them; npujax runs each on one core"
        )
        yield warning("multi-core-reduce", message, reduces[1].at, help="keep deterministic on")
