"""Past a limit the answer is a quick `limit`, and the option that it names lifts it."""

import functools
import sys

import numpy as np
import pytest

import npujax
from tests.graph.programs import refusal
from tests.release.test_saved_files import KERNEL


@pytest.fixture(autouse=True)
def _usual_stack():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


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
        (calls(3), "max_nesting", 4),
        (chain(3), "max_file_bytes", len(chain(3))),
        (constant("tensor<3xi8>", "[1, 2, 3]"), "max_constant_bytes", 9),
    ],
    ids=["ops", "inlined ops", "nesting", "file", "constant"],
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
    assert "deeper than the limit of 40" in refusal(npujax.parse, make(41)).message


@pytest.mark.parametrize(("make", "depth", "result"), [(calls, 400, -2), (loops, 90, 2), (aliases, 400, -2)])
def test_a_raised_limit_on_nesting_brings_the_stack_that_it_takes(make, depth, result):
    assert npujax.parse(make(depth), max_nesting=depth + 2)(np.float32(2)) == result


def test_a_stored_limit_on_nesting_leaves_the_stack_alone(command):
    golden = npujax.save_golden("g", npujax.parse(calls(45), max_nesting=1000), np.float32(2))
    np.save("wrong.npy", np.float32(7))
    sys.setrecursionlimit(1000)
    assert "max_nesting" in str(npujax.compare("wrong.npy", golden))
    assert "--max-nesting" in command("compare", "g", "wrong.npy")[1]
    assert sys.getrecursionlimit() == 1000
    status, printed, _ = command("compare", "g", "wrong.npy", "--max-nesting", 50)
    assert status == 1 and "causes were" not in printed


def test_an_unrolled_trace_counts_its_ops():
    def unrolled(x):
        return functools.reduce(lambda x, _: x * x, range(100), x)

    assert "max_ops" in refusal(npujax.trace, unrolled, npujax.spec(4), max_ops=50).help


def kernel(expression="-x[i]", before=""):
    return KERNEL.replace("-x[i]", expression).replace("@pl.vector_f", f"{before}\n@pl.vector_f")


def callees(depth, times=1):
    """Each calls the one before."""
    bodies = ["-v", *(" + ".join([f"g{n}(v)"] * times) for n in range(depth))]
    head = '@pl.vector_function(mode="simt")\ndef'
    return kernel(f"g{depth}(x[i])", "".join(f"{head} g{n}(v): return {x}\n" for n, x in enumerate(bodies)))


def branches(count, word):
    """A chain of `elif`, or each `if` within the one before."""
    indents = [" " * (4 + n * (word == "if")) for n in range(count)]
    tests = (f"{indent}{word} x[i] > {n}:\n{indent} y[i] = {n}\n" for n, indent in enumerate(indents))
    return KERNEL.replace("    y[i] = -x[i]\n", f"    if i > 8:\n     pass\n{''.join(tests)}")


@pytest.mark.parametrize(
    ("text", "too_few", "enough"),
    [
        (KERNEL, ("--max-file-bytes", len(KERNEL) - 1), ("--max-file-bytes", len(KERNEL))),
        (callees(4, times=2), ("--max-ops", 50), ("--max-ops", 500)),
        (callees(45), (), ("--max-nesting", 50)),
        (branches(45, "if"), (), ("--max-nesting", 50)),
        (kernel(" + ".join(["x[i]"] * 1500)), (), ("--max-nesting", 200)),
    ],
    ids=["file", "inlined ops", "calls", "branches", "expression"],
)
def test_the_named_flag_raises_a_kernels_limit(command, tmp_path, text, too_few, enough):
    (tmp_path / "k.py").write_text(text, encoding="utf-8", newline="")
    status, _, said = command("plan", "k.py:f", *too_few)
    assert status == 2 and "error[limit]" in said and enough[0] in said
    assert command("plan", "k.py:f", *enough)[::2] == (0, "")


def test_an_expression_that_python_cannot_compile(command, tmp_path):
    (tmp_path / "k.py").write_text(kernel(" + ".join(["i"] * 100_000)), encoding="utf-8")
    status, _, said = command("plan", "k.py:f")
    assert status == 2 and "error[limit]" in said


def test_a_chain_of_elif_is_no_nesting(command, tmp_path):
    (tmp_path / "k.py").write_text(branches(60, "elif"), encoding="utf-8")
    assert command("plan", "k.py:f")[0] == 0


def test_a_script_takes_the_limits_too(command, tmp_path):
    launch = "import numpy as np\nf[None, 1](np.ones(4, 'f4'), np.ones(4, 'f4'))"
    (tmp_path / "k.py").write_text(KERNEL + launch, encoding="utf-8")
    status, _, said = command("run", "k.py", "--max-ops", 2)
    assert status == 2 and "limit of 2" in said


def test_a_long_line_is_shown_around_its_fault():
    found = refusal(
        npujax.parse, chain(1).replace("arith.negf", f"{' ' * 10**5}arith.negf %v0 ){' ' * 10**5}")
    )
    assert found.code == "syntax" and len(str(found)) < 1000 and "negf %v0 )" in str(found)


CAPPED = """
import resource, runpy, sys, numpy as np, npujax
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
for name in sys.argv[1:]:
    try:
        if name.endswith(".py"):
            npujax.as_function(runpy.run_path(name)["f"]).plan()
        npujax.load(name)(*[np.float32(1)] * name.startswith("steps"))
    except npujax.Error as refusal:
        print(name, refusal.diagnostics[0].code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.exhaustive
def test_the_default_limits_hold_under_a_cap_on_memory_and_time(python, tmp_path):
    group = "pl.make_tile_group(type=pl.TileType(shape=[1, 8], dtype=pl.DT_FP32), addrs=0, depth=10**9)"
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
        "slots.py": KERNEL.replace("pypto_pro", "npujax").replace("negate[4](x, y)", group),
        "doubling.py": callees(30, times=2).replace("pypto_pro", "npujax"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    with (tmp_path / "file").open("wb") as sparse:
        sparse.truncate(4 << 30)
    printed, said = python("-c", CAPPED, *texts).communicate()
    assert printed.splitlines() == [f"{name} limit" for name in texts], said
