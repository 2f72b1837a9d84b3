"""The rules on alignment, bounds, hidden operands, unaligned accesses and loops: a fault, and its twin."""

import numpy as np
import pytest

import npujax
from tests.vf.functions import kernel_of, numbers

pytestmark = pytest.mark.usefixtures("unoptimised")

ARRAYS = {"x": numbers(np.float32, 4), "out": numbers(np.float32, 4)}
START = "r = vf.load_align(x)\nu = vf.unalign_reg_for_store()\nv = vf.load_unalign_init()\n"
SQUEEZE = "s = vf.squeeze(r, vf.update_mask(3), gather_mode=pl.SqueezeMode.STORE_REG)"
POST = "vf.store_unalign_post(out, u)"


def summaries(body, *values):
    """The findings of one kernel for each of these values of `n`."""
    kernel = kernel_of(body, **ARRAYS, n=np.int32(0))
    return [npujax.check(kernel, *ARRAYS.values(), np.int32(n)) for n in values]


def assert_reported(found, code, severity, words):
    (only,) = found
    assert (only.code, only.severity) == (code, severity)
    assert words in only.message
    assert only.source.endswith("#!")


# With n = 0 each is clean, and with n = 1 the marked line has the fault. So one compilation serves both.
AT_RUN_TIME = {
    "load": ("r = vf.load_align(x, 8 + 4 * n) #!", "misaligned", "error", "element 12 of x"),
    "store": ("vf.store_align(out + n, r, every) #!", "misaligned", "error", "no multiple of 32 bytes"),
    "e2b": ("r = vf.load_align(x, 4 + n, dist=L.E2B_B16) #!", "misaligned", "error", "of 16 bytes"),
    "gather-base": (
        "vf.store(out, vf.gather(x + n, vf.arange(0, dtype=U32), every)) #!",
        *("misaligned", "warning", "the base of vf.gather is element 1 of x"),
    ),
    "block-gather": (
        "r = vf.gather(x, vf.full(32 + 4 * n, dtype=U32), every, data_copy_mode=BLOCKS) #!",
        *("misaligned", "error", "byte 36"),
    ),
    "store-outside-ub": (
        "vf.store_align(out, r, every, 64000 * n) #!",
        *("out-of-bounds", "error", "element 64000 of out, which lies outside UB"),
    ),
    "store-outside-tile": (
        "vf.store_align(out, r, vf.update_mask(8 + n), 248) #!",
        *("outside-tile", "warning", "element 256 of out, which has 256"),
    ),
    "gather-outside-ub": (
        "vf.store(out, vf.gather(x, vf.full(70000 * n, dtype=U32), every)) #!",
        *("out-of-bounds", "error", "element 70000 of x"),
    ),
    "lanes-outside-ub": (
        "r = vf.load_align(x, -8 * n)\nvf.store(out, r) #!",
        *("out-of-bounds", "error", "loaded outside UB"),
    ),
    "count": ("vf.store(out, r, 64 + n) #!", "out-of-bounds", "error", "65 elements"),
    "no-post": (
        f"vf.store_unalign(out, r, u, 3, post_update=True) #!\nif n == 0:\n    {POST}",
        *("unaligned-sequence", "error", "last 12 bytes never reach UB"),
    ),
    "no-post-of-whole-blocks": (
        f"vf.store_unalign(out, r, u, 8, post_update=True) #!\nif n == 0:\n    {POST}",
        *("unaligned-sequence", "warning", "nothing is lost"),
    ),
    "store-jumps": (
        f"vf.store_unalign(out, r, u, 3, post_update=True)\nvf.store_unalign(out + n, r, u, 1) #!\n{POST}",
        *("unaligned-sequence", "error", "holds bytes up to 1036"),
    ),
    "no-pre": (
        "if n == 0:\n    vf.load_unalign_pre(v, x + 1)\nr = vf.load_unalign(v, x + 1) #!",
        *("unaligned-sequence", "error", "has no vf.load_unalign_pre"),
    ),
    "load-jumps": (
        "vf.load_unalign_pre(v, x + 1)\nr = vf.load_unalign(v, x + 1 + 8 * n) #!",
        *("unaligned-sequence", "error", "starts at byte 36"),
    ),
    "two-squeezes": (
        f"for i in pl.range(1 + n):\n    {SQUEEZE} #!\nvf.store_unalign(out, s, u)\n{POST}",
        *("unaligned-sequence", "error", "follows another"),
    ),
    "no-squeeze": (
        f"{SQUEEZE}\nfor i in pl.range(1 + n):\n    vf.store_unalign(out, s, u) #!\n{POST}",
        *("unaligned-sequence", "error", "no vf.squeeze with STORE_REG"),
    ),
    "negative-bound": ("for i in pl.range(-n): #!\n    pass", "out-of-bounds", "error", "pl.range(0, -1, 1)"),
    "last-increment": (
        "for i in pl.range(65470, 65534 + n, 64): #!\n    pass",
        *("out-of-bounds", "error", "outside 0..65535"),
    ),
    "negative-count": (
        "vf.store_align(out, r, vf.update_mask(-n)) #!",
        *("mask-mismatch", "warning", "count -1"),
    ),
    "duplicate-index": (
        "index = vf.mins(vf.arange(0, dtype=U32), 5, every)\n"
        "vf.scatter(out, r, index, vf.update_mask(6 + n)) #!",
        *("duplicate-index", "warning", "element 5 of out"),
    ),
    "interleaved-mask": (
        "vf.store_align(out, r, r, vf.update_mask(64 - n), dist=S.INTLV) #!",
        *("mask-mismatch", "warning", "ignores its mask"),
    ),
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
@pytest.mark.sampled(3)
def test_a_fault_at_run_time_and_its_twin(name):
    body, *expected = AT_RUN_TIME[name]
    clean, faulty = summaries(START + body, 0, 1)
    assert clean == []
    assert_reported(faulty, *expected)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("r = vf.load_align(x, 4) #!", "misaligned", "element 4 of x"),
        ("vf.store(out, r, 65) #!", "out-of-bounds", "65 elements"),
        ("for i in pl.range(65536): #!\n    pass", "out-of-bounds", "outside 0..65535"),
        ("d = vf.axpy(r, 2.0, every) #!", "usage", "holds no register yet"),
        ("for i in pl.range(2):\n    d = vf.mul_add_dst(r, r, every) #!", "usage", "holds no register yet"),
        ("r = vf.sub(r, r, every, mode=pl.MergeMode.MERGING) #!", "type", "MERGING"),
    ],
)
def test_a_fault_in_the_source(body, code, words):
    (found,) = summaries(START + body, 0)
    assert_reported(found, code, "error", words)


def test_a_finding_names_the_row_and_the_column_of_an_element():
    call = """
        unset = pl.make_tile(pl.TileType([4, 64], F32), addr=4096)
        body(unset, out)
    """
    kernel = kernel_of("vf.store(out, vf.load(x + 70), 1) #!", call=call, **ARRAYS)
    assert_reported(npujax.check(kernel, *ARRAYS.values()), "uninitialized", "warning", "unset[1, 6]")


def test_the_twins_of_those_and_faults_that_no_trip_reaches_are_clean():
    body = """
d = vf.load_align(x, 8)
d = vf.axpy(r, 2.0, every)
d = vf.add(r, d, vf.update_mask(5), mode=pl.MergeMode.MERGING)
vf.store(out, d, 64)
vf.mem_bar(mode=pl.MemBarMode.VS_ALL)
for i in pl.range(n):
    vf.store_align(out, vf.load_align(x, 4), every, 100000)
"""
    assert summaries(START + body, 0) == [[]]
