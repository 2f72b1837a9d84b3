"""The sizes that a program leaves open, and each argument's shape in terms of them.

For `f(x: N x D, weight: D, eps)`, the *free sizes* are N and D, and the *patterns* of the parameters are (N,
D), (D,) and None. The *point* (8, 64) then gives the *sizes* ((8, 64), (64,), None). Generating and shrinking
work on points, so that sizes which must be equal stay equal.
"""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy

from npujax.diagnostics import WRONG_CALL, Diagnostic, Error, did_you_mean, error
from npujax.graph import dims
from npujax.graph.dims import Dim
from npujax.runtime.arrays import scalar_argument
from npujax.runtime.runnable import Parameter
from npujax.sweeps.batcher import Batcher, Sizes

Point = tuple[int, ...]  # a value for each free size

# Reshapes tend to need a size to be a multiple of one of these.
_UNITS = (2, 4, 8, 16, 32, 64, 128, 256, 3, 6, 12, 5, 10, 7, 768, 1024, 4096)


class Space:
    """The shapes that a sweep may give to a program.

    `shapes` and `scalars` are the user's patterns by parameter name, which replace the program's. Each size
    in them is a number, a name, or a product of those.
    """

    def __init__(self, batcher: Batcher, shapes: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
        self.batcher = batcher
        self.parameters = batcher.parameters
        declared = batcher.patterns()
        given = {self.number(name, tensor=True): _shape(name, text) for name, text in shapes.items()}
        for name, text in scalars.items():
            number = self.number(name, tensor=False)
            given[number] = _scalar(self.parameters[number], text)
        # What the user gives for a size of one parameter holds for every parameter that shares the size.
        renamed: dict[Dim, Dim] = {}
        for number, pattern in given.items():
            for old, new in zip(_parts(declared[number]), _parts(pattern), strict=False):
                if isinstance(old, sympy.Symbol):
                    renamed.setdefault(old, new)
        self.patterns = [given.get(n, _mapped(pattern, renamed)) for n, pattern in enumerate(declared)]
        sizes = (size for each in self.patterns for size in _parts(each) if isinstance(size, sympy.Expr))
        self.free = list(dict.fromkeys(name for size in sizes for name in sorted(size.free_symbols, key=str)))
        self.refusal = functools.lru_cache(4096)(self._refusal)

    def number(self, name: str, *, tensor: bool | None = None) -> int:
        """Return the position of a parameter. `tensor=True` requires a tensor, and `False` a scalar."""
        names = [each.name for each in self.parameters]
        name = name.strip().removeprefix("%")
        if name not in names:
            hint = did_you_mean(name, names) or f"the arguments are {', '.join(names)}"
            raise error("usage", f"there is no argument {name!r}", help=hint)
        if tensor is not None and tensor == (self.parameters[names.index(name)].shape is None):
            raise error("usage", f"{name} is not a {'tensor' if tensor else 'scalar'}")
        return names.index(name)

    def sizes(self, point: Point) -> Sizes:
        values = dict(zip(self.free, point, strict=True))
        return tuple(_evaluated(pattern, values) for pattern in self.patterns)

    def point(self, sizes: Sizes) -> Point:
        values = self._values(sizes)
        return tuple(values.get(name, 1) for name in self.free)

    def _values(self, known: Sequence[Any]) -> dict[Dim, int]:
        """Return the value of each free size that `known`, which is by parameter, shows directly."""
        values: dict[Dim, int] = {}
        for pattern, sizes in zip(self.patterns, known, strict=True):
            for name, size in zip(_parts(pattern), _parts(sizes), strict=False):
                if isinstance(name, sympy.Symbol):
                    values.setdefault(name, int(size))
        return values

    def completed(self, known: Sequence[Any]) -> Sizes:
        """Return the sizes by parameter, with each None in `known` worked out from the other entries."""
        values = self._values(known)
        sizes = []
        for parameter, pattern, given in zip(self.parameters, self.patterns, known, strict=True):
            try:
                sizes.append(_evaluated(pattern, values) if given is None else given)
            except KeyError:
                raise error("shape", f"the case does not tell the size of {parameter.name}") from None
        return tuple(sizes)

    def elements(self, point: Point) -> int:
        """Return the number of elements of the largest tensor. Raise if the sizes do not fit together."""
        return self.batcher.elements(self.sizes(point))

    def fitted(self, point: Point) -> tuple[Point, int] | None:
        """Return a point at or above `point` whose sizes fit together, and its number of elements.

        A reshape may need a multiple of 64, for example. Only the points of `_nearby` are tried, so None does
        not prove that there is no such point.
        """
        for candidate in _nearby(point):
            try:
                return candidate, self.elements(candidate)
            except Error:
                continue
        return None

    def _refusal(self, point: Point) -> Diagnostic | None:
        """Return why a call at this point is invalid, or None if it is valid.

        A fault of the kernel does not make the call invalid, since those faults are what a sweep looks for.
        """
        sizes = self.sizes(point)
        try:
            checked = self.batcher.check(sizes)
            self.batcher.require_valid_data(checked, sizes)
            found = checked.findings
        except Error as refusal:
            found = refusal.diagnostics
        errors = (each for each in found if each.severity == "error")
        return next((each for each in errors if each.code in WRONG_CALL), None)

    def accepted(self, point: Point) -> tuple[Point, int] | None:
        """Do as `fitted`, but also require that the program accepts a call at the point."""
        for candidate in dict.fromkeys(_nearby(point)):
            try:
                elements = self.elements(candidate)
            except Error:
                continue
            refusal = self.refusal(candidate)
            if refusal is None:
                return candidate, elements
            if refusal.code == "limit":  # larger sizes would exceed the limit too
                break
        return None


def _nearby(point: Point) -> Iterator[Point]:
    """Yield the point, and then points with one size or all rounded up."""
    yield point
    for unit in _UNITS:
        raised = tuple(dims.align_up(size, unit) for size in point)
        yield from ((*point[:n], raised[n], *point[n + 1 :]) for n in range(len(point)))
        yield raised
    yield (max(point, default=0),) * len(point)


def _parts(pattern: Any) -> tuple[Any, ...]:
    """Return the sizes in a parameter's pattern: those of its shape, its own value, or none."""
    if pattern is None:
        return ()
    return pattern if isinstance(pattern, tuple) else (pattern,)


def _mapped(pattern: Any, renamed: Mapping[Dim, Dim]) -> Any:
    if isinstance(pattern, tuple):
        return tuple(_mapped(size, renamed) for size in pattern)
    if not isinstance(pattern, sympy.Expr):
        return pattern
    return dims.plain(pattern.xreplace({old: sympy.S(new) for old, new in renamed.items()}))


def _evaluated(pattern: Any, values: Mapping[Dim, int]) -> Any:
    if isinstance(pattern, tuple):
        return tuple(dims.evaluate(size, values) for size in pattern)
    return dims.evaluate(pattern, values) if isinstance(pattern, sympy.Expr) else pattern


def _size(name: str, text: Any) -> Dim:
    factors = [factor.strip() for factor in str(text).split("*")]
    if not all(re.fullmatch(r"[0-9]+|[A-Z][A-Z0-9_]*", factor) for factor in factors):
        hint = "a size is a number, a name in capitals, or a product of those, such as 2*N"
        raise error("usage", f"{text!r}, given for {name}, is not a size", help=hint)
    return dims.plain(
        math.prod(int(factor) if factor.isdecimal() else dims.symbol(factor) for factor in factors)
    )


def _shape(name: str, given: Any) -> tuple[Dim, ...]:
    if isinstance(given, str):
        inner = re.sub(r"(?<=\d)X(?=\d)", "x", given.strip().strip("[]()").removesuffix(","))
        given = [] if inner in ("", "scalar") else re.split("[x,\N{MULTIPLICATION SIGN}]", inner)
    if not isinstance(given, tuple | list):
        raise error("usage", f"{given!r}, given for {name}, is not a shape")
    return tuple(_size(name, size) for size in given)


def _scalar(parameter: Parameter, given: Any) -> Any:
    if isinstance(given, str):
        word = {"true": "1", "false": "0"}.get(given.strip().lower(), given)
        try:
            given = float(word) if parameter.dtype.is_float else int(word)
        except ValueError:
            return _size(parameter.name, given)
    if not isinstance(given, numbers.Real):
        raise error("usage", f"{parameter.name} takes one number, not {given!r}")
    return scalar_argument(given, parameter.dtype, parameter.name, None).item()
