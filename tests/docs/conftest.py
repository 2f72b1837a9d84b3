import shutil

import pytest

from tests.docs.pages import ROOT


@pytest.fixture
def clone(tmp_path, monkeypatch, unoptimised):
    """Work in a folder that has the examples, as the root of a clone does."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
