"""One launch: it runs the kernel, checks it if that is due, and only then writes into the arguments."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from npujax.diagnostics import Diagnostic, Error, announce, error
from npujax.options import Options
from npujax.pypto.parameters import Argument
from npujax.pypto.tensors import leaves_argument
from npujax.runtime import host
from npujax.runtime.kernels.call import Call, by_address, needs_whole_storage
from npujax.runtime.kernels.check import is_unfinished, static_findings
from npujax.runtime.kernels.errors import as_upstream_raises
from npujax.runtime.kernels.function import KernelFunction
from npujax.runtime.kernels.storage import Contiguous, Window
from npujax.runtime.nz_storage import in_device_order

# The record of a check that nobody asked for. Searching it for races takes several times as much memory.
FIRST_CHECK_BYTES = 512 << 20

# While an `NPUGraph` captures, this takes each launch and its arguments, and the launch does not run.
DEFER_LAUNCH: ContextVar[Callable[..., None] | None] = ContextVar("defer_launch", default=None)


def check_choice(check: Any) -> bool | None:
    """Return the value of a `check` keyword, if it is one of the three."""
    if not isinstance(check, bool | None):
        raise error("usage", f"check must be True, False or None, not {check!r}")
    return check


@dataclass(frozen=True)
class _Finished:
    """A run that has ended without a fault, and whose results are not written yet."""

    call: Call
    results: dict[str, Any]
    before: dict[Window, Any]  # the contents of the windows that it may write


@dataclass(frozen=True, eq=False)
class Launch:
    """`kernel[...]`, waiting for its arguments."""

    function: KernelFunction
    check: bool | None  # every launch, none, or the first with each set of shapes
    passed: set[tuple[Argument, ...]]  # the shapes that have passed a check; the kernel keeps this set

    def __call__(self, /, *arguments: Any, **named: Any) -> None:
        self.start(arguments, named)

    def start(self, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        """Run the launch. Its warnings name the caller of this method's caller, which is the user's line."""
        defer = DEFER_LAUNCH.get()
        if defer:
            defer(self, arguments, named)
            return
        with as_upstream_raises(), in_device_order((*arguments, *named.values())):
            check = self._chosen_check(named)
            if not named and self._repeated(self.function.flattened(*arguments), check):
                return
            values = self.function.bind(arguments, named)
            call = by_address(values)
            shapes = call.described
            is_due = self._is_due(shapes, check)
            try:
                run = self._run(call, is_due)
            except Error as fault:
                if not needs_whole_storage(values, fault.diagnostics):
                    raise
                run = self._run(by_address(values, whole_storage=True), is_due)
            if is_due:
                self._check(run.call, is_asked_for=bool(check))
                self.passed.add(shapes)
            _write(run)
            self.function.remember(run.call)

    def _chosen_check(self, named: dict[str, Any]) -> bool | None:
        """Take the keyword `check` out of `named`, unless it is a parameter of the kernel."""
        if "check" not in named or any(each.name == "check" for each in self.function.variant.declarations):
            return self.check
        check = check_choice(named.pop("check"))
        return self.check if check is None else check

    def _is_due(self, shapes: tuple[Argument, ...], check: bool | None) -> bool:
        return shapes not in self.passed if check is None else check

    def _repeated(self, arguments: Sequence[Any], check: bool | None) -> bool:
        """Run it as an earlier call ran, if that was alike and the memory is plain. Return whether it ran."""
        arrays = host.with_numpy_views(arguments)
        memory = Contiguous.of(arrays)
        if memory is None:
            return False
        repeat = self.function.repeat_of(arrays, memory.aliases)
        if not repeat or self._is_due(repeat.described, check):
            return False
        written = memory.written(repeat.outputs.values())
        if written is None:
            return False
        try:
            results = repeat.finish(arrays)
        except Error as fault:
            if any(map(leaves_argument, fault.diagnostics)):
                return False
            raise
        if results is None:
            return False
        for name, result in results.items():
            host.write_back(arrays[repeat.outputs[name]], result)
        for number in written:
            host.tell_autograd(arguments[number])
        return True

    def _run(self, call: Call, will_be_checked: bool) -> _Finished:
        before = {}
        for output in call.analysis.written_parameters:
            window = call.windows.get(output.name)
            host.check_writable(output.name, window.cells if window else call.given[output.name], output.at)
            if window and window not in before:
                before[window] = np.copy(window.cells)
        with self.function.compiling_check(call) if will_be_checked else contextlib.nullcontext():
            return _Finished(call, self.function.finish(call, stacklevel=5), before)

    def _check(self, call: Call, *, is_asked_for: bool) -> None:
        """Raise the checker's errors, or announce its warnings."""
        options = self.function.options
        max_bytes = options.max_bytes
        if not is_asked_for and max_bytes == Options.max_bytes:
            max_bytes = FIRST_CHECK_BYTES
        trace = self.function.trace_faultless(call, max_bytes)
        found = static_findings(call.analysis, options.chip, options.blocks) + trace.findings()
        if is_asked_for:
            # Right kernels leave padding alone, and a dropped tail shows in the values as it does on a card.
            found += trace.unwritten_outputs()
        else:
            found = [_as_notice(finding) if is_unfinished(finding) else finding for finding in found]
        if any(finding.severity == "error" for finding in found):
            raise Error(*found)
        for finding in found:
            announce(finding, stacklevel=4)


def _as_notice(unfinished: Diagnostic) -> Diagnostic:
    message = (
        "this launch is too long for the check of a first launch: only its start was checked, and the rest "
        "may have races or missing flags"
    )
    hint = "launch a smaller case too, or check all of it with --check or check=True, within max_bytes"
    return dataclasses.replace(unfinished, severity="warning", message=message, help=hint)


def _write(run: _Finished) -> None:
    call = run.call
    for name, result in run.results.items():
        window = call.windows.get(name)
        if window is None:
            host.write_back(call.given[name], result)
        else:
            window.write_changes(run.before[window], result)
    for parameter in call.analysis.written_parameters:
        host.tell_autograd(call.passed[parameter.name])
