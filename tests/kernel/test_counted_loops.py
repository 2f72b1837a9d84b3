"""Counted `while` loops: what they become, and that both forms do the same."""

import itertools
import textwrap

import numpy as np
import pytest

import npujax
from npujax.kernel import ir
from npujax.kernel.passes.counted_loops import ASSUMPTION, count_loops
from npujax.kernel.printer import module_text
from tests.kernel.interpreter import Interpreter, Stopped
from tests.simt.build import dt, simt_kernel

TYPES = [np.int32, np.uint32, np.int64, np.uint64]


def analysis_of(body, counter=np.int64, bound=None):
    """The kernel has the scalars `first`, `n` and `step`, and starts with `k = first`."""
    arguments = {"x": np.zeros(8, np.int64), "out": np.zeros(8, np.int64)}
    arguments |= {"first": counter(0), "n": (bound or counter)(0), "step": counter(0)}
    kernel = simt_kernel(f"k = first\n{textwrap.dedent(body)}", **arguments)
    return npujax.as_function(kernel).describe(list(arguments.values())).analysis


def assert_becomes(analysis, text):
    counted = count_loops(analysis, blocks=1)
    (loop,) = (each for each in counted.statements if isinstance(each, ir.For))
    assert loop.label in {each.label for each in counted.statements if isinstance(each, ir.For)}
    threads_lines = module_text(counted.module).splitlines()[4:]
    assert textwrap.dedent("\n".join(threads_lines)) == textwrap.dedent(text).strip("\n")


def test_a_loop_that_cannot_wrap_has_no_assumption_and_carries_no_counter():
    body = """
        while k < n:
            out[0] = k
            k += 4
        out[1] = k
        """
    assert_becomes(
        analysis_of(body, bound=np.int32),
        """
        %k: i64 = %first
        %0: i64 = cast %n (rint, wrap)
        %1: i64 = %k
        for %k.1: i64 in range(%1, %0, 4):
          %k.2: i64 = %k.1
          scope ^2:
            store out[0], %k.2
        %2: i64 = mod %1, 4
        %3: i64 = mod %0, 4
        %4: i64 = sub %2, %3
        %5: i64 = mod %4, 4
        %6: i64 = add %0, %5
        %7: i64 = maxnum %1, %6
        %k <- %7
        store out[1], %k
        """,
    )


def test_a_step_and_a_bound_that_may_be_anything_are_assumed_to_be_ordinary():
    body = """
        while k >= n:
            out[0] = k + 0
            k -= step
        """
    assert_becomes(
        analysis_of(body, np.int32),
        """
        %k: i32 = %first
        %0: i1 = ge %step, 1
        require %0 (assumption)
        %1: i64 = cast %k (rint, wrap)
        %2: i64 = sub -1, %1
        %3: i64 = cast %n (rint, wrap)
        %4: i64 = add %3, -1
        %5: i64 = sub -1, %4
        %6: i64 = cast %step (rint, wrap)
        %7: i64 = sub 2147483648, %6
        %8: i1 = le %5, %7
        require %8 (assumption)
        for %k.1: i64 in range(%2, %5, %6):
          %9: i64 = sub -1, %k.1
          %10: i32 = cast %9 (rint, wrap)
          %k.2: i32 = %10
          scope ^2:
            %11: i64 = cast %k.2 (rint, wrap)
            %12: i64 = add %11, 0
            store out[0], %12
        """,
    )


def test_a_bound_in_memory_is_loaded_once_and_the_rest_of_the_condition_breaks():
    body = """
        while k < x[n] and x[0] != k:
            k += 1
        out[0] = k
        """
    assert_becomes(
        analysis_of(body),
        """
        %k: i64 = %first
        %0: i1 = ge %n, 0
        %1: i1 = le %n, 7
        %2: i1 = and %0, %1
        require %2 (out-of-bounds)
        %3: i64 = load x[%n]
        %4: i64 = %k
        for ^2 %k.1: i64 in range(%4, %3, 1):
          %k.2: i64 = %k.1
          %5: i1 = true
          %6: i64 = load x[0]
          %7: i1 = ne %6, %k.2
          %5 <- %7
          if %5:
          else:
            exit ^2
          scope ^3:
            %8: i64 = add %k.2, 1
            %k <- %8
        store out[0], %k
        """,
    )


def test_the_outputs_stay_although_a_store_turns_out_to_be_dead():
    analysis = analysis_of("k = 0\nwhile k < 3:\n    k += 1\nif k != 3:\n    out[0] = 1")
    rewritten = count_loops(analysis, blocks=1)
    assert not any(isinstance(statement, ir.Store) for statement in rewritten.statements)
    assert [output.name for output in rewritten.outputs] == ["out"]
    assert rewritten.layout is analysis.layout


