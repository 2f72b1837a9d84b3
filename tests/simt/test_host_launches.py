"""Kernels with `pl.jit(mode="simt")`, whose grid and block the host gives."""

import json

import jax
import numpy as np
import pytest

import npujax
import npujax.language as pl
from tests.simt.build import cell, floats, ints, refusal

SCALE = """
import npujax.language as pl

Vector = pl.Tensor[[pl.STATIC], pl.DT_FP32]

def square_of(x, i):
    if i >= x.shape[0]:
        return 0.0
    return x[i] * x[i]

@pl.jit(mode="simt", max_threads=64)
def scale(x: Vector, out: Vector, factor: pl.DT_FP32):
    grid = pl.simt.this_grid()
    for i in pl.range(grid.thread_rank(), x.shape[0], grid.size()):
        out[i] = factor * square_of(x, i) + pl.simt.block_idx().y
"""
X = np.arange(100, dtype=np.float32)


def test_each_thread_knows_its_place():
    text = """
        @pl.jit(mode="simt", max_threads=24)
        def places(out: pl.Tensor[[pl.STATIC, 19], pl.DT_INT64]):
            grid = simt.this_grid()
            block = simt.this_thread_block()
            i = grid.thread_rank()
            write(out, i, 0, simt.block_idx(), simt.thread_idx())
            write(out, i, 6, grid.group_dim(), block.group_dim())
            out[i, 12], out[i, 13], out[i, 14] = grid.block_rank(), grid.num_blocks(), grid.size()
            out[i, 15], out[i, 16], out[i, 17] = grid.is_valid(), block.thread_rank(), block.size()
            out[i, 18] = grid.block_index().z + block.group_index().y + block.thread_index().x

        def write(out, i, first, a, b):
            out[i, first], out[i, first + 1], out[i, first + 2] = a.x, a.y, a.z
            out[i, first + 3], out[i, first + 4], out[i, first + 5] = b.x, b.y, b.z
    """
    out = np.zeros((90 * 24, 19), np.int64)
    cell(text)["places"][None, [5, 6, 3], (4, 3, 2)](out)  # more blocks than cores, and no warning
    expected = [
        [x, y, z, tx, ty, tz, 5, 6, 3, 4, 3, 2, i // 24, 90, 90 * 24, 1, i % 24, 24, z + y + tx]
        for i, (z, y, x, tz, ty, tx) in enumerate(np.ndindex(3, 6, 5, 2, 3, 4))
    ]
    assert out.tolist() == expected


@pytest.mark.exhaustive
def test_other_grids_a_gradient_and_a_plan():
    kernel = cell(SCALE)["scale"]
    for blocks in (2, 3):
        out = floats(100)
        kernel[blocks, 8](X, out, 2.0, check=False)
        np.testing.assert_array_equal(out, 2 * X * X)
    function = npujax.as_function(kernel, 4, threads=32)
    np.testing.assert_array_equal(jax.grad(lambda x: function(x, out, 2.0)["out"].sum())(X), 4 * X)
    (entry,) = function.plan(X, out, 2.0).to_dict()["kernels"]
    assert (entry["tiling"], entry["launches"][0]["threads"]) == ({"block_dim": 4}, 32)


@pytest.mark.exhaustive
def test_the_commands_take_the_grid_and_a_golden_keeps_it(command, tmp_path):
    (tmp_path / "k.py").write_text(SCALE)
    kernel = [f"{tmp_path}/k.py:scale", "--grid", "2x2", "--threads", "8x2"]
    np.save(tmp_path / "x.npy", X)
    given = ["--input", f"x={tmp_path}/x.npy", "--shape", "out=100", "--scalar", "factor=1"]
    assert command("golden", *kernel, *given, "--out", f"{tmp_path}/g")[0] == 0
    recorded = json.loads((tmp_path / "g/manifest.json").read_text())["kernel"]
    assert (recorded["grid"], recorded["threads"]) == ([2, 2, 1], [8, 2, 1])
    np.save(tmp_path / "out.npy", X * X + np.arange(100, dtype=np.float32) % 64 // 32)
    assert command("compare", f"{tmp_path}/g", f"{tmp_path}/out.npy")[0] == 0
    assert "--threads" in command("plan", kernel[0], *given)[2]


@pytest.mark.exhaustive
def test_a_sweep_judges_it(command, tmp_path):
    (tmp_path / "k.py").write_text(SCALE)
    (tmp_path / "cases.csv").write_text(
        'input_shape,input_dtype\n"[7],[7]","fp32,fp32"\n"[70],[70]","fp32,fp32"\n'
    )
    flags = ["--grid", "2x2", "--threads", "8", "--workers", "1", "--out", f"{tmp_path}/s"]
    status, printed, said = command("sweep", f"{tmp_path}/k.py:scale", f"{tmp_path}/cases.csv", *flags)
    assert status == 0, printed + said


ROTATE = """
    @pl.vector_function(mode="simt")
    def meet(skipper):
        grid = simt.this_grid()
        if skipper != -1 and grid.block_rank() != skipper:
            grid.sync()

    @pl.jit(mode="simt", max_threads=8)
    def rotate(x: pl.Tensor[[24], pl.DT_INT32], skipper: pl.DT_INT32):
        i = simt.this_grid().thread_rank() + 0
        for _ in pl.range(2):
            value = x[(i + 9) % 24]
            meet(skipper)
            x[i] = value
            meet(skipper)
"""


def test_the_sync_of_a_grid_orders_all_blocks():
    launch = cell(ROTATE)["rotate"][3, 8]
    x = np.arange(24, dtype=np.int32)
    launch(x, 99)
    np.testing.assert_array_equal(x, (np.arange(24) + 18) % 24)
    assert {found.code for found in npujax.check(launch, x, -1)} == {"data-race"}
    found = refusal(launch, x, 1)
    assert (found.code, found.block, "16 others" in found.message) == ("barrier-divergence", 1, True)


def test_a_grid_that_syncs_must_fit_on_the_cores():
    found = npujax.check(cell(ROTATE)["rotate"], (24,), 99, grid=(10, 10), threads=1)
    assert [(each.code, each.severity) for each in found] == [("launch", "warning")]
    text = """
        @pl.jit(mode="simt", max_threads=1)
        def always(meets: pl.DT_BOOL):
            simt.this_grid().sync()

        @pl.jit(mode="simt", max_threads=1)
        def sometimes(meets: pl.DT_BOOL):
            if meets:
                simt.this_grid().sync()
    """
    kernels = cell(text)

    def errors(name, blocks, meets):
        found = npujax.check(kernels[name][blocks, 1], meets)
        return [each.code for each in found if each.severity == "error"]

    assert errors("always", 65, False) == errors("sometimes", 65, True) == ["barrier-deadlock"]
    assert errors("always", 64, False) == errors("sometimes", 65, False) == []


@pytest.mark.exhaustive
def test_the_sync_of_a_grid_waits_for_a_block_that_spins():
    text = """
        @pl.jit(mode="simt", max_threads=2)
        def k(turn: pl.Tensor[[1], pl.DT_INT32], out: pl.Tensor[[3], pl.DT_INT32]):
            b = simt.block_idx().x + 0
            if simt.linear_thread_idx() == 0:
                while simt.atomic_add(turn[0], 0) != 2 - b:
                    pass
                simt.atomic_add(turn[0], 1)
            simt.this_grid().sync()
            if simt.linear_thread_idx() == 1:
                out[b] = simt.atomic_add(turn[0], 0)
    """
    out = ints(3)
    cell(text)["k"][3, 2](ints(1), out)
    assert out.tolist() == [3, 3, 3]


@pytest.mark.exhaustive
def test_a_verdict_takes_any_order_of_atomics_that_the_sync_of_a_grid_allows():
    text = """
        @pl.jit(mode="simt", max_threads=2)
        def k(counter: pl.Tensor[[1], pl.DT_INT32], out: pl.Tensor[[2, 4], pl.DT_INT32]):
            for turn in pl.range(2):
                out[turn, simt.this_grid().thread_rank()] = simt.atomic_add(counter[0], 1)
                simt.this_grid().sync()
    """
    launch = cell(text)["k"][2, 2]
    allowed, forged = np.int32([[[3, 1, 2, 0], [6, 7, 4, 5]], [[0, 1, 4, 5], [2, 3, 6, 7]]])
    inputs = [ints(1), ints(2, 4)]
    verdicts = [
        npujax.compare([np.int32([8]), out], program=launch, inputs=inputs) for out in (allowed, forged)
    ]
    assert [verdict.passed for verdict in verdicts] == [True, False]


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ("scale(x, x, 1.0)", "[grid, block]"),
        ("scale[4](x, x, 1.0)", "[grid, block]"),
        ("scale[None, 4](x, x, 1.0)", "[grid, block]"),
        ("scale[2, 2, 2](x, x, 1.0)", "[grid, block]"),
        ("scale[0, 4](x, x, 1.0)", "the grid takes"),
        ("scale[True, 4](x, x, 1.0)", "the grid takes"),
        ("scale[1, (1, 1, 1, 1)](x, x, 1.0)", "the block takes"),
        ("scale[1, (8, 9)](x, x, 1.0)", "72 threads"),
        ("scale[(256, 256), 1](x, x, 1.0)", "65,535"),
        ("pl.jit(mode='simt', max_threads=2049)", "1..2048"),
        ("pl.jit(mode='simt', max_threads=8, sanitizer=True)", "no sanitizer"),
        ("pl.jit(mode='simt', max_threads=8, datatype={'x': 'T'})", "no datatype"),
        ("pl.jit(max_threads=8)", 'only with mode="simt"'),
    ],
)
def test_a_wrong_launch_or_option(launch, words):
    with pytest.raises(ValueError) as caught:
        eval(launch, cell(SCALE, x=floats(8)))
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("parameter", "body", "words"),
    [
        ("pl.Ptr[pl.DT_INT32]", "pass", "not a pointer"),
        ("X", "with pl.section_vector(): pass", "cannot be called inside a SIMT function"),
        ("X", "return 1", "cannot return a value"),
    ],
)
def test_the_body_is_simt_code(parameter, body, words):
    text = f'@pl.jit(mode="simt", max_threads=8)\ndef k(x: {parameter}):\n    {body}'
    kernel = cell(text, X=pl.Tensor[[8], pl.DT_INT32])["k"]
    assert words in refusal(kernel[1, 1], ints(8)).message
