import jax
import numpy as np
import pytest

import npujax
from tests.graph.programs import assert_transforms_hold, expect, module_text, program_for, refusal
from tests.support import assert_same_bits, ordinary

X = ordinary(np.random.default_rng(0), (6, 300), np.float32)
DYNAMIC = {"a": "tensor<?x?xf32>", "b": "tensor<?xf32>", "r": "tensor<?xf32>"}


def generic(maps, kinds, ins, outs, body, results="%r"):
    """`maps` is like "ij i i", and `kinds` like "pr"."""
    loops = ", ".join("ijk"[: len(kinds)])
    maps = ", ".join(f"affine_map<({loops}) -> ({m if '*' in m else ', '.join(m)})>" for m in maps.split(" "))
    kinds = ", ".join({"p": '"parallel"', "r": '"reduction"'}[kind] for kind in kinds)
    head = f"{results} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
    return f"{head} ins({ins}) outs({outs}) {{\n{body}\n}} -> ({outs.partition(':')[2]})"


def test_an_elementwise_generic_with_dynamic_shapes_and_old_spellings():
    body = """^bb0(%x: f32, %y: f32, %o: f32):
      %m = arith.maxf %x, %y : f32
      %p = arith.mulf %m, %c : f32
      %q = arith.addf %p, %k : f32
      linalg.yield %q : f32"""
    ops = f"""%k = arith.constant 0.1 : f32
    {generic("ij i ij", "pp", "%a, %b : $a, $b", "%a : $a", body, "%g")}
    %r = tensor.expand_shape %g [[0], [1, 2]] : $a into $r"""
    expected = np.maximum(X, X[:, :1]) * np.float32(3) + np.float32(0.1)
    text = module_text(ops, [X, X[:, 0], np.float32(3)], [X], DYNAMIC | {"r": "tensor<?x?x4xf32>"})
    for program in (npujax.parse(text), npujax.parse(npujax.parse(text).to_mlir())):
        assert_same_bits(program(X, X[:, 0], np.float32(3)), expected.reshape(6, 75, 4))


@pytest.mark.parametrize(("maps", "kinds"), [("ij i", "pr"), ("ji j", "rp")])
def test_a_plain_generic_sums_like_a_reduce(maps, kinds):
    body = """^bb0(%x: f32, %o: f32):
      %p = arith.mulf %x, %x : f32
      %q = arith.addf %o, %p : f32
      linalg.yield %q : f32"""
    named = "%r = linalg.reduce { arith.addf } ins(%a : $a) outs(%b : $b) dimensions = [1]"
    init = X[:, 0].copy()
    expected = np.asarray(program_for(named, [X, init], [init])(X * X, init))
    assert (expected != np.cumsum(np.c_[init, X * X], axis=1)[:, -1]).any()
    expect(generic(maps, kinds, "%a : $a", "%b : $b", body), [X, init], expected, types=DYNAMIC)


def test_a_generic_with_a_permuted_unfilled_result():
    body = "^bb0(%x: f32, %o: f32):\n%q = arith.maximumf %o, %x : f32\nlinalg.yield %q : f32"
    ops, x = (
        "%e = tensor.empty() : $r\n" + generic("ijk ki", "prp", "%a : $a", "%e : $r", body),
        X.reshape(6, 5, 60),
    )
    with pytest.warns(npujax.KernelWarning, match="unfilled-init"):
        expect(ops, [x - 9], (x - 9).max(1).T)


def test_a_matmul_as_a_generic_goes_step_by_step():
    body = """^bb0(%x: f32, %y: f32, %o: f32):
      %p = arith.mulf %x, %y : f32
      %q = arith.addf %o, %p : f32
      linalg.yield %q : f32"""
    a, b, c = X[:, :20], X[:4, 20:40].T, X[:4, :6]
    total = c
    for k in range(20):
        total = total + b[k, :, None] * a[:, k]
    program = expect(generic("ik kj ji", "ppr", "%a, %b : $a, $b", "%c : $c", body), [a, b, c], total)
    assert_transforms_hold(program, lambda a, b, c: c + (a @ b).T, a, b, c)


