"""`compiled` gives the bits of the compiler's own rewritten graph, and warns of what changes."""

import warnings

import numpy as np
import pytest

import npujax
from npujax.fusion.normalize import normalized
from npujax.graph.mlir.printer import to_mlir
from npujax.graph.mlir.reader import read_module
from tests import vendor
from tests.fusion.normal_forms import compiled
from tests.fusion.rewrite_cases import (
    STRUCTURES,
    Kernel,
    arith_cases,
    cast_cases,
    chain,
    function_cases,
    one_op,
)
from tests.model.graph import evaluate
from tests.support import assert_same_bits

CASES = function_cases() | arith_cases() | cast_cases(("rint", "trunc")) | STRUCTURES


def times_reciprocal(kernel, x, y):
    return kernel.call("linalg", "mul", x, kernel.call("hfusion", "rec", y))


def constant_minus(kernel, x):
    return kernel.call("linalg", "sub", kernel.fill(kernel.constant(3, "f32")), x)


def plus_zero(kernel, x):
    return kernel.call("linalg", "add", kernel.call("linalg", "abs", x), kernel.constant(0, "f32"))


CASES |= {
    "x * rec(y)": one_op(times_reciprocal, "f32", "f32"),
    "c - x": one_op(constant_minus, "f32"),
    "x + 0": one_op(plus_zero, "f32"),
    "a bf16 chain": chain(8),
}

_ON_F32 = """rsqrt tanh erf sin cos tan atan asin acos acosh atanh sinh atan2 powf lgamma asinh exp2 expm1
    log1p log2 log10 mod ilogb ldexp maxnumf"""
_OTHERS = """linalg.div-f32 linalg.div-i32 hfusion.floordivsi-i32 hfusion.ceildivsi-i32 linalg.negf-f32
    hfusion.mod-i16 hfusion.vxor-i32 vne-f32 vlt-i32 cast-f32-i1-rint-True-signed
    cast-f16-i8-trunc-True-signed
    linalg.log-f16 hfusion.rec-f16 hfusion.rsqrt-f16 hfusion.tanh-f16 cumsum-f16 reduce.addf-f16
    linalg.add-i8 linalg.div-i8 select-i1 isinf-f32 hypot2-bf16 nextafter2-f16"""
ROWS = [
    *(f"hfusion.{fun}-f32" for fun in _ON_F32.split()),
    *_OTHERS.split(),
    *("x * rec(y)", "c - x", "x + 0", "a bf16 chain"),
    *STRUCTURES,
]


def draw(rng, declared, specials):
    shape, dtype = [size or 8 for size in declared.shape], declared.dtype.numpy
    if declared.dtype.is_float:
        values = rng.standard_normal(shape) * rng.choice([0.05, 1, 1, 6], shape)
        edges = rng.choice([0.0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, np.nan], shape)
        return np.where(rng.random(shape) < specials, edges, values).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    # Odd, so never a zero divisor; and no quotient overflows.
    return (
        rng.integers(np.iinfo(dtype).min + 2, np.iinfo(dtype).max, shape) >> rng.integers(0, 7, shape) | 1
    ).astype(dtype)


def arguments(text, specials=0.0):
    rng = np.random.default_rng(0)
    return [draw(rng, arg.type, specials) for arg in read_module(text, "test.mlir").entry.args]


def on_bytes(rewritten_text, args, declared):
    """The model's results for a rewritten function, which takes and gives its masks as bytes."""
    results = evaluate(rewritten_text, *(x.astype(np.int8) if x.dtype == bool else x for x in args))
    return [y.astype(value.type.dtype.numpy) for y, value in zip(results, declared.results, strict=True)]


@vendor.needs_compiler
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.sampled(12)
def test_compiled_mode_runs_what_the_compiler_wrote(name):
    text = CASES[name]
    args = arguments(text, specials=0 if name.startswith(("cast-f16", "an argmax")) else 0.15)
    with warnings.catch_warnings(action="ignore", category=npujax.KernelWarning):
        got = npujax.parse(text, mode="compiled")(*args)
    want = on_bytes(compiled(text), args, read_module(text, "test.mlir").entry)
    for actual, expected in zip(got if isinstance(got, tuple) else [got], want, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("element", ["i1", "i8", "i16", "i32", "f16"])
def test_a_rewrite_without_a_warning_changes_no_more_than_rounding(element):
    silent = 0
    for name, text in function_cases().items():
        # A float sum or product in the source rounds at each step, so it is no reference for one rounding.
        if not name.endswith(f"-{element}") or (element == "f16" and name.startswith(("reduce", "cum"))):
            continue
        module = read_module(text, "test.mlir")
        if (rewritten := normalized(module)).warnings:
            continue
        args = arguments(text)
        if ".sh" in name or "powi" in name:
            args[1] = args[1] & 7
        (got,), (want,) = on_bytes(to_mlir(rewritten), args, module.entry), evaluate(text, *args)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=2.0**-9, atol=2.0**-20, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)
        silent += 1
    assert silent >= 15


