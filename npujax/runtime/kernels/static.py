"""What the checker finds in a kernel without running it."""

from __future__ import annotations

import itertools

from npujax.diagnostics import Diagnostic, Location, diagnostic, warning
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, idioms
from npujax.kernel.analysis.dependences import with_controls
from npujax.kernel.analysis.loops import static_trips
from npujax.memory.events import Findings, line_of
from npujax.targets import Target


def overlapping_tiles(analysis: Analysis) -> list[Diagnostic]:
    """One call of `make_tile` that is read twice, as in a helper, makes one tile."""
    choices = [tile for tile in analysis.layout if tile.is_on_chip and tile not in analysis.module.tiles]
    chosen = {address for tile in choices for address in tile.addresses}  # at run time
    slots = {
        (tile.at, start, start + tile.slot_bytes, tile.name): f"{tile.name}[{number}]"
        if len(tile.addresses) > 1
        else tile.name
        for tile in analysis.module.tiles
        if tile in analysis.layout or not chosen.isdisjoint(tile.addresses)
        for number, start in enumerate(tile.addresses)
    }
    aliases = {frozenset((tile.at, tile.name) for tile in pair) for pair in idioms.aliases(analysis)}
    found = Findings()
    for (first, name), (second, other) in itertools.combinations(slots.items(), 2):
        span = (max(first[1], second[1]), min(first[2], second[2]))
        is_meant = first[1] == second[1] and {(first[0], first[3]), (second[0], second[3])} in aliases
        if span[0] < span[1] and not is_meant:
            there = line_of(first[0], second[0])
            message = f"tile {other} shares bytes {span[0]} to {span[1]} with {name} of {there}"
            hint = "if that is meant, pl.reinterpret says so; Auto Mutex goes by id, and not by address"
            overlap = warning("tile-overlap", message, second[0], help=hint, byte_range=span)
            found.add((first[0], second[0]), 1, lambda: overlap)  # noqa: B023
    return found.merged()


def certain_barrier(analysis: Analysis) -> ir.Statement | None:
    """The first `sync_all` that the blocks reach whatever the inputs are."""
    empty_loops = [s for s in analysis.statements if isinstance(s, ir.For) and static_trips(s) == 0]
    skipped = set(ir.walk(tuple(empty_loops)))
    for statement, controls in with_controls(analysis.module.body):
        if statement in analysis.block_barriers and not controls and statement not in skipped:
            return statement
    return None


def barrier_deadlock(at: Location, chip: Target, blocks: int) -> Diagnostic:
    message = (
        f"{blocks:,} blocks must meet here, but {chip.name} has {chip.vector_cores} vector cores: "
        "the blocks that hold them wait for ever for the rest"
    )
    hint = f"launch at most {chip.vector_cores} blocks, and loop in each"
    return diagnostic("barrier-deadlock", message, at, help=hint)
