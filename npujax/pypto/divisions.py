"""Tells the `//` and `%` that a kernel writes from those that the front end adds for its own checks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from npujax.kernel import ir
from npujax.pypto.builder import Builder


@contextlib.contextmanager
def marking_divisions(build: Builder) -> Iterator[None]:
    """Set `is_operator` on the divisions of integers that are emitted inside this block."""
    first = len(build.statements)
    yield
    for place, statement in enumerate(build.statements[first:], start=first):
        if isinstance(statement, ir.Apply) and _divides_integers(statement):
            build.statements[place] = dataclasses.replace(statement, is_operator=True)


def _divides_integers(statement: ir.Apply) -> bool:
    return statement.op in ("floordiv", "mod") and not statement.result.dtype.is_float
