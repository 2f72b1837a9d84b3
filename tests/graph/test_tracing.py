import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npujax
from npujax.graph.tracing import spec
from npujax.graph.tracing.jax import trace_module
from npujax.runtime.graphs.options import GraphOptions
from npujax.runtime.graphs.program import Program
from tests import vendor
from tests.graph.equality import reads_back
from tests.graph.programs import as_tuple, refusal
from tests.support import assert_same_bits, ordinary

SIZES = {"N": 5, "M": 6}
ROWS, MATRIX = spec("N", 8), spec("N", "M")
WEIGHTS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)


def layer_norm(x, gamma, beta):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gamma + beta


def attention(q, k):
    return jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, k) / 2), k)


def activations(x):
    names = "gelu relu relu6 silu sigmoid softplus elu leaky_relu hard_swish mish log_softmax standardize glu"
    return jax.nn.gelu(x, approximate=False), *(getattr(jax.nn, name)(x) for name in names.split())


def floats(x, y):
    unary = (
        jnp.sign,
        jnp.round,
        jnp.floor,
        jnp.cosh,
        jnp.arctan,
        jnp.expm1,
        jnp.isnan,
        jnp.isfinite,
        jnp.square,
    )
    return (
        *(f(3 * x) for f in unary),
        x % y,
        jnp.abs(x) ** y,
        x**-3,
        jnp.clip(x, -0.5, y),
        jnp.where(x > y, 1.0, x),
    )


def integers(x, i):
    j = (200 * x).astype(jnp.int32)
    return (
        j // i,
        j % i,
        -j & 7,
        j >> 2,
        abs(j),
        j.astype(jnp.int8),
        (x * 200).astype(jnp.int8),
        (j > i) * x,
        j**2,
    )


def reductions(x):
    sums = x.sum(), x.mean(0), x.var(1), x.std(ddof=1), x.prod(1), x.min(0), jax.nn.logsumexp(x, 1)
    return *sums, (x > 0).any(1), (x > -1).all(0), (x > 0).sum(1), x.argmax(1), (x > 0).argmin(0), x.cumsum(0)


def shapes(x):
    moved = (
        x.T,
        x.reshape(-1),
        x.reshape(-1, 2, 4).swapaxes(0, 2),
        x.reshape(2, -1),
        x[:, None],
        x.sum().reshape(1, 1),
    )
    return (
        *moved,
        jnp.tile(x, (2, 3)),
        jnp.repeat(x, 2, 1),
        jnp.broadcast_to(x[0], (2, *x.shape)),
        x,
        jnp.ones(3),
    )


def slicing(x):
    cut = x[1:], x[:-1, ::2], x[0], x[-1, -1], x[::-1], x[:, 1:3], x[::2], x[: x.shape[0] // 2], x[:, 2, None]
    return *cut, jnp.roll(x, 1, 1), lax.dynamic_update_slice(x, x[:, :1], (0, 2)), *jnp.split(x, 2, 1)


def joining(x):
    padded = jnp.pad(x, ((1, 0), (2, 3)), constant_values=4), lax.pad(x, 0.5, [(0, 1, 0), (1, 0, 2)])
    return (
        *padded,
        jnp.concatenate([x, 2 * x]),
        jnp.stack([x, -x], 1),
        jnp.tril(x),
        jnp.sort(x, 0),
        jnp.arange(x.shape[0]),
    )


def updating(x):
    return x.at[0].set(1.0), x.at[:, 1:3].set(x[:, :2]), x.at[-1, 1].add(2.0), x.at[1:].max(0.0)


def looking_up(x, i):
    i = i % 4
    along = jnp.take_along_axis(x, i, 1), jnp.take_along_axis(x, i[:, :1], 1)
    return (
        *along,
        x[i],
        x[:, i],
        x[i[0], 2:5],
        jnp.take(x, i[0], 1),
        x[i[0, 0]],
        x[i, i[::-1] + 2],
        x.reshape(-1, 2, 4)[i, :, i[0]],
        jax.nn.one_hot(i, 4),
        x[:, -1 - i[0]],
    )


def products(x):
    image = x.reshape(-1, 2, 4, 1)
    filtered = lax.conv_general_dilated(
        image, WEIGHTS[:3].reshape(3, 3, 1, 1), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return (
        x @ WEIGHTS,
        x @ x.T,
        x.T @ x,
        x @ x[0],
        jnp.einsum("nd,md->nm", x, x),
        jnp.outer(x[0], x[1]),
        filtered,
    )


CASES = {
    layer_norm: [ROWS, spec(8), spec(8)],
    attention: [spec(2, "N", 4), spec(2, "M", 4)],
    activations: [ROWS],
    floats: [ROWS, spec()],
    integers: [ROWS, spec("N", 1, dtype="int32")],
    reductions: [MATRIX],
    shapes: [ROWS],
    slicing: [ROWS],
    updating: [ROWS],
    joining: [MATRIX],
    looking_up: [ROWS, spec("N", 3, dtype="int32")],
    products: [ROWS],
}


@pytest.mark.parametrize("function", CASES)
@pytest.mark.sampled(3)
def test_a_traced_function_computes_what_jax_does(function, unoptimised):
    rng, specs = np.random.default_rng(0), CASES[function]
    arrays = [ordinary(rng, [SIZES.get(n, n) for n in one.shape], one.dtype.numpy) for one in specs]
    actual = npujax.trace(function, *specs)(*arrays)
    with jax.default_matmul_precision("highest"):  # a GPU's default has ten bits
        expected = jax.jit(function)(*arrays)
    for number, (ours, theirs) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        np.testing.assert_allclose(
            ours, theirs, rtol=1e-5, atol=1e-6, strict=True, err_msg=f"result {number}"
        )


@vendor.needs_compiler
@pytest.mark.parametrize("function", CASES)
def test_the_compiler_accepts_a_traced_function(function):
    module = trace_module(function, CASES[function])
    assert reads_back(module)
    vendor.opt(npujax.trace(function, *CASES[function]).to_mlir())


@vendor.needs_compiler
@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.gelu, lambda x: layer_norm(x, 2.0, 1.0)])
def test_the_compiler_makes_one_kernel_of_a_norm_or_an_activation(function):
    program = npujax.trace(function, spec("N", 4096))
    assert "scf.for" in vendor.opt(program.to_mlir(), "-lower-hfusion-pipeline=block-dim=20")
    assert len(program.plan((8, 4096)).to_dict()["kernels"]) == 1


