"""The loops that schedule primitives create, as plain data. A `Cut` is one axis divided into tiles."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Literal

from npujax.diagnostics import error
from npujax.graph.dims import Dim

Kind = Literal["for", "forall", "reduction"]


def as_size(given: object, primitive: str) -> Dim:
    """Return a size from a user's scheduler as an int or a symbolic expression, and refuse anything else."""
    if isinstance(given, numbers.Integral):
        return int(given)
    if getattr(given, "free_symbols", None):
        return given
    raise error(
        "schedule", f"{primitive}: a size must be a positive integer, not {given!r}", help="divide with //"
    )


@dataclass(frozen=True)
class Cut:
    """An axis of `extent` elements, walked in tiles of `tile`. The last tile may be short."""

    name: str
    extent: Dim
    tile: Dim

    def __str__(self) -> str:
        return f"{self.name} in range(0, {self.extent}, {self.tile})".replace("$", "")


@dataclass(frozen=True)
class Loop:
    """Visits every combination of its cuts' tiles, row by row. Step t runs on core t mod `cores`."""

    name: str
    kind: Kind
    cuts: tuple[Cut, ...]
    cores: Dim = 1

    def __str__(self) -> str:
        binding = "" if self.cores == 1 else f" on {self.cores} cores".replace("$", "")
        return f"{'forall' if self.kind == 'forall' else 'for'} {', '.join(map(str, self.cuts))}{binding}"


@dataclass(frozen=True)
class Tiled:
    """One loop around an op, with the op's axis for each of the loop's cuts."""

    loop: str
    axes: tuple[int, ...]
