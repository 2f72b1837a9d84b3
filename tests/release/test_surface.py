"""What is public has to keep working: a line of surface.txt may be added or widened, but never taken away."""

import importlib.metadata
from pathlib import Path

import pytest

import npujax
from tests.graph.programs import refusal
from tests.release.surface import surface
from tests.release.test_saved_files import GRAPH

COMMANDS = ("golden", "compare", "plan", "check", "run", "sweep")


def test_the_public_names_signatures_options_and_flags():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()


def test_the_version(command):
    status, printed, _ = command("--version")
    assert status == 0 and printed.startswith(f"npujax {importlib.metadata.version('npujax')} ")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_uses_real_flags(command, name):
    status, printed, _ = command(name, "--help")
    before, example, after = printed.partition(f"Example: npujax {name} ")
    words, _, rest = after.partition("\n\n")
    assert status == 0 and before and example
    assert all(word in rest for word in words.split() if word.startswith("--"))


def test_piped_output_is_plain(python):
    printed = python("-m", "npujax", "--help").communicate()[0]
    assert printed.isascii() and "\x1b" not in printed and all(name in printed for name in COMMANDS)


@pytest.mark.parametrize(
    ("flags", "op", "suggestion"),
    [
        (("--target", "Ascnd910B4"), "arith.negf", "did you mean Ascend910B4?"),
        (("--target", "950pr9599"), "arith.negf", "did you mean Ascend950PR_9599?"),
        (("--blok-dim", "2"), "arith.negf", "--block-dim"),
        ((), "arith.ngef", "did you mean arith.negf?"),
    ],
)
def test_a_misspelling_gets_a_suggestion_on_stderr(command, flags, op, suggestion):
    Path("k.mlir").write_text(GRAPH.replace("arith.negf", op), encoding="utf-8")
    status, printed, said = command("plan", "k.mlir", *flags)
    assert (status, printed) == (2, "") and suggestion in said


def test_a_real_op_that_is_not_read_gets_advice_and_no_respelling(command):
    Path("k.mlir").write_text(GRAPH.replace("arith.negf", "scf.if"), encoding="utf-8")
    said = command("plan", "k.mlir")[2]
    assert "arith.select" in said and "did you mean" not in said


@pytest.mark.parametrize("name", ["kernel.py", "kernel.py:f"])
def test_load_says_what_to_do_with_a_python_kernel(name):
    assert "npujax.as_function" in refusal(npujax.load, name).help
