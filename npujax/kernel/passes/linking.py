"""Joins the programs of the two kinds of core into one body, which every core of a block runs.

A front end reads the source once for each kind of core, so that each has variables of its own. After linking,
passes need not know of kinds: they see a branch.
"""

from __future__ import annotations

from collections.abc import Mapping

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.ops.dtypes import BOOL
from npujax.targets import CoreKind


def link(programs: Mapping[CoreKind, ir.Body], at: Location) -> ir.Body:
    """Return the body of a module whose blocks have cores of these kinds."""
    if len(programs) == 1:
        (program,) = programs.values()
        return program
    build = Builder(at)
    is_cube = build.define(ir.Position, BOOL, ir.Coordinate.IS_CUBE)
    build.emit(ir.If, is_cube, programs[CoreKind.CUBE], programs[CoreKind.VECTOR])
    return tuple(build.statements)


def program_of(body: ir.Body, kind: CoreKind) -> ir.Body:
    """Return the statements of a linked body that one kind of core runs. They are not copied."""
    positions = (each for each in body if isinstance(each, ir.Position))
    is_cube = {position.result for position in positions if position.of is ir.Coordinate.IS_CUBE}
    program: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.If) and statement.condition in is_cube:
            program += statement.then if kind is CoreKind.CUBE else statement.otherwise
        else:
            program.append(statement)
    return tuple(program)
