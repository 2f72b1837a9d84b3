"""Assertions whose failure message is the explanation."""

from typing import Any

from npujax.golden.api import compare


def assert_matches(actual: Any, golden: Any = None, standard: str | None = None, **keywords: Any) -> None:
    """Raise AssertionError unless `npujax.compare`, given the same arguments, passes."""
    __tracebackhide__ = True  # for pytest
    comparison = compare(actual, golden, standard, **keywords)
    if not comparison.passed:
        raise AssertionError(f"the outputs do not match the golden\n{comparison}")
