"""What XLA is given for large kernels: the spelling, the grid and the count must not make it worse."""

import functools
import re

import jax
import numpy as np
import pytest

import npujax
from npujax.runtime.kernels.specialisation import AT_ONCE
from npujax.simt.dense import nodes, schedule
from tests.simt.build import floats, simt_kernel
from tests.simt.test_dense import is_slice
from tests.support import assert_same_bits

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads the CPU back end's programs")

H = 264
W = 384
RNG = np.random.default_rng(0)
X = RNG.standard_normal((H, W), dtype=np.float32)
SCALE = RNG.standard_normal(H, dtype=np.float32)


def compiled(body, blocks, threads, **arrays):
    function = npujax.as_function(simt_kernel(body, threads, **arrays), blocks)
    return jax.jit(function).lower(*arrays.values()).compile()


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def indexed_ops(program):
    return re.findall(r" (gather|scatter)\(", program.as_text())


SCALED_ITEM = f"out[j // {W}, j % {W}] = x[j // {W}, j % {W}] * scale[j // {W}]"
SCALINGS = {
    "quotient and remainder": f"""
        for j in pl.range(i, {H * W}, LANES):
            {SCALED_ITEM}
        """,
    "subtraction": f"""
        for j in pl.range(i, {H * W}, LANES):
            r = j // {W}
            out[r, j - r * {W}] = x[r, j - r * {W}] * scale[r]
        """,
    "while": f"""
        j = i
        while j < {H * W}:
            {SCALED_ITEM}
            j += LANES
        """,
    "block to a row": f"""
        for r in pl.range(b, {H}, BLOCKS):
            for c in pl.range(t, {W}, THREADS):
                out[r, c] = x[r, c] * scale[r]
        """,
    "warp to a row": f"""
        for r in pl.range(i // 32, {H}, LANES // 32):
            for c in pl.range(t % 32, {W}, 32):
                out[r, c] = x[r, c] * scale[r]
        """,
}


@functools.cache
def scaling(spelling, blocks, threads):
    body = SCALINGS[spelling].replace("LANES", "(BLOCKS * THREADS)")
    body = body.replace("BLOCKS", str(blocks)).replace("THREADS", str(threads))
    return compiled(body, blocks, threads, x=X, scale=SCALE, out=X)


@pytest.mark.parametrize(("blocks", "threads"), [(32, 512), (33, 512), (7, 160)])
@pytest.mark.parametrize("spelling", SCALINGS)
@pytest.mark.sampled(2)
def test_each_spelling_of_a_row_scaling_on_each_grid_costs_the_same(spelling, blocks, threads):
    program = scaling(spelling, blocks, threads)
    assert_same_bits(program(X, SCALE, floats(H, W))["out"], X * SCALE[:, None])
    assert not indexed_ops(program)
    plainest = scaling("block to a row", 8, W)
    assert temporary_bytes(program) <= temporary_bytes(plainest) < X.nbytes


def test_a_store_in_each_arm_has_the_temporaries_of_one_store():
    in_each_arm = f"""
        for j in pl.range(i, {X.size}, 4096):
            if x[j] < 1.0:
                out[j] = x[j] + 3.0
            else:
                out[j] = x[j] * x[j]
        """
    after_the_branch = f"""
        for j in pl.range(i, {X.size}, 4096):
            value = x[j] * x[j]
            if x[j] < 1.0:
                value = x[j] + 3.0
            out[j] = value
        """
    x = X.ravel()
    two, one = (compiled(body, 8, 512, x=x, out=x) for body in (in_each_arm, after_the_branch))
    assert_same_bits(two(x, floats(x.size))["out"], np.where(x < 1, x + 3, x * x))
    assert temporary_bytes(two) <= temporary_bytes(one)


@pytest.mark.parametrize("is_traced", [True, False], ids=["traced", "after the first few"])
@pytest.mark.sampled(1)
def test_a_count_that_is_left_to_run_time_needs_no_loop_and_no_gather(is_traced, programs):
    x = X.ravel()
    body = "for j in pl.range(i, n, 4096):\n    out[j] = x[j] * 2.0"
    function = npujax.as_function(simt_kernel(body, 512, n=np.int32(0), x=x, out=x), 8)
    launch = jax.jit(function) if is_traced else function
    for count in [x.size - 1000 * number for number in range(AT_ONCE + 1)]:
        expected = np.where(np.arange(x.size) < count, x * 2, 0)
        assert_same_bits(launch(np.int32(count), x, floats(x.size))["out"], expected)
    program = programs[-1]
    assert len(program.scalars) == 1
    assert not any(isinstance(node, nodes.Loop | nodes.OnGrid) for node in program.body)
    assert all(is_slice(access, blocks=8) for access in nodes.accesses(program.body))


def test_a_loop_over_chunks_does_not_copy_a_tensor_that_it_stores_to_twice(programs, monkeypatch):
    monkeypatch.setattr(schedule, "CHUNK_BYTES", 2**15)
    body = f"""
        for r in pl.range(b, {H}, 8):
            value = x[r, t] + 1.0
            out[r, 2 * t] = value
            if t < 100:
                out[r, 256 + t] = value * 2.0
        """
    program = compiled(body, 8, 128, x=X, out=X)
    expected = floats(H, W)
    expected[:, :256:2] = X[:, :128] + 1
    expected[:, 256:356] = (X[:, :100] + 1) * 2
    assert_same_bits(program(X, floats(H, W))["out"], expected)
    text = program.as_text()
    names = set(re.findall(r"body=(%[\w.]+)", text))
    steps = [text.partition(f"\n{name} ")[2].partition("\n}")[0] for name in names]
    assert programs[0] and any("dynamic-update-slice" in step for step in steps)
    for step in steps:
        copies = re.findall(r"= f32\[([\d,]+)\]\S* copy\(", step)
        assert all(np.prod(list(map(int, shape.split(",")))) < X.size for shape in copies)
