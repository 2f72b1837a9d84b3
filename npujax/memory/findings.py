"""Collects the checker's findings, and holds the spellings that their hints take from a front end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from npujax.diagnostics import Diagnostic, Location
from npujax.memory.cross_core import FlagMode
from npujax.memory.events import Phase, SyncKind
from npujax.targets import Pipe


@dataclass(frozen=True)
class Spellings:
    """How a kernel language writes the calls and arguments that hints advise."""

    set_flag: str
    wait_flag: str
    flag_id: str
    # Spells the arguments of `set_flag` and `wait_flag`, given the pipe that sets and the pipe that waits.
    flag_arguments: Callable[[Pipe, Pipe], str]
    set_cross_core: str
    wait_cross_core: str
    cross_core_arguments: Callable[[Pipe, int], str]  # given the pipe and the id
    pipe_argument: Callable[[Pipe], str]
    flag_mode: Callable[[FlagMode], str]
    pipeline: str  # the name of the feature that puts in cross-core flags
    pipeline_ids: str
    phase: Callable[[Pipe, Phase], str]
    next_product: str
    lock: str
    unlock: str
    mutex_id: str
    auto_mutex: str  # the name of the feature that locks mutexes automatically
    pipe_barrier: Callable[[Pipe], str]
    thread_barrier: str
    device_barrier: str
    flush_cache: str
    store_tile: str
    pad_tile: str
    reinterpret_tile: str
    register_barrier: Callable[[SyncKind], str]
    compact: str  # what makes the pitch of a tile follow its valid shape
    first_product: str  # the matrix product that overwrites its accumulator


class Findings:
    """Keeps the first of each finding, and counts its repeats. An error takes the place of a warning."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Diagnostic] = {}
        self._counts: dict[Hashable, int] = {}

    def add(self, key: Hashable, count: int, finding: Diagnostic) -> None:
        """Count a finding `count` times. Findings with equal keys are repeats of each other."""
        self.add_lazily(key, count, lambda: finding)

    def add_once(self, key: Hashable, finding: Diagnostic) -> None:
        """Keep a finding whose repeats say nothing more, and are not counted."""
        self.add_lazily(key, 0, lambda: finding, is_error=finding.severity == "error")
        self._counts[key] = 1

    def add_lazily(
        self, key: Hashable, count: int, describe: Callable[[], Diagnostic], is_error: bool = False
    ) -> None:
        """Count a finding that is costly to describe, and describe it only if it will be shown."""
        if key not in self._first or (is_error and self._first[key].severity == "warning"):
            self._first[key] = describe()
        self.repeat(key, count)

    def repeat(self, key: Hashable, count: int) -> None:
        self._counts[key] = self._counts.get(key, 0) + count

    def merged(self) -> list[Diagnostic]:
        """Return the finding that is kept for each key, with its count."""
        return [repeated(first, self._counts[key]) for key, first in self._first.items()]


def repeated(finding: Diagnostic, count: int) -> Diagnostic:
    """Return the finding, saying how often it was met."""
    if count == 1:
        return finding
    return dataclasses.replace(finding, message=f"{finding.message} ({count:,} times)", count=count)


def line_of(other: Location, here: Location) -> str:
    """Return how a message at `here` refers to the line of `other`."""
    return f"line {other.line}" if other.file == here.file else f"{other.file}:{other.line}"
