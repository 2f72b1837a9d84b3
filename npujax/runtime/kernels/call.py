"""Binds arguments to a kernel's parameters: by value for a pure function, and by address for a launch."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npujax.diagnostics import Diagnostic, Location, Subcode, error
from npujax.kernel.analysis import Analysis
from npujax.ops.dtypes import BY_NUMPY, I64, U8, U32, U64, DType
from npujax.options import Options
from npujax.pypto.definition import Variant
from npujax.pypto.parameters import Argument, Declaration, check_argument
from npujax.pypto.tensors import leaves_argument
from npujax.pypto.types import is_integer
from npujax.pypto.vf.reach import NEEDED, Reach
from npujax.runtime import host
from npujax.runtime.arrays import is_traced, scalar_argument, tensor_argument
from npujax.runtime.kernels.storage import Window, has_more_storage, windows_of


class Shaped(NamedTuple):
    """An argument of which only the shape is known."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Call:
    """Arguments that fit the kernel's parameters. Its body is read when `analysis` is first asked for."""

    variant: Variant
    described: tuple[Argument, ...]
    passed: dict[str, Any]  # as the caller gave them
    given: dict[str, Any]  # the same memory, with torch tensors as NumPy arrays
    arrays: list[Any]  # of the declared types
    limits: Options
    windows: dict[str, Window] = dataclasses.field(default_factory=dict)  # these stand in `arrays`
    _analyses: dict[Reach, Analysis] = dataclasses.field(default_factory=dict, init=False)

    @property
    def analysis(self) -> Analysis:
        reach = self.variant.reaches.get(self.described, Reach.TILE)
        if reach not in self._analyses:
            self._analyses[reach] = self.variant.specialise(self.described, self.limits)
        return self._analyses[reach]

    def widen_reach(self, subcodes: Iterable[Subcode | None]) -> bool:
        """Allow for the accesses outside tiles that these faults show. Return whether `analysis` changes."""
        before = self.analysis
        reaches = self.variant.reaches
        for needed in filter(None, map(NEEDED.get, subcodes)):
            reaches[self.described] = max(needed, reaches.get(self.described, Reach.TILE))
        return self.analysis is not before

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(argument.shape for argument in self.described)

    @property
    def is_on_host(self) -> bool:
        """Whether every argument is a NumPy array or scalar."""
        return all(isinstance(array, np.ndarray | np.generic) for array in self.arrays)

    @property
    def can_run(self) -> bool:
        return not any(isinstance(array, Shaped) for array in self.arrays)


def by_value(variant: Variant, arguments: Sequence[Any], named: Mapping[str, Any], options: Options) -> Call:
    """Return the call in which each argument is a dense memory of its own."""
    passed = _by_name(variant, arguments, named)
    given = {}
    arrays = []
    described = []
    for declaration in variant.declarations:
        name = declaration.name
        given[name] = _memory_of(declaration, passed[name])
        array = _typed(declaration, given[name], float64=options.mode == "float64")
        dtype = BY_NUMPY[array.dtype] if declaration.is_untyped else declaration.dtype
        argument = Argument(dtype, array.shape)
        check_argument(declaration, argument)
        arrays.append(array)
        described.append(argument)
    # Only these two, so that other options share one reading of the kernel.
    limits = Options(max_ops=options.max_ops, max_nesting=options.max_nesting)
    return Call(variant, tuple(described), passed, given, arrays, limits)


def _memory_of(declaration: Declaration, value: Any) -> Any:
    """Return an argument with a torch tensor as a NumPy array, and a null pointer as an empty one."""
    dtype = declaration.dtype
    array = host.as_numpy(value, declaration.name, declaration.at)
    if declaration.kind == "pointer" and (array is None or 0 in getattr(array, "shape", ())):
        return np.zeros(0, dtype.numpy)
    # Older torch has no unsigned types beyond a byte, so programs pass any tensor of the same width.
    is_from_torch = array is not value
    takes_bits = declaration.kind != "scalar" and not declaration.is_untyped and dtype.kind == "uint"
    if is_from_torch and takes_bits and array.itemsize == dtype.itemsize:
        return array.view(dtype.numpy)
    return array


