"""What differs between cores and blocks on a card: each core's data cache, and the number of cores."""

import numpy as np
import pytest

import npujax
from tests.memory.twins import ALL_CORES, BEFORE, TILES, kinds, twins
from tests.simt.build import floats, outer_kernel

ONE_LINE = "cache_line=pl.CacheLine.SINGLE_CACHE_LINE"

SHARED_LINES = {
    "one statement": "x[0, b * (1 if bad else 16)] = 1 #!",
    "setval, at the end of a line": "pl.setval(x, 15 + b - bad, 1) #!",
    "two statements": "if b == 0: x[0, 0] = 1\nif b == 1: x[0, 16 - bad] = 1 #!",
    "a barrier without dcci": (
        f"if b == 0: x[0, 0] = 1\nif not bad: system.dcci(x)\n{ALL_CORES}\nif b == 1: x[0, 1] = 1 #!"
    ),
    "a line that was read before the other's store": (
        f"if b == 0: x[0, 0] = 1\nv = x[0, 5]\nif b == 0: system.dcci(x)\n{ALL_CORES}\n"
        "if not bad: system.dcci(x)\nif b == 1: x[0, 1] = 1 #!"
    ),
    "a tile, then a scalar": (
        "pl.expands(a, 1); flag(V, MTE3)\nif b == 0: pl.store(x, a, [0, 0 + bad])\nif b == 1: x[0, 20] = 1 #!"
    ),
    "a scalar, then a tile": (
        "pl.expands(a, 1); flag(V, MTE3)\nif b == 1: x[0, 20] = 1 #!\nif b == 0: pl.store(x, a, [0, 0 + bad])"
    ),
}

MISSING_DCCI = {
    "the writer's": f"x[b, 0] = 1 #!\nif not bad: system.dcci(x)\n{ALL_CORES}\nv = x[1 - b, 0]",
    "after the barrier is too late": (
        f"x[b, 0] = 1 #!\nif not bad: system.dcci(x)\n{ALL_CORES}\nsystem.dcci(x)\nv = x[1 - b, 0]"
    ),
    "the reader's": (
        f"v = x[1 - b, 0]\n{ALL_CORES}\nx[b, 0] = 1\nsystem.dcci(x, [b, 0], {ONE_LINE})\n{ALL_CORES}\n"
        "if not bad: system.dcci(x)\nv = x[1 - b, 0] #!"
    ),
    "the wrong line": f"x[b, 0] = 1 #!\nsystem.dcci(x, b * 32 + 15 + bad, {ONE_LINE})\n"
    f"{ALL_CORES}\nv = x[1 - b, 0]",
    "a tile's": (
        f"x[b, 0] = 1 #!\nif bad: system.dcci(a)\nelse: system.dcci(x)\n{ALL_CORES}\n"
        "pl.load(a, x, [1 - b, 0])"
    ),
    "the core's own load": "x[b, 0] = 1 #!\nif not bad: system.dcci(x)\nflag(S, MTE2)\npl.load(a, x, [b, 0])",
    "the core's own store": (
        "v = x[b, 0]\npl.expands(a, 1); system.bar_all(); pl.store(x, a, [b, 0]); flag(MTE3, S)\n"
        "if not bad: system.dcci(x)\nv = x[b, 1] #!"
    ),
    "SIMT code": f"if b == 0: x[0, 0] = 1 #!\nif not bad: system.dcci(x)\n{ALL_CORES}\ncopy[16](a, x)",
}


def cache_twins(body):
    """Each row of `x` has two lines. The last read makes it a tensor that need not be written whole."""
    x = floats(2, 32)
    kernel = outer_kernel(f"{TILES}{body}\nif b > 9: v = x[0, 0]", BEFORE, x=x, bad=np.bool_(0))
    return kinds(twins(kernel, 2, x))


@pytest.mark.parametrize("name", SHARED_LINES)
def test_scalar_stores_into_a_line_that_another_core_writes(name):
    assert cache_twins(SHARED_LINES[name]) == [("shared-cache-line", "warning")]


@pytest.mark.parametrize("name", MISSING_DCCI)
def test_a_missing_dcci(name):
    assert cache_twins(MISSING_DCCI[name]) == [("missing-dcci", "warning")]


def test_a_core_reads_its_own_scalar_stores_and_threads_may_share_a_line():
    body = "x[b, 16] = 1; x[b, 17] = x[b, 16]\nif b == 0: copy[16](x, y)"
    x = floats(2, 32)
    assert npujax.check(outer_kernel(TILES + body, BEFORE, x=x, y=x)[2], x, x.copy()) == []


def test_sync_all_needs_a_core_for_each_block():
    kernel = outer_kernel(ALL_CORES, BEFORE, x=floats(1))
    assert (
        npujax.check(kernel[64], floats(1)) == npujax.check(kernel[72], floats(1), target="950PR_9599") == []
    )
    for argument in (floats(1), (1,)):
        found = npujax.check(kernel[65], argument)
        assert kinds(found) == [("launch", "warning"), ("barrier-deadlock", "error")]
        assert "sync_all" in found[1].source


def test_a_sync_all_that_no_block_reaches_needs_no_cores():
    kernel = outer_kernel(f"for i in pl.range(n): {ALL_CORES}", BEFORE, n=np.int32(0))
    assert kinds(npujax.check(kernel[65], 0)) == [("launch", "warning")]
    assert kinds(npujax.check(kernel[65], 2)) == [("launch", "warning"), ("barrier-deadlock", "error")]
