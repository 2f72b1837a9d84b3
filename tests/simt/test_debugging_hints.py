"""Python's ways of looking at a value do not work in a kernel. The refusal says which way does."""

import numpy as np
import pytest

import npujax
from tests.simt.build import floats, ints, outer_kernel, refusal, run, run_on_tiles

IMPORTS = "import jax, logging, math, pdb, pprint\n"
PYTHONS_WAYS = [
    "print(m[0])",
    'print(f"m is {m[0]}")',
    "breakpoint()",
    "pdb.set_trace()",
    "import pdb; pdb.set_trace()",
    "pprint.pprint(m[0])",
    'logging.warning("%d", m[0])',
    'jax.debug.print("{}", m[0])',
    'pl.printf(f"{m[0]}")',
]


def in_threads(line):
    found = refusal(run, line, before=IMPORTS, m=ints(8), x=floats(8))
    assert found.source.strip() == line
    return found


def in_outer_kernel(line):
    kernel = outer_kernel(line, IMPORTS, m=ints(8))
    found = refusal(npujax.as_function(kernel), ints(8))
    assert found.source.strip() == line
    return found


@pytest.mark.parametrize("line", PYTHONS_WAYS)
def test_the_outer_kernel_is_told_of_printf_and_dump_data(line):
    hint = in_outer_kernel(line).help
    assert "pl.printf(" in hint
    assert "pl.dump_data(" in hint


@pytest.mark.parametrize("line", [*PYTHONS_WAYS, 'pl.printf("%d", t)', "pl.dump_data(m)"])
def test_a_thread_that_prints_is_told_of_a_debug_tensor(line):
    assert "`debug[i] = value`" in in_threads(line).help


@pytest.mark.parametrize("line", ["assert t < 8", "pl.pto_assert(t < 8)", "pl.trap()"])
def test_a_thread_that_asserts_is_told_of_a_debug_tensor(line):
    assert "`debug[i] = condition`" in in_threads(line).help


def test_an_assert_in_the_outer_kernel_is_told_of_pto_assert():
    assert "pl.pto_assert" in in_outer_kernel("assert m[0] > 0").help


def test_the_advice_works(capfd):
    seen = run("debug[i] = t * t\nholds[i] = t < 2", threads=4, debug=ints(4), holds=ints(4))
    assert seen["debug"].tolist() == [0, 1, 4, 9]
    assert seen["holds"].tolist() == [1, 1, 0, 0]
    run_on_tiles('n = m[1]\npl.printf("%d\\n", n)\nm[0] = n', m=np.int32([0, 41]))
    assert "41\n" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x[0] = math.sqrt(x[1])", "use pl.simt.sqrt"),
        ("m[0] = int(x[1])", "pl.astype"),
    ],
)
def test_another_python_call_is_told_its_pl_form(line, words):
    assert words in in_threads(line).help
