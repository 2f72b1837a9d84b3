"""The report that `npujax plan` prints, for any kind of program. Each kind has its own class of entry."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from npujax.diagnostics import Diagnostic
from npujax.memory.layout import Layout

_BAR_WIDTH = 32
_MARGIN = 9  # the least width of the titles


@dataclass(frozen=True)
class PlanEntry(ABC):
    """What a plan says of one kernel."""

    name: str
    kind: str | None
    ops: Mapping[str, int]  # how often each occurs
    ub: Layout

    @property
    @abstractmethod
    def tiling(self) -> Mapping[str, Any] | None:
        """How the work is divided, as JSON."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the entry as JSON. Every kind has the keys name, kind, ops, tiling and ub."""

    @abstractmethod
    def sections(self) -> dict[str, Sequence[str]]:
        """Return the lines of its text above the UB map, by title. Empty lines are not printed."""

    def other_memories(self) -> Mapping[str, Layout]:
        """Return the map of each memory besides UB that the kernel uses, by name."""
        return {}

    def maps_to_dict(self) -> dict[str, Any]:
        """Return the maps as JSON: `ub`, and `memories` if the kernel uses others."""
        others = {name: memory.to_dict() for name, memory in self.other_memories().items()}
        return {"ub": self.ub.to_dict()} | ({"memories": others} if others else {})

    def ops_text(self) -> str:
        return ", ".join(f"{name} x{count}" if count > 1 else name for name, count in self.ops.items())

    def __str__(self) -> str:
        lines = [f"kernel {self.name}: {self.kind}" if self.kind else f"kernel {self.name}"]
        memories = {"UB": self.ub, **self.other_memories()}
        sections = self.sections() | {name: list(_map_lines(memory)) for name, memory in memories.items()}
        width = max(_MARGIN, *(len(name) + 1 for name in memories))
        for title, section in sections.items():
            for number, line in enumerate(filter(None, section)):
                margin = title if number == 0 else ""
                lines.append(f"  {margin:<{width}}{line}")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Plan:
    """The kernels of a program in execution order, each with its tiling and its UB map."""

    entry: str
    target: str
    mode: str
    kernels: tuple[PlanEntry, ...] = field(repr=False)
    # Called on demand: for a graph's warnings, the compiler's form of it must be scheduled too.
    find_diagnostics: Callable[[], list[Diagnostic]] = field(repr=False)

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """The errors and warnings that are known without running."""
        return self.find_diagnostics()

    def to_dict(self) -> dict[str, Any]:
        """Return what `npujax plan --json` prints."""
        return {
            "entry": self.entry,
            "target": self.target,
            "mode": self.mode,
            "kernels": [kernel.to_dict() for kernel in self.kernels],
            "diagnostics": [finding.to_dict() for finding in self.diagnostics],
        }

    def __str__(self) -> str:
        heading = f"{self.entry} on {self.target}, in {self.mode} mode"
        return "\n\n".join([heading, *map(str, self.kernels)])


def _map_lines(memory: Layout) -> Iterator[str]:
    """Yield a line for each buffer, with a bar that shows where it lies in its memory."""
    if not memory.buffers:
        return
    yield f"peak {memory.peak:,} of {memory.capacity:,} bytes"
    yield f"{'':{_BAR_WIDTH + 2}} {'offset':>9} {'padded':>9} {'logical':>9}  buffer"
    scale = _BAR_WIDTH / max(memory.peak, memory.capacity)
    for buffer, offset in zip(memory.buffers, memory.offsets, strict=True):
        start = min(int(offset * scale), _BAR_WIDTH - 1)
        length = min(max(round(buffer.padded_bytes * scale), 1), _BAR_WIDTH - start)
        bar = " " * start + "#" * length
        numbers = f"{offset:>9,} {buffer.padded_bytes:>9,} {buffer.logical_bytes:>9,}"
        shape = "x".join(map(str, (*buffer.shape, buffer.dtype)))
        reused = f", then {', '.join(buffer.reused_by)}" if buffer.reused_by else ""
        yield f"|{bar:<{_BAR_WIDTH}}| {numbers}  {buffer.name}: {shape}{reused}"
