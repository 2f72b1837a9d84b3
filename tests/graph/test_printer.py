import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npujax
from npujax.graph.builder import Builder
from npujax.graph.ir import Graph, Module, Type, Value
from npujax.graph.mlir.printer import to_mlir
from npujax.graph.mlir.reader import read_module
from npujax.ops.dtypes import DTYPES, F32
from tests import corpus, vendor
from tests.graph.equality import program_of, reads_back
from tests.graph.programs import one_module_for_each_op
from tests.support import any_bits


def module_of(args, nodes, results, name="f", **fields):
    graph = Graph(name, tuple(args), tuple(nodes), tuple(results), **fields)
    return Module(graph, {name: graph})


@corpus.needs_corpus
@vendor.needs_compiler
def test_every_op_of_the_corpus_is_accepted_and_reads_back():
    """bench/conformance/printing.py does this for all modules."""
    modules = [read_module(text, "test.mlir", entry) for text, entry in one_module_for_each_op()]
    assert [module.entry.name for module in modules if not reads_back(module)] == []
    vendor.opt("\n// -----\n".join(map(to_mlir, modules)), "-split-input-file")


def test_the_text_is_what_a_person_would_write():
    text = """module attributes {hacc.target = #hacc.target<"Ascend910B1">} {
  func.func @f(%x: tensor<?x8xf32>, %n: index) -> tensor<?xf32> attributes {hacc.entry} {
    %zero = arith.constant 0.1 : f32
    %part = tensor.extract_slice %x[0, 2] [%n, 3] [1, 2] : tensor<?x8xf32> to tensor<?x3xf32>
    %e = tensor.empty(%n) : tensor<?xf32>
    %0 = linalg.fill ins(%zero : f32) outs(%e : tensor<?xf32>) -> tensor<?xf32>
    %1 = linalg.reduce { arith.addf } ins(%part : tensor<?x3xf32>) outs(%0 : tensor<?xf32>) dimensions = [1]
    return %1 : tensor<?xf32>
  }
}
"""
    assert to_mlir(read_module(text, "test.mlir")) == text


@vendor.needs_compiler
def test_names_may_repeat_or_be_odd():
    names = ["%x", "%x", "%x_1", "%0", "%0", "%0.1#2", "%", "%größe", "%a b", "%v0"]
    args, build = [Value(name, Type(F32, (2,))) for name in names], Builder(stem="%7")
    results = [build.add("arith.subf", [a, b], [a.type])[0] for a, b in zip(args, args[::-1], strict=True)]
    module = module_of(args, build.nodes, results, "1st kernel", place="DEVICE", kind="PURE_ELEMWISE")
    assert reads_back(module)
    assert program_of(read_module(vendor.opt(to_mlir(module)), "vendor.mlir")) == program_of(module)


@vendor.needs_compiler
@pytest.mark.parametrize("shape", [(), (0, 2), (8, 32), (300,)])
def test_constants_keep_every_bit_through_the_compiler(shape):
    rng, build = np.random.default_rng(0), Builder()
    for dtype in DTYPES:
        elements = rng.random(shape) < 0.5 if dtype.kind == "bool" else any_bits(rng, shape, dtype.numpy)
        declared = Type(dtype.signed if dtype.kind == "uint" else dtype, shape, is_tensor=bool(shape))
        build.add("arith.constant", [], [declared], value=elements.tobytes())
    module = module_of([], build.nodes, [node.result for node in build.nodes])
    assert reads_back(module)
    assert program_of(read_module(vendor.opt(to_mlir(module)), "vendor.mlir")) == program_of(module)


def convolved(x, stride=1, dilation=1):
    image = x[None, None]
    return lax.conv_general_dilated(image, image[..., :2, :2], (1, stride), "VALID", None, (dilation, 1))


AT_THE_LIMITS = {
    "conv": ("f32", convolved),
    "strided conv": ("f32", lambda x: convolved(x, stride=2)),
    "dilated conv": ("f32", lambda x: convolved(x, dilation=2)),
    "cast to": ("f32", lambda x: x.astype("uint8")),
    "cast from": ("uint8", lambda x: x.astype("float32")),
    "bitcast": ("f32", lambda x: x.view("uint32")),
    "add": ("uint8", lambda x: x + x),
    "compare": ("uint8", lambda x: x > x[:1]),
    "reduce": ("uint8", lambda x: x.max(1)),
    "scan": ("uint8", lambda x: lax.cumsum(x, 1)),
    "constant": ("uint8", lambda x: jnp.pad(x, 1)),
    "dense constant": ("uint8", lambda x: jnp.concatenate([x[0], np.uint8([1, 2])])),
    "moves": ("uint8", lambda x: jnp.tile(jnp.concatenate([x, x[::-1]]).T[1:], (2, 1))),
    "choices": ("uint8", lambda x: jnp.where(np.eye(4, 8) > 0, jnp.sort(x), x)[np.array([2, 0])]),
}


@vendor.needs_compiler
@pytest.mark.parametrize("name", AT_THE_LIMITS)
def test_printing_warns_exactly_where_the_compiler_rejects_the_text(name):
    dtype, function = AT_THE_LIMITS[name]
    program = npujax.trace(function, npujax.spec(4, 8, dtype=dtype))
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = program.to_mlir()
    warned = any("compiler-rejects" in str(found.message) for found in caught)
    assert warned == bool(vendor.run("opt", text).returncode)
