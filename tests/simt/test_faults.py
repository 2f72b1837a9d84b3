"""Faults that the device leaves undefined, each beside its clean twin."""

import numpy as np
import pytest

import npujax
from tests.simt.build import floats, ints, outer_kernel, refusal, run, simt_kernel


@pytest.mark.parametrize(
    ("statement", "index"),
    [
        ("out[i] = x[0, k[i]]", (0, 8)),  # the next row would be memory of the same tensor
        ("x[k[i] - 9, 0] = 1", (-1, 0)),
        ("simt.atomic_add(out[k[i] + 2**32], 1)", (2**32 + 8,)),
        ("for c in pl.range(2):\n        ub[0, k[i] + c] = 1", (0, 8)),
    ],
)
def test_out_of_bounds_names_the_lowest_active_thread(statement, index):
    arrays = {"x": ints(2, 8), "k": np.full(12, 8, np.int32), "out": ints(12), "first": np.int32(6)}
    kernel = simt_kernel(f"if i >= first:\n    {statement}", 4, ub=(8, np.int32), **arrays)
    found = refusal(kernel[3], *arrays.values())
    assert (found.code, found.block, found.thread, found.index) == ("out-of-bounds", 1, 2, index)
    assert found.source.strip() == statement.splitlines()[-1].strip()
    assert not arrays["x"].any() and not arrays["out"].any()
    kernel[3](**arrays | {"first": 12})


def test_a_fault_reads_well():
    found = refusal(run, "out[i] = x[i + 1]", 5, 2, x=floats(10), out=floats(10))
    assert str(found).splitlines()[:3] == [
        f"{found.file}:5:14: error[out-of-bounds]: x[10] is outside its shape [10]",
        "    5 |     out[i] = x[i + 1]",
        "      |              ^ block 1, thread 4",
    ]


def test_a_fault_ends_a_loop_that_would_run_for_hours():
    found = refusal(run, "for k in pl.range(n):\n    x[k] = 1", x=ints(5), n=np.int64(2**50))
    assert (found.code, found.index) == ("out-of-bounds", (5,))


@pytest.mark.parametrize(
    ("body", "code"),
    [("x[i] = 7 % x[i]", "divide-by-zero"), ("for k in pl.range(0, 3, x[i]):\n    pass", "no-progress")],
)
def test_a_zero_divisor_or_step(body, code):
    found = refusal(run, body, 2, 2, x=np.int32([1, 1, 1, 0]))
    assert (found.code, found.block, found.thread) == (code, 1, 1)


def test_tiles_may_end_at_216_kib_where_a_simt_function_is_launched():
    before = '@pl.vector_function(mode="simt", max_threads=1)\ndef f(x):\n    x[0] = 1'
    tile = "big = pl.make_tile(pl.TileType([1, 1024], pl.DT_FP32), addr={} * 1024 - 4096)\n"

    def launch(end, call):
        x = ints(1)
        outer_kernel(tile.format(end) + call, before, x=x)(x)
        return x[0]

    found = refusal(launch, 220, "f[1](x)")
    assert (found.code, found.byte_range) == ("ub-overflow", (216 * 1024, 220 * 1024))
    assert all(words in found.message for words in ("big", "216 KiB", "data cache"))
    assert "make_tile" in found.source
    assert (launch(216, "f[1](x)"), launch(220, "x[0] = 2")) == (1, 2)
    assert "248 KiB" in refusal(launch, 252, "x[0] = 2").message


def test_a_tile_must_start_at_a_multiple_of_32_bytes():
    body = """
        staging = pl.make_tile(pl.TileType([1, 8], pl.DT_FP32), addr={})
        staging[0, 1] = 2
        x[0] = staging[0, 1]
    """
    x = floats(1)
    found = refusal(outer_kernel(body.format(4), x=x), x)
    assert (found.code, found.line, found.byte_range) == ("misaligned", 5, (4, 36))
    assert "staging starts at byte 4" in found.message
    outer_kernel(body.format(32), x=x)(x)
    assert x == 2


def test_a_valid_shape_below_one_is_a_fault_at_its_line():
    body = """
        tile = pl.make_tile(pl.TileType([1, 384], pl.DT_FP32, valid_shape=[-1, -1]), addr=0)
        pl.set_validshape(tile, [1, min(8192 - start, 384)])
        pl.load(tile, x, [start])
    """
    kernel = outer_kernel(body, x=floats(8192), start=np.int64(0))
    found = refusal(kernel, floats(8192), 8448)
    assert (found.code, found.block, "set_validshape" in found.source) == ("out-of-bounds", 0, True)
    assert "[1, -256]" in found.message
    kernel(floats(8192), 8064)


def test_more_blocks_than_cores_all_run_with_a_warning():
    out = ints(65535)
    kernel = simt_kernel("out[b] = simt.grid_dim().x - b", out=out)
    with pytest.warns(npujax.KernelWarning, match=r"warning\[launch\].*64 vector cores") as caught:
        kernel[None, 65535](out)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(out, 65535 - np.arange(65535))
    assert refusal(kernel[None, 65536], out).code == "launch"
    for blocks in (0, 2.0, True, None):
        assert refusal(kernel.__getitem__, (None, blocks)).code == "launch"


def test_another_chip_and_the_options_of_graphs_are_refused():
    kernel = simt_kernel("x[0] = 1", x=ints(1))
    assert refusal(npujax.as_function(kernel, target="ascend910b1"), ints(1)).code == "unsupported"
    for options in ({"multi_buffer": True}, {"tile_sizes": [4]}):
        assert refusal(npujax.as_function, kernel, **options).code == "usage"
