"""Prints the benchmark's tables, and each group's figures beside their targets."""

from collections.abc import Mapping
from typing import NamedTuple

from bench.kernels.measure import Costs, Speed
from bench.targets import cells, print_measure, print_measure_titles


class Figures(NamedTuple):
    speeds: list[Speed]
    costs: Costs | None = None
    peak: float | None = None

    @property
    def spread(self) -> float | None:
        """The slowest variant's time over the fastest's."""
        times = [speed.time for speed in self.speeds]
        return max(times) / min(times) if len(times) > 1 else None


def print_speed_titles(group: str, scale: int) -> None:
    titles = cells(["npujax", "Warp", "ratio", "first", "temp MB"])
    print(f"\n{f'{group}, {scale}x, ms':<32}{'grid':>11}{titles}  engine")


def print_speeds(speeds: list[Speed], warp: float | None) -> None:
    for speed in speeds:
        figures = cells([speed.time, warp, speed.over_warp, speed.first_call, speed.temporary_megabytes])
        print(f"{speed.variant.spelling:<32}{speed.variant.grid:>11}{figures}  {speed.engine}", flush=True)


def print_ratios(found: Mapping[str, Figures]) -> None:
    print(f"\n{'ratios':<20}{cells(['spread', 'launch', 'NaNs', 'gradient', 'peak'])}")
    for name, figures in found.items():
        costs = figures.costs or (None, None, None)
        print(f"{name:<20}{cells([figures.spread, *costs, figures.peak])}")


def print_summary(group: str, found: Mapping[str, Figures], scale: int) -> None:
    speeds = {
        f"{speed.variant.spelling} on {speed.variant.grid}": speed
        for figures in found.values()
        for speed in figures.speeds
    }
    costs = {name: figures.costs for name, figures in found.items() if figures.costs}
    print_measure_titles(f"{group}, {scale}x")
    print_measure("Over Warp's time", {name: each.over_warp for name, each in speeds.items()}, 4, 1.2)
    print_measure("Slowest variant over fastest", {name: each.spread for name, each in found.items()}, 2)
    print_measure("Launch over the function and a copy", {name: c.launch for name, c in costs.items()}, 1.5)
    print_measure("With a few NaNs, over the plain run", {name: c.nans for name, c in costs.items()}, 4)
    print_measure("A gradient, over the plain run", {name: c.gradient for name, c in costs.items()}, 6)
    print_measure("First call, in seconds", {name: each.first_call / 1000 for name, each in speeds.items()})
    print_measure("Peak memory over inputs and outputs", {name: f.peak for name, f in found.items()}, 2)