UNCOUNTED = {
    "the step varies": "while k < n:\n k += k",
    "the bound varies": "m = n\nwhile k < m:\n k += 1\n m -= 1",
    "the step is loaded": "while k < n:\n k += x[k]",
    "one path does not step": "while k < n:\n if x[k] == 0:\n  continue\n k += 1",
    "two paths step differently": "while k < n:\n if x[k] == 0:\n  k += 2\n  continue\n k += 1",
    "it steps away from the bound": "while k < n:\n k -= 1",
    "it stands still": "while k < n:\n k += 0",
    "it goes on while equal": "while k == n:\n k += 1",
    "a disjunction": "while k < n or step > 0:\n k += 1",
    "a load comes before the test": "while x[k] > 0 and k < n:\n k += 1",
    "a store comes before the test": "while True:\n out[0] = k\n if k >= n:\n  break\n k += 1",
    "the final pass counts": "s = 0\nwhile True:\n s += 1\n if k >= n:\n  break\n k += 1\nout[0] = s",
    "the test returns and another breaks": (
        "while True:\n if k >= n:\n  return\n if x[k] == 0:\n  break\n k += 1\nout[0] = k"
    ),
    "the bound is written": "while k < out[0]:\n out[0] = 3\n k += 1",
    "it may wait": "while k < n and out[0] == 0:\n k += 1\nout[0] = 1",
}


@pytest.mark.parametrize("body", UNCOUNTED.values(), ids=UNCOUNTED)
def test_other_loops_stay(body):
    analysis = analysis_of(body)
    assert count_loops(analysis, blocks=1) is analysis


def outcome(analysis, scalars):
    """The stores of a run, and the code of its fault or None."""
    interpreter = Interpreter(most_iterations=12)
    variables = [parameter.holds for parameter in analysis.module.parameters[2:]]
    interpreter.values.update(zip(variables, scalars, strict=True))
    try:
        interpreter.run(analysis.module.body)
    except Stopped as stopped:
        return None, stopped.args[0]
    return interpreter.stores, None


def edges(dtype, numbers):
    info = np.iinfo(dtype)
    near_limits = [info.min, info.min + 2, info.max - 5, info.max]
    return sorted({number for number in (*numbers, *near_limits) if info.min <= number <= info.max})


RECORD = "out[0] = simt.cast(k, pl.DT_INT64)"
LOOPS = [
    "while k < n:\n RECORD\n k += step",
    "while k <= n:\n RECORD\n k = step + k",
    "while n > k:\n RECORD\n k = simt.cast(k + 3, TYPE)",
    "while k > n:\n k -= step\n RECORD",
    "while not k < n:\n RECORD\n k = simt.cast(k - 1, TYPE)",
    "while k != n:\n RECORD\n k += step",
    "while k != n:\n RECORD\n k = simt.cast(simt.cast(k, pl.DT_INT64) + -1, TYPE)",
    "while k + 2 <= n:\n RECORD\n k = simt.cast(k + 2, TYPE)",
    "while k - 1 > n:\n RECORD\n k -= step",
    "while True:\n if k >= n:\n  break\n RECORD\n k += step",
    "while True:\n if k == n or step > 2:\n  break\n RECORD\n k += step",
    "while True:\n if n < k:\n  return\n RECORD\n k += step",
    "while k < n and x[k] != 2:\n RECORD\n k += step",
    "more = True\nwhile more and k < n:\n RECORD\n more = k % 4 != 3\n k += step",
    "while 0 <= k < n:\n RECORD\n k += step",
    "while k < n:\n k += step\n if k == 6:\n  break\n RECORD",
    "while k < n:\n if k == 3:\n  k += step * step\n  continue\n RECORD\n k += step * step",
    "while k < x[n]:\n if k == 3:\n  return\n RECORD\n k += step",
    "while k < n:\n j = k\n while j < n:\n  out[1] = simt.cast(j, pl.DT_INT64)\n  j += step\n k += step",
]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("counter", "bound"), [*zip(TYPES, TYPES, strict=True), (np.int32, np.uint32), (np.uint32, np.int64)]
)
@pytest.mark.sampled(40)
def test_both_forms_do_the_same_unless_an_assumption_fails(loop, counter, bound):
    source = f"{loop}\nRECORD".replace("RECORD", RECORD).replace("TYPE", dt(counter))
    analysis = analysis_of(source, counter, bound)
    rewritten = count_loops(analysis, blocks=1)
    assert not any(isinstance(statement, ir.While) for statement in rewritten.statements)
    firsts = edges(counter, [-3, 0, 1, 7])
    bounds = edges(bound, [-1, 1, 4, 7])
    steps = edges(counter, [-1, 0, 1, 3])
    for scalars in itertools.product(firsts, bounds, steps):
        stores, code = outcome(rewritten, scalars)
        if code != ASSUMPTION:
            assert (stores, code) == outcome(analysis, scalars), scalars
    # Ordinary values meet the assumptions, in whichever direction the loop counts.
    assert any(outcome(rewritten, scalars)[1] is None for scalars in [(1, 7, 1), (7, 1, 1)])
