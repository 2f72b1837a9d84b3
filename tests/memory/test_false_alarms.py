"""Right kernels get no error, and idioms that work in place get no finding at all."""

import itertools

import numpy as np
import pytest

import npujax
from tests.memory.twins import ALL_CORES, BEFORE, TILES, kinds, outer_twins, twins
from tests.simt.build import floats, ints, outer_kernel, simt_kernel

# With `bad` false all rivals store the same value, and with `bad` true they do not.
EQUAL_STORES = {
    "one statement": "m[0] = 7 + bad * i",
    "across blocks": "if t == 0: m[0] = 7 + bad * b",
    "two statements": "if t == 0: m[b] = 7\nif t == 1: m[b] = 7 + bad",
    "a tile": "ub[0, 0] = 7 + bad * t",
    "a clamped index": "k = simt.min(i, 12)\nm[k] = k + bad * i",
    "a new value after each barrier": (
        "for k in pl.range(3):\n    if t == 0: m[b] = k\n    if t == 1: m[b] = k + bad * (k == 1)\n"
        "    simt.syncthreads()"
    ),
    "turns of a loop": "for k in pl.range(8):\n    if t == k: m[b] = 7 + bad * (k == 5)",
}


@pytest.mark.parametrize("name", EQUAL_STORES)
def test_threads_that_store_equal_values_get_a_warning(name):
    body = f"{EQUAL_STORES[name]}\nv = m[17]"
    kernel = simt_kernel(body, 8, ub=(8, np.int32), m=ints(18), bad=np.int32(0))
    assert kinds(npujax.check(kernel[2], ints(18), 0)) == [("data-race", "warning")]
    assert kinds(npujax.check(kernel[2], ints(18), 1)) == [("data-race", "error")]


def test_a_read_beside_equal_stores_is_harmless_only_after_the_readers_own_store():
    kernel = simt_kernel(
        "if t > 0 or not bad: ub[0, 0] = 7\nm[i] = ub[0, 0]", 8, ub=(8, np.int32), m=ints(8), bad=np.bool_(0)
    )
    assert kinds(npujax.check(kernel, ints(8), False)) == [("data-race", "warning")]
    assert kinds(npujax.check(kernel, ints(8), True)) == [("data-race", "warning"), ("data-race", "error")]


@pytest.mark.parametrize(
    "store",
    [
        "pl.load(a, x, [b, 0]); flag(MTE2, MTE3); pl.store(out, a, [0, 0])\n"
        "flag(MTE3, MTE2); pl.load(c, out, [0, 0])",
        "pl.init_output(out, size=16, value=x[b, 15])",
        "for k in pl.range(16): out[0, k] = x[b, k]",
        "words = pl.make_tensor(out, [8], dtype=pl.DT_INT64); out[0, 15] = x[b, 15]; words[b] = 0",
    ],
)
def test_blocks_that_store_equal_values_get_a_warning(store):
    x, out = np.ones((2, 16), np.float32), floats(1, 16)
    kernel = outer_kernel(f"{TILES}{store}\nv = out[0, 0] if b > 9 else 0.0", BEFORE, x=x, out=out)
    assert kinds(npujax.check(kernel[2], x, out)) == [("data-race", "warning")]
    x[1, 15] = 2
    assert ("data-race", "error") in kinds(npujax.check(kernel[2], x, out))


def test_a_last_tile_that_overlaps_the_one_before_gets_a_warning():
    body = """
pl.load(a, x, [0, 0]); pl.load(c, x, [0, 8 - bad]); flag(MTE2, MTE3)
pl.store(out, a, [0, 0])
pl.store(out, c, [0, 8])
"""
    x = np.arange(24, dtype=np.float32)[None]
    kernel = outer_kernel(TILES + body, BEFORE, x=x, out=x, bad=np.int32(0))
    assert kinds(npujax.check(kernel, x, x.copy(), 0)) == [("missing-sync", "warning")]
    assert kinds(npujax.check(kernel, x, x.copy(), 1)) == [("missing-sync", "error")]


