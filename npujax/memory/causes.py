"""Why some bytes hold no defined value. Each cause has a negative number, which memories keep as a state."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.diagnostics import Diagnostic, Location, diagnostic
from npujax.memory.events import Site
from npujax.memory.findings import Spellings, line_of
from npujax.targets import Pipe

NEVER_WRITTEN = -1
# The numbers of misplaced bytes lie below this. Where causes meet, the lowest stays, so an error is not lost.
_MISPLACED = -(2**20)


@dataclass(frozen=True)
class Unwritten:
    def words(self, here: Location) -> str:
        return "nothing has written"


@dataclass(frozen=True)
class Invalidated:
    site: Site

    def words(self, here: Location) -> str:
        return f"{self.site.action} at {line_of(self.site.at, here)} left undefined"


@dataclass(frozen=True)
class PassedOn:
    """An instruction has read undefined bytes, and passed them on to its result."""

    site: Site
    tile: str
    cause: Unwritten | Invalidated

    def words(self, here: Location) -> str:
        entry = f"{self.site.action} at {line_of(self.site.at, here)}"
        return f"stems from elements of {self.tile} that {self.cause.words(here)}, and that {entry} read"


@dataclass(frozen=True)
class Side:
    """The write or the read of a fractal tile."""

    site: Site
    tile: str
    pitch: int
    lines: str  # what the pitch counts: "rows" or "columns"


@dataclass(frozen=True)
class Misplaced:
    """An instruction has read a fractal tile with another pitch than it was written with."""

    write: Side
    read: Side

    def describe(self, spellings: Spellings, block: int) -> Diagnostic:
        write = self.write
        read = self.read
        written_at = line_of(write.site.at, read.site.at)
        message = (
            f"{read.site.action} at line {read.site.at.line} reads {read.tile} with a pitch of {read.pitch} "
            f"{read.lines}, but {write.site.action} at {written_at} wrote {write.tile} with a pitch of "
            f"{write.pitch} {write.lines}, so the values are misplaced"
        )
        product, other = (read, write) if read.site.pipe is Pipe.M else (write, read)
        if product.site.pipe is not Pipe.M:
            hint = f"give {write.tile} and {read.tile} the same number of {read.lines} at both lines"
        elif product.pitch < other.pitch and other.site.pipe is not Pipe.M:
            hint = (
                f"{product.site.action} takes its pitch from the valid shape: give {other.tile} "
                f"{spellings.compact}, and the same valid {other.lines} at both lines"
            )
        else:
            hint = f"the pitch follows the valid shape: give {read.tile} the one that it had at {written_at}"
        return diagnostic("layout", message, read.site.at, help=hint, block=block)


Cause = Unwritten | Invalidated | PassedOn | Misplaced


class Causes:
    """Numbers the causes of one replay."""

    def __init__(self) -> None:
        self._numbers: dict[Cause, int] = {Unwritten(): NEVER_WRITTEN}
        self._causes: dict[int, Cause] = {NEVER_WRITTEN: Unwritten()}

    def __getitem__(self, number: int) -> Cause:
        return self._causes[number]

    def number(self, cause: Cause) -> int:
        if cause not in self._numbers:
            first = _MISPLACED if isinstance(cause, Misplaced) else NEVER_WRITTEN
            self._numbers[cause] = first - len(self._numbers)
            self._causes[self._numbers[cause]] = cause
        return self._numbers[cause]
