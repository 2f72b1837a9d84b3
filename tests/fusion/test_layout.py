import cProfile

import numpy as np
import pytest

from npujax.fusion.layout.pipeline import laid_out, lowered
from npujax.fusion.layout.slices import with_slices_moved_up
from npujax.fusion.options import FusionOptions
from npujax.graph.ir import Module
from tests import vendor
from tests.fusion import layout_replay as replay
from tests.fusion.layout_graphs import random_glue
from tests.model.graph.machine import evaluate
from tests.random_graphs import LARGE, random_kernel

ADD = "linalg.elemwise_binary {fun = #linalg.binary_fn<add>}"
ABS = "linalg.elemwise_unary {fun = #linalg.unary_fn<abs>}"
EXP = "linalg.elemwise_unary {fun = #linalg.unary_fn<exp>}"
SUM = "linalg.reduce { arith.addf }"


def tensor(shape):
    return f"tensor<{shape}{'x' if shape else ''}f32>"


def kernel(arguments, results, *lines):
    """`arguments` and `results` map names to shapes such as "4x?"."""
    parameters = ", ".join(f"%{name}: {tensor(shape)}" for name, shape in arguments.items())
    types, names = ", ".join(map(tensor, results.values())), ", ".join(f"%{name}" for name in results)
    attributes = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"
    head = f"func.func @kernel({parameters}) -> ({types}) {attributes} {{"
    return "\n".join([head, *lines, f"return {names} : {types}", "}"])


def op(name, spelling, inputs, shape, suffix=None, sizes=""):
    """One line: an op, and the empty that it writes into."""
    ins = f"{', '.join(f'%{x}' for x, _ in inputs)} : {', '.join(tensor(s) for _, s in inputs)}"
    out = f"outs(%{name}_out : {tensor(shape)}) {suffix or f'-> {tensor(shape)}'}"
    return f"%{name}_out = tensor.empty({sizes}) : {tensor(shape)} %{name} = {spelling} ins({ins}) {out}"


def expand(name, source, before, after, groups, sizes):
    types = f"{tensor(before)} into {tensor(after)}"
    return f"%{name} = tensor.expand_shape %{source} {groups} output_shape [{sizes}] : {types}"


def nodes_of(module, name):
    return [node for graph in module.functions.values() for node in graph.nodes if node.op.endswith(name)]


def checked(text, *shapes, tolerance=0):
    """The lowered module, once it has given the values of its source."""
    module, inputs = lowered(replay.read(text), FusionOptions()), replay.positive_inputs(shapes)
    assert replay.agree(replay.results_of(module, inputs), evaluate(text, *inputs), tolerance)
    return module


def test_elementwise_ops_run_on_one_axis_and_keep_their_names_and_lines():
    module = checked(
        kernel({"x": "2x3x5"}, {"y": "2x3x5"}, op("y", ABS, [("x", "2x3x5")], "2x3x5")), (2, 3, 5)
    )
    (node,) = nodes_of(module, "elemwise_unary")
    assert (node.result.type.shape, node.result.name, node.at.line) == ((30,), "%y", 2)
    assert module.entry.results[0].name == "%y"


def test_no_flattened_axis_has_two_dynamic_sizes():
    sizes = [
        f"%c{n} = arith.constant {n} : index %d{n} = tensor.dim %x, %c{n} : {tensor('?x3x?x2')}"
        for n in (0, 2)
    ]
    text = kernel(
        {"x": "?x3x?x2"},
        {"y": "?x3x?x2"},
        *sizes,
        op("y", ABS, [("x", "?x3x?x2")], "?x3x?x2", sizes="%d0, %d2"),
    )
    for shape in ((4, 3, 5, 2), (0, 3, 5, 2)):
        assert nodes_of(checked(text, shape), "elemwise_unary")[0].result.type.shape == (None, None)


def test_a_reduce_parts_axes_but_a_unit_axis_does_not():
    text = kernel(
        {"x": "2x3x4x1x5"}, {"y": "2x3x1"}, op("y", SUM, [("x", "2x3x4x1x5")], "2x3x1", "dimensions = [2, 4]")
    )
    (node,) = nodes_of(checked(text, (2, 3, 4, 1, 5), tolerance=1e-6), "reduce")
    assert (node.inputs[0].type.shape, node.attrs["dimensions"]) == ((6, 20), (1,))


def test_a_reduce_over_a_unit_axis_into_an_unfilled_init_gives_its_input():
    text = kernel({"x": "6x1"}, {"y": "6"}, op("y", SUM, [("x", "6x1")], "6", "dimensions = [1]"))
    assert not nodes_of(checked(text, (6, 1)), "reduce")


