"""Which lanes of a register function's loads count as read, and which of its accesses need `mem_bar`."""

import numpy as np
import pytest

import npujax
from tests.memory.twins import kinds
from tests.simt.build import floats, outer_kernel

KERNEL = """
ROW = pl.TileType([1, 128], pl.DT_FP32)
src = pl.make_tile(ROW, addr=0)
other = pl.make_tile(ROW, addr=512)
dst = pl.make_tile(ROW, addr=1024)
pl.load(other, x, [0, 0])
pl.set_validshape(src, [1, loaded])
pl.load(src, x, [0, 0])
pl.system.bar_all()
if refills:
    pl.load(other, x, [0, 0])
function(src, dst, n)
"""


def checker_of(body):
    """Return a function that checks a call in which `loaded` of the 128 elements of `src` are set."""
    lines = "\n".join(
        f"    {line}" for line in body.strip("\n").replace("\n    ", "\n").lstrip().splitlines()
    )
    function = f"@pl.vector_function\ndef function(src, dst, n):\n    every = vf.create_mask()\n{lines}"
    x = np.arange(128, dtype=np.float32)[None]
    kernel = outer_kernel(KERNEL, function, x=x, loaded=np.int64(0), n=np.int64(0), refills=np.bool_(0))
    return lambda n, loaded=128, refills=False: npujax.check(kernel[1], x, loaded, n, refills)


