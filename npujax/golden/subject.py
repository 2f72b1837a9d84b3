"""The one face that a graph and a PyPTO Pro kernel show to those who make and explain goldens."""

from __future__ import annotations

import dataclasses
import hashlib
import linecache
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, did_you_mean, error, unannounced
from npujax.golden import (
    graph_indices,
    graph_labels,
    graph_nodes,
    graph_tiles,
    kernel_labels,
    numbers,
    traced,
)
from npujax.golden.bounds.bound import Bound, spanning
from npujax.golden.case import Label, TileMap
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.inputs import Recipe
from npujax.golden.numbers import Array
from npujax.graph.calls import inline_calls
from npujax.graph.ir import Value
from npujax.kernel.analysis import MAX_TENSOR_BYTES, Analysis
from npujax.ops.dtypes import DType
from npujax.options import FUSION_OPTIONS, Options, affordable_nesting
from npujax.runtime import api
from npujax.runtime.graphs.program import Program
from npujax.runtime.graphs.sized import SizedGraph
from npujax.runtime.host import without_struct
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.jit import Kernel, as_function
from npujax.runtime.kernels.launch import Launch
from npujax.runtime.parameters import Parameter

Arguments = Sequence[Any]


class Subject(ABC):
    """`described` stands for arguments of which some may be shapes."""

    program: Any

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def parameters(self, described: Arguments = ()) -> list[Parameter]: ...

    @abstractmethod
    def index_recipes(self, described: Arguments) -> dict[int, Recipe]:
        """By argument, data that keeps an index in range."""

    @abstractmethod
    def bound(self, arguments: Arguments) -> list[Array]:
        """The arguments as arrays of their declared types."""

    @abstractmethod
    def outputs(self, arrays: Arguments) -> list[tuple[str, DType]]: ...

    @abstractmethod
    def labels(self, arrays: Arguments) -> list[Label]: ...

    def can_only_check(self, parameter: Parameter, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape can be checked, but is too large to compute results with."""
        return False

    @abstractmethod
    def bounds(self, arrays: Arguments) -> list[Bound] | None:
        """What rounding can explain of each output, or None if nothing rounds or no bound can be had."""

    def value_bounds(self, arrays: Arguments, names: Sequence[str]) -> dict[str, Bound]:
        return {}

    def one_by_one(self, arguments: Arguments) -> Arguments:
        """Return one argument for each parameter."""
        return arguments

    @abstractmethod
    def findings(self, arrays: Arguments) -> list[Diagnostic]:
        """Those of `npujax.check`, less the faults that a run raises anyway."""

    @abstractmethod
    def nonfinite(self, arrays: Arguments, outputs: Mapping[int, Array]) -> list[str]:
        """Where the first NaN or infinity of each of these outputs comes from."""

    @abstractmethod
    def hypotheses(
        self, arrays: Arguments, base: Outputs, actuals: Outputs
    ) -> tuple[Iterator[Hypothesis], Iterator[Hypothesis]]:
        """The causes to try, and the ops that may magnify."""

    @abstractmethod
    def identity(self, arrays: Arguments) -> dict[str, Any]: ...

    def tiles(self, arrays: Arguments) -> Sequence[TileMap | None]:
        return [None] * len(self.outputs(arrays))

    def writers(self, arrays: Arguments) -> Sequence[Array | None]:
        return [None] * len(self.outputs(arrays))

    def values(self, arrays: Arguments, names: Sequence[str], results: Outputs) -> dict[str, Array]:
        raise error("unsupported", "only a graph has named values", help="store it to a tensor in the kernel")

    def run(self, arrays: Arguments, **options: Any) -> list[Array]:
        return _called(self.program.with_options(**options), arrays)

    def references(self, arrays: Arguments) -> list[Array]:
        return self.run(arrays, mode="float64")

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """As plain data; None leaves one at its default."""

    def origin(self, arrays: Arguments) -> dict[str, Any]:
        plan = self.program.plan(*arrays).facts()
        return {
            "kernel": self.identity(arrays),
            "target": plan["target"],
            "options": self.options,
            "plan": [{key: kernel[key] for key in ("name", "tiling", "ub")} for kernel in plan["kernels"]],
        }


def _called(function: Any, arrays: Arguments) -> list[Array]:
    with unannounced():  # `findings` has them
        results = function(*arrays)
    if not isinstance(results, tuple):
        results = results.values() if isinstance(results, dict) else (results,)
    return [np.asarray(result) for result in results]


def plain_options(options: Options) -> dict[str, Any]:
    """By the keywords that set them."""
    fields = {each.name: getattr(options, each.name) for each in dataclasses.fields(options)}
    if fusion := fields.pop("fusion", None):
        fields |= {name: getattr(fusion, name) for name in FUSION_OPTIONS}
    return fields | {
        "target": options.target and options.target.name,
        "scheduler": options.scheduler and type(options.scheduler).__name__,
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


@dataclasses.dataclass(frozen=True)
class GraphSubject(Subject):
    program: Program

    @property
    def name(self) -> str:
        return self.program._module.entry.name

    @property
    def options(self) -> dict[str, Any]:
        return plain_options(self.program._options)

    def _plan(self, described: Arguments) -> SizedGraph:
        program = self.program
        program._check_count(described)
        return program._sized(tuple(map(program._described, program._planner.graph.args, described))).plan

    def parameters(self, described: Arguments = ()) -> list[Parameter]:
        return self.program._parameters()

    def index_recipes(self, described: Arguments) -> dict[int, Recipe]:
        return graph_indices.index_recipes(self._plan(described))

    def bound(self, arguments: Arguments) -> list[Array]:
        return [np.asarray(array) for array in self.program._bind(arguments)[1]]

    def outputs(self, arrays: Arguments) -> list[tuple[str, DType]]:
        return [(v.name.removeprefix("%"), v.type.dtype) for v in self.program._module.entry.results]

    def labels(self, arrays: Arguments) -> list[Label]:
        """The compiler takes some integer ops through floats; a standard still asks that they be exact."""
        labels = graph_labels.labels(self.program._planner.graph)
        if self.program._options.mode != "compiled":
            return labels
        written = graph_labels.labels(inline_calls(self.program._module)[0])
        return [
            dataclasses.replace(label, quantised=own.quantised, moved=own.moved)
            for label, own in zip(labels, written, strict=True)
        ]

    def findings(self, arrays: Arguments) -> list[Diagnostic]:
        return self.program.plan(*arrays).diagnostics

    def bounds(self, arrays: Arguments) -> list[Bound] | None:
        """In `compiled` mode, a device may follow the graph as written or as the compiler rewrote it."""
        own = self._bounds_of(arrays, self.program._planner.graph.results)
        if self.program._options.mode != "compiled" or own is None:
            return own
        written = GraphSubject(self.program._as_written()).bounds(arrays)
        return own if written is None else list(map(spanning, own, written))

    def value_bounds(self, arrays: Arguments, names: Sequence[str]) -> dict[str, Bound]:
        known = {value.name.removeprefix("%"): value for value in self.program._planner.graph.values()}
        names = [name for name in names if name in known]
        return dict(zip(names, self._bounds_of(arrays, [known[name] for name in names]) or (), strict=False))

    def _bounds_of(self, arrays: Arguments, wanted: Sequence[Value]) -> list[Bound] | None:
        from npujax.golden.bounds.graphs import graph_bounds

        return graph_bounds(self._plan(arrays), arrays, wanted)

    def tiles(self, arrays: Arguments) -> Sequence[TileMap | None]:
        return graph_tiles.tile_maps(self._plan(arrays))

    def references(self, arrays: Arguments) -> list[Array]:
        options = dataclasses.replace(self.program._options, mode="float64", tile_sizes=None, contract=False)
        return _called(Program(self.program._module, options), arrays)

    def nonfinite(self, arrays: Arguments, outputs: Mapping[int, Array]) -> list[str]:
        from npujax.golden.explain.nonfinite import in_graph
        from npujax.runtime.graphs.probe import Probe

        probe = Probe(self.program, arrays)
        return [in_graph(probe, number) for number in outputs]

    def values(self, arrays: Arguments, names: Sequence[str], results: Outputs) -> dict[str, Array]:
        from npujax.runtime.graphs.probe import Probe

        probe, graph = Probe(self.program, arrays), self.program._planner.graph
        known = {value.name.removeprefix("%"): value for value in graph_nodes.filled_values(graph)}
        wanted = (
            list(known) if "all" in names and "all" not in known else [n.removeprefix("%") for n in names]
        )
        for name in wanted:
            if name not in known:
                hint = did_you_mean(name, known) or f"the values are {', '.join(list(known)[:40])}"
                mode = self.program._options.mode
                raise error(
                    "usage", f"no output depends on a value %{name} in {mode} mode", graph.at, help=hint
                )
        if any(numbers.differ(*pair).any() for pair in zip(probe.results(), results, strict=True)):
            raise error("unsupported", "this schedule has no intermediate values that can be shown", graph.at)
        return {name: probe.values[known[name]] for name in wanted}

    def hypotheses(
        self, arrays: Arguments, base: Outputs, actuals: Outputs
    ) -> tuple[Iterator[Hypothesis], Iterator[Hypothesis]]:
        from npujax.golden.explain import graph_hypotheses, graph_magnifiers
        from npujax.runtime.graphs.probe import Probe

        probe = Probe(self.program, arrays)
        return graph_hypotheses.causes(
            probe, lambda **options: self.run(arrays, **options)
        ), graph_magnifiers.magnifiers(probe)

    def identity(self, arrays: Arguments) -> dict[str, Any]:
        module = self.program._module
        text, at = module.text or self.program.to_mlir(), module.entry.at
        file = at and Path(at.file).name
        facts = {"kind": "graph", "name": self.name, "file": file, "sha256": _digest(text), "text": text}
        return facts | traced.python_facts(module)


@dataclasses.dataclass(frozen=True)
class KernelSubject(Subject):
    program: KernelFunction

    @property
    def name(self) -> str:
        return self.program.variant.definition.source.name

    @property
    def options(self) -> dict[str, Any]:
        return plain_options(self.program.options)

    def parameters(self, described: Arguments = ()) -> list[Parameter]:
        return self.program._parameters(*described)

    def index_recipes(self, described: Arguments) -> dict[int, Recipe]:
        return kernel_labels.index_recipes(self.program.describe(described).analysis)

    def bound(self, arguments: Arguments) -> list[Array]:
        return [np.asarray(array) for array in self.program.bind(arguments, {}).arrays]

    def outputs(self, arrays: Arguments) -> list[tuple[str, DType]]:
        return [(output.name, output.dtype) for output in self.program.describe(arrays).analysis.outputs]

    def labels(self, arrays: Arguments) -> list[Label]:
        from npujax.golden.atomics import order_dependent

        facts = self.program.describe(arrays).analysis
        pairs = zip(kernel_labels.labels(facts), order_dependent(facts), strict=True)
        return [dataclasses.replace(label, reordered=reordered) for label, reordered in pairs]

    def bounds(self, arrays: Arguments) -> list[Bound] | None:
        return self.bounds_of(self.program.describe(arrays).analysis, arrays)

    def one_by_one(self, arguments: Arguments) -> Arguments:
        """A tiling struct stands for a parameter for each of its fields."""
        others, fields = without_struct(arguments, {}, self.program.variant.declarations)
        return [*others, *fields.values()]

    def bounds_of(self, facts: Analysis, arrays: Arguments) -> list[Bound] | None:
        """Return the bounds of this kernel, or of a rewritten form of it."""
        from npujax.golden.bounds.kernels import kernel_bounds

        return kernel_bounds(facts, self.program.options, arrays)

    def can_only_check(self, parameter: Parameter, shape: Sequence[int]) -> bool:
        return math.prod(shape) * parameter.dtype.itemsize > MAX_TENSOR_BYTES

    def findings(self, arrays: Arguments) -> list[Diagnostic]:
        return api.check(self.program, *arrays)

    def writers(self, arrays: Arguments) -> Sequence[Array | None]:
        try:
            return [np.stack(pair).astype(np.int32) for pair in self.program._writers(*arrays).values()]
        except Error:  # too large to trace
            return super().writers(arrays)

    def nonfinite(self, arrays: Arguments, outputs: Mapping[int, Array]) -> list[str]:
        from npujax.golden.explain.nonfinite import in_kernel

        return [in_kernel(self.program, self.program.bind(arrays, {}), x) for x in outputs.values()]

    def hypotheses(
        self, arrays: Arguments, base: Outputs, actuals: Outputs
    ) -> tuple[Iterator[Hypothesis], Iterator[Hypothesis]]:
        from npujax.golden.explain.kernel_hypotheses import KernelHypotheses

        hypotheses = KernelHypotheses(self.program, self.program.bind(arrays, {}), base, actuals)
        return hypotheses.causes(lambda **options: self.run(arrays, **options)), hypotheses.magnifiers()

    def identity(self, arrays: Arguments) -> dict[str, Any]:
        variant, facts = self.program.variant, self.program.describe(arrays).analysis
        files = dict.fromkeys(at.file for at in (facts.module.at, *(each.at for each in facts.statements)))
        types = variant.definition.datatype
        return {
            "kind": "pypto",
            "name": self.name,
            "file": Path(facts.module.at.file).name,
            "sha256": _digest("".join(line for file in files for line in linecache.getlines(file))),
            "tiling_key": {
                name: int(x) for name, x in variant.constants.items() if name not in types.values()
            },
            "datatype": {parameter: variant.constants[name].numpy.name for parameter, name in types.items()},
        }


def subject_of(program: Any, **options: Any) -> Subject:
    """A kernel takes `block_dim`, `tiling_key` and `datatype` as options, or in its brackets."""
    if isinstance(program, Program):
        return GraphSubject(program.with_options(**options))
    if isinstance(program, Kernel):
        return KernelSubject(as_function(program, **options))
    if isinstance(program, Launch | KernelFunction):
        return KernelSubject(
            (program.function if isinstance(program, Launch) else program).with_options(**options)
        )
    raise error("usage", f"expected a program or a kernel, not {type(program).__name__}")


def recorded_options(origin: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's options. Only the user can ask for more stack than the process has, and no file."""
    options = dict(origin.get("options", {}))
    if isinstance(options.get("max_nesting"), int):
        options["max_nesting"] = min(options["max_nesting"], affordable_nesting())
    return options


def recorded_subject(
    origin: Mapping[str, Any], program: Any = None, *, scheduled: bool = True
) -> Subject | None:
    """What a manifest describes. Python code is never stored: a kernel or a scheduler must be given.

    Unless it is to be `scheduled` as it was, a graph does without its scheduler.
    """
    kernel, options = origin.get("kernel", {}), recorded_options(origin)
    if not scheduled and options.get("scheduler"):
        options |= {"scheduler": None, "tile_sizes": None}
    if isinstance(program, Kernel):
        if kernel.get("kind") != "pypto":
            hint = "pass kernel[None, block_dim], or npujax.as_function(kernel, block_dim)"
            raise error("usage", "nothing says how this kernel was launched", help=hint)
        datatype = {name: numbers.dtype_named(word) for name, word in kernel["datatype"].items()}
        return subject_of(program, tiling_key=kernel["tiling_key"], datatype=datatype, **options)
    if program is not None:
        return subject_of(program)
    if "text" not in kernel or options.get("scheduler"):
        return None
    parsed = api.parse(kernel["text"], kernel["name"], file=kernel["file"] or "<text>", **options)
    return GraphSubject(traced.at_python_lines(parsed, kernel))
