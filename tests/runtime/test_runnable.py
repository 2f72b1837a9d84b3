"""Graphs and kernels behave alike as a `Runnable`, and a wrong program gets advice wherever it is given."""

import copy
import pickle

import jax
import numpy as np
import pytest

import npujax
from npujax.golden.kinds.kernel import KernelInspector
from npujax.runtime.api import runnable_of
from npujax.runtime.runnable import results_of
from npujax.testing import sweep_cases
from tests.sweeps import kernels

X = np.arange(8, dtype=np.float32)
BACKWARDS = np.arange(8, dtype=np.int32)[::-1].copy()


def double(x):
    return x + x


@pytest.mark.parametrize(
    ("program", "arguments", "uses", "expected"),
    [
        (npujax.parse(kernels.ROW_SUM), [X.reshape(2, 4)], ["read"], [6, 22]),
        (kernels.scatter, [X, BACKWARDS, np.zeros_like(X)], ["read", "read", "written"], X[::-1]),
    ],
    ids=["graph", "kernel"],
)
def test_each_kind_describes_checks_and_runs_itself(program, arguments, uses, expected):
    runnable = runnable_of(program, mode="source")
    shapes = [x.shape for x in arguments]
    assert [each.use for each in runnable.parameters(*shapes)] == uses
    (output,) = runnable.outputs(*shapes)
    assert (output.dtype.numpy, output.shape) == (np.float32, (len(expected),))
    assert runnable.plan(*shapes).entry == runnable.name
    assert runnable.check(*arguments) == []
    np.testing.assert_array_equal(results_of(runnable, arguments), [expected])


def test_run_gives_a_fault_as_a_value_and_results_of_raises_it():
    runnable = runnable_of(kernels.scatter)
    arguments = [X, BACKWARDS + 1, np.zeros_like(X)]
    assert [fault.code for fault in runnable.run(*arguments).faults.diagnostics] == ["out-of-bounds"]
    with pytest.raises(npujax.Error, match="out-of-bounds"):
        results_of(runnable, arguments)


def test_a_program_survives_pickling_and_a_deep_copy_keeps_its_derivatives():
    program = npujax.trace(double, npujax.spec(8))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(program))(X), 2 * X)
    np.testing.assert_array_equal(jax.grad(lambda x: copy.deepcopy(program)(x).sum())(X), [2] * 8)


TAKERS = {
    "check": npujax.check,
    "with_faults": npujax.with_faults,
    "as_function": npujax.as_function,
    "save_golden": lambda program: npujax.save_golden("unused", program),
    "compare": lambda program: npujax.compare(X, program=program, inputs=[X]),
    "sweep": lambda program: npujax.sweep(program, 1),
    "sweep_cases": lambda program: sweep_cases(program, 1),
}


@pytest.mark.parametrize("taker", TAKERS)
@pytest.mark.parametrize(
    ("given", "advice"),
    [(double, "npujax.trace(double, "), (kernels.place, "name the outer kernel"), ("a.mlir", "npujax.load")],
)
def test_what_is_no_program_gets_advice(taker, given, advice):
    with pytest.raises(npujax.Error) as caught:
        TAKERS[taker](given)
    assert advice in caught.value.diagnostics[0].help


@pytest.mark.parametrize(
    "words",
    ["plan {}", "check {}", "golden {} --out out", "sweep {} --cases 1", "compare x.npy y.npy --kernel {}"],
)
def test_each_command_says_how_to_make_a_program_of_a_plain_function(command, tmp_path, words):
    (tmp_path / "ops.py").write_text("def add_ln(x):\n    return x\n", encoding="utf-8")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", X)
    status, _, complaint = command(*words.format("ops.py:add_ln").split())
    assert status == 2
    assert "ops.py:add_ln is a plain function" in complaint
    assert "npujax.trace(add_ln, " in complaint and "outer kernel" not in complaint


def test_the_leading_arguments_can_be_keywords(tmp_path):
    program = npujax.trace(function=lambda: jax.numpy.ones(4) * 2)
    assert npujax.check(program=program) == []
    assert npujax.save_golden(folder=tmp_path / "golden", program=program).outputs[0].tolist() == [2] * 4
    assert npujax.sweep(program=npujax.parse(kernels.ROW_SUM), cases=[(2, 4)]).passed


@pytest.mark.parametrize("sweep", [npujax.sweep, sweep_cases])
def test_a_sweep_without_cases_shows_how_to_give_them(sweep):
    with pytest.raises(npujax.Error, match=r"cases=100.*cases=\[\(8, 300\)"):
        sweep(npujax.parse(kernels.ROW_SUM), shapes={"x": "Nx4"})


def test_a_sweep_works_out_a_kernels_bounds_once_for_its_golden_and_its_verdict(tmp_path, monkeypatch):
    calls = []
    bounds = KernelInspector.bounds
    monkeypatch.setattr(KernelInspector, "bounds", lambda self: calls.append(self) or bounds(self))

    def nearly(x, total):
        return np.nextafter(total + x.sum(dtype=np.float32), np.inf)

    arguments = [np.linspace(0, 1, 64, dtype=np.float32), np.zeros(1, np.float32)]
    assert npujax.sweep(kernels.total_of, [arguments], out=tmp_path, goldens="npy", reference=nearly).passed
    assert len(calls) == 1
