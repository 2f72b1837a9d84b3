"""Adds to a program the tests that only the checker makes."""

from __future__ import annotations

from npujax.simt.facts import Facts


def with_probes(facts: Facts, blocks: int) -> Facts:
    """Return the facts of the program that a check runs."""
    return facts
