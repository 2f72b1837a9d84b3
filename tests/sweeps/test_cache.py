"""The cache of compilations stays within its limit."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from npujax.runtime.cache import trim_compilations


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "npujax" / "jax"
    folder.mkdir(parents=True)
    return folder


def test_the_entries_that_were_used_least_lately_go(cache, monkeypatch):
    for name, read, written in (("old", 1, 1), ("read lately", 9, 0), ("new", 0, 8), ("older", 0, 0)):
        (cache / name).write_bytes(bytes(100))
        os.utime(cache / name, (read, written))
    monkeypatch.setenv("NPUJAX_CACHE_BYTES", "250")
    trim_compilations()
    assert sorted(path.name for path in cache.iterdir()) == ["new", "read lately"]


@pytest.mark.skipif(version("jaxlib") in ("0.10.0", "0.10.1"), reason="these get no cache")
def test_a_process_that_adds_an_entry_trims_the_cache_as_it_ends(cache):
    with (cache / "huge").open("wb") as file:
        file.truncate(2**30)  # sparse
    os.utime(cache / "huge", (0, 0))
    os.utime(cache, (0, 0))
    script = (
        f"from npujax.cli.process import prepare; prepare(); open({str(cache / 'new')!r}, 'w').write('x')"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    assert [path.name for path in cache.iterdir()] == ["new"]
