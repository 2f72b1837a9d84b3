"""Dense programs with idle lanes or long loops, which must not harm a run's slopes, time or memory."""

import math
import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import npujax
from npujax.simt import selection
from npujax.simt.dense import indices, nodes, scans, schedule
from tests.model.threads import Interpreter
from tests.simt.build import floats, ints, outer_kernel, refusal, run, simt_kernel
from tests.support import assert_same_bits


def largest_array(jaxpr):
    own = [math.prod(result.aval.shape) for equation in jaxpr.eqns for result in equation.outvars]
    inner = [largest_array(part) for equation in jaxpr.eqns for part in jaxprs_in_params(equation.params)]
    return max([0, *own, *inner])


def test_a_cell_that_no_lane_reads_has_no_slope(programs):
    x = np.float32([4] * 14 + [0, 0]).reshape(4, 4).T
    body = "out[t % 4, t // 4] = simt.sqrt(x[t % 4, t // 4])"
    function = npujax.as_function(simt_kernel(body, 14, x=x, out=x))
    np.testing.assert_array_equal(jax.grad(lambda x: function(x, floats(4, 4))["out"].sum())(x), x / 16)
    assert all(programs)


def test_an_empty_part_of_a_tile_is_not_stored(programs):
    body = """
        tile = pl.make_tile(pl.TileType([8, 8], pl.DT_FP32, valid_shape=[-1, -1]), addr=0)
        pl.set_validshape(tile, [2, 8])
        part = tile[4:8, :]
        for k in pl.range(4):
            pl.load(part, x, [0, k * 16])
            pl.store(out, part, [0, k * 16])
        pl.load(part, x, [8, 0])
        pl.store(out, part, [8, 0])
    """
    out = floats(16, 64)
    assert not npujax.as_function(outer_kernel(body, x=out, out=out))(out + 1, out)["out"].any()
    assert programs[0]


@pytest.mark.parametrize(
    "body",
    [
        "if i < 8:\n    simt.atomic_add(out[0, 0], x[i, 1])",
        "if t == 0 and b == 0:\n    for k in pl.range(512):\n        out[0, k] = x[0, m[k]]",
        """
        for k in pl.range(512):
            u = 0.0
            for row in pl.range(8):
                u = x[row, k]
            if t == 0 and b == 0:
                out[0, k] = u
        """,
    ],
)
def test_idle_lanes_take_no_memory(body, programs, monkeypatch):
    monkeypatch.setattr(schedule, "ALWAYS_FITTING_LANES", 0)
    arrays = {"x": floats(8, 512), "m": ints(512), "out": floats(8, 512)}
    function = npujax.as_function(simt_kernel(body, 256, **arrays), 4)
    assert largest_array(jax.make_jaxpr(function)(*arrays.values()).jaxpr) <= 4 * 8 * 512
    assert programs[0]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU back end gets fusion hints")
@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize(
    ("line", "last"),
    [
        ("out[k, t] = out[k - 1, t] + 1.0", 512),
        ("out[k, t] = out[k - m[0], t] + 1.0", 512),
        ("u += out[k, t]\n    out[k, t] = 2.0", 2),
        ("for j in pl.range(m[0]):\n        u += out[k - j, t]\n    out[k, t] = 2.0", 2),
    ],
)
@pytest.mark.sampled(2)
def test_a_serial_loop_does_not_copy_its_tensor_at_each_step(line, last, is_dense, programs, monkeypatch):
    monkeypatch.setattr(selection, "LARGE", 0 if is_dense else 2**30)
    body = f"u = 0.0\nfor k in pl.range(1, 512):\n    {line}\nout[0, t] = u"
    m = ints(1) + 1
    out = floats(512, 128) + 1
    compiled = jax.jit(npujax.as_function(simt_kernel(body, 8, m=m, out=out))).lower(m, out).compile()
    assert (compiled(m, out)["out"][-1, 0], any(programs)) == (last, is_dense)
    text = compiled.as_text()
    for name in re.findall(r"body=(%[\w.]+)", text):
        step = text.partition(f"\n{name} ")[2].partition("\n}")[0]
        assert step and not re.search(r"= f32\[(65536|512,128)\]\S* copy\(", step)


