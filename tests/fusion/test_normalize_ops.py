"""Our rewritten graphs are the compiler's, op for op."""

import pytest

from npujax.fusion.normalize import normalized
from npujax.graph.mlir.reader import read_module
from tests import corpus, vendor
from tests.fusion import rewrite_cases
from tests.fusion.normal_forms import PIPELINE, compiled, count_miss, differences, miss
from tests.fusion.rewrite_cases import STRUCTURES
from tests.random_graphs import random_kernel

FUNCTIONS = rewrite_cases.function_cases()


def assert_all_match(texts):
    outcomes = {name: miss(text) for name, text in texts.items()}
    assert {name: outcome for name, outcome in outcomes.items() if outcome} == {}
    assert list(outcomes.values()).count("") >= 0.6 * len(texts)  # the compiler fails on the rest


def every(step, cases):
    return dict(list(cases.items())[::step])


@vendor.needs_compiler
@pytest.mark.parametrize("element", ["f16", "i8"])
def test_each_function(element):
    assert_all_match({name: text for name, text in FUNCTIONS.items() if name.endswith(f"-{element}")})


@vendor.needs_compiler
def test_casts_and_arith():
    assert_all_match(every(61, rewrite_cases.cast_cases()) | every(7, rewrite_cases.arith_cases()))


@vendor.needs_compiler
@pytest.mark.parametrize("dynamic", [False, True])
def test_random_kernels(dynamic):
    assert_all_match({seed: random_kernel(seed, dynamic=dynamic).text for seed in range(10)})
    assert_all_match({seed: rewrite_cases.tangle(seed, dynamic) for seed in range(4, 20)})


@vendor.needs_compiler
@pytest.mark.parametrize("name", STRUCTURES)
def test_structures(name):
    assert miss(STRUCTURES[name]) == ""


@vendor.needs_compiler
def test_the_comparison_sees_another_constant():
    text = FUNCTIONS["hfusion.tanh-f32"]
    theirs = compiled(text).replace("2.000000e+00", "2.000001e+00")
    assert differences(normalized(read_module(text, "test.mlir")), theirs)


@vendor.needs_compiler
def test_the_passes_compared_with_are_those_of_the_pipeline():
    flags = ("-lower-hfusion-pipeline", "--mlir-print-ir-after-all", "--mlir-disable-threading")
    dumps = vendor.run("opt", FUNCTIONS["linalg.add-f32"], *flags).stderr.splitlines()
    passes = [f"-{line.partition('(')[2].partition(')')[0]}" for line in dumps if "IR Dump After" in line]
    assert passes[1 : len(PIPELINE)] == list(PIPELINE[:-1])


@corpus.needs_corpus
def test_recorded_op_counts():
    outcomes = [count_miss(*item) for item in list(corpus.cases("ops").items())[::2]]
    changed = [outcome for outcome in outcomes if outcome is not None]
    assert changed.count("") >= 0.9 * len(changed) > 0


@vendor.needs_compiler
@pytest.mark.parametrize("name", ["shli-i8", "shli-i32", "shrsi-i8", "shrsi-i16", "shrsi-i32"])
def test_a_shift_marked_for_emulation(name):
    mark = f"annotation.mark %1 {{soft_simd_mode = true}} : tensor<4x16x{name.partition('-')[2]}>"
    text = FUNCTIONS[f"hfusion.{name}"].replace("return", f"{mark}\n  return")
    assert differences(normalized(read_module(text, "test.mlir")), compiled(text)) == []
