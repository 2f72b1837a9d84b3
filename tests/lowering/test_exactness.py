"""Places where XLA would change a result, and derivatives that the exact forms would spoil."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from tests.numerics.kernels import kernel, one_op_kernel, reduce_kernel, tensor
from tests.support import BF16, FLOATS, any_bits, assert_same_bits, ordinary, special_values

pytestmark = pytest.mark.filterwarnings("ignore::npujax.KernelWarning")

T = "tensor<131xf32>"
INTEGERS = "tensor<131xi32>"
SIZE = [
    "%c0 = arith.constant 0 : index",
    f"%size = tensor.dim %a, %c0 : {T}",
    "%whole = arith.index_cast %size : index to i32",
    "%one = arith.sitofp %whole : i32 to f32",
    f"%n = linalg.fill ins(%one : f32) outs(%empty : {T}) -> {T}",
]
NOTHING = f"%zero = arith.subi %b, %b : {INTEGERS}"


@pytest.mark.parametrize(
    ("lines", "n"),
    [
        (SIZE, 131),
        ([NOTHING, f"%n = arith.sitofp %zero : {INTEGERS} to {T}"], 0),
        ([NOTHING, f"%n = arith.bitcast %zero : {INTEGERS} to {T}"], 0),
        (
            [
                f"%true = arith.cmpi eq, %b, %b : {INTEGERS}",
                f"%n = arith.uitofp %true : tensor<131xi1> to {T}",
            ],
            1,
        ),
    ],
)
def test_floats_from_integers_that_xla_can_fold_are_not_regrouped(lines, n):
    sums = f"%sum = arith.addf %a, %n : {T}", f"%result = arith.subf %sum, %n : {T}"
    x = np.append(ordinary(np.random.default_rng(0), 130, np.float32), np.float32(-0.0))
    program = npujax.parse(kernel([T, INTEGERS], T, *lines, *sums))
    assert_same_bits(program(x, np.arange(131, dtype=np.int32)), x + np.float32(n) - np.float32(n))


def test_atan_of_a_whole_vector():
    program = npujax.parse(
        one_op_kernel("hfusion.elemwise_unary {fun = #hfusion.unary_fn<atan>}", (64,), ["f32"], "f32")
    )
    x = np.linspace(0.5, 3, 64, dtype=np.float32)
    assert_same_bits(program(x), np.float32(np.arctan(np.float64(x))))


@pytest.mark.parametrize(("size", "axis"), [(4, 0), (200, 1)])
def test_a_broadcast_keeps_the_bits_of_a_bfloat16_nan(size, axis):
    source = tensor([size], "bf16")
    result = tensor([size, size], "bf16")
    line = f"%result = linalg.broadcast ins(%a : {source}) outs(%empty : {result}) dimensions = [{axis}]"
    bits = np.resize(np.uint16([0x7F81, 0xFFC3, 1, 0x8001]), size)
    spread = np.asarray(npujax.parse(kernel([source], result, line))(bits.view(BF16)))
    assert (spread.view(np.uint16) == np.expand_dims(bits, axis)).all()


@pytest.mark.parametrize("shape", [(4, 6), (256, 128)])
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
def test_a_transpose_keeps_every_bit(dtype, shape):
    x = any_bits(np.random.default_rng(0), shape, dtype)
    x.view(f"u{dtype.itemsize}")[0, 1] = np.array(np.inf, dtype).view(f"u{dtype.itemsize}") + 1  # signalling
    program = npujax.trace(lambda x: x.T, npujax.spec(*shape, dtype=dtype.name))
    assert np.asarray(program(x)).tobytes() == x.T.tobytes()


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_the_magnitude_of_the_most_negative_integer_stays_the_least(dtype):
    x = np.random.default_rng(0).choice([7, -1, 1, np.iinfo(dtype).min], (3, 336, 3)).astype(dtype)
    program = npujax.trace(lambda x: abs(x) * abs(x).max(1)[:, None], npujax.spec(336, 3, dtype=dtype))
    assert_same_bits(jax.vmap(program)(x), abs(x) * abs(x).max(2, keepdims=True))


def test_a_traced_product_has_float32_slopes():
    a, b = ordinary(np.random.default_rng(0), (2, 64, 64), np.float32)
    program = npujax.trace(jnp.matmul, npujax.spec(64, 64), npujax.spec(64, 64))
    slopes = jax.vjp(program, a, b)[1](a)[0]
    np.testing.assert_allclose(slopes, np.float64(a) @ np.float64(b).T, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("place", [0, 70000, -1])
def test_one_subnormal_in_a_large_array_is_found(dtype, place):
    x = ordinary(np.random.default_rng(1), 100003, jnp.dtype(dtype))
    x[place] = 1e-39
    assert_same_bits(npujax.trace(lambda x: x + x, npujax.spec(len(x), dtype=dtype))(x), x + x)


def test_an_argument_may_be_refilled_as_soon_as_the_call_returns():
    program = npujax.trace(lambda x: x + x, npujax.spec(1 << 20, dtype="int32"))
    memory = np.empty((1 << 20) + 16, np.int32)
    x = memory[-memory.ctypes.data % 64 // 4 :][: 1 << 20]  # JAX reads aligned memory in place
    for _ in range(10):
        x[:] = 1
        y = program(x)
        x[::-1] = 5
        assert (np.asarray(y) == 2).all()


@pytest.mark.parametrize(("op", "given", "size"), [("index_cast", 260, 4), ("index_castui", 200, 200)])
def test_sizes_wrap_in_narrow_integers(op, given, size):
    lines = (
        f"%byte = arith.trunci %a : i64 to i8\n%n = arith.{op} %byte : i8 to index\n%empty = tensor.empty(%n)"
    )
    fill = "%result = linalg.fill ins(%byte : i8) outs(%empty : tensor<?xi8>) -> tensor<?xi8>"
    assert npujax.parse(kernel(["i64"], "tensor<?xi8>", fill).replace("%empty = tensor.empty()", lines))(
        given
    ).shape == (size,)


@pytest.mark.parametrize("options", [{}, {"tile_sizes": [2, 32], "tiles_per_step": 1}])
@pytest.mark.parametrize(("combiner", "plain"), [("addf", jnp.sum), ("mulf", jnp.prod), ("maxnumf", jnp.max)])
@pytest.mark.parametrize("mode", ["source", "float64"])
@pytest.mark.sampled(3)
def test_the_gradient_of_a_reduce_for_a_32_bit_caller(mode, combiner, plain, options):
    program = npujax.parse(
        reduce_kernel((4, 70), [1], combiner=combiner, start="%empty"), mode=mode, **options
    )
    x = 1 + ordinary(np.random.default_rng(2), (4, 70), np.float32) / 8
    expected = jax.grad(lambda x: plain(x, 1).sum())(x)
    found = jax.grad(lambda x: program(x).astype(jnp.float32).sum())(x)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_compiled_mode_has_the_gradients_of_the_ops_as_written():
    op = "hfusion.elemwise_unary {fun = #hfusion.unary_fn<atan>}"
    program = npujax.parse(one_op_kernel(op, (3,), ["f32"], "f32"), mode="compiled")
    x = np.float32([0, 3, -0.5])
    np.testing.assert_allclose(jax.grad(lambda x: program(x).sum())(x), 1 / (1 + x * x), rtol=1e-6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
@pytest.mark.parametrize("dtype", [FLOATS["f16"], BF16], ids=str)
def test_a_loop_reads_every_bit_of_a_16_bit_argument(dtype, transform):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(2, 256, 128)
    text = npujax.trace(lambda x: x.T, npujax.spec(256, 128, dtype=dtype.name)).to_mlir()
    program = transform(npujax.parse(text, tile_sizes=(16, 256), tiles_per_step=1))
    found = program(x) if transform is jax.vmap else np.stack([program(half) for half in x])
    assert np.asarray(found).tobytes() == x.transpose(0, 2, 1).tobytes()


def test_a_long_sum_finds_a_bfloat16_subnormal():
    x = np.zeros((2048, 512), BF16)
    x[1000, 3] = 1e-39
    program = npujax.trace(lambda x: x.astype("float32").sum(0), npujax.spec(*x.shape, dtype="bfloat16"))
    assert_same_bits(program(x), np.float32(x[1000]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [FLOATS["f32"], BF16], ids=str)
def test_a_product_of_arguments_is_right_for_each_odd_pair_alone(dtype):
    """In one call, the flag of any lane would cover for all the others."""
    program = npujax.trace(lambda a, b: a * b, *[npujax.spec(67, dtype=dtype.name)] * 2)
    values = np.array([*special_values(dtype), 2.0**-104, 2.0**-103, 2.0**-64, 2.0**40], dtype)
    for place, pair in zip(itertools.cycle(range(67)), itertools.product(values, values)):
        a, b = factors = np.ones((2, 67), dtype)
        factors[:, place] = pair
        assert_same_bits(program(a, b), a * b)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
def test_adding_zero_to_a_lone_negative_zero(dtype, shape):
    """XLA's emitter for one-element fusions drops `+ 0.0` if it sees the constant, barrier or not."""
    program = npujax.trace(lambda x, y: (x + 0.0, x + y), *[npujax.spec(*shape, dtype=dtype.name)] * 2)
    for found in jax.jit(lambda x: program(x, jnp.zeros_like(x)))(np.full(shape, -0.0, dtype)):
        assert_same_bits(found, np.zeros(shape, dtype))