def test_each_op_is_rounded_as_numpy_rounds_it():
    a, b = ordinary(np.random.default_rng(0), (2, 500), np.float16)
    program = npujax.trace(lambda a, b: (a * b + 0.1) / 3 - a, *[spec("N", dtype="float16")] * 2)
    assert_same_bits(program(a, b), (a * b + 0.1) / 3 - a)


def test_64_bit_integers_stay_wide():
    x = np.int64([2**40, 1])
    assert_same_bits(
        npujax.trace(lambda x: x.sum() * 3, spec("N", dtype="int64"))(x), np.asarray(x.sum() * 3)
    )


def test_axes_of_one_name_must_be_equal():
    program = npujax.trace(lambda x, y: x.sum() + y.mean(), spec("N"), spec("N"))
    for copy in (program, npujax.parse(program.to_mlir())):
        found = refusal(copy, np.ones(3, np.float32), np.ones(4, np.float32))
        assert (found.code, found.message) == (
            "shape",
            "axis 0 of %y and axis 0 of %x are both N, but 4 is not 3",
        )


def test_nodes_carry_the_lines_of_the_function():
    def twice(x):
        y = jax.nn.silu(x)
        return jax.nn.silu(y)

    first = inspect.getsourcelines(twice)[1]
    nodes = trace_module(twice, [ROWS]).entry.nodes
    places = [(node.at.file, node.at.line) for node in nodes if node.attrs.get("fun") == "exp"]
    assert places == [(__file__, first + 1), (__file__, first + 2)]


@pytest.mark.parametrize(
    ("function", "code", "cause"),
    [
        (lambda x: lax.top_k(x, 2), "unsupported", "top_k"),
        (lambda x: lax.fori_loop(0, 3, lambda i, x: x + 1, x), "unsupported", "scan"),
        (lambda x: jnp.argsort(x), "unsupported", "argsort"),
        (lambda x: x.at[0].apply(jnp.sin), "unsupported", "apply"),
        (lambda x: x.at[:, ::2].set(0), "unsupported", "scatter"),
        (lambda x: (x, {"b": x}), "unsupported", "nests a dict"),
        (lambda x: x * 1j, "unsupported", "complex64"),
        (lambda x: x if x.sum() > 0 else -x, "usage", "TracerBoolConversionError"),
        (lambda x: x + jnp.ones(3), "usage", "shapes"),
        (lambda x: None, "usage", "returns no array"),
    ],
)
def test_the_rest_is_refused_by_name_and_line(function, code, cause):
    found = refusal(trace_module, function, [ROWS])
    assert (found.code, found.file, found.line) == (code, __file__, function.__code__.co_firstlineno)
    assert cause in found.message


@pytest.mark.parametrize("size", [-1, 2.5, "2*N", "", None, (2, 3), "min"])
def test_a_bad_size_is_refused(size):
    assert refusal(spec, size).code == "usage"


def test_a_bad_type_is_refused():
    assert refusal(spec, 4, dtype="complex64").code == refusal(spec, 4, dtype="real").code == "type"


