"""LLVM turns tests of a float's bits into comparisons of floats, to which a subnormal is zero on a CPU.

It does so only where the float itself is used too, so each test here chooses between floats.
"""

import jax
import numpy as np
import pytest

import npujax
from tests.numerics.kernels import kernel, tensor
from tests.simt.build import run
from tests.support import BF16, assert_same_bits, special_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = {"f64": np.dtype(np.float64), "f32": np.dtype(np.float32), "bf16": BF16, "f16": np.dtype(np.float16)}


def edges(dtype):
    return np.resize(np.array(special_values(dtype), dtype), 67)


def chosen(element, *lines):
    """`%a` where the lines set `%flag`, and 7 elsewhere."""
    floats = tensor([67], element)
    flags = tensor([67], "i1")
    select = f"%result = arith.select %flag, %a, %seven : {flags}, {floats}"
    text = kernel([floats], floats, *lines, f"%seven = arith.constant dense<7.0> : {floats}", select)
    program = npujax.parse(text)
    x = edges(TYPES[element])
    with jax.enable_x64(element == "f64"):
        assert_same_bits(jax.jit(program)(x), program(x))
    return program(x)


@pytest.mark.parametrize("element", ["f32", "bf16", "f16"])
def test_a_subnormal_is_true(element):
    x = edges(TYPES[element])
    flags = tensor([67], "i1")
    cast = f"%flag = hfusion.cast ins(%a : {tensor([67], element)}) outs(%none : {flags}) -> {flags}"
    found = chosen(element, f"%none = tensor.empty() : {flags}", cast)
    assert_same_bits(found, np.where(x != 0, x, x.dtype.type(7)))


@pytest.mark.parametrize("test", ["masked", "either_zero"])
@pytest.mark.parametrize("element", TYPES)
def test_a_graph_tests_the_bits_of_a_subnormal(element, test):
    x = edges(TYPES[element])
    width = 8 * x.itemsize
    words = tensor([67], f"i{width}")
    sign = 1 << width - 1
    lines = [
        f"%bits = arith.bitcast %a : {tensor([67], element)} to {words}",
        f"%zero = arith.constant dense<0> : {words}",
    ]
    if test == "masked":
        lines += [
            f"%mask = arith.constant dense<{sign - 1}> : {words}",
            f"%size = arith.andi %bits, %mask : {words}",
            f"%flag = arith.cmpi ne, %size, %zero : {words}",
        ]
    else:
        lines += [
            f"%sign = arith.constant dense<{-sign}> : {words}",
            f"%plus = arith.cmpi ne, %bits, %zero : {words}",
            f"%minus = arith.cmpi ne, %bits, %sign : {words}",
            f"%flag = arith.andi %plus, %minus : {tensor([67], 'i1')}",
        ]
    is_set = x.view(f"u{x.itemsize}") << 1 != 0
    assert_same_bits(chosen(element, *lines), np.where(is_set, x, x.dtype.type(7)))


on_both_routes = pytest.mark.parametrize("blocks", [1, 64], ids=["grid", "plan"])


def from_threads(value, blocks):
    x = np.resize(edges(np.float32), 1024 * blocks)
    return x, run(f"v = x[i]\nout[i] = {value}", 1024, blocks, x=x, out=np.zeros_like(x))["out"]


@on_both_routes
def test_a_thread_tests_the_bits_of_a_subnormal(blocks):
    x, found = from_threads("v if simt.bitcast(v, pl.DT_UINT32) & 0x7FFFFFFF != 0 else 7.0", blocks)
    assert_same_bits(found, np.where(x != 0, x, 7))


@on_both_routes
def test_a_subnormal_has_a_neighbour_towards_zero(blocks):
    x, found = from_threads("simt.nextafter(v, 0.0) if i % 5 else v", blocks)
    assert_same_bits(found, np.where((np.arange(x.size) % 5 > 0) & (x != 0), np.nextafter(x, 0), x))
