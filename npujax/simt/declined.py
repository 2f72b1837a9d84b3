"""Why the dense engine does not take a kernel or a launch. The grid engine takes any."""

from dataclasses import dataclass

from npujax.diagnostics import Location


@dataclass(frozen=True)
class Declined:
    reason: str
    at: Location | None = None  # None where no one statement is the cause

    def __str__(self) -> str:
        return f"line {self.at.line}: {self.reason}" if self.at else self.reason
