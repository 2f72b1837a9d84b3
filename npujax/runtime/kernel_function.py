"""A kernel with its launch settled: checks arguments, compiles and runs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic, Error, KernelWarning, error
from npujax.ops.dtypes import BY_NUMPY, I64, U32, U64
from npujax.options import Options
from npujax.runtime import host
from npujax.runtime.arrays import is_traced, scalar_argument, tensor_argument
from npujax.simt import ir
from npujax.simt.definition import Variant
from npujax.simt.facts import Facts
from npujax.simt.frontend.kernel import Argument, Declaration
from npujax.simt.resources import launch_findings
from npujax.simt.types import is_integer
from npujax.targets import KERNEL_TARGET

if TYPE_CHECKING:
    from npujax.ops.faults import Outcome
    from npujax.runtime.executable import Executable

_SHARED_OPTIONS = frozenset({"target", "mode", "block_dim", "order_seed", "max_bytes"})


@dataclass(frozen=True)
class KernelOptions(Options):
    max_steps: int | None = None  # iterations of `while` loops; None scales it to the size of the grid
    max_gradient_steps: int = 1024  # iterations of one run-time loop, when differentiating

    def updated(self, **given: Any) -> KernelOptions:
        own = {name: given.pop(name, None) for name in ("max_steps", "max_gradient_steps")}
        for name, value in own.items():
            if value is not None and not (is_integer(value) and 1 <= value < 2**31 - 1):
                raise error("usage", f"{name} must be a positive integer below 2**31 - 1, not {value!r}")
        shared = super().updated(**given)
        assert isinstance(shared, KernelOptions)
        for name in sorted(given.keys() - _SHARED_OPTIONS):
            if getattr(shared, name) != getattr(self, name):
                raise error(
                    "unsupported", f"the option {name} is for graphs; PyPTO Pro kernels do not take it"
                )
        if shared.mode == "compiled":
            raise error("unsupported", 'PyPTO Pro kernels run in the modes "source" and "float64" only')
        return dataclasses.replace(shared, **{name: int(value) for name, value in own.items() if value})


class Call(NamedTuple):
    facts: Facts
    given: dict[str, Any]  # the caller's own memory
    arrays: list[Any]  # of the declared types


@dataclass(frozen=True)
class KernelFunction:
    """What `npujax.as_function` returns."""

    variant: Variant
    options: KernelOptions

    def __call__(self, /, *arguments: Any, **named: Any) -> dict[str, Any]:
        return self.finish(self.bind(arguments, named))

    def bind(self, arguments: Sequence[Any], named: Mapping[str, Any], *, share_memory: bool = False) -> Call:
        declarations, definition = self.variant.declarations, self.variant.definition
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        try:
            bound = inspect.Signature([inspect.Parameter(d.name, kind) for d in declarations]).bind(
                *arguments, **named
            )
        except TypeError as problem:
            message = f"{definition.source.name}({', '.join(d.name for d in declarations)}): {problem}"
            raise error("usage", message, definition.at) from None
        given = {d.name: host.as_numpy(bound.arguments[d.name], d.name, d.at) for d in declarations}
        arrays = [self._typed(declaration, given[declaration.name]) for declaration in declarations]
        tensors = {
            n: given[d.name] for n, d in enumerate(declarations) if d.kind != "scalar" and share_memory
        }
        described = []
        for number, (declaration, array) in enumerate(zip(declarations, arrays, strict=True)):
            twins = (n for n in tensors if n < number and host.same_memory(tensors[n], tensors.get(number)))
            dtype = BY_NUMPY[array.dtype] if _is_untyped(declaration) else declaration.dtype
            described.append(Argument(dtype, array.shape, next(twins, None)))
        return Call(self.variant.specialise(tuple(described)), given, arrays)

    def _typed(self, declaration: Declaration, value: Any) -> Any:
        dtype, float64 = declaration.dtype, self.options.mode == "float64"
        if declaration.kind != "scalar":
            if _is_untyped(declaration):
                dtype = BY_NUMPY.get(getattr(value, "dtype", dtype.numpy), dtype)
            return tensor_argument(value, dtype, declaration.name, declaration.at, float64=float64)
        if is_traced(value) and value.weak_type and value.dtype == np.int32 and dtype in (U32, I64, U64):
            import jax

            with jax.enable_x64(True):  # `jit` took this Python integer in without loss
                value = value.astype(dtype.numpy)
        return scalar_argument(value, dtype, declaration.name, declaration.at, float64=float64)

    def findings(self, facts: Facts) -> list[Diagnostic]:
        """What is known without running."""
        options = self.options
        return launch_findings(
            facts, options.target or KERNEL_TARGET, options.block_dim or 1, options.max_bytes
        )

    def outcome(self, call: Call) -> Outcome:
        return _executable(call.facts, self.options)(*call.arrays)

    def finish(self, call: Call) -> dict[str, Any]:
        from npujax.ops.faults import raise_faults

        found = self.findings(call.facts)
        if errors := [finding for finding in found if finding.severity == "error"]:
            raise Error(*errors)
        for finding in found:
            warnings.warn(str(finding), KernelWarning, stacklevel=3)
        outcome = self.outcome(call)
        assert outcome.faults is not None
        raise_faults(outcome.faults)
        return {
            output.name: result for output, result in zip(call.facts.outputs, outcome.results, strict=True)
        }


def _is_untyped(declaration: Declaration) -> bool:
    """A pointer to bytes takes a tensor of any type."""
    return declaration.kind == "pointer" and declaration.dtype.itemsize == 1


@functools.lru_cache(maxsize=256)
def _executable(facts: Facts, options: KernelOptions) -> Executable:
    from npujax.ops.numerics import Numerics
    from npujax.runtime.executable import Executable
    from npujax.simt.grid.lanes import Run
    from npujax.simt.grid.lower import run_grid

    blocks = options.block_dim or 1
    lanes = blocks * max((s.threads for s in facts.statements if isinstance(s, ir.Launch)), default=1)
    max_steps = options.max_steps or min(max(2**31 // lanes, 2**12), 2**22)  # some seconds of work

    def computation(numerics: Numerics, arrays: Sequence[Any]) -> Outcome:
        return run_grid(
            Run(facts, numerics, blocks, options.order_seed, max_steps, options.max_gradient_steps), arrays
        )

    return Executable(computation, Numerics(float64=options.mode == "float64"))