def test_reduces_merge_unless_one_would_wait_for_itself():
    def spread(name, source, axis):
        return op(name, "linalg.broadcast", [(source, "4")], "4x4", f"dimensions = [{axis}]")

    def summed(name, source, axis):
        return op(name, SUM, [(source, "4x4")], "4", f"dimensions = [{axis}]")

    lines = [summed("a", "x", 0), summed("b", "x", 1), spread("wide_a", "a", 1), spread("wide_b", "b", 0)]
    text = kernel(
        {"x": "4x4"}, {"c": "4", "d": "4"}, *lines, summed("c", "wide_a", 1), summed("d", "wide_b", 0)
    )
    module = laid_out(replay.read(text), FusionOptions())
    assert sorted(len(node.results) for node in nodes_of(module, "reduce")) == [1, 1, 2]
    checked(text, (4, 4), tolerance=1e-6)


def test_a_transpose_becomes_swaps_of_two_axes():
    turn = op("y", "linalg.transpose", [("x", "2x3x4x5")], "3x5x2x4", "permutation = [1, 3, 0, 2]")
    swaps = nodes_of(checked(kernel({"x": "2x3x4x5"}, {"y": "3x5x2x4"}, turn), (2, 3, 4, 5)), "transpose")
    assert [sum(a != b for a, b in enumerate(node.attrs["permutation"])) for node in swaps] == [2, 2, 2]


def test_only_the_schedulers_pass_copies_an_op_for_an_unaligned_slice():
    cut = f"%z = tensor.extract_slice %y[3] [5] [1] : {tensor('16')} to {tensor('5')}"
    text = kernel({"x": "16"}, {"y": "16", "z": "5"}, op("y", ABS, [("x", "16")], "16"), cut)
    module = checked(text, (16,))
    assert [node.result.type.shape for node in nodes_of(module, "unary")] == [(16,)]
    moved = with_slices_moved_up(module.entry)
    assert sorted(node.result.type.shape for node in moved.nodes if "unary" in node.op) == [(5,), (16,)]


def test_an_f64_constant_is_rounded_to_f32_first():
    # Just above a tie in f16, and on it once in f32.
    text = f"""func.func @kernel() -> tensor<2xf16> {{
      %c = arith.constant {1 + 2**-11 + 2**-40!r} : f64
      %e = tensor.empty() : tensor<2xf16>
      %y = linalg.fill ins(%c : f64) outs(%e : tensor<2xf16>) -> tensor<2xf16>
      return %y : tensor<2xf16> }}"""
    assert evaluate(text)[0][0] == 1 + 2**-10
    assert replay.results_of(laid_out(replay.read(text), FusionOptions()), [])[0][0] == 1


def test_a_tensor_without_elements_passes_through():
    grow = expand("y", "x", "0x6", "0x2x3", "[[0], [1, 2]]", "0, 2, 3")
    module = checked(
        kernel({"x": "0x6"}, {"z": "0x2x3"}, grow, op("z", ABS, [("y", "0x2x3")], "0x2x3")), (0, 6)
    )
    assert module.entry.results[0].type.shape == (0, 2, 3)


def test_dynamic_sizes_that_trade_places_keep_both_reshapes():
    text = kernel(
        {"x": "?x4x?"},
        {"z": "?x?"},
        f"%y = tensor.collapse_shape %x [[0, 1], [2]] : {tensor('?x4x?')} into {tensor('?x?')}",
        *(
            f"%c{n} = arith.constant {n} : index %d{n} = tensor.dim %y, %c{n} : {tensor('?x?')}"
            for n in (0, 1)
        ),
        "%four = arith.constant 4 : index %rest = arith.divui %d1, %four : index",
        expand("w", "y", "?x?", "?x4x?", "[[0], [1, 2]]", "%d0, 4, %rest"),
        op("z", SUM, [("w", "?x4x?")], "?x?", "dimensions = [1]", sizes="%d0, %rest"),
    )
    checked(text, (3, 4, 8), tolerance=1e-6)


MISCOMPILED = {
    "concat": kernel(
        {"a": "4", "b": "6"},
        {"z": "2x5"},
        f"%x = tensor.concat dim(0) %a, %b : ({tensor('4')}, {tensor('6')}) -> {tensor('10')}",
        expand("y", "x", "10", "2x5", "[[0, 1]]", "2, 5"),
        op("z", ADD, [("y", "2x5")] * 2, "2x5"),
    ),
    "pads": kernel(
        {"a": "4", "b": "6"},
        {"y": "9"},
        f"%zero = arith.constant 0.0 : f32 {op('x', EXP, [('b', '6')], '6')} %y = tensor.pad %x low[1]"
        f" high[2] {{ ^bb0(%i: index): tensor.yield %zero : f32 }} : {tensor('6')} to {tensor('9')}",
    ),
}


@pytest.mark.parametrize("word", MISCOMPILED)
def test_a_rewrite_that_would_change_values_is_left_out_with_a_warning(word):
    (found,) = checked(MISCOMPILED[word], (4,), (6,)).warnings
    assert (found.code, found.line) == ("rewrite", 2)
    assert word in found.message


