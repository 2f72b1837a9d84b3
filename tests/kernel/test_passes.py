"""Each pass, as the printed IR before and after it."""

import textwrap

import pytest

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.kernel.analysis import analyse
from npujax.kernel.builder import Builder
from npujax.kernel.passes.constants import fold_constants
from npujax.kernel.passes.contraction import contract_products
from npujax.kernel.passes.linking import link, program_of
from npujax.kernel.passes.probes import with_probes
from npujax.kernel.passes.shuffles import guard_shuffles
from npujax.kernel.printer import module_text
from npujax.kernel.verifier import verify
from npujax.ops.dtypes import F32, I32, I64
from npujax.targets import CoreKind, Pipe
from tests.kernel.modules import AT, module_of, number, region, tensor, tile


def assert_prints(module, text):
    verify(module)
    _, *lines = module_text(module).splitlines()
    assert textwrap.dedent("\n".join(lines)) == textwrap.dedent(text).strip("\n")


def test_constants_fold_through_variables_and_drop_dead_code():
    out = tensor("out", I64, 8)
    build = Builder(AT)
    size = build.copy(number(4))
    build.apply("mul", build.define(ir.Position, I64, ir.Coordinate.BLOCK), size)
    is_small = build.test("lt", size, 8)
    build.emit(ir.Require, is_small, "out-of-bounds", "")
    with build.when(is_small):
        build.emit(ir.Store, out, (build.apply("sub", size, 1),), build.apply("mul", size, size))
    module = module_of(build, out)
    assert_prints(
        module,
        """
        %0: i64 = 4
        %1: i64 = position block
        %2: i64 = mul %1, %0
        %3: i1 = lt %0, 8
        require %3 (out-of-bounds)
        if %3:
          %4: i64 = sub %0, 1
          %5: i64 = mul %0, %0
          store out[%4], %5
        """,
    )
    assert_prints(fold_constants(module), "store out[3], 16")


def test_a_variable_that_a_loop_changes_is_no_constant_in_it_or_after_it():
    out = tensor("out", I64, 8)
    build = Builder(AT)
    total = build.copy(number(0))
    step = build.copy(number(2))
    with build.loop(number(4)):
        build.emit(ir.Assign, total, build.apply("add", total, step))
    build.emit(ir.Store, out, (step,), total)
    assert_prints(
        fold_constants(module_of(build, out)),
        """
        %0: i64 = 0
        for %1: i64 in range(0, 4, 1):
          %2: i64 = add %0, 2
          %0 <- %2
        store out[2], %0
        """,
    )


@pytest.mark.parametrize(("op", "divisor"), [("floordiv", 0), ("mod", 0), ("shl", 70)])
def test_what_python_would_compute_otherwise_is_not_folded(op, divisor):
    out = tensor("out", I64, 8)
    build = Builder(AT)
    build.emit(ir.Store, out, (number(0),), build.apply(op, number(7), divisor))
    assert_prints(fold_constants(module_of(build, out)), f"%0: i64 = {op} 7, {divisor}\nstore out[0], %0")


def squares_in_place(build, rows):
    """Emit a tile operation that computes x * x + x."""
    x = region(tile("x", F32, 2, 8), rows, number(8))
    with build.instruction("pl.square", Pipe.V, x.valid):
        values = build.read(x)
        with build.where(build.inside(x)):
            result = build.apply("add", build.apply("mul", values, values), values)
        build.emit(ir.WriteRegion, x, result)


SQUARES = """
    pl.square on V:
      %0: f32[2, 8] = read x[:1, :8]
      %1: i1[2, 8] = mask 1, 8
      where %1:
        %2: f32[2, 8] = mul %0, %0
        %3: f32[2, 8] = add %2, %0
      write x[:1, :8], %3
"""


def test_constants_fold_inside_an_instruction():
    build = Builder(AT)
    squares_in_place(build, rows=build.copy(number(1)))
    assert_prints(fold_constants(module_of(build)), SQUARES)


def test_tile_operations_are_not_contracted():
    build = Builder(AT)
    squares_in_place(build, rows=number(1))
    assert_prints(contract_products(module_of(build)), SQUARES)