@pytest.mark.parametrize(
    ("body", "severity"),
    [
        ("v = simt.cast(i, pl.DT_INT32)\nif v > m[0]: simt.atomic_max(m[0], v)", "warning"),
        (
            "old = m[0]\nwhile True:\n    seen = simt.atomic_cas(m[0], old, old + old)\n"
            "    if seen == old: break\n    old = seen",
            "warning",
        ),
        ("if m[0] < 3: simt.atomic_add(m[0], 1)", "error"),
    ],
)
def test_a_read_that_only_leads_to_an_atomic_which_tests_again_gets_a_warning(body, severity):
    found = npujax.check(simt_kernel(body, 8, m=ints(1)), np.ones(1, np.int32))
    assert kinds(found) == [("data-race", severity)]


@pytest.mark.parametrize(
    "body",
    [
        "count = m[0]\nif count < 9: m[0] = count + 1",
        "old = m[0]\nif old < 9: simt.atomic_exch(m[0], old + old)",
        "if m[0] == 0:\n    m[0] = 1\n    simt.atomic_add(m[1], 1)",
    ],
)
def test_a_lost_or_doubled_update_is_an_error_though_all_threads_store_one_value(body):
    assert ("data-race", "error") in kinds(npujax.check(simt_kernel(body, 8, m=ints(2)), ints(2)))


def test_the_index_of_a_test_before_an_equal_store_may_be_spelt_out_twice():
    body = "if seen[edges[t] + 1] == 0: seen[edges[simt.linear_thread_idx() + 0] + 1] = 1"
    arrays = {"seen": ints(4), "edges": np.int32([0, 1, 1, 2])}
    found = npujax.check(simt_kernel(body, 4, **arrays), *arrays.values())
    assert set(kinds(found)) == {("data-race", "warning")}


def test_a_test_before_an_equal_store_gets_a_warning():
    body = "for k in pl.range(8):\n    if t == k and seen[0] == 0: seen[0] = 1 + bad * b"
    kernel = simt_kernel(body, 8, seen=ints(1), bad=np.int32(0))
    assert set(kinds(npujax.check(kernel[2], ints(1), 0))) == {("data-race", "warning")}
    assert set(kinds(npujax.check(kernel[2], ints(1), 1))) == {("data-race", "error")}
    neighbours = simt_kernel("if m[7 - t] == 0: m[t] = 1", 8, m=ints(8))
    assert kinds(npujax.check(neighbours, ints(8))) == [("data-race", "error")]


@pytest.mark.parametrize(
    "body",
    [
        "if simt.atomic_add(m[0], 1) == 15 - bad: m[0] = 0 #!",
        "if t == 0: ub[0, 0] = simt.atomic_add(m[0], 1)\nsimt.syncthreads()\n"
        "if t == 1 and ub[0, 0] == 1 - bad: m[0] = 0 #!",
    ],
)
def test_only_the_last_ticket_may_reset_the_counter(body):
    kernel = simt_kernel(body, 8, ub=(8, np.int32), m=ints(1), bad=np.bool_(0))
    assert kinds(twins(kernel, 2, ints(1))) == [("data-race", "error")]


def test_one_array_may_be_input_and_output():
    x = np.ones((2, 16), np.float32)
    threads = simt_kernel("out[b, t] = x[b, t] * 2.0\nout[b, t] += x[b, t]", 16, x=x, out=x)
    body = "g = guarded(128, [0]); pl.load(g, x, [b, 0]); pl.exp(g, g); pl.store(out, g, [b, 0])"
    tiles = outer_kernel(TILES + body, BEFORE, x=x, out=x)
    assert npujax.check(threads[2], x, x) == npujax.check(tiles[2], x, x) == []


IN_PLACE_TILES = {
    "fillpad": "d = pl.make_tile(ROW, addr=0); pl.fillpad(d, a, mode=pl.FillPadMode.INPLACE)",
    "a narrowing cast": "d = pl.make_tile(pl.TileType([1, 16], pl.DT_FP16), addr=0); pl.cast(d, a)",
    "a second view": "d = pl.make_tile(pl.TileType([2, 8], pl.DT_FP32), addr=0); pl.exp(d, d)",
    "scaled by its own element": "flag(V, S); s = a[0, 0]; pl.mul(a, a, 1.0 / s)",
}


