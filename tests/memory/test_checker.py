"""Each of the checker's diagnostics on a faulty kernel, and its silence on a clean twin.

`if bad:` and `if not bad:` make both twins of one kernel, so that they share a compilation.
"""

import numpy as np
import pytest

import npujax
from npujax.runtime.kernels.check import is_unfinished
from npujax.simt import recording
from tests.memory.twins import ALL_CORES, BEFORE, TILES, outer_twins, twins
from tests.simt.build import floats, ints, outer_kernel, simt_kernel

PIPE_CASES = {
    "load, then compute": ("pl.load(a, x, [0, 0])\nif not bad: flag(MTE2, V)\npl.exp(c, a) #!", "MTE2 to V"),
    "the backward edge": (
        "for i in pl.range(2):\n    pl.load(a, x, [i, 0]) #!\n    flag(MTE2, V)\n    pl.exp(c, a)\n"
        "    if bad: system.bar_mte2()\n    else: flag(V, MTE2)",
        "V to MTE2",
    ),
    "two loads": (
        "pl.load(a, x, [0, 0])\nif not bad: system.bar_mte2()\npl.load(a, x, [1, 0]) #!",
        "bar_mte2()",
    ),
    "store, then load": (
        "pl.expands(a, 1); flag(V, MTE3); pl.store(x, a, [0, 0])\n"
        "if not bad: flag(MTE3, MTE2)\npl.load(c, x, [0, 0]) #!",
        "bytes 0 to 64 of x",
    ),
    "an element": (
        "pl.expands(a, 1)\nif not bad: flag(V, S)\nx[0, 0] = x[0, 1] + a[0, 3] #!",
        "a[0, 3] (bytes 12 to 16",
    ),
    "a launch": (
        "pl.load(a, x, [0, 0])\nif not bad: system.bar_all()\ncopy[16](c, a) #!",
        "before line 20",
    ),
    "mutexes": (
        "system.mutex_lock(pipe=MTE2, mutex_id=3); pl.load(a, x, [0, 0]); "
        "system.mutex_unlock(pipe=MTE2, mutex_id=3)\n"
        "system.mutex_lock(pipe=V, mutex_id=3 + bad)\npl.exp(c, a) #!\n"
        "system.mutex_unlock(pipe=V, mutex_id=3 + bad)",
        "MTE2 to V",
    ),
    "Auto Mutex guards no plain tile": (
        "t = a if bad else guarded(128, [5])\npl.load(t, x, [0, 0])\npl.exp(c, t[:, :]) #!",
        "MTE2 to V",
    ),
    "init_output borrows UB": (
        "pl.init_output(x, offset=16, size=16)\nif not bad: flag(MTE3, MTE2)\npl.load(a, x, [0, 0]) #!",
        "pl.init_output on MTE3",
    ),
}


@pytest.mark.parametrize("name", PIPE_CASES)
def test_missing_sync(name):
    body, words = PIPE_CASES[name]
    (found,) = outer_twins(body)
    assert (found.code, found.severity, words in str(found)) == ("missing-sync", "error", True), str(found)


def test_a_flag_from_the_wrong_pipe_orders_nothing():
    """Field case 12."""
    body = "pl.expands(a, 1)\nif bad: flag(S, MTE3)\nelse: flag(V, MTE3)\npl.store(x, a, [b, 0]) #!"
    (found,) = outer_twins(body, blocks=2)
    assert found.message == (
        "nothing orders V to MTE3: pl.store on MTE3 reads a[0, 0] (bytes 0 to 64 of UB) at line "
        f"{found.line}, "
        f"which pl.expands on V writes at line {found.line - 3} (2 times)"
    )
    assert (found.code, found.block, found.byte_range, found.count) == ("missing-sync", 0, (0, 64), 2)
    for call in ("sync_src", "sync_dst"):
        assert (
            f"pl.system.{call}(set_pipe=pl.PipeType.V, wait_pipe=pl.PipeType.MTE3, event_id=0)" in found.help
        )