def by_address(call: Call, *, whole_storage: bool = False) -> Call:
    """Return a call by value as a card sees it: each tensor is an address in the caller's storage."""
    names = [declaration.name for declaration in call.variant.declarations]
    tensors = _in_host_memory(call)
    found = windows_of(tensors, call.variant.definition.at, whole_storage=whole_storage)
    windows = {name: window for window in found for name in window.placements}
    arrays = list(call.arrays)
    described = list(call.described)
    first_at: dict[Window | int, int] = {}  # the first argument in each window, or at each address
    for number, name in enumerate(names):
        if name not in tensors:
            continue
        window = windows.get(name)
        first = first_at.setdefault(window or tensors[name].ctypes.data, number)
        argument = dataclasses.replace(described[number], same_as=None if first == number else first)
        if window:
            dtype = argument.dtype if window.cells.dtype == tensors[name].dtype else U8
            arrays[number] = window.cells.view(dtype.numpy)
            argument = Argument(dtype, window.cells.shape, argument.same_as, window.placements[name])
        described[number] = argument
    return dataclasses.replace(call, described=tuple(described), arrays=arrays, windows=windows)


def needs_whole_storage(call: Call, found: Sequence[Diagnostic]) -> bool:
    """Whether the kernel went beyond an argument, and the caller's storage may go on there.

    Starting from the whole storage would copy all of it, and compile again for each row of a matrix.
    """
    return any(map(leaves_argument, found)) and any(map(has_more_storage, _in_host_memory(call).values()))


def _in_host_memory(call: Call) -> dict[str, Any]:
    """Return the tensors that have an address. In float64 mode, a widened one stands for its values alone."""
    tensors = {}
    for declaration, argument in zip(call.variant.declarations, call.described, strict=True):
        array = call.given[declaration.name]
        is_host_tensor = declaration.kind != "scalar" and isinstance(array, np.ndarray)
        if is_host_tensor and array.size and array.itemsize == argument.dtype.itemsize:
            tensors[declaration.name] = array
    return tensors


def _by_name(variant: Variant, arguments: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    # The dot in the name of a tiling struct's field cannot be in a keyword.
    keywords = {each.name: each.name.replace(".", "__") for each in variant.declarations}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(keyword, kind) for keyword in keywords.values()])
    try:
        arguments, named = host.without_struct(arguments, named, variant.declarations)
        bound = signature.bind(*arguments, **named).arguments
    except TypeError as problem:
        raise error("usage", f"{variant.signature}: {problem}", variant.definition.at) from None
    return {name: bound[keyword] for name, keyword in keywords.items()}


def require_to_fit(name: str, value: Any, dtype: DType, at: Location | None = None) -> None:
    """Refuse an integer that is outside the range of a scalar parameter's integer type."""
    if not is_integer(value) or dtype.is_float:
        return
    low, high = dtype.limits
    if not low <= int(value) <= high:
        raise error("type", f"{name} is {value}, which does not fit in {dtype.numpy.name}", at)


def _typed(declaration: Declaration, value: Any, *, float64: bool) -> Any:
    if isinstance(value, Shaped):
        return value
    dtype = declaration.dtype
    if declaration.kind != "scalar":
        if declaration.is_untyped:
            dtype = BY_NUMPY.get(getattr(value, "dtype", dtype.numpy), dtype)
        return tensor_argument(value, dtype, declaration.name, declaration.at, float64=float64)
    require_to_fit(declaration.name, value, dtype, declaration.at)
    if is_traced(value) and value.weak_type and value.dtype == np.int32 and dtype in (U32, I64, U64):
        import jax

        with jax.enable_x64(True):  # `jit` took this Python integer in without loss
            value = value.astype(dtype.numpy)
    return scalar_argument(value, dtype, declaration.name, declaration.at, float64=float64)
