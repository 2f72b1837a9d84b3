import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from tests.graph.programs import (
    assert_gradients_hold,
    assert_transforms_hold,
    expect,
    module_text,
    program_for,
    refusal,
)
from tests.support import BF16, any_bits

X = np.random.default_rng(0).standard_normal((5, 8), dtype=np.float32)

MOVES = """
%o = arith.index_cast %b : i32 to index
%k = arith.constant 0.5 : $e
%p = tensor.extract_slice %a[1, %o] [2, 3] [2, 1] : $a to tensor<2x3x$e>
%q = tensor.extract_slice %a[%o, 1] [2, 3] [1, 1] : $a to tensor<2x3x$e>
%i = hfusion.interleave %p, %q : tensor<2x3x$e>, tensor<2x3x$e> -> tensor<2x6x$e>
%w = tensor.pad %i low[1, 0] high[0, 2] {
^bb0(%y: index, %x: index):
  tensor.yield %k : $e
} : tensor<2x6x$e> to tensor<3x8x$e>
%j = tensor.concat dim(0) %w, %a : (tensor<3x8x$e>, $a) -> tensor<8x8x$e>
%n = tensor.insert_slice %p into %j[%o, 2] [2, 3] [1, 1] : tensor<2x3x$e> into tensor<8x8x$e>
%m = tensor.insert_slice %q into %n[0, %o] [2, 3] [7, 2] : tensor<2x3x$e> into tensor<8x8x$e>
%v = tensor.extract %a[%o, %o] : $a
%u = tensor.insert %v into %m[%o, %o] : tensor<8x8x$e>
%f = hfusion.flip %u : tensor<8x8x$e> flip_axis = 1 -> tensor<8x8x$e>
%r = hfusion.deinterleave %f channel<0> : tensor<8x8x$e> -> $r
"""


@functools.partial(jax.jit, static_argnums=1)
def moves(a, b):
    p, q = a[1:4:2, b : b + 3], a[b : b + 2, 1:4]
    padded = jnp.pad(jnp.stack([p, q], -1).reshape(2, 6), ((1, 0), (0, 2)), constant_values=0.5)
    whole = jnp.concatenate([padded, a]).at[b : b + 2, 2:5].set(p).at[::7, b : b + 5 : 2].set(q)
    return whole.at[b, b].set(a[b, b])[:, ::-1][:, ::2]


@pytest.mark.exhaustive
def test_moves_under_transforms():
    program = expect(MOVES, [X, np.int32(3)], np.asarray(moves(X, 3)), types={"e": "f32"})
    assert_transforms_hold(program, lambda x, _: moves(x, 3), X, np.int32(3))
    by_offset = jax.jit(jax.vmap(lambda b: program(X, b)))(np.array([1, 3], np.int32))
    np.testing.assert_array_equal(by_offset, [moves(X, 1), moves(X, 3)])


@pytest.mark.filterwarnings("error")
def test_float64_moves_have_gradients_for_a_32_bit_caller():
    program = program_for(
        MOVES, [X, np.int32(3)], [np.zeros((8, 4), np.float32)], {"e": "f32"}, mode="float64"
    )
    assert_gradients_hold(program, lambda x, _: moves(x, 3), X, np.int32(3))


def test_moves_keep_every_bit():
    x = any_bits(np.random.default_rng(1), (5, 8), BF16).view(np.uint16)
    x[1:4, 1:6] = [0x7F81, 0xFFC5, 0x0001, 0x8000, 0x807F]  # NaNs with payloads, and subnormals
    taken = np.asarray(moves(np.arange(1, 41, dtype=np.float32).reshape(5, 8), 1)).astype(int)
    expected = np.concatenate([[0x3F00], x.ravel()])[taken]
    program = program_for(MOVES, [x.view(BF16), np.int32(1)], [np.zeros((8, 4), BF16)], types={"e": "bf16"})
    np.testing.assert_array_equal(np.asarray(program(x.view(BF16), 1)).view(np.uint16), expected)