def test_unpaired_calls_and_deadlocks():
    event, mutex = "(set_pipe=V, wait_pipe=MTE3, event_id={})", "(pipe={}, mutex_id={})"
    lines = {
        f"if bad: system.sync_dst{event.format(1)} #!": "deadlock: MTE3 waits for flag 1",
        f"system.sync_src{event.format(2)}\nif bad: system.sync_src{event.format(2)} #!": "is set again",
        f"system.sync_dst{event.format(2)}\n"
        f"if bad: system.mutex_unlock{mutex.format('V', 0)} #!": "does not hold",
        f"system.mutex_lock{mutex.format('S', 1)}\n"
        f"if bad: system.mutex_lock{mutex.format('V', 1)} #!": "deadlock",
        "if bad: pl.expands(guarded(128, [1]), 0) #!\n"
        f"system.mutex_unlock{mutex.format('S', 1)}": "Auto Mutex on V",
        f"if bad: system.sync_src{event.format(3)} #!": "nothing waits for it",
        f"if bad: system.mutex_lock{mutex.format('V', 9)} #!": "never unlocked",
    }
    found = outer_twins("\n".join(lines))
    assert [
        (each.code, words in each.message) for each, words in zip(found, lines.values(), strict=True)
    ] == [("unpaired-sync", True)] * len(lines)


def test_auto_mutex_goes_by_id_and_automatic_ids_by_address():
    def codes(outer, inner):
        body = f"whole = guarded(0, {outer}, pl.TileType([2, 16], pl.DT_FP32))\npart = guarded(64, {inner})\n"
        kernel = outer_kernel(f"{body}pl.load(whole, x, [0, 0])\npl.exp(part, part)", BEFORE, x=floats(2, 16))
        return [found.code for found in npujax.check(kernel, floats(2, 16))]

    assert codes([0], [1]) == ["tile-overlap", "missing-sync"]
    assert codes("'auto'", "'auto'") == ["tile-overlap"]


def test_overlapping_tiles_are_a_warning_unless_reinterpreted():
    def check(second):
        return npujax.check(
            outer_kernel(f"{TILES}d = {second}\npl.expands(a, 0); pl.expands(d, 0)", BEFORE, x=ints(1))
        )

    (found,) = check("pl.make_tile(pl.TileType([1, 8], pl.DT_INT32), addr=32)")
    assert (found.code, found.severity, found.byte_range) == ("tile-overlap", "warning", (32, 64))
    assert check("pl.reinterpret(a, dtype=pl.DT_INT32, shape=[1, 8])") == check("c") == []
    assert check("c; spare = pl.make_tile(ROW, addr=0)") == []
    (found,) = check("pl.make_tile(ROW, addr=0) if b else c")
    assert found.byte_range == (0, 64)


def test_blocks_race_on_a_tensor_unless_atomic_or_apart_by_sync_all():
    body = f"""
pl.expands(a, 1); flag(V, MTE3)
if bad: pl.store(x, a, [0, 0]) #!
else: pl.store(x, a, [0, 0], atomic=pl.AtomicType.AtomicAdd)
{ALL_CORES}
if b == 0: pl.store(x, a, [1, 0])
if not bad: {ALL_CORES}
if b == 1: pl.load(c, x, [1, 0]) #!
"""
    stores, load = outer_twins(body, blocks=2)
    assert (stores.code, load.code, load.block, load.index) == ("data-race", "data-race", 1, (1, 0))
    assert (
        "pl.load in block 1 reads x[1, 0]" in load.message and "pl.store in block 0 writes it" in load.message
    )


THREAD_CASES = {
    "neighbours": (
        "ub[0, t] = 1\nif not bad: simt.syncthreads()\nm[i] += ub[0, 7 - t] #!",
        "thread 7 in block 0 writes",
    ),
    "write after read": (
        "v = m[b * 8 + 7 - t]\nif not bad: simt.syncthreads()\nm[i] = v #!",
        "thread 7 in block 0 reads",
    ),
    "one cell": ("if bad: m[b] += 1 #!\nelse: simt.atomic_add(m[b], 1)", "m[0]"),
    "a barrier holds one block": (
        "m[i] += 1\nsimt.syncthreads()\nv = m[i ^ (8 if bad else 1)] #!",
        "in block 1 writes",
    ),
    "atomic against plain": (
        "simt.atomic_add(m[b], 1)\nif not bad: simt.syncthreads()\nv = m[b] #!",
        "atomically",
    ),
    "ticket": (
        "m[i] = 1\nif bad: simt.threadfence_block()\nelse: simt.threadfence()\n"
        "if simt.atomic_add(m[16], 1) == 15:\n    for k in pl.range(16): m[17] += m[k] #!",
        "in block 0 writes",
    ),
    "the last block sums": (
        "m[i] = 1\nif not bad: simt.syncthreads()\nif t == 0:\n    simt.threadfence()\n"
        "    ub[0, 0] = simt.atomic_add(m[16], 1)\nsimt.syncthreads()\nif ub[0, 0] == 1: v = m[t] #!",
        "thread 1 in block 0 writes",
    ),
    "a lock": (
        "while simt.atomic_cas(m[0], 0, 1) != 0: pass\nm[1] += 1 #!\n"
        "if not bad: simt.threadfence()\nsimt.atomic_exch(m[0], 0)",
        "m[1]",
    ),
}


