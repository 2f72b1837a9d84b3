import random

import pytest

from npujax.fusion.grouping import find_groups
from npujax.fusion.introsort import introsorted
from tests import vendor
from tests.fusion.replay import live_misses, random_function, read_all

T = "tensor<8xf32>"


def groups(steps, *arguments):
    """Group `name = op operand...` steps, of which `abs` never fuses."""
    lines = []
    for name, _, op, *operands in map(str.split, steps):
        ins = f"{', '.join(f'%{x}' for x in operands)} : {', '.join([T] * len(operands))}"
        lines.append(f"%{name} = linalg.{op} ins({ins}) outs(%x : {T}) -> {T}")
    text = "\n".join([f"func.func @f(%x: {T}) -> {T} {{", *lines, f"return %{name} : {T}", "}"])
    found = find_groups(read_all(text, ["f"]).entry, "PURE_ELEMWISE", *arguments)
    return ["".join(node.result.name[1:] for node in group) for group in found]


def test_a_second_path_through_a_third_op_keeps_two_ops_apart():
    steps = ["a = elemwise_unary x", "b = elemwise_unary a", "c = abs b", "d = elemwise_binary b c"]
    assert groups([*steps, "e = elemwise_unary d"]) == ["ab", "de"]


@pytest.mark.parametrize(("limit", "want"), [(-1, ["abc"]), (1, ["ab"]), (0, [])])
def test_independent_ops_merge_up_to_the_limit(limit, want):
    assert groups([f"{name} = elemwise_unary x" for name in "abc"], limit) == want


def test_two_horizontal_merges_never_wait_for_each_other():
    first = ["a = elemwise_unary x", "p = abs a", "b = elemwise_binary x p"]
    second = ["c = elemwise_binary x x", "q = abs c", "d = elemwise_unary q"]
    assert groups([*first, *second]) == ["ad"]


def test_introsort_sorts():
    rng = random.Random(0)
    for size in range(0, 300, 7):
        keys = [rng.randrange(10) for _ in range(size)]
        order = introsorted(range(size), keys.__getitem__)
        assert sorted(order) == list(range(size))
        assert [keys[number] for number in order] == sorted(keys)


@vendor.needs_compiler
@pytest.mark.parametrize("kind", ["PURE_ELEMWISE", "LAST_AXIS_PBR", "ANY_PBR", "SHALLOW_CV", "MIX_CV"])
def test_a_forced_kind_groups_as_in_the_compiler(kind):
    texts = [random_function(seed) for seed in range(100, 125)]
    arguments = ["-test-assign-fusion-kind", f"-fusion-kind={kind}", "-hfusion-fuse-ops"]
    assert live_misses(texts, arguments) == [None] * len(texts)
