"""Runs a PyPTO Pro script, or takes a kernel from one, with the stand-ins in place."""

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
def _as_python_would(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    if not path.is_file():
        raise error("file", f"{path} is not a file")
    with (
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
    ):
        yield


def run_script(path: Path, arguments: Sequence[str] = (), **options: Any) -> None:
    """Do what `python path arguments...` does on a machine with a card. Launches take `options`."""
    with _as_python_would(path, arguments), stand_ins(**options):
        runpy.run_path(str(path), run_name="__main__")