@pytest.mark.parametrize("name", THREAD_CASES)
def test_data_race(name):
    body, words = THREAD_CASES[name]
    kernel = simt_kernel(body, 8, ub=(8, np.int32), m=ints(18), bad=np.bool_(0))
    (found,) = twins(kernel, 2, ints(18))
    assert (found.code, found.severity, words in found.message) == ("data-race", "error", True), str(found)
    assert found.thread is not None


def test_unset_ub():
    """The first of these is field case 17."""
    body = """
if not bad: a[0, 5] = 1
x[0, 0] = a[0, 5] #!
system.dcci(x); system.bar_all(); pl.expands(a, 0); pl.expands(c, 0); pl.set_validshape(c, [1, 16 - bad * 6])
pl.exp(c, a)
copy[16](a, c) #!
system.bar_all(); pl.set_validshape(c, [1, 16]); pl.load(c, x, [0, 0]); system.bar_all()
if not bad: pl.expands(c, 0)
system.bar_all(); pl.set_validshape(c, [1, 4]); pl.load(c, x, [1, 0]); system.bar_all()
pl.set_validshape(c, [1, 16])
pl.exp(a, c) #!
"""
    never, result, stale = found = outer_twins(body)
    assert {(each.code, each.severity) for each in found} == {("uninitialized", "warning")}
    assert never.message == "scalar code reads a[0, 5] (bytes 20 to 24 of UB), which nothing has written"
    assert (result.index, result.thread, result.count, "pl.exp at line" in result.message) == (
        (0, 10),
        10,
        6,
        True,
    )
    assert (stale.byte_range, "pl.load at line" in stale.message) == ((96, 128), True)


def test_unwritten_outputs_and_the_writers_of_the_rest():
    body = (
        "pl.expands(a, 1); flag(V, MTE3)\nif b < n: pl.store(out, a, [b + 1, 0])\nif b == 1: copy[16](out, a)"
    )
    arguments = (floats(3, 16), 1)
    function = npujax.as_function(outer_kernel(TILES + body, BEFORE, out=arguments[0], n=np.int32(0)), 2)
    assert npujax.check(function, arguments[0], 2) == []
    (found,) = npujax.check(function, *arguments)
    assert (found.code, found.severity, found.index) == ("unwritten-output", "warning", (2, 0))
    assert "16 of the 48 elements of out" in found.message
    blocks, threads = function.writers(*arguments)["out"]
    assert blocks.tolist() == [[1] * 16, [0] * 16, [-1] * 16]
    assert threads.tolist() == [list(range(16)), [-1] * 16, [-1] * 16]
    assert not recording._open


def test_what_came_before_a_fault_is_still_reported_and_nothing_after_it():
    body = "pl.load(a, x, [0, 0])\npl.exp(c, a)\npl.load(c, x, [n, 0])\nsystem.mutex_lock(pipe=V, mutex_id=0)"
    kernel = outer_kernel(TILES + body, BEFORE, x=floats(2, 16), n=np.int32(0))
    assert [found.code for found in npujax.check(kernel, floats(2, 16), 2)] == [
        "out-of-bounds",
        "missing-sync",
    ]


def test_a_trace_that_outgrows_its_room_says_so():
    kernel = simt_kernel("for k in pl.range(50): m[i] += 1", 8, m=ints(8))
    (found,) = npujax.check(kernel, ints(8), max_bytes=4096)
    assert (found.code, found.severity) == ("limit", "error")
    assert is_unfinished(found)
    assert npujax.check(kernel, ints(8)) == []