def test_index_expressions_and_look_ups_are_checked():
    body = """^bb0(%x: i32, %o: f32):
      %i = linalg.index 0 : index
      %j = arith.index_cast %x : i32 to index
      %v = tensor.extract %a[%i, %j] : $a
      linalg.yield %v : f32"""
    ops, index = generic("i*2+1 i", "p", "%b : $b", "%c : $c", body), np.int32([0, 299, 0, 7, 0, 8])
    program = expect(ops, [X, index, X[0, :3]], X[[0, 1, 2], index[1::2]], types={"b": "tensor<?xi32>"})
    assert_transforms_hold(program, lambda x, *_: x[np.arange(3), index[1::2]], X, index, X[0, :3])
    faults = [refusal(program, X, bad, X[0, :3]) for bad in (index + 1, index[:5])]
    assert [(fault.code, fault.line) for fault in faults] == [("out-of-bounds", 6), ("out-of-bounds", 2)]


def test_a_long_body_that_reuses_its_values():
    steps = "\n".join(f"%x{n + 1} = arith.addi %x{n}, %x{n} : i64" for n in range(60))
    body, x = f"^bb0(%x0: i64, %o: i64):\n{steps}\nlinalg.yield %x60 : i64", np.int64([1, 3])
    expect(generic("i i", "p", "%a : $a", "%a : $a", body), [x], x << 60)


def test_other_reduces_go_row_by_row():
    ops = """%r, %s = linalg.reduce ins(%a, %a : $a, $a) outs(%b, %b : $b, $b) dimensions = [0, 2]
      (%x: f32, %y: f32, %p: f32, %q: f32) {
        %h = arith.mulf %p, %c : f32
        %u = arith.addf %h, %x : f32
        %v = arith.subf %y, %q : f32
        linalg.yield %u, %v : f32, f32
      }
    %t = linalg.reduce { arith.subf } ins(%a : $a) outs(%b : $b) dimensions = [0, 2]"""
    x, factor = X.reshape(6, 60, 5), np.float32(0.9)
    p = q = t = init = X[0, :60]
    for column in x.transpose(0, 2, 1).reshape(30, 60):
        p, q, t = p * factor + column, column - q, t - column
    expect(ops, [x, init, factor], p, q, t)


def test_an_unfilled_region_reduce_starts_from_the_first_element():
    ops = """%e = tensor.empty() : $r
    %r = linalg.reduce { arith.subi } ins(%a : $a) outs(%e : $r) dimensions = [1]"""
    with pytest.warns(npujax.KernelWarning, match="unfilled-init"):
        expect(ops, [np.int32([[10, 1, 2], [0, 5, 5]])], np.int32([7, -10]))


def test_a_reduce_of_several_inputs():
    ops = """%r, %s = linalg.reduce ins(%a, %a : $a, $a) outs(%b, %b : $b, $b) dimensions = [1]
      (%x: i32, %y: i32, %p: i32, %q: i32) {
        %u = arith.addi %p, %x : i32
        %v = arith.maxui %y, %q : i32
        linalg.yield %u, %v : i32, i32
      }"""
    expect(ops, [np.int32([[1, -2, 3]]), np.int32([4])], np.int32([6]), np.int32([-2]))


LOOP = """%zero = arith.constant 0 : index
%one = arith.constant 1 : index
%two = arith.constant 2 : index
%rows = tensor.dim %a, %zero : $a
%r = scf.for %i = %one to HIGH step %two iter_args(%total = %b) -> ($b) {
  %columns = tensor.dim %a, %one : $a
  %row = tensor.extract_slice %a[%i, 0] [1, %columns] [1, 1] : $a to $b
  %next = scf.for %j = %zero to %two step %one iter_args(%inner = %total) -> ($b) {
    %product = linalg.mul ins(%inner, %row : $b, $b) outs(%b : $b) -> $b
    scf.yield %product : $b
  }
  scf.yield %next : $b
}"""


