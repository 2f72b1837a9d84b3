"""Runs a PyPTO Pro script with the stand-ins in place."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from npujax.compat.stand_ins import stand_ins
from npujax.diagnostics import error


@contextlib.contextmanager
def as_on_a_card(path: Path, arguments: Sequence[str] = (), **options: Any) -> Iterator[None]:
    """Set up what `python path arguments...` finds on a machine with a card. Launches take `options`."""
    if not path.is_file():
        raise error("file", "there is no such file", file=str(path))
    with (
        stand_ins(**options),
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
    ):
        yield


def run_script(path: Path, arguments: Sequence[str] = (), **options: Any) -> None:
    with as_on_a_card(path, arguments, **options):
        runpy.run_path(str(path), run_name="__main__")
