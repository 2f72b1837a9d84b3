"""Every diagnostic code in the source has an entry in the manual, and a test."""

import ast
import functools
import re
from pathlib import Path

from npujax.diagnostics import WRONG_CALL

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/diagnostics.md").read_text(encoding="utf-8")
ENTRY = re.compile(r"^\| `([\w-]+)` \| (error|warning) \|", re.M)
SEVERITIES = {
    "error": "error",
    "refuse": "error",
    "require": "error",
    "warning": "warning",
    "warn": "warning",
}


def words_in(*nodes):
    """The strings that these expressions can give, if they are spelled like a code."""
    for node in nodes:
        if isinstance(node, ast.IfExp):
            yield from words_in(node.body, node.orelse)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"'[a-z][a-z0-9-]+'", repr(node.value)):
            yield node.value


@functools.cache
def codes_in_source():
    """Pairs of code and severity, which is None where the call does not show it.

    A code goes to a parameter or a variable named `code`, or into an `ir.Require`.
    """
    nodes = [
        (node, path.is_relative_to(ROOT / "npujax/golden"))  # its causes and places have their own codes
        for path in (ROOT / "npujax").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    positions = {}
    for node, in_golden in nodes:
        if isinstance(node, ast.FunctionDef) and not in_golden:
            names = [parameter.arg for parameter in node.args.args if parameter.arg != "self"]
            if "code" in names:
                positions[node.name] = names.index("code")
    found = set()
    for node, in_golden in nodes:
        if isinstance(node, ast.Assign) and not in_golden and getattr(node.targets[0], "id", None) == "code":
            found |= {(code, None) for code in words_in(node.value)}
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            if name in positions:
                given = node.args[positions[name] :][:1]
                found |= {(code, SEVERITIES.get(name)) for code in words_in(*given)}
            elif not in_golden and "Require" in (getattr(x, "attr", "") for x in (node.func, *node.args[:1])):
                found |= {(code, "error") for code in words_in(*node.args)}
    return found


def test_the_manual_lists_the_codes_of_the_source_with_their_severities():
    listed = set(ENTRY.findall(PAGE))
    assert {code for code, _ in listed} == {code for code, _ in codes_in_source()}
    # Only the passes that replay the compiler raise this one; a user gets the warning.
    assert {pair for pair in codes_in_source() if pair[1]} - listed == {("not-fusible", "error")}


def test_the_manual_lists_the_codes_that_exit_with_status_2():
    section = PAGE.partition("## A wrong call or input")[2].partition("\n## ")[0]
    assert {code for code, _ in ENTRY.findall(section)} == WRONG_CALL


def test_every_code_turns_up_in_a_test():
    paths = set((ROOT / "tests").rglob("test_*.py")) - {Path(__file__)}
    tests = "".join(path.read_text(encoding="utf-8") for path in paths)
    assert {code for code, _ in codes_in_source() if not re.search(rf'["\[]{code}\\?["\]]', tests)} == set()