# With `n` elements loaded, each of these is clean. With one fewer, it uses an unset one at the marked line.
IDIOMS = {
    "a masked store": """
    r = vf.load_align(src, 0) #!
    r = vf.exp(r, every)
    vf.store_align(dst, r, vf.update_mask(n))
    """,
    "a tail in a loop, with an accumulator": """
    total = vf.full(0.0, every)
    for i in pl.range(0, (n + 15) // 16):
        tail = vf.update_mask(pl.min(n - 16 * i, 16))
        r = vf.load_align(src, 16 * i) #!
        total = vf.add(total, r, tail, mode=pl.MergeMode.MERGING)
    total = vf.reduce_sum(total, every)
    vf.store_align(dst, total, every, dist=pl.StoreDist.FIRST_ELEMENT)
    """,
    "an accumulator that is masked after its loop": """
    largest = vf.full(0.0, every)
    for i in pl.range(0, 3):
        r = vf.load_align(src, 0) #!
        largest = vf.max(largest, r, every)
    largest = vf.reduce_max(largest, vf.update_mask(n))
    vf.store_align(dst, largest, every)
    """,
    "a comparison of data under a tail mask": """
    r = vf.load_align(src, 0) #!
    is_positive = vf.gt(r, 0.0, vf.update_mask(n))
    vf.store_align(dst, vf.select(r, vf.full(0.0, every), is_positive), every)
    """,
    "a mask from positions in floats": """
    r = vf.load_align(src, 0) #!
    is_inside = vf.lt(vf.arange(0.0, dtype=pl.DT_FP32), vf.full(n, every, dtype=pl.DT_FP32), every)
    vf.store_align(dst, vf.select(r, vf.full(0.0, every), is_inside), every)
    """,
    "lanes that move, and change their type": """
    even, odd = vf.load_align(src, 0, dist=pl.LoadDist.DINTLV_B32) #!
    r, rest = vf.interleave(even, odd)
    narrow = vf.astype(r, every, dtype=pl.DT_FP16)
    vf.store_align(dst, narrow, vf.update_mask(n))
    """,
    "a table in a register": """
    table = vf.load_align(src, 0) #!
    places = vf.mins(vf.arange(0, dtype=pl.DT_UINT32), n - 1, every)
    vf.store_align(dst, vf.gather(table, places), every)
    """,
    "a gather by loaded indices": """
    places = vf.astype(vf.load_align(src + 128, 0), every, dtype=pl.DT_INT32, saturate=pl.SaturateMode.ON)
    r = vf.gather(src, vf.bit_cast(places, dtype=pl.DT_UINT32), every) #!
    vf.store_align(dst, r, vf.update_mask(n))
    """,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("idiom", IDIOMS)
def test_only_lanes_that_reach_a_store_count(idiom):
    check = checker_of(IDIOMS[idiom])

    def unset(*arguments):
        return [each for each in check(*arguments) if each.code != "outside-tile"]

    assert unset(37, 37) == []
    (found,) = unset(37, 36)
    assert (found.code, found.severity, found.index) == ("uninitialized", "warning", (0, 36))
    assert "#!" in found.source
    assert found.message.startswith("function reads src[0, 36] (bytes 144 to 148 of UB)")


def test_lanes_beyond_the_tile_count_only_if_they_are_used():
    check = checker_of("r = vf.load_align(src, 96)\nvf.store_align(dst, r, vf.update_mask(n))")
    assert check(32, refills=True) == []
    (found,) = check(33)
    assert (found.code, found.severity) == ("outside-tile", "warning")
    assert "element 128 of src, which has 128 elements" in found.message
    assert sorted(kinds(check(33, refills=True))) == [("missing-sync", "error"), ("outside-tile", "warning")]


def test_what_a_call_has_stored_is_set():
    check = checker_of("""
    vf.store_align(dst, vf.full(1.0, every), vf.update_mask(n))
    vf.mem_bar()
    r = vf.load_align(dst, 0)
    vf.store_align(src, r, vf.update_mask(8))
    """)
    assert check(8) == []
    assert [each.index for each in check(7)] == [(0, 7)]


def test_a_load_of_stored_bytes_needs_a_barrier():
    check = checker_of("""
    r = vf.load_align(src, 0)
    vf.store_align(dst, r, every)
    if n == 1:
        vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
    if n == 2:
        vf.mem_bar(mode=pl.MemBarMode.VV_ALL)
    if n == 3:
        vf.mem_bar(mode=pl.MemBarMode.VST_VST)
    if n == 4:
        vf.mem_bar(mode=pl.MemBarMode.VLD_VST)
    again = vf.load_align(dst, 0)
    vf.store_align(src, again, every)
    """)
    assert check(1) == check(2) == []
    assert kinds(check(3)) == kinds(check(4)) == [("missing-mem-bar", "warning")]
    (found,) = check(0)
    assert found.message.endswith(
        "load reads bytes 1024 to 1280 of UB at line 14, which the store at line 5 writes"
    )
    assert found.help == "call vf.mem_bar(mode=pl.MemBarMode.VST_VLD) after line 5"


def test_a_barrier_is_needed_from_one_iteration_to_the_next():
    check = checker_of("""
    for i in pl.range(0, n):
        old = vf.load_align(src, 0)
        new = vf.adds(old, 1.0, every)
        vf.store_align(src, new, every)
    """)
    assert check(1) == []
    (found,) = check(2)
    assert found.message.endswith("at line 5, which the store at line 7 writes, the time before")


def test_one_register_orders_its_own_accesses_and_calls_are_in_order():
    function = """
    @pl.vector_function
    def function(tile):
        every = vf.create_mask()
        r = vf.full(1.0, every)
        for i in pl.range(0, 3):
            vf.store_align(tile, r, every)
            r = vf.load_align(tile, 0)
        vf.store_align(tile, r, every)

    @pl.vector_function
    def second(tile):
        other = vf.load_align(tile, 0)
        vf.store_align(tile, other, vf.create_mask())
    """
    body = "tile = pl.make_tile(pl.TileType([1, 64], pl.DT_FP32), addr=0)\nfunction(tile)\nsecond(tile)"
    assert npujax.check(outer_kernel(body, function, x=floats(1))[2], floats(1)) == []


def test_two_stores_of_the_same_bytes_need_a_barrier():
    check = checker_of("""
    zeros = vf.full(0.0, every)
    early = vf.load_align(src, 0)
    vf.store_align(dst, zeros, every)
    if n == 1:
        vf.mem_bar(mode=pl.MemBarMode.VST_VST)
    if n >= 2:
        vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
    if n == 3:
        early = vf.load_align(src, 0)
    vf.store_align(dst, early, every)
    """)
    assert check(1) == []
    assert check(3) == []  # the store waits for a load, which waits at the barrier
    assert [each.help for each in check(0) + check(2)] == [
        "call vf.mem_bar(mode=pl.MemBarMode.VST_VST) after line 6"
    ] * 2
