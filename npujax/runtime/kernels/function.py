"""A kernel with its launch settled: checks arguments, compiles and runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from npujax.diagnostics import Diagnostic, Error, announce, error
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.analysis.resources import launch_findings, require_addressable
from npujax.kernel.passes.contraction import contract_products
from npujax.kernel.passes.probes import with_probes
from npujax.options import FOR_GRAPHS, FOR_KERNELS, Options
from npujax.pypto.definition import Variant
from npujax.pypto.types import is_integer
from npujax.runtime.arrays import is_traced
from npujax.runtime.kernels.call import Call, Shaped, by_value
from npujax.runtime.kernels.check import Trace, static_findings
from npujax.runtime.kernels.plan import parameters, plan_facts
from npujax.runtime.kernels.repeats import Repeat, likeness
from npujax.runtime.parameters import Parameter
from npujax.runtime.plan import Plan
from npujax.targets import KERNEL_TARGET, Target

if TYPE_CHECKING:
    from npujax.ops.faults import Faults
    from npujax.runtime.kernels.executables import Executables
    from npujax.simt.grid.lanes import Run

_REMEMBERED = 16  # kinds of call, by each function
_NOT_TAKEN = (*FOR_GRAPHS, "max_file_bytes")  # the command checks the size of a kernel's file


@dataclass(frozen=True)
class KernelOptions(Options):
    max_steps: int | None = None  # iterations of `while` loops; None scales it to the size of the grid
    max_gradient_steps: int = 1024  # iterations of one run-time loop, when differentiating

    @property
    def chip(self) -> Target:
        return self.target or KERNEL_TARGET

    @property
    def blocks(self) -> int:
        return self.block_dim or 1

    def updated(self, **given: Any) -> KernelOptions:
        own = {name: given.pop(name, None) for name in FOR_KERNELS}
        for name, value in own.items():
            if value is not None and not (is_integer(value) and 1 <= value < 2**31 - 1):
                raise error("usage", f"{name} must be a positive integer below 2**31 - 1, not {value!r}")
        for name in _NOT_TAKEN:  # a manifest lists them, at their defaults
            if (value := given.pop(name, None)) is not None and repr(value) != repr(
                getattr(self, name, None)
            ):
                raise error("usage", f"the option {name} is for graphs; PyPTO Pro kernels do not take it")
        shared = super().updated(**given)
        assert isinstance(shared, KernelOptions)
        limits: dict[str, Any] = {name: int(value) for name, value in own.items() if value}
        return dataclasses.replace(shared, **limits)

    def suggested_names(self) -> list[str]:
        return [name for name in (*super().suggested_names(), *FOR_KERNELS) if name not in _NOT_TAKEN]


@dataclass(frozen=True)
class KernelFunction:
    """What `npujax.as_function` returns."""

    variant: Variant
    options: KernelOptions

    def __repr__(self) -> str:
        return f"<npujax function {self.variant.signature} on {self.options.blocks} blocks>"

    def __call__(self, /, *arguments: Any, **named: Any) -> dict[str, Any]:
        repeat = None if named else self._repeat_of(arguments)
        if repeat and (results := finish_repeat(repeat, arguments)) is not None:
            return results
        call = self.bind(arguments, named)
        results = self.finish(call)
        self._remember(call, arguments)
        return results

    @functools.cached_property
    def _repeats(self) -> dict[tuple[Any, ...], Repeat]:
        return {}

    def _repeat_of(self, arguments: Sequence[Any]) -> Repeat | None:
        try:
            return self._repeats.get(likeness(arguments))
        except TypeError:  # no array has a shape or a type that cannot be hashed
            return None

    def _remember(self, call: Call, arguments: Sequence[Any]) -> None:
        """Keep a call that has run, if its tensors needed no conversion and it drew no warning."""
        declarations = self.variant.declarations
        if len(arguments) != len(declarations) or any(each.same_as is not None for each in call.described):
            return
        numbers = {n: declarations[n].dtype for n, x in enumerate(arguments) if type(x) in (int, float)}
        if not all(
            n in numbers or (x is call.arrays[n] and not is_traced(x)) for n, x in enumerate(arguments)
        ):
            return
        if call.analysis.prints or self.options.mode == "float64" or self.findings(call.analysis):
            return
        if len(self._repeats) >= _REMEMBERED:
            self._repeats.clear()
        outputs = {
            output.name: call.analysis.module.parameters.index(output) for output in call.analysis.outputs
        }
        run = _executables(call.analysis, self.options)
        self._repeats[likeness(arguments)] = Repeat(run, call.described, tuple(numbers.items()), outputs)

    def plan(self, *arguments: Any) -> Plan:
        """Give each argument's shape, an array, or a scalar; none is needed if all shapes are static."""
        analysis, options = self.describe(arguments).analysis, self.options
        return Plan(
            lambda: plan_facts(analysis, options.chip, options.mode, options.blocks),
            lambda: self.findings(analysis),
        )

    def with_options(self, **options: Any) -> KernelFunction:
        return KernelFunction(self.variant, self.options.updated(**options))

    def _parameters(self, *arguments: Any) -> list[Parameter]:
        return parameters(self.variant, self.describe(arguments).analysis if arguments else None)

    def describe(self, arguments: Sequence[Any]) -> Call:
        """Bind arguments of which some may be shapes or, if there are none, the shapes that are declared."""
        shaped = list(arguments) or [each.shape or () for each in self._parameters()]
        for number, (each, given) in enumerate(zip(self._parameters(), shaped, strict=False)):
            if isinstance(given, tuple):
                if not all(is_integer(size) and size >= 0 for size in given):
                    message = f"{each.name} needs an array, or a shape of whole numbers"
                    raise error("usage", message, self.variant.declarations[number].at)
                shaped[number] = Shaped(tuple(map(int, given)), each.dtype.numpy)
        return self.bind(shaped, {})

    def bind(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Call:
        return by_value(self.variant, arguments, named, self.options)

    def findings(self, analysis: Analysis) -> list[Diagnostic]:
        """What is known without running."""
        return launch_findings(analysis, self.options.chip, self.options.blocks, self.options.max_bytes)

    def check(self, call: Call) -> list[Diagnostic]:
        try:
            found = self.findings(call.analysis)
        except Error as refusal:
            return refusal.diagnostics
        can_run = call.can_run and all(finding.severity == "warning" for finding in found)
        found += static_findings(call.analysis, self.options.chip, self.options.blocks)
        if not can_run:
            return found
        if (
            any(isinstance(statement, ir.While) for statement in call.analysis.statements)
            and not call.analysis.prints
            and not call.analysis.oversized
        ):
            faults = self._run(call)[1].diagnostics  # an endless loop shows much sooner without a trace
            if faults and faults[0].code == "no-progress":
                return found + faults
        trace = self._trace(call)
        return [*found, *trace.findings(), *trace.unwritten_outputs()]

    def trace_faultless(self, call: Call, max_bytes: int) -> Trace:
        """Trace a call that has just run without a fault."""
        return Trace(self._faultless_run(call), call.arrays, self.options.chip, max_bytes)

    @contextlib.contextmanager
    def compiling_check(self, call: Call) -> Iterator[None]:
        """Compile what `trace_faultless` will run, in another thread, while this block runs the call.

        XLA frees the interpreter as it compiles, so the two overlap. A failure shows in the check itself.
        """
        # Imported here, since two threads that import at once can deadlock.
        from npujax.runtime.kernels import executables, trace  # noqa: F401

        with ThreadPoolExecutor(1) as pool:
            if all(finding.severity == "warning" for finding in self.findings(call.analysis)):
                pool.submit(lambda: trace.compile_ahead(self._faultless_run(call), call.arrays))
            yield

    def _faultless_run(self, call: Call) -> Run:
        return dataclasses.replace(_checked_settings(call.analysis, self.options), can_fault=False)

    def _writers(self, *arguments: Any) -> dict[str, tuple[Any, Any]]:
        """For each output, the block and the thread that last wrote each element; -1 where there is none."""
        return self._trace(self.bind(arguments, {})).writers()

    def _trace(self, call: Call) -> Trace:
        if any(map(is_traced, call.arrays)):
            raise error("usage", "a check needs concrete arrays; call it outside jit, vmap and grad")
        run = _checked_settings(call.analysis, self.options)
        return Trace(run, call.arrays, self.options.chip, self.options.max_bytes)

    def with_faults(self, /, *arguments: Any, **named: Any) -> tuple[dict[str, Any], Faults]:
        call = self.bind(arguments, named)
        self._admit(call, stacklevel=3)
        return self._run(call)

    def finish(self, call: Call, stacklevel: int = 3) -> dict[str, Any]:
        from npujax.ops.faults import raise_faults

        self._admit(call, stacklevel + 1)
        results, faults = self._run(call)
        raise_faults(faults)
        return results

    def _admit(self, call: Call, stacklevel: int) -> None:
        found = self.findings(call.analysis)
        if errors := [finding for finding in found if finding.severity == "error"]:
            raise Error(*errors)
        for finding in found:
            announce(finding, stacklevel=stacklevel)

    def _run(self, call: Call) -> tuple[dict[str, Any], Faults]:
        results, faults, _ = _executables(call.analysis, self.options)(call.arrays)
        assert faults is not None
        if call.analysis.prints and not is_traced(faults.site):
            import jax

            jax.effects_barrier()
        return dict(zip((output.name for output in call.analysis.outputs), results, strict=True)), faults


def finish_repeat(repeat: Repeat, arguments: Sequence[Any]) -> dict[str, Any] | None:
    from npujax.ops.faults import NO_FAULT, raise_faults

    if (outcome := repeat(arguments)) is None:
        return None
    assert outcome.faults is not None
    if outcome.faults.site.item() != NO_FAULT:
        raise_faults(outcome.faults)
    return dict(zip(repeat.outputs, outcome.results, strict=True))


def run_settings(analysis: Analysis, options: KernelOptions) -> Run:
    from npujax.ops.numerics import Numerics
    from npujax.simt.grid.lanes import Run

    analysis = analyse(contract_products(analysis.module)) if options.contract else analysis
    lanes = options.blocks * max(
        (s.threads for s in analysis.statements if isinstance(s, ir.Launch)), default=1
    )
    max_steps = options.max_steps or min(max(2**32 // lanes, 2**15), 2**22)  # well under a minute of work
    numerics = Numerics.of(options)
    return Run(analysis, numerics, options.blocks, options.order_seed, max_steps, options.max_gradient_steps)


@functools.lru_cache(maxsize=256)
def _executables(analysis: Analysis, options: KernelOptions) -> Executables:
    from npujax.runtime.kernels.executables import Executables

    require_addressable(analysis)
    return Executables(run_settings(analysis, options))


@functools.lru_cache(maxsize=256)
def _checked_settings(analysis: Analysis, options: KernelOptions) -> Run:
    return run_settings(with_probes(analysis, options.blocks), options)