@vendor.needs_compiler
@pytest.mark.parametrize("text", MISCOMPILED.values(), ids=MISCOMPILED)
def test_the_compiler_does_change_those_values(text):
    inputs = replay.positive_inputs([(4,), (6,)])
    assert not np.array_equal(evaluate(replay.scheduler_input(text), *inputs)[0], evaluate(text, *inputs)[0])


def without_first(name, source, shape, axis):
    offsets = [int(n == axis) for n in range(len(shape))]
    sizes = [size - offset for size, offset in zip(shape, offsets, strict=True)]
    whole, part = ("x".join(map(str, each)) for each in (shape, sizes))
    window = f"{offsets} {sizes} [1, 1, 1] : {tensor(whole)} to {tensor(part)}"
    return (
        f"%{name}_cut = tensor.extract_slice %{source}{window} {op(name, ABS, [(f'{name}_cut', part)], part)}"
    )


def two_slices(axis, shape):
    first, second = without_first("y", "x", (4, 6, 5), 0), without_first("z", "x", (4, 6, 5), axis)
    return kernel({"x": "4x6x5"}, {"y": "3x6x5", "z": shape}, first, second.replace("[1, 0, 0]", "[0, 0, 0]"))


def slice_of_concat(axis, shape):
    types = f"({tensor('4x6x5')}, {tensor('4x6x5')}) -> {tensor('4x12x5')}"
    joined = f"%j = tensor.concat dim(1) %x, %x : {types} {op('y', ABS, [('j', '4x12x5')], '4x12x5')}"
    return kernel({"x": "4x6x5"}, {"z": shape}, joined, without_first("z", "y", (4, 12, 5), axis))


@vendor.needs_compiler
@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (two_slices(2, "4x6x4"), "offset"),
        (two_slices(0, "3x6x5"), None),
        (slice_of_concat(2, "4x12x4"), "axis"),
        (slice_of_concat(0, "3x12x5"), None),
    ],
    ids=range(4),
)
def test_flattening_warns_where_the_compiler_forgets_a_changed_axis(text, lost):
    found = checked(text, (4, 6, 5)).warnings
    assert [(one.line, f"lose the {lost}" in one.message) for one in found] == [(2, True)] * bool(lost)
    try:
        inputs = replay.positive_inputs([(4, 6, 5)])
        is_right = replay.agree(evaluate(replay.scheduler_input(text), *inputs), evaluate(text, *inputs), 0)
    except (AssertionError, ValueError):  # the shapes in its kernel no longer fit together
        is_right = False
    assert is_right == (lost is None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_reshaping_keeps_every_value(dynamic):
    for seed in range(80):
        text, shapes = random_glue(seed, dynamic)
        module = lowered(replay.read(text), FusionOptions(multi_kernel=seed % 5 == 0))
        if seed % 2:
            functions = {name: with_slices_moved_up(graph) for name, graph in module.functions.items()}
            module = Module(functions["kernel"], functions)
        inputs = replay.positive_inputs(shapes, seed)
        got, want = replay.results_of(module, inputs), evaluate(text, *inputs)
        assert replay.agree(got, want, 1e-4 if "addf" in text else 0), seed


RESHAPING = ("binary", "broadcast", "reduce", "transpose", "expand", "collapse", "slice")
DRAWS = {
    "static": lambda seed: random_kernel(seed, elements=LARGE).text,
    "dynamic": lambda seed: random_kernel(seed, elements=LARGE, dynamic=True).text,
    "reshaping": lambda seed: random_glue(seed, families=RESHAPING)[0],
}


@vendor.needs_compiler
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.sampled(1)
def test_random_kernels_equal_the_compilers_op_for_op(draw):
    answers = {text: theirs for text in map(draw, range(16)) if (theirs := replay.scheduler_input(text))}
    assert len(answers) >= 10  # the compiler stops on some
    for text, theirs in answers.items():
        assert replay.difference(replay.ours(text), replay.read(theirs)) == "", text


def test_work_grows_about_linearly_with_the_graph():
    def calls(blocks):
        lines = []
        for n in range(blocks):
            lines += [
                op(f"sum{n}", SUM, [(f"x{n}", "8x1x24")], "8x1", "dimensions = [2]"),
                op(f"wide{n}", "linalg.broadcast", [(f"sum{n}", "8x1")], "8x1x24", "dimensions = [2]"),
                op(f"x{n + 1}", ADD, [(f"x{n}", "8x1x24"), (f"wide{n}", "8x1x24")], "8x1x24"),
            ]
        module = replay.read(kernel({"x0": "8x1x24"}, {f"x{blocks}": "8x1x24"}, *lines))
        with cProfile.Profile() as profile:
            laid_out(module, FusionOptions())
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(160) < 12 * calls(20)  # quadratic would be 64 times
