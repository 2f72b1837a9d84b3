"""`plan` and `check` take tensors of 2 GiB and more. Zeros that nothing touches take no memory."""

import json

import numpy as np

import npujax
from tests.memory.twins import BEFORE, TILES, kinds
from tests.simt.build import cell, ints, outer_kernel, refusal, simt_kernel

COPY = """
import npujax.language as pl
Rows = pl.Tensor[[pl.DYNAMIC, 4096], pl.DT_FP16]

@pl.jit
def copy(x: Rows, out: Rows):
    tile = pl.make_tile(pl.TileType(shape=[1, 4096], dtype=pl.DT_FP16), addr=0)
    with pl.section_vector():
        pl.load(tile, x, [x.shape[0] - 1, 0])
        pl.system.bar_all()
        pl.store(out, tile, [x.shape[0] - 1 - pl.get_block_idx() // 2, 0])
"""


def test_a_dense_program_and_a_static_check_need_only_shapes_and_a_launch_is_refused():
    function = npujax.as_function(cell(COPY)["copy"])
    shape = (2**24, 4096)
    assert function.plan(shape, shape).to_dict() == function.plan((8, 4096), (8, 4096)).to_dict()
    assert npujax.check(function, shape, shape) == []
    x = np.zeros((2**18, 4096), np.float16)
    found = refusal(function, x, x)
    assert (found.code, "under 2 GiB" in found.message) == ("limit", True)


def test_the_command_checks_large_shapes(tmp_path, command):
    (tmp_path / "copy_rows.py").write_text(COPY)
    status, printed, _ = command("check", "copy_rows.py:copy", *["--shape", "600000x4096"] * 2, "--json")
    (found,) = json.loads(printed)["diagnostics"]
    assert (status, found["code"]) == (0, "unwritten-output")
    assert f"{599_999 * 4096:,} of the {600_000 * 4096:,}" in found["message"]


def test_transfers_past_32_bits_race_only_where_they_meet():
    x = np.zeros((2**28 + 8, 32), np.int8)
    body = """
tile = pl.make_tile(pl.TileType([1, 32], pl.DT_INT8), addr=128)
flat = pl.make_tensor(x, [x.shape[0] * 32])
pl.load(tile, x, [rows[b] - 1, 0]); system.bar_all()
pl.store(x, tile, [rows[b], 0])
v = flat[x.shape[0] * 32 - 1]
"""
    kernel = outer_kernel(TILES + body, BEFORE, x=x, rows=ints(2))
    assert npujax.check(kernel[2], x, np.int32([2, 2**27 + 2])) == []  # 2^32 elements apart
    x[2**28, 5] = 1
    (found,) = npujax.check(kernel[2], x, np.int32([2**28 + 1, 2**28 + 1]))
    assert (found.code, found.severity, found.index) == ("data-race", "warning", (2**28 + 1, 0))
    (found,) = npujax.check(kernel[2], x, np.int32([2, 2**28 + 8]))
    assert (found.code, found.index) == ("out-of-bounds", (2**28 + 8, 0))


def test_a_view_must_stay_inside_a_large_tensor():
    x = np.zeros(2**32, np.int8)
    kernel = outer_kernel("v = pl.make_tensor(x, [n, n], [s, 1])[0, 0]", x=x, n=np.int64(0), s=np.int64(0))
    assert npujax.check(kernel, x, 2**16, 2**16) == []
    for n, s in ((2**16, 2**16 + 1), (2**32, 2**32)):
        assert kinds(npujax.check(kernel, x, n, s)) == [("out-of-bounds", "error")]


def test_the_contents_of_a_large_tensor_steer_the_check_and_do_not_change():
    x = np.zeros((2**25 + 2, 16), np.int32)
    last = len(x) - 1
    body = f"""
x[{last}, t + 4] = x[{last}, t] + 1
simt.syncthreads()
ticket = simt.atomic_add(x[{last}, 8], 1)
v = small[x[{last}, 7 - t] + ticket]
"""
    kernel = simt_kernel(body, 4, x=x, small=ints(16))
    x[last, :4], x[last, 8] = [1, 2, 3, 4], 10
    assert npujax.check(kernel, x, ints(16)) == []  # each thread reads small[15]
    x[last, 0] = 2
    (found,) = npujax.check(kernel, x, ints(16))
    assert (found.code, found.thread, found.index) == ("out-of-bounds", 3, (16,))
    assert x[last].tolist() == [2, 2, 3, 4, 0, 0, 0, 0, 10, *[0] * 7]


def test_an_offset_into_a_large_tensor_needs_64_bits():
    x = np.zeros(33 * 2**26, np.int8)
    body = "row = simt.cast(t, {})\nout[t] = x[row * pitch]"
    for dtype, codes in (("pl.DT_INT64", []), ("pl.DT_INT32", ["index-overflow", "out-of-bounds"])):
        kernel = simt_kernel(body.format(dtype), 33, x=x, out=x[:33], pitch=np.int32(0))
        assert [found.code for found in npujax.check(kernel, x, np.zeros(33, np.int8), 2**26)] == codes
