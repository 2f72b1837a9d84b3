"""Helpers for a kernel team's own tests."""

from npujax.testing.assertions import assert_matches

__all__ = ["assert_matches"]
