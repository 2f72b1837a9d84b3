"""Helpers for a kernel team's own tests."""

from npujax.testing.assertions import assert_matches
from npujax.testing.sweeping import sweep_cases

__all__ = ["assert_matches", "sweep_cases"]
