"""The passes that simplify jumps, on printed IR: plain scopes go, and jumps out of a loop become flags."""

import dataclasses
import textwrap

import numpy as np
import pytest

import npujax
from npujax.kernel import ir
from npujax.kernel.builder import Builder
from npujax.kernel.passes.exits import leading_exit, with_flags
from npujax.kernel.passes.scopes import without_plain_scopes
from npujax.kernel.printer import module_text
from npujax.kernel.verifier import verify
from npujax.ops.dtypes import I64
from tests.kernel import modules
from tests.simt.build import simt_kernel


def module_of(body, function="return a"):
    """Return a kernel with the scalar `n`, whose threads may call `f(a)`."""
    definition = textwrap.indent(textwrap.dedent(function), "    ")
    before = f'@pl.vector_function(mode="simt")\ndef f(a):\n{definition}'
    arguments = {"out": np.zeros(8, np.int64), "n": np.int64(0)}
    kernel = simt_kernel(body, before=before, **arguments)
    return npujax.as_function(kernel).describe(list(arguments.values())).analysis.module


def assert_threads_run(module, text):
    verify(module)
    threads_lines = module_text(module).splitlines()[2:]
    assert textwrap.dedent("\n".join(threads_lines)) == textwrap.dedent(text).strip("\n")


def with_loops_replaced(module, replace):
    def rewrite(statement):
        return replace(statement) if isinstance(statement, ir.For | ir.While) else (statement,)

    return dataclasses.replace(module, body=ir.rewritten(module.body, rewrite))


def flagged(loop):
    parts = with_flags(loop)
    return (*parts.before, dataclasses.replace(loop, body=parts.body), *parts.after)


def leading_exit_of(module):
    (loop,) = (each for each in ir.walk(module.body) if isinstance(each, ir.For))
    return leading_exit(loop)


def test_the_result_of_a_function_with_one_return_is_defined_once():
    assert_threads_run(
        without_plain_scopes(module_of("out[0] = f(n)", "return a * 3")),
        """
        %0: i64 = mul %n, 3
        %1: i64 = %0
        store out[0], %1
        """,
    )


def test_a_function_that_may_return_early_keeps_its_scope():
    assert_threads_run(
        without_plain_scopes(module_of("out[0] = f(n)", "if a > 0:\n    return 1\nreturn a")),
        """
        %0: i64 = 0
        scope ^0:
          %1: i1 = gt %n, 0
          if %1:
            %0 <- 1
            exit ^0
          %0 <- %n
          exit ^0
        store out[0], %0
        """,
    )


def test_a_last_jump_that_goes_further_than_its_scope_stays():
    assert_threads_run(
        without_plain_scopes(module_of("for k in pl.range(n):\n    out[0] = k\n    break")),
        """
        for ^0 %k: i64 in range(0, %n, 1):
          store out[0], %k
          exit ^0
        """,
    )


@pytest.mark.parametrize("obstacle", ["read", "jump"])
def test_a_first_value_stays_if_it_is_read_or_a_jump_may_skip_the_second(obstacle):
    out = modules.tensor("out", I64, 8)
    zero = modules.number(0)
    label = ir.Label()
    build = Builder(modules.AT)
    with build.into([]) as body:
        variable = build.copy(modules.number(1))
        if obstacle == "read":
            build.emit(ir.Store, out, (zero,), variable)
        else:
            with build.when(build.test("gt", build.load(out, zero), 0)):
                build.emit(ir.Exit, label)
        build.emit(ir.Assign, variable, modules.number(2))
        build.emit(ir.Store, out, (zero,), variable)
    build.emit(
        ir.For, tuple(body), label, ir.Var(I64), ir.Var(I64), zero, modules.number(4), modules.number(1)
    )
    module = modules.module_of(build, out)
    assert module_text(without_plain_scopes(module)) == module_text(module)


def test_break_and_return_become_flags_and_continue_stays():
    body = """
        for k in pl.range(n):
            if k == 2:
                break
            if k == 3:
                return
            if k == 4:
                continue
            out[0] = k
        out[1] = 1
        """
    assert_threads_run(
        with_loops_replaced(without_plain_scopes(module_of(body)), flagged),
        """
        scope ^0:
          %0: i1 = true
          %1: i1 = false
          for %k: i64 in range(0, %n, 1):
            if %0:
              scope ^1:
                scope ^2:
                  %2: i1 = eq %k, 2
                  if %2:
                    %0 <- false
                    exit ^1
                  %3: i1 = eq %k, 3
                  if %3:
                    %1 <- true
                    %0 <- false
                    exit ^1
                  %4: i1 = eq %k, 4
                  if %4:
                    exit ^2
                  store out[0], %k
          if %1:
            exit ^0
          store out[1], 1
        """,
    )


@pytest.mark.parametrize("jump", ["break", "return"])
def test_a_leading_exit_gives_a_loop_that_skips_its_iterations(jump):
    body = f"for k in pl.range(8):\n    if k + 1 >= n:\n        {jump}\n    out[0] = k"
    module = without_plain_scopes(module_of(body))
    leading = leading_exit_of(module)
    assert [each.op for each in leading.prelude] == ["add", "ge"]
    assert leading.condition is leading.prelude[-1].result
    assert (leading.label is leading.skipping.label) == (jump == "break")
    assert_threads_run(
        without_plain_scopes(with_loops_replaced(module, lambda _: (leading.skipping,))),
        """
        for %k: i64 in range(0, 8, 1):
          %0: i64 = add %k, 1
          %1: i1 = ge %0, %n
          if %1:
          else:
            store out[0], %k
        """,
    )


@pytest.mark.parametrize(
    "iteration",
    [
        "out[0] = k\nif k >= n:\n    break",
        "if k >= n:\n    out[0] = k\n    break",
        "if k >= n:\n    break\nout[0] = k\nif k == 3:\n    return",
        "if out[k] > 0:\n    break\nout[0] = k",
    ],
    ids=["after a store", "with a store", "before another exit", "after a load"],
)
def test_any_other_exit_is_not_leading(iteration):
    body = f"for k in pl.range(8):\n{textwrap.indent(iteration, '    ')}"
    assert leading_exit_of(without_plain_scopes(module_of(body))) is None
