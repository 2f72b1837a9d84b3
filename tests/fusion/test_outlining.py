import pytest

from npujax.diagnostics import Error
from npujax.fusion.kernels import as_the_pipeline_outlines, fuse_ops, into_kernels
from npujax.fusion.options import FusionOptions
from npujax.graph.calls import inline_calls
from tests import corpus, vendor
from tests.fusion.replay import corpus_misses, live_misses, random_function, read_all
from tests.fusion.test_kinds import chain

OUTSIDE = {"tensor.empty", "tensor.dim", "arith.constant", "tensor.collapse_shape", "tensor.extract_slice"}
OPTIONS = [
    FusionOptions(),
    FusionOptions(multi_kernel=True, max_horizontal_fusion_size=1),
    FusionOptions(fusion_kind="ANY_PBR", output_mode="single"),
    FusionOptions(fusion_kind="ANY_PB", output_mode="single-aggr", move_out_to_param=True),
    FusionOptions(fusion_kind="SHALLOW_VV"),
    FusionOptions(fusion_kind="SHALLOW_CV"),
]


def meaning(module, numbers):
    """A number for each result, equal only for equal expressions that come from the same lines."""

    def visit(function, args):
        terms = dict(zip(function.args, args, strict=True))
        for node in function.nodes:
            operands = tuple(terms[value] for value in node.operands)
            if node.op == "func.call":
                results = visit(module.functions[node.attrs["callee"]], operands)
            else:
                key = (node.op, str(node.attrs), operands, node.at.line, node.result.name)
                results = [numbers.setdefault(key, len(numbers))]
            terms.update(zip(node.results, results, strict=True))
        return [terms[value] for value in function.results]

    return visit(module.entry, [arg.name for arg in module.entry.args])


@pytest.mark.parametrize("seed", range(40))
def test_every_computation_lands_in_a_kernel_and_no_result_changes(seed):
    place = ("HOST", "DEVICE")[seed % 4 == 0]
    module, numbers = read_all(random_function(seed).replace("HOST", place), ["f"]), {}
    for options in OPTIONS:
        split = into_kernels(module, options)
        assert meaning(split, numbers) == meaning(module, numbers)
        graph, kernels = inline_calls(split)
        inside = {node for kernel in kernels for node in kernel.nodes}
        assert {node.op for node in graph.nodes if node not in inside} <= OUTSIDE
        assert all(kernel.kind not in (None, "SHALLOW_CV", "SHALLOW_VV") for kernel in kernels)
        again = into_kernels(split, options)
        assert (list(again.functions), kinds(again)) == (list(split.functions), kinds(split))


def kinds(module):
    return [kernel.kind for kernel in inline_calls(module)[1]]


def placed(names, place, kind=""):
    kind = kind and f", hfusion.fusion_kind = #hfusion.fusion_kind<{kind}>"
    attributes = f" attributes {{hacc.function_kind = #hacc.function_kind<{place}>{kind}}} {{\n"
    return read_all(chain(names).replace(" {\n", attributes, 1), ["f"])


def test_a_device_function_stays_one_kernel_of_its_declared_kind():
    assert kinds(into_kernels(placed("exp exp", "DEVICE", "ANY_PBR"))) == ["ANY_PBR"]
    assert kinds(into_kernels(placed("exp named exp", "DEVICE"))) == ["UNKNOWN"]
    assert kinds(as_the_pipeline_outlines(placed("exp exp", "DEVICE", "ANY_PBR"))) == ["PURE_ELEMWISE"]


def test_a_shallow_kernel_falls_into_its_cube_and_vector_parts():
    module = into_kernels(placed("exp matmul exp exp", "DEVICE"))
    assert kinds(module) == ["PURE_ELEMWISE", "SINGLE_CUBE", "LAST_AXIS_PBR"]


def test_where_the_compiler_stops_the_pass_refuses_and_the_pipeline_warns():
    module = placed("exp exp named exp", "HOST", "UNKNOWN")
    with pytest.raises(Error, match="no fusion kind makes one kernel of @f"):
        fuse_ops(module)
    split = as_the_pipeline_outlines(module)
    assert [warning.code for warning in split.warnings] == ["not-fusible"]
    assert kinds(into_kernels(split)) == ["LAST_AXIS_PBR", "ANY_PB", "PURE_ELEMWISE"]
    assert not as_the_pipeline_outlines(module, FusionOptions(multi_kernel=True)).warnings


def test_a_cast_takes_its_overflow_mark_into_its_kernel():
    text = """
    func.func @f(%x: tensor<8xf32>, %y: tensor<8xi8>) -> tensor<8xi8>
        attributes {hacc.function_kind = #hacc.function_kind<HOST>} {
      %0 = linalg.elemwise_unary ins(%x : tensor<8xf32>) outs(%x : tensor<8xf32>) -> tensor<8xf32>
      %1 = hfusion.cast ins(%0 : tensor<8xf32>) outs(%y : tensor<8xi8>) -> tensor<8xi8>
      annotation.mark %1 {overflow_mode = "saturate"} : tensor<8xi8>
      return %1 : tensor<8xi8>
    }"""
    for split in (fuse_ops, into_kernels, as_the_pipeline_outlines):
        (kernel,) = inline_calls(split(read_all(text, ["f"]), FusionOptions("PURE_ELEMWISE")))[1]
        assert kernel.nodes[-1].attrs["enable_overflow"] is False


@vendor.needs_compiler
@pytest.mark.parametrize(
    "arguments",
    [
        ["-hfusion-fuse-ops=multi-kernel=true move-out-to-param=false", "-hfusion-outline-single-op"],
        ["-test-assign-fusion-kind", "-fusion-kind=ANY_PB", "-hfusion-fuse-ops=output-mode=single"],
        ["-test-assign-fusion-kind", "-fusion-kind=ANY_PB", "-hfusion-fuse-ops=output-mode=single-aggr"],
    ],
)
def test_arguments_ops_and_results_come_in_the_compilers_order(arguments):
    texts = [random_function(seed) for seed in range(25)]
    assert live_misses(texts, arguments) == [None] * len(texts)


@corpus.needs_corpus
@vendor.needs_compiler
def test_recorded_runs_are_reproduced():
    for path, case in list(corpus.cases("fusion").items())[::3]:
        assert [(run["args"], miss) for run, miss in corpus_misses(path, case) if miss] == [], path.name
