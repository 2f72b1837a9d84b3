"""A kernel with `pl.jit(mode="simt")`: the host launches its threads, and its body is the code of one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Location, error
from npujax.kernel import ir
from npujax.ops.dtypes import U32
from npujax.pypto import simt_calls, threads
from npujax.pypto.inlining import FunctionReader
from npujax.pypto.types import is_integer


@dataclass(frozen=True)
class HostLaunch:
    """What the kernel is read for. The grid's x follows from the number of blocks, so grids share code."""

    threads: tuple[int, ...]  # x, y and z
    grid_y: int
    grid_z: int

    def grid(self, blocks: int) -> tuple[int, int, int]:
        return blocks // (self.grid_y * self.grid_z), self.grid_y, self.grid_z


def extents(given: Any, role: str, at: Location) -> tuple[int, ...]:
    """Return the x, y and z of a grid or a block as the host gives it, or refuse it."""
    sizes = given if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(is_integer(size) and size >= 1 for size in sizes):
        raise error("launch", f"{role} takes one to three positive integers, not {given!r}", at)
    return (*map(int, sizes), 1, 1)[:3]


def read_host_launch(reader: FunctionReader, launch: HostLaunch) -> None:
    """Emit the kernel, whose parameters the reader has, as one launch of all its threads."""
    build = reader.build
    name = reader.source.name
    for parameter, value in reader.names.items():
        reader.names[parameter] = simt_calls.argument(build, parameter, f"{parameter} of {name}", value)
    layer = launch.grid_y * launch.grid_z
    if layer > 1:
        blocks = threads.block_count(build)
        is_whole = build.test("eq", build.apply("mod", blocks, ir.Const(layer, U32)), 0)
        message = f"{{}} blocks do not fill a grid whose y is {launch.grid_y} and z is {launch.grid_z}"
        build.require([is_whole], "launch", message, (blocks,))
    build.threads = launch.threads
    build.grid = (launch.grid_y, launch.grid_z)
    with build.into([]) as body:
        reader.read()
    build.add(ir.Launch(build.at, tuple(body), name, math.prod(launch.threads), is_from_host=True))