@pytest.mark.parametrize(
    ("name", "args", "result", "words"),
    [
        ("linalg.div-i32", (2**24 + 1, 1), 2**24, "inexact for operands past 2^24"),
        ("hfusion.mod-i16", (5, 0), -1, "mod by zero gives -1"),
        ("hfusion.log1p-f32", (1e-9,), 0, "loses the digits of a small x"),
        ("hfusion.powf-f32", (1, np.inf), np.nan, "1 ** inf gives NaN"),
        ("hfusion.atan2-f32", (np.nan, 1), 0, "gives 0 for NaN"),
        ("extui-i16-i32", (-1,), -1, "becomes a signed cast"),
        ("cmpf-uge", (np.nan, 1), 0, "gives false for NaN"),
    ],
)
def test_a_warning_names_the_line_and_what_changes(name, args, result, words):
    module = read_module(CASES[name], "test.mlir")
    rewritten = normalized(module)
    (found,) = rewritten.warnings
    assert (found.code, found.severity, found.line) == ("rewrite", "warning", module.entry.nodes[-1].at.line)
    assert words in found.message
    full = [np.full((4, 16), x, arg.type.dtype.numpy) for x, arg in zip(args, module.entry.args, strict=True)]
    np.testing.assert_array_equal(evaluate(to_mlir(rewritten), *full)[0], result)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("fun", ["veq", "vne", "vult", "vuge"])
def test_a_comparison_with_an_i1_scalar_warns_unless_that_is_false(fun, order):
    for number in (0, 1, None):
        kernel = Kernel()
        mask = kernel.argument("i1")
        scalar = kernel.argument("i1", None) if number is None else kernel.constant(number, "i1")
        text = kernel.text(kernel.compare(fun, *[mask, scalar][::order]))
        module, args = read_module(text, "test.mlir"), [np.eye(4, 16, dtype=bool), np.asarray(True)]
        rewritten, args = normalized(module), args[: len(module.entry.args)]
        (got,), (want,) = on_bytes(to_mlir(rewritten), args, module.entry), evaluate(text, *args)
        warned = any("true i1 scalar as -1" in found.message for found in rewritten.warnings)
        assert warned == (number != 0) == (not np.array_equal(got, want))


def test_an_op_that_the_compiler_refuses_stays_with_a_warning():
    rewritten = normalized(read_module(one_op(lambda k, x: k.plain("math.cosh", x), "f32"), "test.mlir"))
    assert [node.op for node in rewritten.entry.nodes] == ["math.cosh"]
    assert "refuses this math.cosh" in rewritten.warnings[0].message


def test_an_expansion_keeps_the_name_and_the_line():
    before = read_module(CASES["hfusion.erf-f16"], "test.mlir")
    after = normalized(before).entry
    assert after.results[0].name == before.entry.results[0].name
    lines = {node.at.line for node in after.nodes if node.outs}
    assert lines == {before.entry.nodes[-1].at.line}


def test_a_host_passes_masks_to_a_kernel_as_bytes():
    mask = "tensor<4x16xi1>"
    text = f"""{one_op(Kernel.select, "i1", "i1", "i1")}
    func.func @host(%a: {mask}, %b: {mask}) -> {mask} {{
      %either = arith.ori %a, %b : {mask}
      %chosen = call @kernel(%a, %b, %either) : ({mask}, {mask}, {mask}) -> {mask}
      %result = arith.xori %chosen, %a : {mask}
      return %result : {mask}
    }}"""
    module, (a, b) = read_module(text, "test.mlir"), arguments(text)
    (got,) = on_bytes(to_mlir(normalized(module)), [a, b], module.entry)
    np.testing.assert_array_equal(got, np.where(a, b, a | b) ^ a)


def test_a_value_that_a_loop_shares_with_later_ops_is_computed_before_it():
    text = STRUCTURES["an exponent from outside a loop"]
    text = text.replace(
        "%next = math.powf %acc, %two", "%size = math.absf %x : tensor<8xf32>\n%next = arith.addf %acc, %size"
    )
    text = text.replace("arith.negf %power", "math.absf %x")
    (x,) = arguments(text)
    total, size = evaluate(to_mlir(normalized(read_module(text, "test.mlir"))), x)
    assert_same_bits(total, x + abs(x) + abs(x) + abs(x))
    assert_same_bits(size, abs(x))


def test_a_cast_that_moves_before_a_broadcast_warns_that_it_wraps():
    kernel = Kernel()
    text = kernel.text(kernel.cast(kernel.broadcast(kernel.argument("i32", (4,))), "i16", wraps=False))
    rewritten, x = normalized(read_module(text, "test.mlir")), np.full(4, 2**16 + 5, np.int32)
    assert (evaluate(text, x)[0][0, 0], evaluate(to_mlir(rewritten), x)[0][0, 0]) == (2**15 - 1, 5)
    assert "no longer saturates" in rewritten.warnings[0].message
