import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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