def test_an_int64_spec_does_not_make_floats_float64():
    x, i = np.float32([1, 2, 3]), np.int64([2, 0, 2**32 + 1])
    program = npujax.trace(lambda x, i: jax.nn.one_hot(i, 3) * x + x[i % 3] * jnp.ones(3) * 0.1, x, i)
    assert_same_bits(program(x, i), (i[:, None] == np.arange(3)) * x + x[i % 3] * np.float32(0.1))
    found = refusal(npujax.trace, lambda x, i: jnp.nan_to_num(x * jnp.ones(3)), x, i)
    assert "too large for float32" in found.message


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_an_index_is_clipped_where_the_function_asks_for_it(dtype):
    def clipping(x, i):
        return jnp.take(x, i, 0, mode="clip"), x.at[i, i].get(mode="clip"), x.at[i[1]].set(0, mode="clip")

    x, i = np.arange(40, dtype=np.float32).reshape(5, 8), np.array([1, 100, 6], dtype)
    rows, elements, cleared = npujax.trace(clipping, ROWS, i)(x, i)
    assert_same_bits(rows, x[[1, 4, 4]])
    assert_same_bits(elements, x[[1, 4, 4], [1, 7, 6]])
    assert_same_bits(cleared, np.concatenate([x[:4], np.zeros((1, 8), np.float32)]))


@pytest.mark.parametrize(
    ("function", "length", "cause"),
    [
        (lambda x: x[1:], 0, "this slice needs N - 1 >= 0, but N is 0"),
        (lambda x: x.argmax(), 0, "argmax needs N >= 1, but N is 0"),
        (lambda x: jnp.tile(x, 2).argmin(), 0, "argmin needs 2*N >= 1, but N is 0"),
    ],
)
def test_a_size_for_which_the_trace_does_not_hold_is_refused(function, length, cause):
    found = refusal(npujax.trace(function, spec("N")), np.ones(length, np.float32))
    assert (found.code, found.message, found.line) == ("shape", cause, function.__code__.co_firstlineno)


def test_results_keep_their_names():
    x = np.float32([1, 2])
    program = npujax.trace(lambda x: {"b": x + 1, "a": x * 2}, x)
    for results in (program(x), program.with_options(mode="compiled")(x), npujax.with_faults(program)(x)[0]):
        assert jax.tree.map(lambda y: y.tolist(), results) == {"b": [2, 3], "a": [2, 4]}


def test_a_python_number_stands_for_an_array_of_rank_0():
    x = np.float16([1, 3])
    program = npujax.trace(lambda x, scale, n: x * scale + n, x, spec(dtype="f16"), spec(dtype="i8"))
    assert_same_bits(program(x, 0.1, 2), x * np.float16(0.1) + 2)
    assert npujax.check(program, (2,), 0.1, 2) == []
    assert "does not fit" in refusal(program, x, 0.1, 300).message


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_a_convolution_may_be_padded_unevenly(taps):
    x, window = np.arange(7, dtype=np.float32), np.float32([1, -2, 5, 3][:taps])
    program = npujax.trace(lambda x: jnp.convolve(x, window, "same"), x)
    assert_same_bits(program(x), np.convolve(x, window, "same"))


@pytest.mark.filterwarnings("ignore::npujax.KernelWarning")
def test_a_compiled_mask_meets_no_scalar_that_the_compiler_would_misread(unoptimised):
    def masks(i, xp=jnp):
        mask, flag = i < 0, xp.asarray(i.shape[0]) > 2
        compare = (xp.equal, xp.not_equal, xp.less, xp.greater_equal)
        pairs = ((mask, True), (False, mask), (mask, flag), (flag, mask), (flag, True))
        return *(f(*pair) & (i != 1) for f in compare for pair in pairs), i % -3, i + flag

    program = npujax.trace(masks, spec("N", dtype="int32"), mode="compiled", max_buffer_count_tuning=7)
    assert "rewrite" not in [found.code for found in npujax.check(program)]
    for i in (np.int32([-7, -4, -1, 0, 1, 5]), np.int32([-2, 4])):
        for actual, expected in zip(program(i), masks(i, np), strict=True):
            assert_same_bits(actual, expected)


def weighted(function):
    def loss(*arrays):
        floats = [y for y in jax.tree.leaves(function(*arrays)) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum((y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)).sum() for y in floats)

    return loss


@pytest.mark.parametrize("function", [activations, reductions, slicing, updating, joining])
@pytest.mark.sampled(2)
def test_a_traced_function_has_the_gradient_that_jax_gives_it(function, unoptimised):
    rng, specs = np.random.default_rng(0), CASES[function]
    arrays = [ordinary(rng, [SIZES.get(n, n) for n in one.shape], one.dtype.numpy) for one in specs]
    ours, theirs = (
        jax.jit(jax.grad(weighted(f)))(*arrays) for f in (npujax.trace(function, *specs), function)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, equal_nan=False)


