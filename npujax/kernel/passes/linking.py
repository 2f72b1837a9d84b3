"""Joins the programs of several kinds of core into one body, which every core of a block runs.

A front end reads the source once for each kind of core, so that each has variables of its own. After linking,
passes and engines need not know of kinds: a core that takes another branch is just an inactive lane.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import I32
from npujax.targets import CoreKind


def link(programs: Mapping[CoreKind, ir.Body], cores: Sequence[CoreKind], at: Location) -> ir.Body:
    """Return the body of a module whose blocks have these cores."""
    if len(set(cores)) == 1:
        return programs[cores[0]]
    build = Builder(at)
    core = build.define(ir.Position, I32, ir.Coordinate.CORE)
    for kind, program in programs.items():
        tests = [build.test("eq", core, number) for number, own in enumerate(cores) if own is kind]
        build.emit(ir.If, functools.reduce(functools.partial(build.apply, "or"), tests), program)
    return tuple(build.statements)
