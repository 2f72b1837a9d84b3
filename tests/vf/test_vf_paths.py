"""Derivatives, float64 mode, bounds and the fast path, through masks and the usual ways to change width."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax.golden.kinds import inspector_of
from npujax.ops import elementwise
from npujax.ops.numerics import Path
from tests.simt.build import refusal
from tests.support import assert_same_bits, ordinary
from tests.vf.expressions import F16, F32, SCATTERED, U16, U32, kernel_for, results

RNG = np.random.default_rng(0)
X, Y = ordinary(RNG, (2, 64), F32)
HALF = ordinary(RNG, 128, F16)
ON = SCATTERED.active(F32)
WITH_JUNK = np.where(ON, np.abs(X), np.resize(np.array([np.nan, 0, -np.inf, 1e-42], F32), 64))


def narrowed(name, layout="ZERO"):
    return f"vf.astype({name}, every, dtype=pl.DT_FP16, layout=pl.CastLayout.{layout})"


def widened(name, layout="ZERO"):
    return f"vf.astype({name}, every, dtype=pl.DT_FP32, layout=pl.CastLayout.{layout})"


def words(name, dtype="UINT16"):
    return f"vf.bit_cast({name}, dtype=pl.DT_{dtype})"


def woven(x, y):
    return jnp.stack([x, y], axis=1).ravel()


# Each text, the type of its result, and the same over the real numbers. `j` has junk in its inactive lanes.
FORMULAS = {
    widened("vf.load_align(h_tile, 0, dist=pl.LoadDist.UNPK_B16)"): (F32, lambda x, y, h, j: h[:64]),
    f"p, q = vf.interleave({widened('h')}, {widened('h', 'ONE')}); d = q": (F32, lambda x, y, h, j: h[64:]),
    f"p, q = vf.de_interleave({narrowed('x')}, {narrowed('y')}); d = p": (
        F16,
        lambda x, y, h, j: jnp.concatenate([x, y]),
    ),
    f"vf.or_({words(narrowed('x'))}, {words(narrowed('y', 'ONE'))}, every)": (
        F16,
        lambda x, y, h, j: woven(x, y),
    ),
    f"vf.xor({narrowed('x')}, {narrowed('y', 'ONE')}, m)": (
        F16,
        lambda x, y, h, j: woven(x, y) * SCATTERED.active(F16),
    ),
    f"vf.pack({words(narrowed('x'), 'UINT32')})": (F16, lambda x, y, h, j: jnp.pad(x, (0, 64))),
    f"vf.select({words('h', 'UINT32')}, vf.full(0), m)": (F16, lambda x, y, h, j: h * ON.repeat(2)),
    "vf.div(vf.ln(j, m), j, m)": (F32, lambda x, y, h, j: jnp.log(j) / j * ON),
    "vf.full(vf.reduce_sum(j, m), every)": (F32, lambda x, y, h, j: jnp.full(64, j[ON].sum())),
    "vf.exp_sub(x, vf.full(vf.reduce_max(j, m), every), m)": (
        F32,
        lambda x, y, h, j: jnp.exp(x - j[ON].max()) * ON,
    ),
    "vf.reduce_min(y, every, datablock=True)": (
        F32,
        lambda x, y, h, j: jnp.pad(y.reshape(8, 8).min(1), (0, 56)),
    ),
    "vf.squeeze(j, m)": (F32, lambda x, y, h, j: jnp.pad(j[ON], (0, (~ON).sum()))),
    "vf.gather(y, vf.arange(1))": (F32, lambda x, y, h, j: jnp.roll(y, -1)),
    "vf.gather(y_tile, vf.arange(0, pl.IndexOrder.DECREASE_ORDER), m)": (
        F32,
        lambda x, y, h, j: y[::-1] * ON,
    ),
    "vf.load_align(x_tile, every, data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY, block_stride=0)": (
        F32,
        lambda x, y, h, j: jnp.tile(x[:8], 8),
    ),
    "d = x; d = vf.mul_dst_add(vf.prelu(y, x, every), vf.abs_sub(x, y, m), m)": (
        F32,
        lambda x, y, h, j: (x * jnp.where(y >= 0, y, y * x) + jnp.abs(x - y)) * ON,
    ),
    "d = x; d = vf.max(vf.relu(x, m), y, m, mode=pl.MergeMode.MERGING)": (
        F32,
        lambda x, y, h, j: jnp.where(ON, jnp.maximum(jnp.maximum(x, 0), y), x),
    ),
    "vf.pair_reduce_sum(x, every)": (F32, lambda x, y, h, j: jnp.pad(x[::2] + x[1::2], (0, 32))),
    "vf.select(x, y, vf.gt(x, y, m))": (F32, lambda x, y, h, j: jnp.where((x > y) & ON, x, y)),
    "vf.muls_cast(x, 0.5, m, dtype=pl.DT_FP16)": (F16, lambda x, y, h, j: woven(x / 2 * ON, 0 * x)),
}
CASES = {text: dtype for text, (dtype, _) in FORMULAS.items()}
REGISTERS = {"x": X, "y": Y, "h": HALF, "j": WITH_JUNK}


def reference(x, y, h, j):
    """The outputs of the kernel, by the name of their type."""
    rows = {"float16": [], "float32": []}
    for dtype, formula in FORMULAS.values():
        rows[dtype.name].append(formula(x, y, h, jnp.where(ON, j, 1)))
    return {name: jnp.stack(each) for name, each in rows.items()}


def in_float64():
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, reference(*(x.astype(np.float64) for x in REGISTERS.values())))


def function_for(cases, options=None, **registers):
    kernel, arguments = kernel_for(cases, **registers)
    return npujax.as_function(kernel, 1, **(options or {})), arguments


def test_junk_in_inactive_lanes_calls_for_no_exact_run(monkeypatch):
    paths = set()
    apply = elementwise.apply

    def recording(numerics, *arguments):
        paths.add(numerics.path)
        return apply(numerics, *arguments)

    monkeypatch.setattr(elementwise, "apply", recording)
    junk = "vf.add(j, j, every)"
    cases = {
        f"vf.sqrt({junk}, m)": F32,
        f"vf.reduce_sum({junk}, m)": F32,
        f"vf.gt({junk}, 1.0, m)": bool,
        f"vf.astype({junk}, m, dtype=pl.DT_INT32)": U32,
        f"vf.xor({junk}, x, m)": U32,
    }
    found = results(cases, j=WITH_JUNK, x=X)
    assert_same_bits(found[f"vf.sqrt({junk}, m)"], SCATTERED.zeroed(np.sqrt(2 * np.abs(X))))
    assert paths == {Path.FAST}


@pytest.mark.exhaustive
def test_gradients_equal_those_of_plain_jax():
    function, arguments = function_for(CASES, **REGISTERS)
    weights = {name: RNG.integers(-3, 4, x.shape) for name, x in in_float64().items()}

    def loss(outputs):
        return sum((outputs[name].astype(F32) * weights[name]).sum() for name in weights)

    def through_kernel(registers):
        return loss(function(**arguments | {name: x[None] for name, x in registers.items()}))

    actual = jax.grad(through_kernel)(REGISTERS)
    expected = jax.grad(lambda registers: loss(reference(**registers)))(REGISTERS)
    for name in REGISTERS:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.usefixtures("unoptimised")
def test_float64_mode_rounds_nowhere():
    function, arguments = function_for(CASES, {"mode": "float64"}, **REGISTERS)
    outputs = function(**arguments)
    for name, expected in in_float64().items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-13)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("unoptimised")
def test_the_bounds_allow_another_order_of_a_sum_and_no_lost_lane():
    function, arguments = function_for(CASES, **REGISTERS | {"j": np.where(ON, np.abs(X), 1).astype(F32)})
    device = {name: x.astype(name) for name, x in in_float64().items()}
    inputs = list(arguments.values())
    device["float32"][3] = np.abs(X)[ON].cumsum(dtype=F32)[-1]
    assert npujax.compare(device, program=function, inputs=inputs)
    device["float32"][3] -= np.abs(X)[ON].min()
    assert not npujax.compare(device, program=function, inputs=inputs)


@pytest.mark.usefixtures("unoptimised")
def test_a_derivative_through_bits_is_refused():
    function, arguments = function_for({"vf.and_(x, vf.full(0x7FFFFFFF), every)": F32}, x=X)
    found = refusal(jax.grad(lambda x: function(**arguments | {"x": x})["float32"].sum()), X[None])
    assert (found.code, "vf.and_" in found.source) == ("unsupported", True)


def test_each_output_has_the_label_of_its_own_operations():
    cases = {
        narrowed("vf.add(x, y, m)"): F16,
        "vf.reduce_sum(x, m)": F32,
        "vf.exp(x, m)": U32,
        "vf.reduce_max(x, m)": U16,
    }
    function, arguments = function_for(cases, x=X, y=Y)
    labels = inspector_of(function, list(arguments.values())).labels()
    assert [each.kind for each in labels] == ["exact", "order-dependent", "ulp-bounded", "exact"]
