import collections
import gc
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from npujax.cli import main
from npujax.compat.pytest_plugin import CodeFreer
from tests.support import unoptimised_xla

ROOT = Path(__file__).parents[1]
# These are about files, messages and verdicts.
UNOPTIMISED = ("cli", "compat", "golden", "memory", "release", "sweeps")


def pytest_configure(config):
    config.pluginmanager.register(CodeFreer())


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    """Mark all but `count` variants of each `sampled(count)` test as exhaustive.

    They are chosen by a hash of their names, so the choice is stable and favours no parameter.
    """
    variants = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            variants[item.path, item.originalname, *marker.args].append(item)
    for (_, _, count), group in variants.items():
        group.sort(key=lambda item: hashlib.sha256(item.name.encode()).digest())
        for item in group[count:]:
            item.add_marker("exhaustive")


def pytest_collection_finish():
    """Imports and tracing make millions of objects that live long. Searching them for cycles is slow."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def unoptimised(monkeypatch):
    """Halves the compilation of a tiny program. Not for tests of bits, which the optimiser could change."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for the processes that the test starts
    with unoptimised_xla():
        yield


@pytest.fixture(autouse=True)
def _by_folder(request):
    is_about_bits = "bits" in request.node.originalname or request.path.stem == "test_buckets"
    if request.path.parent.name in UNOPTIMISED and not is_about_bits:
        request.getfixturevalue("unoptimised")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in an empty folder. Gives the status, stdout and stderr.

    With JAX loaded, as it is here, the command leaves the process's settings alone.
    """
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
