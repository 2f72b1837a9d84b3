"""Checks that a launch fits the chip's cores and memories, and this emulator's limits on memory."""

from __future__ import annotations

from collections.abc import Iterator

from npujax.diagnostics import Diagnostic, diagnostic, error, warning
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.targets import UB, Owner, Space, Target

MAX_BLOCKS = 65535
DATA_CACHE_BYTES = 32 * 1024  # the least that SIMT code takes out of UB


def capacity(analysis: Analysis, target: Target, space: Space) -> int:
    """Return the bytes of a memory that tiles may use. A chip that cannot run the kernel may lack it."""
    size = target.sizes.get(space, 0)
    if space is UB and any(isinstance(statement, ir.Launch) for statement in analysis.statements):
        return size - DATA_CACHE_BYTES
    return size


def require_addressable(analysis: Analysis) -> None:
    """Refuse to compute the results of a kernel that uses a tensor of 2 GiB or more."""
    for buffer in analysis.oversized:
        tensor = buffer.allocations[0]
        message = f"{tensor.name} has {tensor.slot_bytes:,} bytes; a tensor of a launch must be under 2 GiB"
        hint = "launch on parts of it; `plan` and `check` take it whole"
        raise error("limit", message, tensor.at, help=hint)


def launch_findings(analysis: Analysis, target: Target, blocks: int, max_bytes: int) -> list[Diagnostic]:
    """Return the front end's warnings, and a diagnostic for each limit that the launch exceeds."""
    program = analysis.module
    found = list(program.warnings)
    if target.family != "950":
        message = f"PyPTO Pro kernels need an Ascend 950, not {target.name}"
        found.append(diagnostic("unsupported", message, program.at))
    found += _overflows(analysis, target)
    too_many_blocks = _too_many_blocks(analysis, target, blocks, max_bytes)
    if too_many_blocks is not None:
        found.append(too_many_blocks)
    return found


def _overflows(analysis: Analysis, target: Target) -> Iterator[Diagnostic]:
    for tile in analysis.module.tiles:
        room = capacity(analysis, target, tile.space)
        start = max(tile.addresses)
        end = start + tile.slot_bytes
        if tile.space not in target.sizes or end <= room:
            continue
        place = "" if tile.space is UB else f" of {tile.space.name}"
        message = (
            f"tile {tile.name} ends at byte {end:,}{place}, but tiles may use {room:,} ({room // 1024} KiB)"
        )
        if room < target.sizes[tile.space]:
            message += ": the kernel launches a SIMT function, whose data cache takes at least 32 KiB of UB"
        hint = f"move or shrink it by {end - room:,} bytes"
        code = "ub-overflow" if tile.space is UB else "memory-overflow"
        yield diagnostic(code, message, tile.at, help=hint, byte_range=(start, end))


def _too_many_blocks(analysis: Analysis, target: Target, blocks: int, max_bytes: int) -> Diagnostic | None:
    """Return the most serious limit that the number of blocks exceeds, if any."""
    at = analysis.module.at
    if blocks > MAX_BLOCKS:
        message = f"block_dim is {blocks:,}, but at most {MAX_BLOCKS:,} can be launched"
        return diagnostic("launch", message, at)
    cores = analysis.module.cores
    on_chip = (buffer for buffer in set(analysis.layout.values()) if buffer.is_on_chip)
    size = blocks * sum(
        buffer.bytes * (len(cores) if buffer.owner is Owner.CORE else 1) for buffer in on_chip
    )
    if size > min(max_bytes, 2**31 - 1):
        message = f"the tiles of {blocks:,} blocks take {size:,} bytes, which is over 2 GiB or max_bytes"
        hint = "launch fewer blocks, and loop in each; max_bytes or --max-bytes raises it up to 2 GiB"
        return diagnostic("limit", message, at, help=hint)
    is_from_host = any(isinstance(each, ir.Launch) and each.is_from_host for each in analysis.statements)
    if is_from_host and not analysis.has_grid_barrier:  # its blocks need not run at the same time
        return None
    limit, kind = target.blocks_at_once(analysis.module.cores)
    if blocks > limit:
        message = f"block_dim is {blocks:,}, but {target.name} has {limit} {kind.value} cores"
        return warning("launch", message, at, help="all blocks run here; the device may run fewer, or refuse")
    return None
