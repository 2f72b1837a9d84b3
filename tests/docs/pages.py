"""Finds the code blocks of a page, and runs them as a reader would."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from npujax.cli import main

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?', re.DOTALL | re.M)
GENERATED = re.compile(r"<!-- generated: .*?<!-- end -->", re.DOTALL)
PROGRESS_BAR = re.compile(r"^sweep .* \d+/\d+ \d+:\d\d:\d\d\n", re.M)


class Block(NamedTuple):
    language: str
    title: str  # the file that the reader saves it as, or that a diff changes
    code: str
    shown: str  # the output that the page shows after it


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(text):
    found = [Block(*parts) for parts in FENCE.findall(GENERATED.sub("", text))]
    return [block for block in found if block.language != "text"]


def shows(shown, printed):
    """A line of `...` stands for any lines, and `...` at the end of a line for the rest of it."""
    pattern = ""
    for line in shown.splitlines():
        if line.strip() == "...":
            pattern += r"(?:.*\n)*"
        elif line.endswith("..."):
            pattern += re.escape(line.removesuffix("...")) + r".*\n"
        else:
            pattern += re.escape(line) + "\n"
    return re.fullmatch(pattern, printed)


def run_script(path, names):
    """Run a file as `python FILE` would: it imports its neighbours, as they now are."""
    folder = Path.cwd()
    try:
        with mock.patch.multiple(sys, path=[str(folder), *sys.path], dont_write_bytecode=True):
            return runpy.run_path(str(folder / path), names, "__main__")
    finally:
        for neighbour in folder.glob("*.py"):
            sys.modules.pop(neighbour.stem, None)


def run_line(line):
    program, *words = shlex.split(line, comments=True)
    if program == "npujax":
        with mock.patch.object(sys, "argv", [program, *words]), pytest.raises(SystemExit) as finished:
            main()
        stated = re.search(r"# exit status (\d)", line)
        assert finished.value.code == (int(stated[1]) if stated else 0), line
    elif program == "python" and words[0] == "-c":
        subprocess.run([sys.executable, *words], check=True)
    elif program == "python":
        (script,) = words
        run_script(script, {})
    elif program == "make":  # it builds an environment, so only the recipe's own commands run here
        recipe = re.search(rf"^{words[0]}:.*\n((?:\t.*\n)+)", text_of(ROOT / "Makefile"), re.M)[1]
        for command in re.findall(r"\$\(BIN\)/(npujax .*)", recipe):
            run_line(command)
    else:
        assert [program, *words] == ["pip", "install", "."], f"no test runs {line}"


def apply_diff(path, diff):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "".join(line[1:] for line in lines if not line.startswith("-"))
    assert text_of(path).count(before) == 1, f"{path} does not have these lines once:\n{before}"
    path.write_text(text_of(path).replace(before, after), encoding="utf-8")


def run_page(text, capsys):
    """Run each block in the current folder, and yield it with its results and then its findings."""
    names = {}
    for number, block in enumerate(blocks(text)):
        path = Path(block.title or f"block_{number}.py")  # kernels are read from their source
        if block.language == "sh":
            for line in block.code.splitlines():
                run_line(line)
        elif block.language == "diff":
            apply_diff(path, block.code)
        else:
            path.write_text(block.code, encoding="utf-8")
            if path.name.startswith("test_"):
                subprocess.run([sys.executable, "-m", "pytest", "-q", path], check=True)
            elif block.language == "python":
                names = run_script(path, names)
            else:
                assert block.title, f"no test runs this {block.language} block"
        printed = "".join(capsys.readouterr()).replace(f"{Path.cwd()}/", "")
        yield block, PROGRESS_BAR.sub("", printed)