@jax.custom_jvp
def straight_through(x):
    return jnp.floor(x)


straight_through.defjvps(lambda tangent, result, x: tangent * x.shape[0])


@jax.custom_vjp
def with_clipped_gradient(x, count):
    return x * count, count


with_clipped_gradient.defvjp(
    lambda x, count: ((x * count, count), None), lambda _, slopes: (jnp.minimum(slopes[0], 0.25), None)
)
POINTS = np.float32([-100, 0, 1.25])
SLOPES = {
    "stopped": (lambda x: x * lax.stop_gradient(x), POINTS),
    "estimator": (lambda x: x + lax.stop_gradient(jnp.round(x) - x), [1, 1, 1]),
    "custom_jvp": (straight_through, [3, 3, 3]),
    "custom_vjp": (lambda x: with_clipped_gradient(x, 3)[0], [0.25] * 3),
    "softplus": (jax.nn.softplus, [0, 0.5, 0.7772999]),
    "relu": (jax.nn.relu, [0, 0, 1]),
    "sigmoid": (jax.nn.sigmoid, [0, 0.25, 0.1731048]),
    "sign": (jnp.sign, [0, 0, 0]),
}


@pytest.mark.filterwarnings("ignore::npujax.KernelWarning")
@pytest.mark.parametrize("mode", ["source", "compiled", "float64"])
@pytest.mark.parametrize("name", SLOPES)
@pytest.mark.sampled(8)
def test_derivative_rules_are_kept(name, mode, unoptimised):
    function, expected = SLOPES[name]
    program = npujax.trace(function, spec("N"), mode=mode)
    with jax.enable_x64(mode == "float64"):
        np.testing.assert_allclose(jax.grad(lambda x: program(x).sum())(POINTS), expected, atol=1e-6)


def test_derivatives_compose_with_other_transforms(unoptimised):
    program, rows = npujax.trace(lambda x: jax.nn.softplus(x).sum(), spec("N")), np.float32([[0, 1], [-2, 0]])
    logistic = 1 / (1 + np.exp(-rows))
    np.testing.assert_allclose(jax.vmap(jax.grad(program))(rows), logistic, 1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: jax.jit(jax.vmap(program))(x).sum())(rows), logistic, 1e-6)
    np.testing.assert_allclose(jax.hessian(program)(rows[0]), np.diag((logistic * (1 - logistic))[0]), 1e-6)


def test_float64_mode_has_float64_gradients():
    program = npujax.trace(
        lambda x: jax.nn.softplus(jnp.copysign(x, 1) * 0.1).at[1:].add(x[:-1]).sum(),
        spec("N"),
        mode="float64",
    )
    x, tenth = np.array([0.3, 1.7, 2.9]), float(np.float32(0.1))
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.grad(program)(x), tenth / (1 + np.exp(-x * tenth)) + [1, 1, 0], 1e-14)


def test_float64_mode_has_gradients_for_a_32_bit_caller(unoptimised):
    def moves(x):
        return (jnp.pad(x[1:], 1)[np.array([1, 1, 2])] ** 2).sum()

    x = np.float32([1, 2, 3, 4])
    np.testing.assert_array_equal(jax.grad(npujax.trace(moves, x, mode="float64"))(x), [0, 8, 6, 0])


def test_a_later_change_to_a_closure_does_not_reach_the_gradient():
    weights, slope = np.float32([1, 2, 3]), [5.0]
    same = jax.custom_jvp(lambda x: x * 1)
    same.defjvps(lambda tangent, result, x: tangent * slope[0])
    program = npujax.trace(lambda x: (same(x) * weights).sum(), POINTS)
    weights[:], slope[0] = 0, 7.0
    np.testing.assert_array_equal(jax.grad(program)(POINTS), [5, 10, 15])


def test_a_derivative_that_jax_lacks_is_refused_by_name():
    without_rule = jax.custom_jvp(lambda x: x * 2)
    without_rule.defjvp(lambda primals, tangents: 1 / 0)
    for function, cause in ((lambda x: jnp.nextafter(x, x + 1), "nextafter"), (without_rule, "custom_jvp")):
        found = refusal(jax.grad(weighted(npujax.trace(function, POINTS))), POINTS)
        assert (found.code, cause in found.message) == ("unsupported", True)


def test_a_traced_module_can_be_sent_to_another_process():
    module = pickle.loads(pickle.dumps(trace_module(jax.nn.relu, [spec("N")])))
    program = Program(module, GraphOptions())
    assert_same_bits(program(POINTS), np.maximum(POINTS, 0))
    assert "no derivatives" in refusal(jax.grad(weighted(program)), POINTS).message