def test_one_long_row_holds_up_few_others(programs):
    body = "for j in pl.range(i, 65536, 256):\n    for k in pl.range(m[j]):\n        out[j] += k"
    m = ints(65536) + 2
    m[77] = 500
    np.testing.assert_array_equal(run(body, 256, m=m, out=m)["out"], m * (m + 1) // 2)
    body = schedule.CpuSchedule(programs[0].patterns, lambda _: m.size).scheduled(programs[0].body)
    (loop,) = (node for node in nodes.walk(body) if isinstance(node, nodes.Repeat))
    assert nodes.lanes_of((loop,)) == schedule.DIVERGENT_LANES > loop.stragglers.axis.size


def test_a_gradient_does_not_keep_every_step_of_a_long_loop(programs, monkeypatch):
    monkeypatch.setattr(scans, "KEPT_LANES", 0)
    body = "u = 0.0\nfor k in pl.range(105):\n    u += x[k, b] * x[k, t]\nout[b, t] = u"
    x, weights = np.random.default_rng(0).integers(-3, 4, (2, 105, 32)).astype(np.float32)
    function = npujax.as_function(simt_kernel(body, 32, x=x, out=x[:32]), 32)
    weights = weights[:32]
    slopes = jax.grad(lambda x: (function(x, x[:32])["out"] * weights).sum())
    np.testing.assert_array_equal(slopes(x), x @ (weights + weights.T))
    assert largest_array(jax.make_jaxpr(slopes)(x).jaxpr) <= 10 * weights.size and all(programs)


def test_a_gradient_goes_once_through_a_loop_that_streams_its_input(programs, monkeypatch):
    monkeypatch.setattr(scans, "KEPT_LANES", 0)
    body = "u = 0.0\nfor k in pl.range(105):\n    u += x[k, t] * x[k, t]\nout[t] = u"
    x = np.random.default_rng(0).integers(-3, 4, (105, 32)).astype(np.float32)
    function = npujax.as_function(simt_kernel(body, 32, x=x, out=x[0]))
    slopes = jax.grad(lambda x: function(x, x[0])["out"].sum())
    np.testing.assert_array_equal(slopes(x), 2 * x)
    assert "prevent_cse" not in str(jax.make_jaxpr(slopes)(x)) and all(programs)


def test_a_launch_on_the_grid_reads_and_writes_memory_for_the_passes(programs):
    """Otherwise `out` would count as overwritten, or the loop as independent."""
    functions = """
        @pl.vector_function(mode="simt", max_threads=8)
        def triple(x, out):
            out[simt.thread_idx().x] = x[simt.thread_idx().x] * 3.0

        @pl.vector_function(mode="simt", max_threads=8)
        def mirror(x, out):
            k = 7 - simt.thread_idx().x
            if simt.thread_idx().x > 99 - pl.astype(x[0] > 1e9, pl.DT_INT32) * simt.thread_idx().x:
                simt.syncthreads()
            x[k] = x[k] + out[simt.thread_idx().x]
    """
    body = "mirror[8](x, out)\ntriple[8](x, out)\nfor _ in pl.range(2):\n    mirror[8](x, out)"
    x, out = np.random.default_rng(0).standard_normal((2, 8), dtype=np.float32)
    got = npujax.as_function(outer_kernel(body, functions, x=x, out=out))(x, out)
    x = x + out[::-1]
    out = x * 3
    assert_same_bits(got["out"], out)
    assert_same_bits(got["x"], x + out[::-1] + out[::-1])
    assert {launch.name for launch in programs[0].fallbacks} == {"mirror"}


def both_ways(body, **tensors):
    """Assert that 2 blocks of 8 threads leave `out` as the model does."""
    got = run(body, 8, 2, **tensors)["out"]
    expected = {name: tensor.copy() for name, tensor in tensors.items()}
    Interpreter(expected).run(body, 2, 8)
    assert_same_bits(got, expected["out"])


@pytest.mark.parametrize("line", ["out[m[j, k]] = x[j, k]", "simt.atomic_add(out[m[j, k]], x[j, k])"])
@pytest.mark.sampled(1)
def test_stores_of_an_inner_loop_keep_their_order(line, programs):
    rng = np.random.default_rng(0)
    body = f"for j in pl.range(i, 64, 16):\n    for k in pl.range(0, 3, 1):\n        {line}"
    both_ways(
        body, x=rng.standard_normal((64, 3), np.float32), m=rng.integers(0, 20, (64, 3)), out=floats(20)
    )
    assert programs[0]


def test_nested_loops_of_one_length_have_counters_of_their_own(programs):
    loops = "for j in pl.range(0, 4, 1):\n    for k in pl.range(0, 4, 1):\n"
    both_ways(f"p = 0\n{loops}        if k < j:\n            p += k\nout[i] = p", out=np.zeros(16, np.int64))
    assert programs[0]


@pytest.mark.parametrize(
    ("body", "cells"),
    [
        ("out[b] = x[m[i, 0]] * 2.0", 2),
        ("for k in pl.range(4):\n    out[i] = x[m[i, k]] * 2.0", 16),
        ("out[i] = x[i] * 2.0", 15),
    ],
)
@pytest.mark.sampled(1)
def test_a_fault_is_found_in_a_lane_whose_store_is_lost(body, cells, programs):
    m = ints(16, 4)
    m[3, 0] = 999
    assert refusal(run, body, 8, 2, x=floats(16), m=m, out=floats(cells)).code == "out-of-bounds"
    assert programs[0]


def test_a_static_index_that_wraps_around_is_left_to_run_time(programs, monkeypatch):
    monkeypatch.setattr(indices, "MAX_ENTRIES", 4)
    x = np.arange(1, 17, dtype=np.float32)
    got = run("u = simt.cast(i - 1, pl.DT_UINT32)\nif u < 16:\n    out[i] = x[u]", 8, 2, x=x, out=floats(16))
    assert_same_bits(got["out"], x - 1)
    assert programs[0]


def test_a_loop_with_a_generous_cap_ends_where_all_lanes_have_left_it(programs):
    body = """
        for k in pl.range(0, 4000000, 1):
            j = k * 16 + i
            if j >= 60:
                break
            out[j % 16] += x[j]
    """
    x = np.arange(64, dtype=np.float32)
    assert_same_bits(
        run(body, 8, 2, x=x, out=floats(16))["out"], np.where(x < 60, x, 0).reshape(4, 16).sum(0)
    )
    assert nodes.work(programs[0].body) <= 5 * 16


def test_a_guard_that_never_fires_leaves_a_loop_vectorised(programs):
    body = (
        "for k in pl.range(0, 200, 1):\n    j = k * 16 + i\n    if j >= 3200:\n        break\n    out[j] = j"
    )
    np.testing.assert_array_equal(run(body, 8, 2, out=ints(3200))["out"], np.arange(3200))
    assert not any(isinstance(node, nodes.Loop) for node in programs[0].body)


@pytest.mark.exhaustive
def test_the_iteration_that_breaks_spends_steps_too(programs):
    body = """
        a, h, k = 0, 1, m[i] + 0
        while True:
            for q in pl.range(128):
                a += q
            h = h // 2
            if h == 0:
                break
        while k > 0:
            k = k // 2
        out[i] = a + k
    """
    tensors = {"m": ints(16) + 4, "out": ints(16)}
    assert refusal(run, body, 8, 2, options={"max_steps": 6}, **tensors).code == "no-progress"
    assert programs[0]