def test_contraction_negates_the_operand_that_is_subtracted():
    x = tensor("x", F32, 8)
    build = Builder(AT)
    a = build.load(x, number(0))
    b = build.load(x, number(1))
    product = build.apply("mul", a, b)
    build.emit(ir.Store, x, (number(2),), build.apply("sub", product, a))
    build.emit(ir.Store, x, (number(3),), build.apply("sub", b, product))
    assert_prints(
        fold_constants(contract_products(module_of(build, x))),
        """
        %0: f32 = load x[0]
        %1: f32 = load x[1]
        %2: f32 = neg %0
        %3: f32 = fma %0, %1, %2
        store x[2], %3
        %4: f32 = neg %0
        %5: f32 = fma %4, %1, %1
        store x[3], %5
        """,
    )


def test_a_shuffled_value_is_checked_where_it_is_stored():
    out = tensor("out", I32, 32)
    build = Builder(AT)
    with build.into([]) as body:
        thread = build.define(ir.Position, I32, ir.Coordinate.THREAD)
        shuffled = build.define(ir.Shuffle, I32, thread, ir.Const(5, I32))
        build.emit(ir.Store, out, (thread,), build.apply("add", shuffled, 1))
    build.emit(ir.Launch, tuple(body), "entry", 32)
    assert_prints(
        guard_shuffles(module_of(build, out)),
        """
        launch entry[32]:
          %0: i32 = position thread
          %1: u32 = vote true
          %2: u32 = cast 5 (rint, wrap)
          %3: u32 = shr %1, %2
          %4: u32 = and %3, 1
          %5: i1 = ne %4, 0
          %6: i32 = shuffle %0, 5
          %7: i1 = and true, %5
          %8: i1 = %7
          %9: i32 = add %6, 1
          require %8 (inactive-lane)
          store out[%0], %9
        """,
    )


def halved(dividend_of):
    out = tensor("out", I64, 8)
    build = Builder(AT)
    result = ir.Var(I64)
    build.emit(ir.Apply, result, "floordiv", (dividend_of(build, out), number(2)), True)
    build.emit(ir.Store, out, (number(0),), result)
    return with_probes(analyse(module_of(build, out)), blocks=4).module


def test_a_division_that_may_be_negative_gets_a_probe():
    assert_prints(
        halved(lambda build, out: build.load(out, number(1))),
        """
        %0: i64 = load out[1]
        %1: i64 = floordiv %0, 2
        %2: i64 = xor %0, 2
        %3: i1 = lt %2, 0
        %4: i64 = mod %0, 2
        %5: i1 = ne %4, 0
        %6: i1 = and %3, %5
        if %6:
          probe %0, 2
        store out[0], %1
        """,
    )


def test_a_division_of_a_position_gets_none():
    module = halved(lambda build, _: build.define(ir.Position, I64, ir.Coordinate.BLOCK))
    assert_prints(module, "%0: i64 = position block\n%1: i64 = floordiv %0, 2\nstore out[0], %1")


def test_an_index_that_may_overflow_is_computed_in_64_bits_too():
    out = tensor("out", I32, 8)
    build = Builder(AT)
    row = build.load(out, number(0))
    build.emit(ir.Store, out, (build.apply("mul", row, 1000),), row)
    text = module_text(with_probes(analyse(module_of(build, out)), blocks=1).module)
    before, _, after = text.partition("probe ")
    assert "%1: i32 = mul %0, 1000" in before
    assert ": i64 = mul %2, 1000" in before
    assert after.endswith("store out[%1], %0")


def test_linking_sends_each_core_to_the_program_of_its_kind():
    out = tensor("out", I64, 8)
    at = Location("k.py", 1, 1, "")
    programs = {kind: (ir.Store(at, out, (number(0),), number(n)),) for n, kind in enumerate(CoreKind)}
    assert link({CoreKind.VECTOR: programs[CoreKind.VECTOR]}, at) == programs[CoreKind.VECTOR]
    build = Builder(at)
    build.add(*link(programs, at))
    assert_prints(
        module_of(build, out),
        """
        %0: i1 = position is_cube
        if %0:
          store out[0], 1
        else:
          store out[0], 0
        """,
    )
    for kind, program in programs.items():
        assert program_of(tuple(build.statements), kind)[1:] == program
