"""One case as plain data: its inputs, its golden outputs and, if made, their float64 references."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from npujax.golden.bounds.bound import Bound
from npujax.golden.numbers import Array
from npujax.ops.sizes import ceil_div


@dataclass(frozen=True)
class Label:
    """How closely a faultless device can be expected to match an output. `sensitivity.py` has the rules.

    Floats with no bound normally get a tolerance, but `moved` ones must equal the golden. In a kernel, an
    index or a condition counts as `moved` however it was computed, since it only chooses a value. So a gather
    from an input is `moved`, even if its indices come from an `exp`.
    """

    kind: Literal["exact", "ulp-bounded", "order-dependent"]
    because: str = ""  # the op that keeps it from being exact, such as "exp at line 12"
    quantised: bool = False  # it holds integers that were rounded from floats, which may be off by one
    moved: bool = False  # its values were only copied or cast, with no arithmetic on them
    reordered: bool = False  # which element holds what depends on the order of atomics

    def __str__(self) -> str:
        return f"{self.kind} through {self.because}" if self.because else self.kind


@dataclass(frozen=True)
class TileMap:
    """The tiles that write an output. Tile t, counted row by row along `axes`, runs on core t mod `cores`."""

    shape: tuple[int, ...]  # the output's shape as its kernel sees it, before any reshape
    axes: tuple[int, ...]  # the axes of `shape` that are cut into tiles
    sizes: tuple[int, ...]  # a tile's length along each of `axes`
    cores: int

    @property
    def grid(self) -> tuple[int, ...]:
        """How many tiles there are along each of `axes`."""
        return tuple(
            ceil_div(self.shape[axis], size) for axis, size in zip(self.axes, self.sizes, strict=True)
        )


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    array: Array
    role: Literal["tensor", "scalar", "destination"] = "tensor"  # a destination is only written
    # The random distribution that the array was drawn from, such as "normal:0,1". It is None if the array was
    # supplied, or only filled with zeros or the prefill.
    recipe: str | None = None


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    array: Array  # the golden, computed in the device's order and precision
    reference: Array | None = None  # the same result computed in float64, if that was made
    label: Label | None = None
    tiles: TileMap | None = None
    # Who last wrote each element, as int32 of shape [2, *array.shape]: first the block, then the thread. Both
    # are -1 if nothing wrote it. The thread alone is -1 after a write outside SIMT code.
    writers: Array | None = None
    nonfinite_note: str | None = None  # tells the user where the first NaN or infinity comes from
    bound: Bound | None = None  # the values that rounding can explain, if they were stored


@dataclass(frozen=True, eq=False)
class Case:
    """The arrays of one run, and what is known about them.

    `origin` has fields of the manifest, which docs/formats.md describes. Any key may be missing, because it
    takes four forms:

    - A case that `making.case_of` made has seed, device_dtypes, kernel, target, options and plan.
    - A case that was read back from a manifest has that whole manifest.
    - Goldens that were given to `compare` as bare arrays have only device_dtypes.
    - Files that another tool wrote have an empty `origin`.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    values: Mapping[str, Array] = field(default_factory=dict)  # a graph's intermediate values, by name
    origin: Mapping[str, Any] = field(default_factory=dict)
