"""Files as editors save them and as the compiler prints them give the same results."""

import numpy as np
import pytest

import npujax
from npujax.cli.sources import open_program
from tests import vendor
from tests.graph.programs import refusal

GRAPH = """#map = affine_map<(d0, d1) -> (d1, d0)>
#same = affine_map<(d0, d1) -> (d0, d1)>
func.func @f(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
    %e = tensor.empty() : tensor<2x2xf32>
    %y = linalg.generic {indexing_maps = [#map, #same], iterator_types = ["parallel", "parallel"]}
        ins(%x : tensor<2x2xf32>) outs(%e : tensor<2x2xf32>) {
    ^bb0(%a: f32, %b: f32):
        %n = arith.negf %a : f32
        linalg.yield %n : f32
    } -> tensor<2x2xf32>
    return %y : tensor<2x2xf32>
}
"""
STRAIGHT = GRAPH.replace("(d1, d0)", "(d0, d1)")
KERNEL = """import pypto_pro.language as pl

@pl.vector_function(mode="simt", max_threads=4)
def negate(x, y):
    i = pl.simt.thread_idx().x
    y[i] = -x[i]

@pl.jit
def f(x: pl.Tensor[[4], pl.DT_FP32], y: pl.Tensor[[4], pl.DT_FP32]):
    with pl.section_vector():
        negate[4](x, y)
"""
X = np.array([[1, 2], [3, 4]], np.float32)
CHINESE = "\u5f52\u4e00\u5316 {\uff08\u2028\x0c"  # with two marks that only `splitlines` takes for line ends


def saved_again(text, comment):
    commented = text.replace("\n", f"  {comment} {CHINESE}\n")
    everything = "\ufeff" + commented.replace("    ", "\t").replace("\n", "\r\n").rstrip()
    return everything, text.replace("\n", "\r")


def saved(tmp_path, text, suffix):
    (folder := tmp_path / "\u6211\u7684 kernels").mkdir(exist_ok=True)
    (path := folder / f"\u7b97\u5b50 (1){suffix}").write_bytes(text.encode())
    return path


@pytest.mark.parametrize("text", saved_again(GRAPH, "//"), ids=["windows", "cr"])
def test_a_graph(tmp_path, text):
    np.testing.assert_array_equal(npujax.load(saved(tmp_path, text, ".mlir"))(X), -X.T)
    assert refusal(npujax.load, saved(tmp_path, text.replace("negf", "neg"), ".mlir")).line == 8


@pytest.mark.parametrize("text", saved_again(KERNEL, "#"), ids=["windows", "cr"])
def test_a_kernel(tmp_path, text):
    function = open_program(f"{saved(tmp_path, text, '.py')}:f", None, {})
    np.testing.assert_array_equal(function(X.ravel(), np.zeros(4, np.float32))["y"], -X.ravel())
    wrong = open_program(f"{saved(tmp_path, text.replace('-x[i]', '-zz[i]'), '.py')}:f", None, {})
    assert refusal(wrong.plan).line == 6


@vendor.needs_compiler
@pytest.mark.parametrize("flags", [(), ("-mlir-print-op-generic",), ("-mlir-print-local-scope",)])
def test_a_dump_with_locations(flags):
    dump = vendor.opt(GRAPH, "-mlir-print-debuginfo", *flags)
    assert "loc(" in dump
    banner = "// -----// IR Dump After CSE (cse) //----- //\n"
    np.testing.assert_array_equal(npujax.parse(banner + dump)(X), -X.T)
    np.testing.assert_array_equal(npujax.parse(banner + STRAIGHT + banner + dump, "2:f")(X), -X.T)


def test_a_location_of_many_inlined_calls():
    place = 'callsite("f"("a.py":1:2) at ' * 20 + "unknown" + ")" * 20
    program = npujax.parse(GRAPH.replace("%a : f32", f"%a : f32 loc({place})"))
    assert program.to_mlir() == npujax.parse(GRAPH).to_mlir()


PIECES = "// -----\n".join(
    ["// RUN: a header\n", GRAPH, STRAIGHT, STRAIGHT.replace("@f", "@g"), "func.func @broken( {\n"]
)


@pytest.mark.parametrize(("entry", "expected"), [("1", -X.T), ("2:f", -X), ("g", -X), ("3:@g", -X)])
def test_each_piece_has_its_own_aliases(entry, expected):
    np.testing.assert_array_equal(npujax.parse(PIECES, entry)(X), expected)


@pytest.mark.parametrize("entry", [None, "f", "5", "1:g", "h"])
def test_pieces_say_how_to_choose(entry):
    found = refusal(npujax.parse, PIECES.replace("\n", "\r\n"), entry)
    assert found.code == "usage" and "4 pieces" in found.message
    assert "NUMBER:NAME" in found.help and "2 (line 15): f" in found.help


def test_a_piece_keeps_its_line_numbers():
    assert refusal(npujax.parse, PIECES, "broken").line == len(PIECES.splitlines())


def test_a_ruled_comment_divides_nothing():
    ruled = "// -----\n" + GRAPH.replace("    return", "    // -----\n// ----------\n    return")
    np.testing.assert_array_equal(npujax.parse(ruled)(X), -X.T)


def test_an_alias_cannot_change_its_meaning():
    found = refusal(npujax.parse, GRAPH + STRAIGHT.replace("@f", "@g"), "f")
    assert (found.line, found.message) == (13, "the alias #map is defined twice")


def test_several_entries_say_how_to_choose():
    assert "--entry NAME or entry=: f, g" in refusal(npujax.parse, GRAPH + GRAPH.replace("@f", "@g")).help


def test_a_suffix_in_capitals(command, tmp_path):
    assert command("plan", f"{saved(tmp_path, KERNEL, '.PY')}:f")[0] == 0


def test_an_attribute_without_a_name_is_listed_as_not_taken(tmp_path):
    inputs = '{"type": "tensor", "dtype": "fp16", "shape": [2, 2]}, {"type": "attr", "range_values": 1}'
    report = npujax.sweep(npujax.parse(GRAPH), saved(tmp_path, f'{{"inputs": [{inputs}]}}', ".json"))
    assert "not taken from the table: inputs[1]" in str(report)
