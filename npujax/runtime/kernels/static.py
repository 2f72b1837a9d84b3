"""What the checker finds in a kernel without running it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from npujax.diagnostics import Diagnostic, Location, diagnostic, warning
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis, idioms
from npujax.kernel.analysis.controls import with_controls
from npujax.kernel.analysis.loops import static_trips
from npujax.memory.findings import Findings, Spellings, line_of
from npujax.targets import UB, CoreKind, Space, Target


class _Slot(NamedTuple):
    """The bytes of one tile, or of one member of a tile group."""

    at: Location
    tile_name: str
    space: Space
    start: int
    stop: int


def overlapping_tiles(analysis: Analysis, spellings: Spellings) -> list[Diagnostic]:
    """Return a warning for each two tiles that share bytes, unless the kernel plainly means them to."""
    aliases = {frozenset((tile.at, tile.name) for tile in pair) for pair in idioms.aliases(analysis)}
    hint = (
        f"if that is meant, {spellings.reinterpret_tile} says so; "
        f"{spellings.auto_mutex} goes by id, and not by address"
    )
    found = Findings()
    for (first, first_name), (second, second_name) in itertools.combinations(_slots(analysis).items(), 2):
        start = max(first.start, second.start)
        stop = min(first.stop, second.stop)
        if start >= stop or first.space != second.space:
            continue
        pair = {(first.at, first.tile_name), (second.at, second.tile_name)}
        if first.start == second.start and pair in aliases:
            continue
        there = line_of(first.at, second.at)
        memory = "" if first.space is UB else f" of {first.space.name}"
        message = f"tile {second_name} shares bytes {start} to {stop}{memory} with {first_name} of {there}"
        overlap = warning("tile-overlap", message, second.at, help=hint, byte_range=(start, stop))
        found.add((first.at, second.at), 1, overlap)
    return found.merged()


def _slots(analysis: Analysis) -> dict[_Slot, str]:
    """Return the slots of the tiles in use, with their names.

    A declaration that is compiled twice, as in a helper, gives equal slots, which count once.
    """
    declared = analysis.module.tiles
    chosen_at_run_time = [tile for tile in analysis.layout if tile.is_on_chip and tile not in declared]
    choices = {(tile.space, address) for tile in chosen_at_run_time for address in tile.addresses}
    slots = {}
    for tile in declared:
        if tile in analysis.layout or any((tile.space, address) in choices for address in tile.addresses):
            for number, start in enumerate(tile.addresses):
                slot = _Slot(tile.at, tile.name, tile.space, start, start + tile.slot_bytes)
                slots[slot] = f"{tile.name}[{number}]" if len(tile.addresses) > 1 else tile.name
    return slots


def certain_barrier(analysis: Analysis) -> ir.Statement | None:
    """Return the first barrier of all blocks that they reach whatever the inputs are."""
    empty_loops = [s for s in analysis.statements if isinstance(s, ir.For) and static_trips(s) == 0]
    skipped = set(ir.walk(tuple(empty_loops)))
    for statement, controls in with_controls(analysis.module.body):
        is_for_all = statement in analysis.block_barriers or isinstance(statement, ir.GridBarrier)
        if is_for_all and not controls and statement not in skipped:
            return statement
    return None


def barrier_deadlock(at: Location, chip: Target, cores: tuple[CoreKind, ...], blocks: int) -> Diagnostic:
    """Return the error for a barrier among more blocks than the chip can run at once."""
    limit, kind = chip.blocks_at_once(cores)
    message = (
        f"{blocks:,} blocks must meet here, but {chip.name} has {limit} {kind.value} cores: "
        "the blocks that hold them wait for ever for the rest"
    )
    hint = f"launch at most {limit} blocks, and loop in each"
    return diagnostic("barrier-deadlock", message, at, help=hint)
