"""Sections, and the calls that tell a core where it is.

A kernel's sections decide which cores a block has. Its source is read once for each kind of core, and a
reading skips the sections of the other kind. So scalars, cursors and valid shapes are private to each core.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.pypto.builder import Builder
from npujax.pypto.objects import ONE, ZERO, Section
from npujax.targets import KERNEL_TARGET, ONE_VECTOR_CORE, CoreKind

SECTIONS = {"section_cube": CoreKind.CUBE, "section_vector": CoreKind.VECTOR}


def block_cores(sections: Collection[CoreKind]) -> tuple[CoreKind, ...]:
    """Return the cores of one block, in a kernel that has sections of these kinds."""
    if len(sections) > 1:
        return KERNEL_TARGET.block_cores
    return tuple(sections) or ONE_VECTOR_CORE


def _subblock_count(build: Builder) -> ir.Value:
    return ir.Const(build.cores.count(build.core), I64)


def _subblock_index(build: Builder) -> ir.Value:
    if _subblock_count(build) == ONE:
        return ZERO
    return build.define(ir.Position, I64, ir.Coordinate.SUBBLOCK)


def _block_index(build: Builder) -> ir.Value:
    """Emit the number of this core among all cores of its kind."""
    block = build.define(ir.Position, I64, ir.Coordinate.BLOCK)
    count = _subblock_count(build)
    if count == ONE:
        return block
    return build.apply("add", build.apply("mul", block, count), _subblock_index(build))


HANDLERS: dict[str, Callable[..., Any]] = {
    "section_cube": lambda build: Section(CoreKind.CUBE),
    "section_vector": lambda build: Section(CoreKind.VECTOR),
    "get_block_idx": _block_index,
    "get_block_num": lambda build: build.define(ir.Position, I64, ir.Coordinate.BLOCK_COUNT),
    "get_subblock_idx": _subblock_index,
    "get_subblock_num": _subblock_count,
}
