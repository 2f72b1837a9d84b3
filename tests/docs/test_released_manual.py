"""The code blocks of a release's manual still run. `NPUJAX_RELEASE=REVISION` names the release in git."""

import os
import subprocess

import pytest

from tests.docs.pages import ROOT, blocks, run_page, shows

RELEASE = os.environ.get("NPUJAX_RELEASE")


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, check=True, capture_output=True, encoding="utf-8").stdout


def released_pages():
    if not RELEASE:
        return []
    names = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").splitlines()
    texts = {name: git("show", f"{RELEASE}:{name}") for name in names if name.endswith(".md")}
    return [pytest.param(text, id=name) for name, text in texts.items() if blocks(text)]


@pytest.mark.skipif(not RELEASE, reason="NPUJAX_RELEASE is not set")
@pytest.mark.parametrize("text", released_pages())
def test_the_blocks_of_a_released_page_still_run(text, clone, capsys):
    for block, printed in run_page(text, capsys):
        if block.language == "python":  # what a command prints for people may change in any release
            assert not block.shown or shows(block.shown, printed), printed
