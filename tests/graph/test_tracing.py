import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import npujax
from npujax.graph.tracing import spec, trace_module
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


@pytest.fixture
def quick_compilation():
    """For tests of what is traced, not of how XLA rounds it."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.parametrize("function", CASES)
def test_a_traced_function_computes_what_jax_does(function, quick_compilation):
    rng, specs = np.random.default_rng(0), CASES[function]
    arrays = [ordinary(rng, [SIZES.get(n, n) for n in one.shape], one.dtype.numpy) for one in specs]
    actual, expected = npujax.trace(function, *specs)(*arrays), jax.jit(function)(*arrays)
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


def test_a_gradient_rule_of_the_users_is_not_dropped_in_silence():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.floor(x)

    straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))

    def codes(function):
        return [
            found.code for found in npujax.check(npujax.trace(function, npujax.spec(4, 8, dtype="float32")))
        ]

    assert (
        codes(straight_through) == codes(lambda x: x * jax.lax.stop_gradient(x)) == ["ignored-gradient-rule"]
    )
    assert codes(lambda x: jax.nn.relu(jax.nn.softmax(x)) + jax.nn.log_softmax(x)) == []