@pytest.mark.parametrize(
    ("ops", "shape", "good", "bad"),
    [
        ("%r = tensor.extract_slice %a[0, %b] [5, 3] [1, 1] : $a to $r", (5, 3), 5, (6, -1, 2**32)),
        ("%r = tensor.extract_slice %a[4, 6] [1, 3] [1, %b] : $a to $r", (3,), -3, (1, -4)),
        ("%r = tensor.insert_slice %a into %a[%b, 0] [5, 8] [1, 1] : $a into $a", (5, 8), 0, (1, -1)),
        ("%v = tensor.extract %a[%b, %b] : $a\n%r = tensor.splat %v : $r", (2,), 4, (5, -1)),
    ],
)
def test_an_index_out_of_range_is_a_fault(ops, shape, good, bad):
    program = program_for(ops, [X, 0], [np.zeros(shape, np.float32)])
    assert np.isin(program(X, good), X).all()
    for index in bad:
        found = refusal(program, X, index)
        assert (found.code, found.line) == ("out-of-bounds", 2)


def test_a_slice_must_fit_a_dynamic_tensor():
    ops = "%r = tensor.extract_slice %a[1, 2] [1, 3] [1, 2] : $a to $r"
    program = expect(ops, [X], X[1, 2:7:2], types={"a": "tensor<?x?xf32>"})
    assert refusal(program, X[:, :6]).message.endswith("axis 1 of %a, but 7 exceeds 6")


def test_sizes_from_affine_maps():
    ops = """%z = arith.constant 0 : index
    %n = tensor.dim %a, %z : $a
    %h = affine.apply affine_map<()[s0] -> (s0 ceildiv 2 - (-s0) mod 3 + 1)>()[%n]
    %m = affine.min affine_map<(d0)[s0] -> (d0, s0 * 2, 4)>(%h)[%n]
    %o = affine.max affine_map<(d0) -> (d0 floordiv 4, 0)>(%n)
    %p = tensor.extract_slice %a[%o, 0] [%m, 8] [1, 1] : $a to tensor<?x8xf32>
    %r = tensor.cast %p : tensor<?x8xf32> to $r"""
    program = expect(ops, [X], X[1:4], types={"a": "tensor<?x8xf32>"})
    assert refusal(program, X[:1]).code == "shape"


def test_a_border_may_depend_on_its_place():
    ops = """%r = tensor.pad %a low[%b] high[1] {
    ^bb0(%i: index):
      %j = arith.addi %i, %b : index
      %v = arith.index_cast %j : index to i32
      tensor.yield %v : i32
    } : $a to $r"""
    expect(ops, [np.int32([-7, -8]), 2], np.int32([2, 3, -7, -8, 6]), types={"r": "tensor<?xi32>"})


def test_both_channels_and_listed_elements():
    ops = """%all = tensor.from_elements %a, %b, %b, %a : tensor<4xi8>
    %r, %s = hfusion.deinterleave %all channel<all> : tensor<4xi8> -> $r, $s"""
    expect(ops, [np.int8(1), np.int8(2)], np.int8([1, 2]), np.int8([2, 1]), vendor_reads=False)


def test_an_unfilled_target_is_zero():
    ops = "%e = tensor.empty() : $r\n%r = tensor.insert_slice %a into %e[1] [2] [2] : $a into $r"
    with pytest.warns(npujax.KernelWarning, match=r":3:1: warning\[unfilled-init\]"):
        expect(ops, [np.float32([4, 5])], np.float32([0, 4, 0, 5]))


@pytest.mark.parametrize(
    "ops",
    [
        "%e = tensor.empty() : $a\n%r = tensor.extract_slice %e[0] [2] [1] : $a to $r",
        "%e = tensor.empty() : $a\n%r = linalg.add ins(%a, %e : $a, $a) outs(%e : $a) -> $r",
    ],
)
def test_unfilled_data_is_reported(ops):
    x = np.ones(2, np.float32)
    found = npujax.check(npujax.parse(module_text(ops, [x], [x])), x)
    assert [(one.code, one.severity, one.line) for one in found] == [("uninitialized", "warning", 3)]
