"""The code blocks of the manual run and print what it shows; its links and its reference are current."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from npujax.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "README.zh.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?', re.DOTALL | re.M)

# tests/golden/test_manual.py runs the first, and the second has the blocks of README.md.
RUN_ELSEWHERE = ("goldens.md", "README.zh.md")


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    """The language, file name, code and shown output of each block that is not itself output."""
    return [block for block in FENCE.findall(text_of(page)) if block[0] != "text"]


def shows(shown, printed):
    """A line of `...` stands for any lines."""
    lines = (r"(?:.*\n)*" if x.strip() == "..." else re.escape(x) + "\n" for x in shown.splitlines())
    return re.fullmatch("".join(lines), printed)


def run_line(line, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    if program == "npujax":
        monkeypatch.setattr(sys, "argv", [program, *words])
        with pytest.raises(SystemExit) as finished:
            main()
        stated = re.search(r"# exit status (\d)", line)
        assert finished.value.code == (int(stated[1]) if stated else 0), line
    elif program == "python":
        subprocess.run([sys.executable, *words], check=True)
    elif program == "make":  # it builds an environment, so only the recipe's own commands run here
        recipe = re.search(rf"^{words[0]}:.*\n((?:\t.*\n)+)", text_of(ROOT / "Makefile"), re.M)[1]
        for command in re.findall(r"\$\(BIN\)/(npujax .*)", recipe):
            run_line(command, monkeypatch)
    else:
        assert [program, *words] == ["pip", "install", "."], f"no test runs {line}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name not in RUN_ELSEWHERE], ids=lambda x: x.name
)
def test_the_blocks_of_a_page_run_and_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = {}
    for number, (language, title, code, shown) in enumerate(blocks(page)):
        if language == "sh":
            for line in code.splitlines():
                run_line(line, monkeypatch)
        else:
            path = tmp_path / (title or f"block_{number}.py")  # kernels are read from their source
            path.write_text(code, encoding="utf-8")
            if path.name.startswith("test_"):
                subprocess.run([sys.executable, "-m", "pytest", "-q", path], check=True)
            elif language == "python":
                names = runpy.run_path(str(path), names, "__main__")
            else:
                assert title, f"no test runs this {language} block"
        printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
        assert not shown or shows(shown, printed), printed


def test_the_chinese_readme_has_the_code_links_and_figures_of_the_english_one():
    def facts(page):
        code = [(re.sub(r" +# .*", "", block[2]), block[3]) for block in blocks(page)]
        prose = FENCE.sub("", text_of(page))
        links = set(re.findall(r"\]\((docs/.*?)\)", prose))
        return code, links, set(re.findall(r"\d[\d.,]*\d", prose))

    assert facts(ROOT / "README.zh.md") == facts(ROOT / "README.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.M)
    return {re.sub(r"\(\S+\.md\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_extras_exist(page):
    extras = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r"(?:npujax|'\.)\[(\w+)\]", text_of(page))) <= set(extras)
    prose = re.sub(r"`.*?`", "", FENCE.sub("", text_of(page)))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert text_of(ROOT / "docs/reference.md") == written, "run python docs/make_reference.py"
