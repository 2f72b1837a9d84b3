"""Barriers, and threads that wait on each other through memory."""

import numpy as np
import pytest

import npujax
from tests.simt.build import floats, ints, outer_kernel, refusal, run


def test_blocks_take_turns_against_their_order():
    body = """
        if t == 0:
            spins = 0
            while simt.atomic_add(turn[0], 0) != 3 - b:
                spins += 1
            ub[0, 0] = total[0]
        simt.syncthreads()
        out[i] = ub[0, 0] + simt.warp_reduce_add(simt.cast(1, pl.DT_INT32))
        simt.syncthreads()
        if t == 5:
            total[0] = total[0] * 10 + b + 1
            simt.threadfence()
            turn[0] += 1
    """
    got = run(body, 40, 4, ub=(8, np.int32), turn=ints(1), total=ints(1), out=ints(160))
    assert got["total"] == [4321]
    warp_sizes = np.repeat([32, 8], [32, 8])
    np.testing.assert_array_equal(got["out"].reshape(4, 40), np.array([[432], [43], [4], [0]]) + warp_sizes)


def test_a_spin_lock_in_a_loop_lets_every_thread_in():
    body = """
        for k in pl.range(3):
            while simt.atomic_cas(lock[0], 0, 1) != 0:
                pass
            total[0] += i + k * 0.5
            simt.atomic_exch(lock[0], 0)
    """
    assert run(body, 5, 3, lock=ints(1), total=floats(1))["total"] == [3 * sum(range(15)) + 15 * 1.5]


def test_a_barrier_across_blocks_in_an_outer_loop():
    before = """
        @pl.vector_function(mode="simt", max_threads=4)
        def step(arrived, x, k):
            b, t = simt.block_idx().x, simt.thread_idx().x
            if b == 1:
                while arrived[0] < 2 * k + 1:
                    pass
                x[t] = x[t] * 2
            else:
                while arrived[0] < 2 * k:
                    pass
                x[t] = x[t] + 1
            simt.syncthreads()
            if t == 0:
                simt.atomic_add(arrived[0], 1)
    """
    arrived, x = ints(1), np.arange(4, dtype=np.int32)
    kernel = outer_kernel("for k in pl.range(3):\n    step[4](arrived, x, k)", before, arrived=arrived, x=x)
    kernel[2](arrived, x, check=False)  # it spins on a plain read, which is a race
    np.testing.assert_array_equal(x, np.arange(4) * 8 + 14)


def test_a_spin_that_keeps_changing_memory_still_yields():
    body = """
        if b == 0:
            while simt.atomic_add(tokens[0], -1) <= 0:
                simt.atomic_add(tokens[0], 1)
            out[0] = 7
        else:
            tokens[0] = 1
    """
    assert run(body, 1, 2, tokens=ints(1), out=ints(1))["out"] == [7]


def test_the_last_ticket_holder_sees_every_write():
    body = """
        parts[i] = i
        simt.threadfence()
        if simt.atomic_add(ticket[0], 1) == 23:
            for k in pl.range(24):
                out[0] += parts[k]
    """
    assert run(body, 8, 3, parts=ints(24), ticket=ints(1), out=ints(1))["out"] == [276]


@pytest.mark.parametrize(
    "body",
    [
        "while m[0] == 0:\n    pass",
        "n = 0\nwhile m[1 - b] == 0:\n    n += 1\nm[b] = n + 1",
        "while m[0] == 0:\n    k = 0\n    while k < 3:\n        k += 1\nm[0] = 1",
        "while True:\n    simt.atomic_add(m[0], 1)",
    ],
)
def test_a_kernel_that_cannot_advance_is_stopped_at_once(body):
    found = refusal(run, body, 3, 2, m=ints(2))
    assert (found.code, found.block, found.thread) == ("no-progress", 0, 0)
    assert "never ends" in found.message
    assert found.source.startswith("    while")


def test_a_busy_endless_loop_meets_the_step_limit():
    found = refusal(run, "k = t\nwhile k != 5:\n    k += 2", 2, options={"max_steps": 1000}, m=ints(1))
    assert (found.code, found.thread) == ("no-progress", 0)
    assert "max_steps" in found.help


