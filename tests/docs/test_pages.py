"""The code blocks of the manual run and print what it shows. Its links and generated parts are current."""

import re
import runpy
import subprocess
import sys
import tomllib

import pytest

import npujax
import npujax.testing
from tests.docs.pages import FENCE, ROOT, blocks, run_page, shows, text_of

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "README.zh.md", *MANUAL]

# tests/golden/test_manual.py runs the first, and the second has the blocks of README.md.
RUN_ELSEWHERE = ("goldens.md", "README.zh.md")
RUN_HERE = [page for page in PAGES if blocks(text_of(page)) and page.name not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
@pytest.mark.sampled(6)
def test_the_blocks_of_a_page_run_and_print_what_it_shows(page, clone, capsys):
    for block, printed in run_page(text_of(page), capsys):
        assert not block.shown or shows(block.shown, printed), printed


def test_the_chinese_readme_has_the_code_links_and_figures_of_the_english_one():
    def contents(page):
        code = [(re.sub(r" +# .*", "", block.code), block.shown) for block in blocks(text_of(page))]
        prose = FENCE.sub("", text_of(page))
        links = set(re.findall(r"\]\((docs/.*?)\)", prose))
        return code, links, set(re.findall(r"\d[\d.,]*\d", prose))

    assert contents(ROOT / "README.zh.md") == contents(ROOT / "README.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.M)
    return {re.sub(r"\(\S+\.md\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_extras_exist(page):
    extras = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r"(?:npujax|'\.)\[(\w+)\]", text_of(page))) <= set(extras)
    prose = re.sub(r"`.*?`", "", FENCE.sub("", text_of(page)))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    source = "".join(text_of(path) for path in (ROOT / "npujax").rglob("*.py"))
    assert {name for name in re.findall(r"docs/\w+\.md", source) if not (ROOT / name).exists()} == set()


def test_the_index_links_every_page():
    linked = re.findall(r"\]\((\w+\.md)\)", text_of(ROOT / "docs/index.md"))
    assert {page.name for page in MANUAL} - set(linked) == {"index.md"}


def test_the_api_page_has_every_public_name():
    named = re.findall(r"\w+", text_of(ROOT / "docs/api.md"))
    assert {*npujax.__all__, *npujax.testing.__all__} - set(named) == set()


def test_the_generated_parts_are_current():
    filled = runpy.run_path(str(ROOT / "docs/make_reference.py"))["filled"]
    stale = [page.name for page in MANUAL if filled(text_of(page)) != text_of(page)]
    assert stale == [], "run python docs/make_reference.py"


def test_the_site_builds_and_its_pages_load_nothing_from_other_hosts(tmp_path):
    pytest.importorskip("material")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    for page in MANUAL:
        html = text_of(tmp_path / f"{page.stem}.html")
        assert re.findall(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//.*', html) == []
