"""Fuses a module into kernels and gives each a scheduler: all the work that does not depend on sizes."""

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
    symbolic: SymbolicKernel | None  # None for a cube kernel, which runs whole


@dataclass(frozen=True)
class FusedGraph:
    graph: Graph  # the entry, with its calls inlined
    shapes: Shapes
    kernels: tuple[FusedKernel, ...]
    options: GraphOptions
    warnings: tuple[Diagnostic, ...]

    @property
    def compiler_overflows(self) -> list[Diagnostic]:
        symbolic = [kernel.symbolic for kernel in self.kernels if kernel.symbolic]
        return [found for each in symbolic for found in compiler_overflow(each)]

    def in_order(self) -> Iterator[Node | FusedKernel]:
        """Yield the scheduled kernels, and the nodes that run whole between them."""
        scheduled = [kernel for kernel in self.kernels if kernel.symbolic and kernel.graph.nodes]
        starts = {kernel.graph.nodes[0]: kernel for kernel in scheduled}
        inside = {node for kernel in scheduled for node in kernel.graph.nodes}
        return (starts.get(node, node) for node in self.graph.nodes if node in starts or node not in inside)


def fuse_graph(module: Module, options: GraphOptions) -> FusedGraph:
    split = _in_kernels(module, options)
    graph, kernel_graphs = inline_calls(split)
    graph, unfilled = with_unfilled_resolved(_with_declared_types(graph, module.entry))
    shapes = infer_shapes(graph)
    beside_cubes = _beside_cubes(split)
    found = [*split.warnings, *unfilled]
    kernels = []
    for kernel in kernel_graphs:
        kernel = kernel.replace(nodes=tuple(graph.producers[node.results[0]] for node in kernel.nodes))
        if _uses_the_cube(kernel):
            kernels.append(FusedKernel(kernel, None))
            continue
        scheduler = options.scheduler if _is_recognised(kernel, options) else None
        own_options = _with_halved_cores(options) if kernel.name in beside_cubes else options
        running = kernel
        if options.mode == "compiled":
            running, lost = without_returned_inits(kernel, graph, deterministic=options.deterministic)
            found += lost
        kernels.append(FusedKernel(kernel, SymbolicKernel(running, shapes, own_options, scheduler)))
    symbolic = [kernel.symbolic for kernel in kernels if kernel.symbolic]
    _check_choices(graph, symbolic, options)
    for each in symbolic:
        found += _multi_core_warnings(each)
    return FusedGraph(graph, shapes, tuple(kernels), options, tuple(dict.fromkeys(found)))


def _beside_cubes(module: Module) -> set[str]:
    """Return the names of the vector kernels that are launched together with a cube kernel."""
    names = set()
    for graph in module.functions.values():
        if graph.kind == "SHALLOW_CV" and graph.place != "HOST":
            callees = (node.attrs.get("callee", "") for node in graph.nodes)
            # What the multi-kernel rounds split off is scheduled on its own.
            names |= {callee for callee in callees if not callee.startswith(f"{graph.name}_multi_")}
    return names


def _is_recognised(graph: Graph, options: GraphOptions) -> bool:
    """Whether the user gave a scheduler, and it takes this graph."""
    return bool(options.scheduler and run_step(options.scheduler.recognises, object, graph))


def _uses_the_cube(graph: Graph) -> bool:
    return any(node.op in _CUBE_OPS for node in graph.nodes)


def _with_halved_cores(options: GraphOptions) -> GraphOptions:
    """Return the options for a launch on the cube cores, of which there is one for two vector cores."""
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
    """Convert at the graph's ends: the compiler passes i1 as i8, but callers give and get booleans."""
    before = Builder(graph.at, "%argument")
    after = Builder(graph.at, "%result")
    args = list(graph.args)
    results = list(graph.results)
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
    """Make the entry one kernel, unfused, if the user's scheduler recognises all of it."""
    if options.scheduler is None or module.entry.place == "DEVICE":
        return module
    whole, kernels = inline_calls(module)
    if kernels or _uses_the_cube(whole) or not _is_recognised(whole, options):
        return module
    kind = infer_kind(whole)
    entry = whole.replace(place="DEVICE", kind="UNKNOWN" if kind.startswith("SHALLOW") else kind)
    return dataclasses.replace(module, entry=entry, functions={entry.name: entry})


def _check_choices(graph: Graph, kernels: list[SymbolicKernel], options: GraphOptions) -> None:
    """Refuse an option that no kernel takes up, which would otherwise be ignored in silence."""
    if options.scheduler and not any(kernel.scheduler is options.scheduler for kernel in kernels):
        message = f"{type(options.scheduler).__name__} recognises no kernel of @{graph.name}"
        raise error("usage", message, graph.at)
    if options.tile_sizes is not None and not any(kernel.is_forced for kernel in kernels):
        ranks = " and ".join(sorted({str(len(kernel.tiling.tile_sizes)) for kernel in kernels})) or "no"
        message = (
            f"tile_sizes has {len(options.tile_sizes)} sizes, but @{graph.name} is tiled along {ranks} axes"
        )
        raise error(
            "usage", message, graph.at, help="`npujax plan` shows the anchor: give one size for each axis"
        )


def _multi_core_warnings(kernel: SymbolicKernel) -> Iterator[Diagnostic]:
    reduces = kernel.info.reduces
    if not kernel.options.deterministic and len(reduces) > 1:
        message = (
            "the compiler spreads several reduces over cores without making their stores atomic, "
            "so the device may lose parts of them; npujax runs each on one core"
        )
        yield warning("multi-core-reduce", message, reduces[1].at, help="keep deterministic on")