@pytest.mark.parametrize(
    "body",
    [
        "if i != 6:\n    simt.syncthreads()",
        "if i >= 6:\n    return\nsimt.syncthreads()",
        "for k in pl.range(3):\n    if i == 6 and k == 2:\n        break\n    wait()",
        "while m[0] == 0 and i == 4:\n    pass\nif i == 0:\n    m[0] = 1\nif i != 6:\n    simt.syncthreads()",
    ],
)
def test_a_skipped_barrier_names_the_missing_thread(body):
    before = '@pl.vector_function(mode="simt")\ndef wait():\n    simt.syncthreads()'
    found = refusal(run, body, 4, 2, before, m=ints(1))
    assert (found.code, found.block, found.thread) == ("barrier-divergence", 1, 2)
    assert "syncthreads" in found.source


def test_a_whole_block_may_skip_a_barrier():
    body = "if b == 1:\n    ub[0, t] = t\n    simt.syncthreads()\n    out[t] = ub[0, 7 - t]"
    np.testing.assert_array_equal(run(body, 8, 2, ub=(8, np.int32), out=ints(8))["out"], np.arange(8)[::-1])


def test_sync_all_orders_blocks_and_must_be_reached_by_each():
    meet = "pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)"
    body = f"b = pl.get_block_idx()\nm[b] = b + 1\nif b < n:\n    {meet}\nm[4 + b] = m[3 - b]"
    function = npujax.as_function(outer_kernel(body, m=ints(8), n=np.int32(0)), 4)
    assert function(ints(8), 4)["m"].tolist() == [1, 2, 3, 4, 4, 3, 2, 1]
    found = refusal(function, ints(8), 3)
    assert (found.code, found.block, found.thread) == ("barrier-divergence", 3, None)


@pytest.mark.parametrize(
    "spin",
    [
        "for k in pl.range(1000):\n        if simt.atomic_add(m[0], 0) != 0: break",
        "k = 0\n    while m[0] == 0 and k < 100: k += 1",
    ],
)
def test_a_spin_that_would_give_up_yields_first(spin):
    body = f"if b == 0:\n    {spin}\n    m[2] = m[1]\nelse:\n    m[1] = 42\n    simt.atomic_exch(m[0], 1)"
    assert run(body, 1, 2, m=ints(3))["m"].tolist() == [1, 42, 42]


def test_a_warp_does_not_wait_for_a_lane_in_the_other_arm():
    body = """
        one = simt.cast(1, pl.DT_INT32)
        if t == 0:
            while m[b] == 0: pass
            m[1] = 1
        elif b == 0:
            m[0] = simt.warp_reduce_add(one)
        out[i] = simt.warp_reduce_add(one)
    """
    got = run(body, 32, 2, m=ints(2), out=ints(64))
    assert (got["m"][0], got["out"].tolist()) == (31, [32] * 64)


@pytest.mark.parametrize(
    "body",
    [
        "k = 0\nwhile k != 7:\n    for c in pl.range(256): m[0] += 1\n    k += 2",
        "for k in pl.range(simt.cast(m[0] - 2, pl.DT_UINT32)): m[0] += 1",
    ],
)
def test_for_loops_spend_the_budget_too(body):
    found = refusal(run, body, options={"max_steps": 1000}, m=ints(1))
    assert found.code == "no-progress"


def test_blocks_may_meet_at_different_calls_of_sync_all():
    meet = "pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)"
    body = f"if pl.get_block_idx() == 0:\n    {meet}; m[1] = m[0]\nelif n > 0:\n    m[0] = 7; {meet}"
    kernel, m = outer_kernel(body, m=ints(2), n=ints())[2], ints(2)
    kernel(m, 1, check=False)
    assert m.tolist() == [7, 7]
    assert {found.code for found in npujax.check(kernel, m, 1)} == {"missing-dcci", "shared-cache-line"}
    assert refusal(kernel, m, 0).code == "barrier-divergence"


def test_a_while_loop_may_choose_among_the_tiles_of_a_group():
    """The grid turns that choice into statements of its own, which have no number."""
    body = """
        tiles = pl.make_tile_group(type=pl.TileType([1, 8], pl.DT_INT32), addrs=0, mutex_ids=[0, 1])
        row = 0
        while row < n:
            tile = tiles.next()
            pl.load(tile, x, [row, 0])
            pl.store(out, tile, [row, 0])
            row += 1
    """
    x = np.arange(32, dtype=np.int32).reshape(4, 8)
    out = ints(4, 8)
    outer_kernel(body, x=x, out=out, n=ints())[1](x, out, 3)
    np.testing.assert_array_equal(out, x * [[1], [1], [1], [0]])
