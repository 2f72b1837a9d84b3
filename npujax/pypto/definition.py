"""An outer kernel as it was decorated, and its specialisation for one launch's constants and shapes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Error, Location, error
from npujax.kernel.analysis import Analysis, analyse
from npujax.kernel.passes.constants import fold_constants
from npujax.kernel.passes.probes import without_probes
from npujax.kernel.passes.shuffles import guard_shuffles
from npujax.kernel.passes.waits import delay_waits
from npujax.ops.dtypes import DType
from npujax.options import Options
from npujax.pypto.host_launch import HostLaunch, extents
from npujax.pypto.kernel import read_kernel
from npujax.pypto.parameters import Argument, Declaration, declarations
from npujax.pypto.pipeline.marks import PipelineConfig
from npujax.pypto.source import Source
from npujax.pypto.tiling_keys import check_key
from npujax.pypto.types import (
    DataType,
    NpuArch,
    Ptr,
    StorageType,
    Tensor,
    held_as,
    storage_of,
)
from npujax.pypto.unsupported import Unsupported
from npujax.pypto.vf.reach import Reach

Choices = tuple[tuple[str, Any], ...]  # the items of a dict, so that they can be hashed


@dataclass(frozen=True, eq=False)
class Definition:
    """A function with the options of its `@pl.jit`."""

    source: Source
    arch: Any
    auto_mutex: bool
    pipeline: PipelineConfig | None
    tiling_key: type | None
    datatype: Mapping[str, str]  # parameter: the name by which the body knows its dtype
    mode: str | None
    max_threads: int | None  # set if the host launches its threads, as with mode="simt"

    @property
    def at(self) -> Location:
        return self.source.at

    def under(self, auto_mutex: bool, **options: Any) -> Definition:
        """Return the definition with the options of a `pl.jit` above its own. Either can end Auto Mutex."""
        given = {name: value for name, value in options.items() if value}
        return dataclasses.replace(self, auto_mutex=self.auto_mutex and auto_mutex, **given)

    @functools.cached_property
    def is_host_code(self) -> bool:
        """Whether a call runs it as plain Python: it has neither a kernel's parameter nor a section."""
        if self.max_threads or not {"section_vector", "section_cube"}.isdisjoint(self.source.names_used):
            return False
        annotations = [each.annotation for each in self.source.signature.parameters.values()]
        return not any(map(self._is_kernel_type, annotations))

    def _is_kernel_type(self, annotation: Any) -> bool:
        try:
            annotation = self.source.evaluated(annotation, {})
        except Exception:  # it may need the launch's constants, or be for a type checker alone
            return re.search(r"(Tensor|Ptr)\[|\bDT_", str(annotation)) is not None
        kinds = (Tensor, Ptr, DType, StorageType, Unsupported)
        return isinstance(annotation, kinds) or annotation in (Tensor, Ptr)

    def check_options(self) -> None:
        """Refuse what npujax lacks. This waits for a launch, so that the file's other kernels still run."""
        if self.mode not in (None, "simd", "simt"):
            raise error("unsupported", f'pl.jit with mode="{self.mode}" is not supported', self.at)
        if self.arch not in (None, "a5", "3510", NpuArch.DAV_3510):
            message = f'only Ascend 950 kernels are supported (arch "a5" or "3510"), not {self.arch!r}'
            raise error("unsupported", message, self.at)

    def host_launch(self, grid: Any, threads: Any) -> tuple[HostLaunch, int]:
        """Check the grid and the block that the host asks for. Return them, and the number of blocks."""
        if not self.max_threads:
            raise self._refuse('takes no grid and no threads, since it has no mode="simt"')
        if threads is None:
            raise self._refuse('has mode="simt", so give it the threads of a block, as threads= or --threads')
        x, y, z = extents(grid, "the grid", self.at)
        block = extents(threads, "the block", self.at)
        count = math.prod(block)
        if count > self.max_threads:
            message = f"{count} threads are more than {self.source.name}'s max_threads of {self.max_threads}"
            raise error("launch", message, self.at)
        return HostLaunch(block, y, z), x * y * z

    def variant(self, key: Choices, dtypes: Choices, host_launch: HostLaunch | None = None) -> Variant:
        """Check a launch's tiling key and dtypes, and return the kernel with those constants."""
        self.check_options()
        check_key(self.tiling_key, dict(key), self.source.name, self.at)
        chosen = self._checked_types(dict(dtypes))
        constants = dict(key) | {self.datatype[parameter]: dtype for parameter, dtype in chosen.items()}
        declared = (
            each.of_type(chosen[each.name]) if each.name in chosen else each
            for each in declarations(self.source, constants)
        )
        return Variant(self, constants, tuple(declared), host_launch=host_launch)

    def _checked_types(self, given: dict[str, Any]) -> dict[str, DataType | StorageType]:
        """Return the `pl.DT_*` that a launch gives for each parameter in `datatype`, or refuse them."""
        are_types = all(isinstance(each, DType | StorageType) for each in given.values())
        if given.keys() != self.datatype.keys() or not are_types:
            raise self._refuse(f"takes a pl.DT_* type for each of {list(self.datatype)}, but got {given}")
        chosen = {parameter: storage_of(dtype) or DataType.of(dtype) for parameter, dtype in given.items()}
        for first, second in itertools.combinations(chosen, 2):
            variable = self.datatype[first]
            if self.datatype[second] == variable and chosen[first] != chosen[second]:
                types = f"{first} is {chosen[first]} and {second} is {chosen[second]}"
                raise self._refuse(f"takes {variable} from both {first} and {second}, but {types}")
        return chosen

    def _refuse(self, what: str) -> Error:
        return error("usage", f"{self.source.name} {what}", self.at)


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel with its tiling key and dtypes chosen."""

    definition: Definition
    constants: dict[str, Any]
    declarations: tuple[Declaration, ...]
    host_launch: HostLaunch | None = dataclasses.field(default=None, kw_only=True)
    # The arguments with which a run has shown that register functions need more than `Reach.TILE`.
    reaches: dict[tuple[Argument, ...], Reach] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def signature(self) -> str:
        names = ", ".join(declaration.name for declaration in self.declarations)
        return f"{self.definition.source.name}({names})"

    def launch_extents(self, blocks: int) -> dict[str, list[int]]:
        """Return the `grid` and the `threads` of a launch from the host, and nothing for an outer kernel."""
        if self.host_launch is None:
            return {}
        return {"grid": list(self.host_launch.grid(blocks)), "threads": list(self.host_launch.threads)}

    def element_type(self, declaration: Declaration) -> DType:
        """Return a parameter's element type. For a pointer to bytes, the launch may name another."""
        variable = self.definition.datatype.get(declaration.name)
        if variable and declaration.is_untyped:
            return held_as(self.constants[variable])
        return declaration.dtype

    def specialise(self, arguments: tuple[Argument, ...], limits: Options) -> Analysis:
        """Read the kernel for arguments of these shapes, and return its analysed IR. This is cached."""
        return _specialise(self, arguments, limits, self.reaches.get(arguments, Reach.TILE))


@functools.lru_cache(maxsize=256)
def _specialise(variant: Variant, arguments: tuple[Argument, ...], limits: Options, reach: Reach) -> Analysis:
    kernel = variant.definition
    try:
        module = read_kernel(
            kernel.source,
            variant.constants,
            variant.declarations,
            arguments,
            kernel.auto_mutex,
            kernel.pipeline,
            limits,
            reach,
            variant.host_launch,
        )
        guarded = guard_shuffles(delay_waits(module))
        return analyse(fold_constants(without_probes(guarded)), unfolded=guarded)
    except RecursionError:
        message = f"the expressions, branches or calls of {kernel.source.name} are nested too deep to read"
        hint = "split long expressions into statements, or raise it with max_nesting or --max-nesting"
        raise error("limit", message, kernel.at, help=hint) from None