@pytest.mark.parametrize("name", IN_PLACE_TILES)
def test_tiles_may_work_in_place(name):
    kernel = outer_kernel(f"{TILES}pl.expands(a, 1)\n{IN_PLACE_TILES[name]}", BEFORE, x=ints(1))
    assert npujax.check(kernel, ints(1)) == []


def test_a_scalar_read_is_over_only_once_its_value_has_been_used():
    body = """
pl.expands(a, 1); flag(V, S)
if bad:
    s = a[0, 0]
    pl.exp(a, a) #!
    pl.expands(c, s)
else:
    pl.expands(c, a[0, 0])
    pl.exp(a, a)
"""
    assert kinds(outer_twins(body)) == [("missing-sync", "error")]


@pytest.mark.parametrize(
    ("body", "is_reported"),
    [
        ("cache[slots[t]] = 1", False),
        ("if slots[t] > 1: cache[t] = 1", False),
        ("if slots[t] > 1: return\ncache[t] = 1", False),
        ("cache[n * 4 + t] = 1", False),
        ("if t < n: cache[t] = slots[t]", True),
        ("cache[t * n] = 1", True),
    ],
)
def test_a_cache_may_be_updated_in_part(body, is_reported):
    arguments = {"cache": ints(16), "slots": np.int32([3, 1, 9, 4]), "n": np.int32(2)}
    found = npujax.check(simt_kernel(body, 4, **arguments), *arguments.values())
    assert kinds(found) == ([("unwritten-output", "warning")] if is_reported else [])


def test_a_polled_flag_orders_what_its_writer_had_finished():
    body = f"""
if b == 0: flags[0] = 0
system.dcci(flags); {ALL_CORES}
if b == 1:
    pl.expands(a, 1); flag(V, MTE3); pl.store(x, a, [0, 0])
    if not bad: flag(MTE3, S)
    flags[0] = 1
    system.dcci(flags)
else:
    while flags[0] == 0: system.dcci(flags)
    pl.load(a, x, [0, 0])
"""
    kernel = outer_kernel(TILES + body, BEFORE, x=floats(1, 16), flags=ints(1), bad=np.bool_(0))
    assert npujax.check(kernel[2], floats(1, 16), ints(1), False) == []
    (found,) = npujax.check(kernel[2], floats(1, 16), ints(1), True)
    assert (found.code, found.severity, found.source.strip()) == (
        "data-race",
        "error",
        "pl.load(a, x, [0, 0])",
    )


def test_a_race_of_stores_is_an_error_exactly_where_two_unordered_values_differ():
    """Thread t stores values[phase, turn, t] in cell places[phase, turn, t]; barriers part the phases."""
    body = """
for phase in pl.range(2):
    for turn in pl.range(3):
        place = places[phase, turn, t]
        if place < 2: m[place] = values[phase, turn, t]
    simt.syncthreads()
"""
    kernel = simt_kernel(body, 3, m=ints(2), places=ints(2, 3, 3), values=ints(2, 3, 3))
    rng = np.random.default_rng(0)
    seen = set()
    for _ in range(150):
        places = rng.integers(0, 7, (2, 3, 3), np.int32)
        values = (rng.random((2, 3, 3)) < 0.25).astype(np.int32)
        stores = [index for index in np.ndindex(places.shape) if places[index] < 2]
        rivals = [
            values[a] != values[b]
            for a, b in itertools.combinations(stores, 2)
            if a[0] == b[0] and a[2] != b[2] and places[a] == places[b]
        ]
        expected = [("data-race", "error" if any(rivals) else "warning")] if rivals else []
        assert kinds(npujax.check(kernel, ints(2), places, values)) == expected
        seen.add(tuple(expected))
    assert len(seen) == 3
