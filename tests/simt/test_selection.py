"""Which engine runs a launch, and the reason that `plan` gives for it."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import npujax
from tests.simt.build import cell, floats, ints, refusal, simt_kernel

LARGE = 1 << 16
EXAMPLES = Path(__file__).parents[2] / "examples"


def engine_of(body, size=LARGE, options=None, **more):
    arrays = {"x": floats(size), "out": floats(size), **more}
    function = npujax.as_function(simt_kernel(body, 1024, **arrays), size // 1024, **(options or {}))
    (entry,) = function.plan(*arrays.values()).to_dict()["kernels"]
    return entry["engine"]["name"], " ".join(entry["engine"]["reasons"])


@pytest.mark.parametrize(
    "body",
    [
        "out[i] = x[i] * 2.0",
        "k = 0\nwhile k < t:\n    k = k + 1\nout[i] = x[k]",
        "k = 1\nwhile x[k] < x[i]:\n    k = k * 2\nout[i] = x[k]",
        "for k in pl.range(400):\n    if x[k] > 0.0:\n        break\n    out[i] = 1.0",
        "out[i] = x[i + 1]",
    ],
)
def test_a_large_ordinary_kernel_is_dense(body):
    assert engine_of(body) == ("dense", "it is large, and can run on whole arrays")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("out[i] = x[i * 5]", "line 5: the check for out-of-bounds fails in most lanes"),
        ("if t < 5:\n    simt.syncthreads()\nout[i] = 1.0", "line 6: some lanes may not reach this barrier"),
        ("while out[0] == 0.0:\n    out[i] = 1.0", "line 5: lanes may have to wait for each other"),
    ],
)
def test_the_reason_for_the_grid_names_the_line(body, reason):
    name, reasons = engine_of(body)
    assert name == "grid" and reason in reasons


def test_reasons_that_lie_in_the_launch():
    assert "fewer than 65,536 elements" in engine_of("out[i] = x[i]", size=1024)[1]
    assert "order_seed" in engine_of("out[t] = x[i]", options={"order_seed": 1})[1]
    assert engine_of("out[i] = x[i]", options={"order_seed": 1})[0] == "dense"


def test_a_count_that_the_plan_is_not_given_is_named():
    kernel = simt_kernel("if i < n:\n    out[i] = 1.0", 1024, out=floats(LARGE), n=ints())
    function = npujax.as_function(kernel, 64)
    assert "since it knows n" in str(function.plan())
    assert "since it knows" not in str(function.plan((LARGE,), 1000))


TWO_LAUNCHES = """
    @pl.vector_function(mode="simt", max_threads=64)
    def scale(x, out):
        i = simt.block_idx().x * 64 + simt.thread_idx().x
        out[i] = x[i] * 3.0

    @pl.vector_function(mode="simt", max_threads=64)
    def halve(out, limit):
        i = simt.block_idx().x * 64 + simt.thread_idx().x
        k = 0
        while k < i % 4 + limit:
            k = k + 1
        out[i + (k > 90)] = out[i] * 0.5 + pl.astype(k, pl.DT_FP32)
        if out[i] > 1e30:
            simt.syncthreads()

    @pl.jit
    def kernel(x: pl.Tensor[[192], pl.DT_FP32], out: pl.Tensor[[192], pl.DT_FP32], first: pl.DT_INT32):
        with pl.section_vector():
            scale[64](x, out)
            for turn in pl.range(3):
                if pl.get_block_idx() != turn:
                    halve[64](out, first + turn + pl.get_block_idx())
"""


def two_launches(x, first):
    out = x * np.float32(3)
    block, thread = np.divmod(np.arange(192), 64)
    for turn in range(3):
        halved = out * np.float32(0.5) + (thread % 4 + first + turn + block).astype(np.float32)
        out = np.where(block != turn, halved, out)
    return out


@pytest.mark.exhaustive
def test_only_the_launch_that_needs_the_grid_runs_on_it(programs):
    function = npujax.as_function(cell(TWO_LAUNCHES)["kernel"], 3)
    x = np.random.default_rng(0).standard_normal(192, dtype=np.float32)
    for given in (x, x * np.float32(1e-42)):
        assert np.asarray(function(given, x, 0)["out"]).tobytes() == two_launches(given, 0).tobytes()
    assert [launch.name for launch in programs[0].fallbacks] == ["halve"]
    assert "but halve runs on the grid: line 15: some lanes may not reach" in str(function.plan(x, x, 0))
    slopes = jax.grad(lambda x: function(x, np.zeros(192, np.float32), 0)["out"].sum())(x)
    assert (np.asarray(slopes) == 0.75).all()
    fault = refusal(function, x, x, 87)
    assert (fault.code, fault.line, fault.block, fault.thread) == ("out-of-bounds", 13, 2, 63)


@pytest.mark.exhaustive
def test_the_launches_on_the_grid_share_max_steps(programs):
    kernel = cell(TWO_LAUNCHES)["kernel"]
    x = np.arange(192, dtype=np.float32)
    # The longest loops of the three turns have 25, 26 and 26 iterations.
    got = npujax.as_function(kernel, 3, max_steps=77)(x, x, 20)["out"]
    assert np.asarray(got).tobytes() == two_launches(x, 20).tobytes()
    fault = refusal(npujax.as_function(kernel, 3, max_steps=76), x, x, 20)
    assert (fault.code, fault.line) == ("no-progress", 11)
    assert all(program.fallbacks for program in programs)


def test_the_command_prints_the_engine_and_the_ir(command):
    kernel = f"{EXAMPLES / 'tiled_softmax.py'}:softmax"
    status, printed, _ = command("plan", kernel)
    assert status == 0 and "engine   grid: its tensors have fewer" in printed and "pl.exp on V" not in printed
    status, with_ir, _ = command("plan", kernel, "--ir")
    assert status == 0 and with_ir.startswith(printed)
    assert "kernel softmax(x: f32[45, 100], out: f32[45, 100]):" in with_ir and "pl.exp on V:" in with_ir
    assert json.loads(command("plan", kernel, "--ir", "--json")[1])["ir"] in with_ir


def test_the_ir_of_a_graph_is_its_mlir(command):
    printed = command("plan", EXAMPLES / "softmax.mlir", "--ir", "--json")[1]
    assert npujax.parse(json.loads(printed)["ir"]).name == npujax.load(EXAMPLES / "softmax.mlir").name
