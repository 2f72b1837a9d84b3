import pytest

from npujax.diagnostics import Error
from npujax.fusion.kinds import infer_kind
from npujax.fusion.options import FusionOptions
from tests import corpus, vendor
from tests.fusion.replay import live_misses, random_function, read_all

MATRIX, ROW = "tensor<8x8xf32>", "tensor<8xf32>"
STEPS = {
    "exp": f"linalg.elemwise_unary ins(%x : {MATRIX}) outs(%m : {MATRIX}) -> {MATRIX}",
    "named": f"linalg.exp ins(%x : {MATRIX}) outs(%m : {MATRIX}) -> {MATRIX}",
    "matmul": f"linalg.matmul ins(%x, %m : {MATRIX}, {MATRIX}) outs(%m : {MATRIX}) -> {MATRIX}",
    "rows": f"linalg.reduce {{ arith.addf }} ins(%x : {MATRIX}) outs(%r : {ROW}) dimensions = [1]",
    "columns": f"linalg.reduce {{ arith.addf }} ins(%x : {MATRIX}) outs(%r : {ROW}) dimensions = [0]",
    "spread": f"linalg.broadcast ins(%r : {ROW}) outs(%x : {MATRIX}) dimensions = [1]",
    "back": f"linalg.broadcast ins(%x : {ROW}) outs(%m : {MATRIX}) dimensions = [1]",
}
CHAINS = {
    "named": "ANY_PB",
    "exp exp": "PURE_ELEMWISE",
    "exp spread": "ANY_PB",
    "exp rows back exp": "LAST_AXIS_PBR",
    "spread rows": "ANY_PBR",
    "columns": "ANY_PBR",
    "matmul": "SINGLE_CUBE",
    "matmul exp": "SHALLOW_CV",
    "rows back columns": "SHALLOW_VV",
    "exp named exp": "UNKNOWN",
}


def chain(names):
    lines = [f"%{n + 1} = {STEPS[name].replace('%x', f'%{n}')}" for n, name in enumerate(names.split())]
    result = ROW if "reduce" in lines[-1] else MATRIX
    head = f"func.func @f(%0: {MATRIX}, %m: {MATRIX}, %r: {ROW}) -> {result} {{"
    return "\n".join([head, *lines, f"return %{len(lines)} : {result}", "}"])


@pytest.mark.parametrize(("names", "kind"), CHAINS.items())
def test_the_narrowest_kind_that_holds_a_chain_is_chosen(names, kind):
    assert infer_kind(read_all(chain(names), ["f"]).entry) == kind


@vendor.needs_compiler
def test_kinds_equal_the_compilers():
    texts = [*map(chain, CHAINS), *map(random_function, range(60))]
    assert live_misses(texts, ["-hfusion-infer-func-fusion-kind"]) == [None] * len(texts)


@corpus.needs_corpus
def test_kinds_equal_the_recorded_ones():
    for path, case in corpus.cases("fusion").items():
        functions = read_all(path.read_text(encoding="utf-8"), case["entries"]).functions
        want = {name: function["inferred_kind"] for name, function in case["functions"].items()}
        assert {name: infer_kind(function) for name, function in functions.items()} == want, path.name


@pytest.mark.parametrize(
    "given",
    [{"fusion_kind": "PBR"}, {"output_mode": "all"}, {"max_horizontal_fusion_size": -2}, {"multi_kernel": 1}],
)
def test_a_wrong_option_is_refused_by_name(given):
    with pytest.raises(Error, match=f"{next(iter(given))} must be"):
        FusionOptions(**given)
