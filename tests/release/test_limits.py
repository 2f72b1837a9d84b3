"""Past a limit the answer is a quick `limit`, and the option that it names lifts it."""

import sys

import numpy as np
import pytest

import npujax
from tests.graph.programs import refusal
from tests.release.test_saved_files import KERNEL


def function(body, name="f"):
    return f"func.func @{name}(%v0: f32) -> f32 {{\n{body}\nreturn %r : f32\n}}\n"


def chain(count):
    sums = "".join(f"%v{n + 1} = arith.addf %v{n}, %v0 : f32\n" for n in range(count - 1))
    return function(f"{sums}%r = arith.negf %v{count - 1} : f32")


def calls(depth, times=1):
    def body(n):
        names = [*(f"%v{k}" for k in range(times)), "%r"]
        return "\n".join(f"{names[k + 1]} = call @f{n}({names[k]}) : (f32) -> f32" for k in range(times))

    first = function("%r = arith.negf %v0 : f32", "f0")
    return first + "".join(function(body(n), f"f{n + 1}") for n in range(depth))


def constant(kind, elements):
    return (
        f"func.func @f() -> {kind} {{\n%c = arith.constant dense<{elements}> : {kind}\nreturn %c : {kind}\n}}"
    )


def loops(depth, steps=1):
    start = "%r{1} = scf.for %i{1} = %lo to %hi step %one iter_args(%v{1} = %v{0}) -> (f32) {{\n"
    bounds = {"lo": 0, "hi": steps, "one": 1}
    text = "".join(f"%{name} = arith.constant {n} : index\n" for name, n in bounds.items())
    text += "".join(start.format(n, n + 1) for n in range(depth))
    text += f"%r{depth + 1} = arith.negf %v{depth} : f32\n"
    text += "".join(f"scf.yield %r{n + 1} : f32\n}}\n" for n in range(depth, 0, -1))
    return function(f"{text}%r = arith.negf %r1 : f32")


def aliases(depth):
    names = "".join(f"!t{n + 1} = !t{n}\n" for n in range(depth))
    return f"!t0 = f32\n{names}{chain(1).replace('f32', f'!t{depth}')}"


@pytest.mark.parametrize(
    ("text", "option", "enough"),
    [
        (chain(10), "max_ops", 10),
        (calls(3, times=2), "max_ops", 22),  # 8 negations and 14 calls
        (chain(3), "max_file_bytes", len(chain(3))),
        (constant("tensor<3xi8>", "[1, 2, 3]"), "max_constant_bytes", 9),
    ],
    ids=["ops", "inlined ops", "file", "constant"],
)
def test_the_named_option_raises_the_limit(command, tmp_path, text, option, enough):
    (tmp_path / "k.mlir").write_text(text, encoding="utf-8", newline="")
    flag = f"--{option.replace('_', '-')}"
    status, printed, said = command("plan", "k.mlir", flag, enough - 1)
    assert (status, printed) == (2, "")
    assert "error[limit]" in said and f"limit of {enough - 1:,}" in said and f"{option} or {flag}" in said
    assert command("plan", "k.mlir", flag, enough)[0] == 0


@pytest.mark.parametrize(("make", "result"), [(calls, -2), (loops, 2), (aliases, -2)])
def test_what_is_nested_within_the_limit_runs(make, result):
    assert npujax.parse(make(38))(np.float32(2)) == result
    assert "more than 40 deep" in refusal(npujax.parse, make(41)).message


def test_a_kernel_that_is_nested_too_deep(command, tmp_path):
    (tmp_path / "k.py").write_text(KERNEL.replace("-x[i]", " + ".join(["x[i]"] * 1500)), encoding="utf-8")
    status, _, said = command("plan", "k.py:f")
    assert status == 2 and "error[limit]" in said and "setrecursionlimit" in said


def test_a_long_line_is_shown_around_its_fault():
    found = refusal(
        npujax.parse, chain(1).replace("arith.negf", f"{' ' * 10**5}arith.negf %v0 ){' ' * 10**5}")
    )
    assert found.code == "syntax" and len(str(found)) < 1000 and "negf %v0 )" in str(found)


CAPPED = """
import resource, sys, numpy as np, npujax
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
for name in sys.argv[1:]:
    try:
        program = npujax.load(name)
        program(*[np.float32(1)] * name.startswith("steps"))
    except npujax.Error as refusal:
        print(name, refusal.diagnostics[0].code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_the_default_limits_hold_under_a_cap_on_memory_and_time(python, tmp_path):
    texts = {
        "ops": chain(50_001),
        "doubling": calls(35, times=2),
        "calls": calls(500),
        "regions": loops(2000),
        "brackets": function(f"%r = arith.negf %v0 {{a = {'[' * 10**6}{']' * 10**6}}} : f32"),
        "cycle": "!a = !b\n!b = !a\n" + chain(1).replace("f32", "!a"),
        "constant": constant(f"tensor<{6 << 20}xi8>", f"[{'1, ' * (6 << 20)}]"),
        "tensor": constant("tensor<1000000x1000000xf32>", "1.0"),
        "steps": loops(1, steps=2**40),
        "file": "",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    with (tmp_path / "file").open("wb") as sparse:
        sparse.truncate(4 << 30)
    printed, said = python("-c", CAPPED, *texts).communicate()
    assert printed.splitlines() == [f"{name} limit" for name in texts], said
