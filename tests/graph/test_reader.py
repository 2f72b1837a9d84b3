import re

import numpy as np
import pytest

import npujax
from npujax.graph.calls import inline_calls
from npujax.graph.mlir.printer import to_mlir
from npujax.graph.mlir.reader import read_module
from npujax.graph.shapes import infer_shapes
from tests import corpus, vendor
from tests.graph.equality import program_of
from tests.graph.programs import expect, module_text, one_module_for_each_op, refusal
from tests.support import assert_same_bits

PLAIN = """func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {
  %e = tensor.empty() : tensor<2xf32>
  %y = linalg.elemwise_unary {fun = #linalg.unary_fn<abs>} ins(%x : tensor<2xf32>)
      outs(%e : tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}
"""
DRESSED = """// a comment with %values, "quotes" and { braces
!vector = tensor<2 x f32>
#abs = #linalg.unary_fn<abs>
#place = loc("model.py":3:1)
module @outer attributes {other.thing = [1, {a = "}"}]} {
  func.func private @declared(tensor<2xf32>)
  func.func public @f(%x: !vector {hacc.input_idx = #hacc.input_idx<0>} loc(#place)) -> (!vector {a.b}) {
    %e.0 = "tensor.empty"() : () -> !vector loc(callsite("a)"("b.py":1:2) at #place))
    %0:1 = linalg.elemwise_unary {fun = #abs, unit} ins(%x : !vector) // between the parts
        outs(%e.0 : !vector) -> !vector loc(unknown)
    func.return %0#0 : !vector
  } loc(#place)
}
"""


def read(text, entry=None):
    return read_module(text, "test.mlir", entry)


def test_aliases_locations_and_comments_change_nothing():
    assert program_of(read(DRESSED)) == program_of(read(PLAIN))


