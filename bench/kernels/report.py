"""Prints the benchmark's tables, and each group's figures beside their targets."""

import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bench.kernels.measure import Costs, Speed


class Figures(NamedTuple):
    speeds: list[Speed]
    costs: Costs | None = None
    peak: float | None = None

    @property
    def spread(self) -> float | None:
        """The slowest variant's time over the fastest's."""
        times = [speed.time for speed in self.speeds]
        return max(times) / min(times) if len(times) > 1 else None


def _cells(values: Iterable[float | str | None]) -> str:
    return "".join(f"{_text(value):>9}" for value in values)


def _text(value: float | str | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"


def print_speed_titles(group: str, scale: int) -> None:
    titles = _cells(["npujax", "Warp", "ratio", "first", "temp MB"])
    print(f"\n{f'{group}, {scale}x, ms':<32}{'grid':>11}{titles}  engine")


def print_speeds(speeds: list[Speed], warp: float | None) -> None:
    for speed in speeds:
        cells = _cells([speed.time, warp, speed.over_warp, speed.first_call, speed.temporary_megabytes])
        print(f"{speed.variant.spelling:<32}{speed.variant.grid:>11}{cells}  {speed.engine}", flush=True)


def print_ratios(found: Mapping[str, Figures]) -> None:
    print(f"\n{'ratios':<20}{_cells(['spread', 'launch', 'NaNs', 'gradient', 'peak'])}")
    for name, figures in found.items():
        costs = figures.costs or (None, None, None)
        print(f"{name:<20}{_cells([figures.spread, *costs, figures.peak])}")


def print_summary(group: str, found: Mapping[str, Figures], scale: int) -> None:
    speeds = {
        f"{speed.variant.spelling} on {speed.variant.grid}": speed
        for figures in found.values()
        for speed in figures.speeds
    }
    costs = {name: figures.costs for name, figures in found.items() if figures.costs}
    print(f"\n{f'{group}, {scale}x':<48}{_cells(['geo mean', 'target', 'worst', 'target'])}")
    _print_measure("Over Warp's time", {name: each.over_warp for name, each in speeds.items()}, 4, 1.2)
    _print_measure("Slowest variant over fastest", {name: each.spread for name, each in found.items()}, 2)
    _print_measure("Launch over the function and a copy", {name: c.launch for name, c in costs.items()}, 1.5)
    _print_measure("With a few NaNs, over the plain run", {name: c.nans for name, c in costs.items()}, 4)
    _print_measure("A gradient, over the plain run", {name: c.gradient for name, c in costs.items()}, 6)
    _print_measure("First call, in seconds", {name: each.first_call / 1000 for name, each in speeds.items()})
    _print_measure("Peak memory over inputs and outputs", {name: f.peak for name, f in found.items()}, 2)


def _print_measure(
    title: str,
    values: Mapping[str, float | None],
    worst_target: float | None = None,
    mean_target: float | None = None,
) -> None:
    measured = {name: value for name, value in values.items() if value}
    if not measured:
        return
    worst = max(measured, key=measured.__getitem__)
    mean = statistics.geometric_mean(measured.values())
    print(f"{title:<48}{_cells([mean, mean_target, measured[worst], worst_target])}  {worst}")
