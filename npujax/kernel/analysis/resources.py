"""Whether a launch fits the chip: its cores and its UB."""

from __future__ import annotations

from npujax.diagnostics import Diagnostic, diagnostic, error, warning
from npujax.kernel import ir
from npujax.kernel.analysis import Analysis
from npujax.targets import Target

MAX_BLOCKS = 65535
DATA_CACHE_BYTES = 32 * 1024  # the least that SIMT code takes out of UB


def ub_capacity(analysis: Analysis, target: Target) -> int:
    launches = any(isinstance(statement, ir.Launch) for statement in analysis.statements)
    return target.ub_bytes - DATA_CACHE_BYTES * launches


def require_addressable(analysis: Analysis) -> None:
    """Refuse to compute the results of a kernel that uses a tensor of 2 GiB or more."""
    for buffer in analysis.oversized:
        tensor = buffer.allocations[0]
        message = f"{tensor.name} has {tensor.slot_bytes:,} bytes; a tensor of a launch must be under 2 GiB"
        hint = "launch on parts of it; `plan` and `check` take it whole"
        raise error("limit", message, tensor.at, help=hint)


def launch_findings(analysis: Analysis, target: Target, blocks: int, max_bytes: int) -> list[Diagnostic]:
    program, capacity = analysis.module, ub_capacity(analysis, target)
    found = list(program.warnings)
    if target.family != "950":
        found.append(
            diagnostic("unsupported", f"PyPTO Pro kernels need an Ascend 950, not {target.name}", program.at)
        )
    room = f"{capacity:,} ({capacity // 1024} KiB)"
    for tile in program.tiles:
        start = max(tile.addresses)
        if (end := start + tile.slot_bytes) > capacity:
            message = f"tile {tile.name} ends at byte {end:,}, but tiles may use {room}"
            if capacity < target.ub_bytes:
                message += (
                    ": the kernel launches a SIMT function, whose data cache takes at least 32 KiB of UB"
                )
            hint = f"move or shrink it by {end - capacity:,} bytes"
            found.append(diagnostic("ub-overflow", message, tile.at, help=hint, byte_range=(start, end)))
    ub_bytes = blocks * sum(buffer.bytes for buffer in set(analysis.layout.values()) if buffer.is_on_chip)
    if blocks > MAX_BLOCKS:
        found.append(
            diagnostic(
                "launch", f"block_dim is {blocks:,}, but at most {MAX_BLOCKS:,} can be launched", program.at
            )
        )
    elif ub_bytes > min(max_bytes, 2**31 - 1):
        message = f"the tiles of {blocks:,} blocks take {ub_bytes:,} bytes, which is over 2 GiB or max_bytes"
        hint = "launch fewer blocks, and loop in each; max_bytes or --max-bytes raises it up to 2 GiB"
        found.append(diagnostic("limit", message, program.at, help=hint))
    elif blocks > target.vector_cores:
        message = f"block_dim is {blocks:,}, but {target.name} has {target.vector_cores} vector cores"
        found.append(
            warning(
                "launch", message, program.at, help="all blocks run here; the device may run fewer, or refuse"
            )
        )
    return found
