"""Prints figures in columns, and measures beside their targets."""

import statistics
from collections.abc import Iterable, Mapping


def cells(values: Iterable[float | str | None]) -> str:
    return "".join(f"{_text(value):>9}" for value in values)


def _text(value: float | str | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"


def print_measure_titles(heading: str) -> None:
    print(f"\n{heading:<48}{cells(['geo mean', 'target', 'worst', 'target'])}")


def print_measure(
    title: str,
    values: Mapping[str, float | None],
    worst_target: float | None = None,
    mean_target: float | None = None,
) -> None:
    """Print the geometric mean and the largest of the values, and the name of the largest."""
    measured = {name: value for name, value in values.items() if value}
    if not measured:
        return
    worst = max(measured, key=measured.__getitem__)
    mean = statistics.geometric_mean(measured.values())
    print(f"{title:<48}{cells([mean, mean_target, measured[worst], worst_target])}  {worst}")
