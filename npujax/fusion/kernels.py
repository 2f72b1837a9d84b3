"""Splits a module into kernels.

`fuse_ops` and `outline_single_ops` each model one pass of the compiler. `as_the_pipeline_outlines` chains
them as the compiler's pipeline does, for compiled mode. `into_kernels` is npujax's own driver for every mode:
it never refuses a function, and leaves no tensor computation outside a kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from npujax.diagnostics import Diagnostic, error, warning
from npujax.fusion.grouping import find_groups
from npujax.fusion.kinds import infer_kind, with_kinds
from npujax.fusion.options import FusionOptions
from npujax.fusion.outlining import Outlined, outline_each, outline_groups, outline_results
from npujax.fusion.patterns import Pattern, is_important, pattern_of
from npujax.fusion.rules import SHALLOW, UNKNOWN
from npujax.graph.ir import Graph, Module, Node
from npujax.graph.ops import role
from npujax.graph.ops.row import Role
from npujax.graph.passes import with_marks_applied, without_dead_nodes, without_repeats

# With `multi_kernel`, the compiler makes one fusion pass for each of these kinds, in this order.
_MULTI_KERNEL_KINDS = ("SHALLOW_CV", "SHALLOW_VV", "MIX_CV", "MIX_C2", "LAST_AXIS_PBR", "ANY_PB")
_ON_THE_HOST = ("func.call", "tensor.dim", "tensor.cast", "tensor.extract", "tensor.extract_slice")
_DEFAULTS = FusionOptions()


def fuse_ops(module: Module, options: FusionOptions = _DEFAULTS) -> Module:
    """Outline groups from each HOST function by its declared or forced kind, as `hfusion-fuse-ops` does."""
    splitter = _Splitter(with_kinds(module, options.fusion_kind) if options.fusion_kind else module)

    def fuse(function: Graph) -> Graph:
        problem = _refusal(function, options)
        if problem:
            raise error("not-fusible", problem, function.at, help=_help(options))
        return splitter.fuse(function, options)

    return splitter.each(fuse)


def outline_single_ops(module: Module, options: FusionOptions = _DEFAULTS) -> Module:
    """Make a kernel of each important op left in a HOST function, as `hfusion-outline-single-op` does."""
    splitter = _Splitter(module)

    def outline(function: Graph) -> Graph:
        if function.place != "HOST":
            return function
        if not any(is_important(node) or node.op == "func.call" for node in function.nodes):
            return splitter.keep(outline_results(function, splitter.unique_name))
        return splitter.singles(function, _is_worth_a_kernel, options)

    return splitter.each(outline)


def _tidied(graph: Graph) -> Graph:
    return without_dead_nodes(without_repeats(with_marks_applied(graph)))


def as_the_pipeline_outlines(
    module: Module, options: FusionOptions = _DEFAULTS, tidy: Callable[[Graph], Graph] = _tidied
) -> Module:
    """Infer kinds, fuse and outline single ops as `-lower-hfusion-pipeline` does, with `tidy` after each.

    Where the compiler would stop, this warns and acts as with `multi_kernel`. Unmarked functions, shallow
    kernels and ops that never fuse are left as the compiler leaves them: `into_kernels` finishes the job.
    """
    options = dataclasses.replace(options, output_mode="multi", move_out_to_param=False)
    splitter = _Splitter(with_kinds(module, options.fusion_kind))

    def fuse(function: Graph) -> Graph:
        problem = _refusal(function, options)
        if problem:
            message = f"the compiler would stop here: {problem}"
            splitter.warnings.append(warning("not-fusible", message, function.at, help=_help(options)))
        return splitter.fuse(function, options)

    fused = _Splitter(splitter.each(fuse)).each(tidy)
    return _Splitter(outline_single_ops(fused, options)).each(tidy)


def into_kernels(module: Module, options: FusionOptions = _DEFAULTS) -> Module:
    """Put every tensor computation into a DEVICE function with a kind. Never refuses, and keeps all results.

    A shallow kernel is one that only wraps smaller kernels. It is split into those; it keeps its kind, but is
    no DEVICE function any more. A forced `fusion_kind` does not apply to the kernels that the entry already
    calls, so a second run changes nothing.
    """
    splitter = _Splitter(module)

    def split(function: Graph) -> Graph:
        """Group the ops of a function into kernels, unless it is one kernel already."""
        keeps_its_kind = function.place == "DEVICE" and function.kind and function.name != module.entry.name
        kind = function.kind if keeps_its_kind else options.fusion_kind or function.kind
        if function.place == "DEVICE":
            kind = kind or infer_kind(function)
            if kind not in SHALLOW:
                return function.replace(kind=kind)
        function = without_dead_nodes(with_marks_applied(function))
        function = function.replace(place=function.place or "HOST", kind=kind or infer_kind(function))
        return splitter.fuse(function, options)

    def finish(function: Graph) -> Graph:
        """Split shallow kernels, and give a kernel of its own to each op that is left over."""
        if function.place == "DEVICE" and function.kind not in SHALLOW:
            return function
        if function.place == "DEVICE" and function.kind == "SHALLOW_VV":
            # `_fuse_by_each_kind` has split only the first shallow kernel that it made.
            function = splitter.fuse(function, options)
        if function.place == "DEVICE" and function.kind == "SHALLOW_CV":
            function = splitter.groups(function, "LAST_AXIS_PBR", _DEFAULTS)
            function = splitter.singles(function, _is_vector_work, _DEFAULTS)
        function = splitter.singles(function, _is_worth_a_kernel, options)
        function = splitter.singles(function, _computes_on_tensors, options)
        if function.name == module.entry.name and _only_moves_tensors(function):
            function = splitter.keep(outline_results(function.replace(kind="ANY_PB"), splitter.unique_name))
        return function.replace(place=None) if function.place == "DEVICE" else function

    splitter = _Splitter(splitter.each(split))
    return splitter.each(finish)


def _refusal(function: Graph, options: FusionOptions) -> str | None:
    """Return why the compiler would stop at this function, if it would."""
    if function.place == "DEVICE" and options.multi_kernel:
        return f"@{function.name} is a DEVICE function, which multi_kernel cannot split"
    if function.place == "HOST" and function.kind == UNKNOWN and not options.multi_kernel:
        return f"no fusion kind makes one kernel of @{function.name}"
    return None


def _help(options: FusionOptions) -> str:
    return "mark the function HOST" if options.multi_kernel else "allow several kernels with multi_kernel"


def _is_worth_a_kernel(node: Node) -> bool:
    return is_important(node) and pattern_of(node) is not Pattern.RANK_0


def _is_vector_work(node: Node) -> bool:
    return _is_worth_a_kernel(node) and pattern_of(node) is not Pattern.MATMUL


def _computes_on_tensors(node: Node) -> bool:
    if node.op in _ON_THE_HOST or role(node) in (Role.EMPTY, Role.CONSTANT, Role.RESHAPE):
        return False
    return any(value.type.is_tensor for value in (*node.operands, *node.results))


def _only_moves_tensors(function: Graph) -> bool:
    calls = any(node.op == "func.call" for node in function.nodes)
    return not calls and bool(function.results) and all(value.type.is_tensor for value in function.results)


class _Splitter:
    """Collects the kernels that one pass over a module makes."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._names = set(module.functions)
        self._functions: dict[str, Graph] = {}
        self.warnings: list[Diagnostic] = list(module.warnings)

    def each(self, change: Callable[[Graph], Graph]) -> Module:
        """Return the module with `change` applied to each function. New kernels come before their caller."""
        for name, function in self._module.functions.items():
            self._functions[name] = change(function)
        entry = self._functions[self._module.entry.name]
        return Module(entry, self._functions, self._module.target, tuple(self.warnings))

    def unique_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def keep(self, outlined: Outlined) -> Graph:
        """Add the new kernels to the module, and return their caller."""
        self._functions.update((kernel.name, kernel) for kernel in outlined.kernels)
        return outlined.caller

    def fuse(self, function: Graph, options: FusionOptions) -> Graph:
        """Outline the function's groups by its kind, or by several kinds in turn if it has no usable one."""
        if function.kind == "SHALLOW_VV":
            function = self._fuse_by_each_kind(function, options)
        if function.place != "HOST":
            return function
        if function.kind == UNKNOWN or (function.kind is None and options.multi_kernel):
            return self._fuse_by_each_kind(function, dataclasses.replace(options, multi_kernel=True))
        return self.groups(function, function.kind, options) if function.kind else function

    def groups(self, function: Graph, kind: str, options: FusionOptions) -> Graph:
        """Outline the groups that fuse under `kind`, and return the function that calls them."""
        outlined = self._outline(function, kind, options, is_multi_kernel_pass=False)
        if kind != "SHALLOW_VV":
            return self.keep(outlined)
        for kernel in outlined.kernels:
            self._functions[kernel.name] = self._fuse_by_each_kind(kernel, options)
        return outlined.caller

    def singles(self, function: Graph, chosen: Callable[[Node], bool], options: FusionOptions) -> Graph:
        """Outline each `chosen` op as a kernel by itself, and return the function that calls them."""
        nodes = [node for node in function.nodes if chosen(node)]
        options = dataclasses.replace(options, multi_kernel=False)
        return self.keep(outline_each(function, nodes, options, self.unique_name)) if nodes else function

    def _fuse_by_each_kind(self, function: Graph, options: FusionOptions) -> Graph:
        """Outline groups by each kind of _MULTI_KERNEL_KINDS in turn."""
        one_output = dataclasses.replace(options, output_mode="single", max_horizontal_fusion_size=0)
        for kind in _MULTI_KERNEL_KINDS:
            if kind in SHALLOW and function.kind in SHALLOW:
                continue
            outlined = self._outline(
                function, kind, one_output if kind == "MIX_CV" else options, is_multi_kernel_pass=True
            )
            if kind in SHALLOW and outlined.kernels:
                # The compiler splits the first shallow kernel further, and then gives up on the function.
                first, *others = outlined.kernels
                return self.keep(
                    Outlined(outlined.caller, (self._fuse_by_each_kind(first, options), *others))
                )
            function = self.keep(outlined)
        return function

    def _outline(
        self, function: Graph, kind: str, options: FusionOptions, *, is_multi_kernel_pass: bool
    ) -> Outlined:
        groups = find_groups(function, kind, options.max_horizontal_fusion_size)
        if not groups:
            return Outlined(function, ())
        return outline_groups(
            function, groups, kind, options, self.unique_name, is_multi_kernel_pass=is_multi_kernel_pass
        )