def looped(x, total, high=6):
    for row in range(1, high, 2):
        total = total * x[row] * x[row]
    return total


def test_nested_loops_over_a_dynamic_tensor():
    x, init = X[:, :4], X[0, 4:8]
    program = expect(LOOP.replace("HIGH", "%rows"), [x, init], looped(x, init), types=DYNAMIC)
    assert_transforms_hold(program, looped, x, init)
    assert refusal(program, x, init[:3]).code == "shape"


def test_a_trip_count_from_an_argument():
    x, init = X[:, :4], X[0, 4:8]
    ops = "%high = arith.index_cast %c : i32 to index\n" + LOOP.replace("HIGH", "%high")
    program = expect(ops, [x, init, np.int32(4)], looped(x, init, 4), types=DYNAMIC)
    batch = jax.vmap(lambda high: program(x, init, high))(np.int32([-3, 6]))
    assert_same_bits(batch, np.stack([init, looped(x, init)]))
    assert refusal(program, x, init, 8).code == "out-of-bounds"
    assert "trip count" in refusal(jax.grad(lambda x: program(x, init, 4).sum()), x).message


def test_calls_marks_and_an_unfilled_target_in_a_loop():
    text = """func.func @narrow(%x: tensor<1xf32>) -> tensor<1xi8> {
      %e = tensor.empty() : tensor<1xi8>
      %y = hfusion.cast ins(%x : tensor<1xf32>) outs(%e : tensor<1xi8>) -> tensor<1xi8>
      annotation.mark %y {overflow_mode = "saturate"} : tensor<1xi8>
      return %y : tensor<1xi8>
    }
    func.func @f(%a: tensor<3xf32>) -> tensor<3xi8> {
      %0 = arith.constant 0 : index
      %1 = arith.constant 1 : index
      %2 = arith.constant 2 : index
      %e = tensor.empty() : tensor<3xi8>
      %r = scf.for %i = %0 to %2 step %1 iter_args(%all = %e) -> (tensor<3xi8>) {
        %x = tensor.extract_slice %a[%i] [1] [1] : tensor<3xf32> to tensor<1xf32>
        %y = func.call @narrow(%x) : (tensor<1xf32>) -> tensor<1xi8>
        %z = tensor.insert_slice %y into %all[%i] [1] [1] : tensor<1xi8> into tensor<3xi8>
        scf.yield %z : tensor<3xi8>
      }
      return %r : tensor<3xi8>
    }"""
    with pytest.warns(npujax.KernelWarning, match="unfilled-init"):
        assert_same_bits(npujax.parse(text)(np.float32([300, -5, 9])), np.int8([127, -5, 0]))


SUM = "%v = arith.addf %o, %x : f32"
LOOK_UP = "%i = linalg.index 0 : index\n%j = linalg.index 1 : index\n%v = tensor.extract %a[%i, %j] : $a"


@pytest.mark.parametrize(
    ("maps", "kinds", "step", "expected", "label"),
    [("ij i", "pr", SUM, X[:, 0] + X[:, 1], "order-dependent"), ("ij ij", "pp", LOOK_UP, X[:, :2], "exact")],
)
def test_the_golden_of_a_generic_that_is_no_formula(maps, kinds, step, expected, label, tmp_path):
    ops = generic(
        maps, kinds, "%a : $a", "%b : $b", f"^bb0(%x: f32, %o: f32):\n{step}\nlinalg.yield %v : f32"
    )
    arguments = [X[:, :2], np.zeros_like(expected)]
    golden = npujax.save_golden(tmp_path, program_for(ops, arguments, [expected]), *arguments)
    assert_same_bits(golden.outputs[0], expected)
    assert golden.labels == (label,)
    assert "FAIL" in str(npujax.compare(expected + 1, golden))
