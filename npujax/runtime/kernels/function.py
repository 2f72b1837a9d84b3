"""The `Runnable` of a PyPTO Pro kernel: a pure function that binds arguments, compiles, checks and runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, announce, error
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.analysis.resources import launch_findings, require_addressable
from npujax.kernel.passes.contraction import contract_products
from npujax.kernel.passes.probes import with_probes
from npujax.kernel.printer import module_text
from npujax.options import FOR_GRAPHS, FOR_KERNELS, Options
from npujax.pypto.definition import Variant
from npujax.pypto.types import is_integer
from npujax.runtime.arrays import is_traced
from npujax.runtime.host import with_numpy_views, without_struct
from npujax.runtime.kernels.call import Call, Shaped, by_value
from npujax.runtime.kernels.check import Trace, is_stall, static_findings
from npujax.runtime.kernels.engine import EngineReport, report_engine
from npujax.runtime.kernels.plan import entry_of, parameters
from npujax.runtime.kernels.repeats import Repeat, aliases_among, likeness
from npujax.runtime.kernels.sharing import History, Sharing, cost_of, history_of, is_worth_own_code
from npujax.runtime.kernels.storage import Aliases
from npujax.runtime.plan import Plan
from npujax.runtime.runnable import OutputType, Parameter
from npujax.targets import KERNEL_TARGET, Target

if TYPE_CHECKING:
    from npujax.ops.faults import Faults, Outcome
    from npujax.runtime.kernels.executables import Executables
    from npujax.runtime.kernels.templates import Instance
    from npujax.simt.common.run import Run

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
            value = given.pop(name, None)
            if value is not None and repr(value) != repr(getattr(self, name, None)):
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
    sharing: Sharing | None = None  # set by a caller that has many shapes; otherwise the history decides

    def __repr__(self) -> str:
        return f"<npujax function {self.variant.signature} on {self.options.blocks} blocks>"

    def __call__(self, /, *arguments: Any, **named: Any) -> dict[str, Any]:
        arrays = with_numpy_views(arguments)
        repeat = None if named else self.repeat_of(arrays)
        results = repeat.finish(arrays) if repeat else None
        if results is not None:
            return results
        call = self.bind(arguments, named)
        results = self.finish(call)
        self.remember(call)
        return results

    def with_faults(self, /, *arguments: Any, **named: Any) -> tuple[dict[str, Any], Faults]:
        call = self.bind(arguments, named)
        for finding in self._warnings(call):
            announce(finding, stacklevel=2)
        return self.run_call(call)

    # The methods of `Runnable`.

    @property
    def name(self) -> str:
        return self.variant.definition.source.name

    def with_options(self, **options: Any) -> KernelFunction:
        return dataclasses.replace(self, options=self.options.updated(**options))

    def parameters(self, *described: Any) -> list[Parameter]:
        return parameters(self.variant, self.describe(described).analysis if described else None)

    def outputs(self, *described: Any) -> list[OutputType]:
        call = self.describe(described)
        pairs = zip(self.variant.declarations, call.described, strict=True)
        shapes = {declaration.name: argument.shape for declaration, argument in pairs}
        return [OutputType(each.name, each.dtype, shapes[each.name]) for each in call.analysis.outputs]

    def flattened(self, *described: Any) -> Sequence[Any]:
        others, fields = without_struct(described, {}, self.variant.declarations)
        return [*others, *fields.values()]

    def arrays(self, *arguments: Any) -> list[np.ndarray[Any, Any]]:
        return [np.asarray(array) for array in self.bind(arguments, {}).arrays]

    def plan(self, *arguments: Any) -> Plan:
        """Give each argument's shape, an array, or a scalar; none is needed if all shapes are static."""
        call = self.describe(arguments)
        analysis = call.analysis
        options = self.options

        def find_engine() -> EngineReport:
            max_steps = _max_steps(analysis, options)
            return report_engine(analysis, call.arrays, options.blocks, max_steps, options.order_seed)

        entry = entry_of(analysis, options.chip, options.blocks, find_engine)
        return Plan(entry.name, options.chip.name, options.mode, (entry,), lambda: self.findings(analysis))

    def ir_text(self, *described: Any) -> str:
        module = self.describe(described).analysis.module
        return module_text(contract_products(module) if self.options.contract else module)

    def check(self, *described: Any) -> list[Diagnostic]:
        return self.check_call(self.describe(described))

    def run(self, *arguments: Any) -> Outcome:
        from npujax.ops.faults import Outcome

        call = self.bind(arguments, {})
        self._warnings(call)  # for the errors that it raises
        results, faults = self.run_call(call)
        return Outcome(tuple(results.values()), faults)

    # What only a kernel has. A `Call` may see its arguments by value, or by address as a launch does.

    def bind(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Call:
        return by_value(self.variant, arguments, named, self.options)

    def describe(self, arguments: Sequence[Any]) -> Call:
        """Bind arguments of which some may be shapes or, if there are none, the shapes that are declared."""
        declared = self.parameters()
        shaped = list(arguments) or [each.shape or () for each in declared]
        for number, (each, given) in enumerate(zip(declared, shaped, strict=False)):
            if isinstance(given, tuple):
                if not all(is_integer(size) and size >= 0 for size in given):
                    message = f"{each.name} needs an array, or a shape of whole numbers"
                    raise error("usage", message, self.variant.declarations[number].at)
                shaped[number] = Shaped(tuple(map(int, given)), each.dtype.numpy)
        return self.bind(shaped, {})

    def findings(self, analysis: Analysis) -> list[Diagnostic]:
        """Return the errors and warnings that are known without running."""
        return launch_findings(analysis, self.options.chip, self.options.blocks, self.options.max_bytes)

    def finish(self, call: Call, stacklevel: int = 3) -> dict[str, Any]:
        """Return the outputs by name, having announced the warnings; or raise the errors or the fault."""
        from npujax.ops.faults import raise_faults

        for finding in self._warnings(call):
            announce(finding, stacklevel=stacklevel)
        results, faults = self.run_call(call)
        if not is_traced(faults.site) and any(map(is_stall, faults.diagnostics)):
            found = self._trace(call).findings()  # the checker knows why, and names the other core's line
            errors = [finding for finding in found if finding.severity == "error"]
            raise Error(*(errors or faults.diagnostics))
        raise_faults(faults)
        return results

    def run_call(self, call: Call) -> tuple[dict[str, Any], Faults]:
        """Return the outputs by name, and the faults. This does not look at `findings`."""
        if call.analysis.prints or any(map(is_traced, call.arrays)):
            # Such a run cannot be repeated, so it allows from the start for loads that leave their tiles.
            checks = (each for each in call.analysis.statements if isinstance(each, ir.Require))
            call.widen_reach({each.subcode for each in checks} & {"load-leaves-tile"})
        results, faults = self._run_once(call)
        while _widens_reach(call, faults):
            results, faults = self._run_once(call)
        return results, faults

    def _run_once(self, call: Call) -> tuple[dict[str, Any], Faults]:
        outcome = self._shared_outcome(call)
        if outcome is None:
            self._history.note_own_code(call, self.options.blocks)
            outcome = _executables(call.analysis, self.options)(call.arrays)
        assert outcome.faults is not None
        if call.analysis.prints and not is_traced(outcome.faults.site):
            import jax

            jax.effects_barrier()
        names = [output.name for output in call.analysis.outputs]
        return dict(zip(names, outcome.results, strict=True)), outcome.faults

    def instances(self, call: Call, run: Run, *, lifts_fractions: bool = True) -> Iterator[Instance]:
        """Yield each way to make this run of the call on shared code, and none if it is not to share."""
        sharing = self._sharing(call)
        if sharing is None:
            return
        from npujax.runtime.kernels.templates import instances

        def max_steps_for(blocks: int) -> int:
            return _max_steps(run.analysis, dataclasses.replace(self.options, block_dim=blocks))

        yield from instances(run, sharing, max_steps_for, lifts_fractions=lifts_fractions)

    @functools.cached_property
    def _history(self) -> History:
        return history_of(self.variant)

    def _sharing(self, call: Call) -> Sharing | None:
        if not call.is_on_host or call.variant is not self.variant:
            return None
        return self.sharing or self._history.sharing(call, self.options.blocks)

    def _shared_outcome(self, call: Call) -> Outcome | None:
        """Run the call on shared code, or return None if it is to have code of its own."""
        if self._sharing(call) is None:
            return None
        if self.sharing:  # a sweep runs each case once, so only the cost of this one counts
            is_due = is_worth_own_code(cost_of(call.shapes))
        else:
            is_due = self._history.charge(call, self.options.blocks)
        if is_due:
            return None
        from npujax.runtime.kernels.shared_code import run_shared

        instance = next(self.instances(call, _settings(call.analysis, self.options)), None)
        return run_shared(instance, call.arrays) if instance else None

    def _warnings(self, call: Call) -> list[Diagnostic]:
        """Return the warnings that are known without running, or raise the errors."""
        found = self.findings(call.analysis)
        errors = [finding for finding in found if finding.severity == "error"]
        if errors:
            raise Error(*errors)
        return found

    @functools.cached_property
    def _repeats(self) -> dict[tuple[Any, ...], Repeat]:
        return {}

    def repeat_of(self, arguments: Sequence[Any], aliases: Aliases = ()) -> Repeat | None:
        """Return the remembered call whose arguments were like these, and aliased in the same way."""
        try:
            return self._repeats.get((likeness(arguments), aliases))
        except TypeError:  # no array has a shape or a type that cannot be hashed
            return None

    def remember(self, call: Call) -> None:
        """Keep a call that has run, if its tensors needed no conversion and it drew no warning."""
        declarations = self.variant.declarations
        arguments = list(call.given.values())
        numbers = {}
        for position, given in enumerate(arguments):
            if type(given) in (int, float):
                numbers[position] = declarations[position].dtype
            elif given is not call.arrays[position] or is_traced(given):
                return
        if not self._history.has_own_code(call, self.options.blocks):
            return
        analysis = call.analysis
        if analysis.prints or self.options.mode == "float64" or self.findings(analysis):
            return
        if len(self._repeats) >= _REMEMBERED:
            self._repeats.clear()
        outputs = {output.name: analysis.module.parameters.index(output) for output in analysis.outputs}
        run = _executables(analysis, self.options)
        key = (likeness(arguments), aliases_among(call.described))
        self._repeats[key] = Repeat(run, call.described, tuple(numbers.items()), outputs)

    def check_call(self, call: Call) -> list[Diagnostic]:
        try:
            found = self.findings(call.analysis)
        except Error as refusal:
            return refusal.diagnostics
        analysis = call.analysis
        can_run = call.can_run and all(finding.severity == "warning" for finding in found)
        found += static_findings(analysis, self.options.chip, self.options.blocks)
        if not can_run:
            return found
        has_while = any(isinstance(statement, ir.While) for statement in analysis.statements)
        if has_while and not analysis.prints and not analysis.oversized:
            _, faults = self.run_call(call)  # an endless loop shows much sooner without a trace
            if (
                faults.diagnostics
                and faults.diagnostics[0].code == "no-progress"
                and not is_stall(faults.diagnostics[0])
            ):
                return found + faults.diagnostics
        trace = self._trace(call)
        return [*found, *trace.findings(), *trace.unwritten_outputs()]

    def trace_faultless(self, call: Call, max_bytes: int) -> Trace:
        """Trace a call that has just run without a fault."""
        run = self._faultless_run(call)
        return Trace(run, call.arrays, self.options.chip, max_bytes, next(self.instances(call, run), None))

    @contextlib.contextmanager
    def compiling_check(self, call: Call) -> Iterator[None]:
        """Compile what `trace_faultless` will run, in another thread, while this block runs the call.

        XLA frees the interpreter as it compiles, so the two overlap. A failure shows in the check itself.
        """
        # Imported here, since two threads that import at once can deadlock.
        from npujax.runtime.kernels import executables, shared_code, trace  # noqa: F401

        def compile_check() -> None:
            run = self._faultless_run(call)
            trace.compile_ahead(run, call.arrays, next(self.instances(call, run), None))

        with ThreadPoolExecutor(1) as pool:
            if all(finding.severity == "warning" for finding in self.findings(call.analysis)):
                pool.submit(compile_check)
            yield

    def _faultless_run(self, call: Call) -> Run:
        return dataclasses.replace(_checked_settings(call.analysis, self.options), can_fault=False)

    def writers(self, *arguments: Any) -> dict[str, tuple[Any, Any]]:
        """Return by output the block and the thread that last wrote each element; -1 where there is none."""
        return self._trace(self.bind(arguments, {})).writers()

    def _trace(self, call: Call) -> Trace:
        if any(map(is_traced, call.arrays)):
            raise error("usage", "a check needs concrete arrays; call it outside jit, vmap and grad")
        while True:
            run = _checked_settings(call.analysis, self.options)
            instance = next(self.instances(call, run), None)
            trace = Trace(run, call.arrays, self.options.chip, self.options.max_bytes, instance)
            if not call.widen_reach(fault.subcode for fault in trace.faults):
                return trace


def _widens_reach(call: Call, faults: Faults) -> bool:
    """Whether the fault only says that a register function has left a tile, which the call now allows for."""
    if not call.analysis.has_register_code or is_traced(faults.site):
        return False
    return call.widen_reach(fault.subcode for fault in faults.diagnostics)


def _max_steps(analysis: Analysis, options: KernelOptions) -> int:
    threads = max((each.threads for each in analysis.statements if isinstance(each, ir.Launch)), default=1)
    lanes = options.blocks * threads
    return options.max_steps or min(max(2**32 // lanes, 2**15), 2**22)  # well under a minute of work


def run_settings(analysis: Analysis, options: KernelOptions) -> Run:
    from npujax.ops.numerics import Numerics
    from npujax.simt.common.run import Run

    if options.contract:
        analysis = analyse(contract_products(analysis.module))
    max_steps = _max_steps(analysis, options)
    numerics = Numerics.of(options)
    return Run(analysis, numerics, options.blocks, options.order_seed, max_steps, options.max_gradient_steps)


@functools.lru_cache(maxsize=256)
def _executables(analysis: Analysis, options: KernelOptions) -> Executables:
    from npujax.runtime.kernels.executables import Executables

    return Executables(_settings(analysis, options))


@functools.lru_cache(maxsize=256)
def _settings(analysis: Analysis, options: KernelOptions) -> Run:
    require_addressable(analysis)
    return run_settings(analysis, options)


@functools.lru_cache(maxsize=256)
def _checked_settings(analysis: Analysis, options: KernelOptions) -> Run:
    return run_settings(with_probes(analysis, options.blocks), options)
