"""A whole kernel, specialised for the shapes of one launch."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.diagnostics import Diagnostic, Location
from npujax.kernel.ir.statement import Body
from npujax.kernel.ir.values import Allocation, Shape, Var
from npujax.ops.dtypes import DType
from npujax.targets import ONE_VECTOR_CORE, CoreKind, Space


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    at: Location
    holds: Var | Allocation  # parameters that were given the same memory share one allocation
    shape: Shape = ()


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    at: Location
    parameters: tuple[Parameter, ...]
    tiles: tuple[Allocation, ...]
    body: Body
    auto_ranges: tuple[tuple[Space, int, int], ...]  # the bytes of each tile with mutex_ids="auto"
    warnings: tuple[Diagnostic, ...]
    cores: tuple[CoreKind, ...] = ONE_VECTOR_CORE  # the cores of one block, each of which runs `body`
