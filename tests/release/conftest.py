import os
import subprocess
import sys
from pathlib import Path

import pytest

from npujax.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in an empty folder. Gives the status, stdout and stderr."""
    import jax  # noqa: F401  with JAX loaded, the command leaves the process's settings alone

    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["npujax", *map(str, words)])
        with pytest.raises(SystemExit) as finished:
            main()
        return finished.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def python(tmp_path):
    """Start a fresh interpreter in an empty folder, with a cache of its own."""

    def start(*words, stdout=subprocess.PIPE, **variables):
        inherited = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name}
        ours = {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=tmp_path,
            env=inherited | ours | variables,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    return start