def test_a_file_from_windows(tmp_path):
    path = tmp_path / "f.mlir"
    path.write_bytes(DRESSED.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same_bits(npujax.load(path)(np.float32([-1, 2])), np.float32([1, 2]))
    found = refusal(read, PLAIN.replace("%y :", "%z :").replace("\n", "\r\n"))
    assert (found.line, found.column, found.source) == (5, 10, "  return %z : tensor<2xf32>")


def test_constants():
    constants = {
        "dense<[[1.5, -2.0e-3], [0x7F800000, 1.0e-45]]>": np.float32([[1.5, -2e-3], [np.inf, 1e-45]]),
        'dense<"0x003C00C0">': np.float16([1, -2]),
        "dense<[255, -128, 0x7F]>": np.int8([-1, -128, 127]),
        'dense<"0x0501">': np.array([1, 0, 1, 0, 0, 0, 0, 0, 1], bool),
        "dense<-7>": np.full((2, 3), -7, np.int64),
    }
    ops = (
        f"%{name} = arith.constant {text} : ${name}" for name, text in zip("rstuv", constants, strict=True)
    )
    expect("\n".join(ops), [], *constants.values())


def test_calls_and_the_choice_of_an_entry():
    caller = """func.func @g(%x: tensor<2xf32>) -> tensor<2xf32> {
      %y = call @f(%x) : (tensor<2xf32>) -> tensor<2xf32>
      %z = arith.subf %x, %y : tensor<2xf32>
      %w = func.call @f(%z) : (tensor<2xf32>) -> tensor<2xf32>
      return %w : tensor<2xf32>
    }"""
    assert_same_bits(npujax.parse(caller + PLAIN)(np.float32([-1, 2])), np.float32([2, 0]))
    assert read(caller + PLAIN, "f").entry.name == "f"
    assert refusal(read, PLAIN + PLAIN.replace("@f", "@h")).help.endswith("f, h")
    assert "no body" in refusal(read, caller).message
    assert "recursive" in refusal(read, caller.replace("@f", "@g")).message


@pytest.mark.parametrize(
    ("op", "code", "cause"),
    [
        ("%r = linalg.exq ins(%a : $a) outs(%a : $a) -> $a", "unsupported", "linalg.exq"),
        ("%r = linalg.exp ins(%z : $a) outs(%a : $a) -> $a", "syntax", "%z is not defined"),
        ("%r = arith.addf %a, %a : tensor<2x4xf16>", "type", "used here as"),
        ("%r = arith.addi %a, %a : $a", "type", "takes integers"),
        ("%r = arith.addf %a, %a $a", "syntax", "expected ':'"),
        ("%r = arith.constant dense<[1.0, 2.0]> : $a", "shape", "2 elements"),
        ("%k = arith.constant 256 : i8", "type", "does not fit"),
        ("%k = arith.constant 1.0 : f128", "unsupported", "f128"),
        ("%r = tensor.extract_slice %a[0] [2, 4] [1, 1] : $a to $a", "shape", "1 offsets"),
        ("%r = tensor.extract_slice %a[0, 1] [2, 4] [1, 1] : $a to $a", "shape", "5 exceeds 4"),
        ("%r = tensor.extract_slice %a[0, 0] [2, 3] [1, 1] : $a to $a", "shape", "3 is not 4"),
        ("%r = tensor.concat dim(2) %a : ($a) -> $a", "shape", "no axis 2"),
        ("%r = tensor.concat dim(0) %a, %a : ($a, $a) -> $a", "shape", "4 is not 2"),
        ("%k = tensor.extract %a[%b] : $a", "syntax", "takes 3 inputs"),
        ("%r = hfusion.deinterleave %a channel<all> : $a -> $a", "syntax", "has two"),
        ("%r = linalg.matmul ins(%a, %a : $a, $a) outs(%a : $a) -> $a", "shape", "2 is not 4"),
        ("%r = hfusion.gather ins(%a, %a : $a, $a) outs(%a : $a) axis = 0 -> $a", "type", "needs integers"),
        ("%k = affine.apply affine_map<(d0) -> (d0 + d1)>(%b)", "syntax", "an affine map"),
        ("%k = affine.apply affine_map<(d0, d1) -> (d0)>(%b)", "syntax", "takes 2 inputs"),
        ("%r = linalg.reduce { math.exp } ins(%a : $a) outs(%a : $a) dimensions = []", "unsupported", "exp"),
        ("%k = memref.alloc() : memref<4xf32>", "unsupported", "memref.alloc is below the tensor level"),
    ],
)
def test_bad_input_gets_its_line_and_cause(op, code, cause):
    x = np.zeros((2, 4), np.float32)
    text = module_text(op if op.startswith("%r") else f"{op}\n%r = math.exp %a : $a", [x, 0], [x])
    found = refusal(npujax.parse, text)
    assert (found.code, found.line) == (code, 2)
    assert cause in found.message


def test_the_hivm_level_is_named():
    text = """func.func @f(%x: memref<8xf32, #hivm.address_space<ub>>) {
      %0 = arith.constant 0 : index
      hivm.hir.vexp ins(%x : memref<8xf32, #hivm.address_space<ub>>) outs(%x : memref<8xf32>)
      memref.dealloc %x : memref<8xf32>
      return
    }"""
    found = refusal(read, text)
    assert (found.code, found.line) == ("unsupported", 3)
    assert found.message.startswith("hivm.hir.vexp")
    assert "tensor level" in found.help


@corpus.needs_corpus
def test_the_whole_corpus_is_read():
    refused = []
    for path, case in (item for folder in corpus.FOLDERS for item in corpus.cases(folder).items()):
        for entry in case["entries"]:
            try:
                infer_shapes(inline_calls(read(path.read_text(encoding="utf-8"), entry))[0])
            except npujax.Error as problem:
                refused.append(problem.diagnostics[0].message)
    assert refused == ["the type f128"]


@corpus.needs_corpus
@vendor.needs_compiler
def test_the_generic_form_reads_like_the_custom_one():
    modules, separator = one_module_for_each_op(), "\n// -----\n"
    joined = separator.join(text for text, _ in modules)
    generic = vendor.opt(joined, "-split-input-file", "-mlir-print-op-generic", "-mlir-print-debuginfo")
    for (text, entry), printed in zip(modules, generic.split(separator), strict=True):
        assert program_of(read(printed, entry)) == program_of(read(text, entry)), text


def damaged(text, rng):
    tokens = re.findall(r"%?\w+|\s+|.", text)
    place = rng.choice([number for number, token in enumerate(tokens) if not token.isspace()])
    alike = [token for token in tokens if token[0] == tokens[place][0] or token.isdigit()]
    tokens[place] = rng.choice(
        ["", "", "-1", "0", "i1", "index", "?", rng.choice(tokens), *rng.choice(alike, 8)]
    )
    return "".join(tokens)


@corpus.needs_corpus
def test_damaged_modules_are_read_or_refused_with_a_line():
    rng, refused = np.random.default_rng(0), 0
    for text, entry in one_module_for_each_op() * 5:
        try:
            module = read(damaged(text, rng), entry)
            infer_shapes(inline_calls(module)[0])
            to_mlir(module)
        except npujax.Error as problem:
            assert problem.diagnostics[0].line or problem.diagnostics[0].code == "usage"
            refused += 1
    assert refused > 100
