"""The one interface of graphs and kernels. Goldens, sweeps and the command run a program through it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np

from npujax.diagnostics import Diagnostic
from npujax.ops.dtypes import DType
from npujax.options import FUSION_OPTIONS, Options

if TYPE_CHECKING:
    from npujax.ops.faults import Outcome
    from npujax.runtime.plan import Plan

Use = Literal["read", "written", "accumulated"]  # "accumulated": nothing but atomics touches it
USES: tuple[Use, ...] = ("read", "accumulated", "written")  # of several uses, the first here counts
SCALE_WORDS = "scale"  # among `Parameter.codes`: the words, or the bits, of a `scale=` out of Acc


@dataclass(frozen=True)
class Parameter:
    """What a program takes as one argument, and what it does with it."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for a scalar; dynamic sizes that must be equal have one name
    use: Use
    size: str | None = None  # for a scalar that sets a size, that size's name
    codes: str | None = None  # if its integers stand for other numbers: a storage format, or `SCALE_WORDS`

    @property
    def holds_floats(self) -> bool:
        """Whether its elements are floats of either sign, if only as codes. A scale does not count."""
        return self.dtype.is_float or self.codes in ("hf8", "fp4e2m1", "fp4e1m2")

    @property
    def has_static_shape(self) -> bool:
        return all(isinstance(size, int) for size in self.shape or ())


@dataclass(frozen=True)
class OutputType:
    name: str
    dtype: DType  # as declared, even in float64 mode
    shape: tuple[int, ...]


class Runnable(Protocol):
    """A program with its options settled: a graph's `Program`, or a kernel's `KernelFunction`.

    `arguments` has an array or a number for each parameter. In `described`, a shape may stand for an array.
    """

    @property
    def name(self) -> str: ...

    @property
    def options(self) -> Options: ...

    def with_options(self, **options: Any) -> Self: ...

    def parameters(self, *described: Any) -> list[Parameter]:
        """Return the parameters. Without arguments, a tensor's use may be unknown, and is then "read"."""

    def outputs(self, *described: Any) -> list[OutputType]: ...

    def flattened(self, *described: Any) -> Sequence[Any]:
        """Return one argument for each parameter, where a caller may pass several as one struct."""

    def arrays(self, *arguments: Any) -> list[np.ndarray[Any, Any]]:
        """Return the arguments as NumPy arrays of their declared types, or refuse them."""

    def plan(self, *described: Any) -> Plan: ...

    def ir_text(self, *described: Any) -> str:
        """Return what npujax has read the program as: a graph's MLIR, or a kernel's IR at these shapes."""

    def check(self, *described: Any) -> list[Diagnostic]:
        """Return every error and warning. Given a shape, return those that are known without running."""

    def run(self, *arguments: Any) -> Outcome:
        """Return the outputs in order, and any run-time fault as a value. No warning is announced."""


def results_of(runnable: Runnable, arguments: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    """Run it and return its outputs as NumPy arrays, or raise its fault."""
    from npujax.ops.faults import raise_faults

    outcome = runnable.run(*arguments)
    if outcome.faults is not None:
        raise_faults(outcome.faults)
    return [np.asarray(result) for result in outcome.results]


def with_scalars(known: Sequence[Any]) -> list[Any]:
    """Return described arguments, with a zero in place of each None: a scalar that is yet to be drawn."""
    return [0 if given is None else given for given in known]


def plain_options(options: Options) -> dict[str, Any]:
    """Return the options as plain data, by the keywords that set them. None leaves one at its default."""
    keywords = {each.name: getattr(options, each.name) for each in dataclasses.fields(options)}
    fusion = keywords.pop("fusion", None)
    if fusion:
        keywords |= {name: getattr(fusion, name) for name in FUSION_OPTIONS}
    keywords["target"] = options.target and options.target.name
    keywords["scheduler"] = options.scheduler and type(options.scheduler).__name__
    return keywords
