"""Cooperative groups, against lists of threads in plain Python."""

import numpy as np
import pytest

import npujax
from tests.simt.build import ints, refusal, run, simt_kernel

THREADS = 64
REPORT = """
    def report(g, x, out, t):
        v = x[t]
        out[0, t] = g.thread_rank()
        out[1, t] = g.size()
        out[2, t] = g.meta_group_rank()
        out[3, t] = g.meta_group_size()
        out[4, t] = g.ballot(v & 1)
        out[5, t] = g.any(v % 5 == 0)
        out[6, t] = g.all(v % 5 != 0)
        out[7, t] = g.shfl(v, v)
        out[8, t] = g.shfl_up(v, 1)
        out[9, t] = g.shfl_down(v, 2)
        out[10, t] = g.shfl_xor(v, 1)
"""
X = np.random.default_rng(0).permutation(THREADS).astype(np.int32)


def expected_report(groups):
    """`groups` lists the members of each group, its rank among its siblings, and their number."""
    out = np.zeros((11, THREADS), np.int64)
    for members, number, siblings in groups:
        values = X[members].tolist()
        by_rank = dict(enumerate(values))
        ballot = sum((v & 1) << rank for rank, v in by_rank.items())
        has_five = any(v % 5 == 0 for v in values)
        for rank, (t, v) in enumerate(zip(members, values, strict=True)):
            shuffled = [by_rank.get(source, v) for source in (v % len(values), rank - 1, rank + 2, rank ^ 1)]
            out[:, t] = [rank, len(values), number, siblings, ballot, has_five, not has_five, *shuffled]
    return out


def reported(body, **arrays):
    return run(body, (8, 8), before=REPORT, x=X, out=np.zeros((11, THREADS), np.int64), **arrays)["out"]


def runs_of(width):
    return np.arange(THREADS).reshape(-1, width).tolist()


@pytest.mark.sampled(1)
def test_tiles_of_a_block(engine):
    got = reported("report(simt.tiled_partition(simt.this_thread_block(), 8), x, out, t)")
    np.testing.assert_array_equal(got, expected_report((run, k, 8) for k, run in enumerate(runs_of(8))))


def test_nested_tiles_with_widths_from_memory():
    body = """
        outer = simt.tiled_partition(simt.this_thread_block(), widths[0])
        report(simt.tiled_partition(simt.tiled_partition(outer, widths[1]), widths[2]), x, out, t)
    """
    out = np.zeros((11, THREADS), np.int64)
    function = npujax.as_function(simt_kernel(body, THREADS, REPORT, x=X, out=out, widths=ints(3)))
    for widths in ([32, 32, 32], [32, 16, 4], [8, 2, 1]):
        siblings = widths[1] // widths[2]
        groups = ((run, k % siblings, siblings) for k, run in enumerate(runs_of(widths[2])))
        np.testing.assert_array_equal(function(X, out, np.int32(widths))["out"], expected_report(groups))
    for widths, words in (([8, 16, 4], "is 16, but must be a power of two from 1 to 8"), ([0, 1, 1], "is 0")):
        assert words in refusal(function, X, out, np.int32(widths)).message


def test_coalesced_threads_are_those_of_one_branch():
    got = reported("if x[t] % 3:\n    report(simt.coalesced_threads(), x, out, t)")
    groups = [([t for t in warp if X[t] % 3], 0, 1) for warp in runs_of(32)]
    np.testing.assert_array_equal(got, expected_report(groups))


def test_a_binary_partition():
    tile = "simt.tiled_partition(simt.this_thread_block(), 4)"
    got = reported(f"report(simt.binary_partition({tile}, x[t] > 15), x, out, t)")
    groups = []
    for parent in runs_of(4):
        sides = [[t for t in parent if (X[t] > 15) == side] for side in (False, True)]
        groups += [(side, k, 2) for k, side in enumerate(sides)] if all(sides) else [(parent, 0, 1)]
    assert {siblings for _, _, siblings in groups} == {1, 2}
    np.testing.assert_array_equal(got, expected_report(groups))


def findings(body, threads=64):
    kernel = simt_kernel(body, threads, ub=(64, np.int32), out=ints(2, 64), far=np.int64(0))
    return lambda far: [found.code for found in npujax.check(kernel, ints(2, 64), far, block_dim=2)]


@pytest.mark.parametrize(
    ("group", "inside", "outside"),
    [
        ("simt.tiled_partition(simt.this_thread_block(), 8)", 7, 8),
        ("simt.coalesced_threads()", 31, 32),
        ("simt.binary_partition(simt.coalesced_threads(), t & 1)", 30, 1),
    ],
)
@pytest.mark.sampled(2)
def test_a_sync_orders_its_members_and_nobody_else(group, inside, outside):
    codes = findings(f"ub[0, t] = t\n{group}.sync()\nout[b, t] = ub[0, t ^ far]")
    assert (codes(inside), codes(outside)) == ([], ["data-race"])


def test_a_member_that_skips_the_sync_is_not_ordered():
    codes = findings("""
        g = simt.tiled_partition(simt.this_thread_block(), 8)
        ub[0, t] = t
        if t != far:
            g.sync()
        out[b, t] = ub[0, t ^ 1]
    """)
    assert (codes(-1), codes(9)) == ([], ["data-race"])


def test_order_passes_from_group_to_group_and_holds_for_earlier_work_alone():
    codes = findings("""
        pair = simt.tiled_partition(simt.this_thread_block(), 2)
        ub[0, t] = t
        pair.sync()
        simt.binary_partition(simt.coalesced_threads(), t & 1).sync()
        out[b, t] = ub[0, t ^ 13]
        if far:
            ub[0, t] = 0
    """)
    assert (codes(0), codes(1)) == ([], ["data-race"])


def test_the_sync_of_a_block_and_a_group_as_an_argument():
    callee = '@pl.vector_function(mode="simt")\ndef wait(g):\n    g.sync()\n'
    body = "ub[0, t] = t\nif far:\n    wait(simt.this_thread_block())\nout[t] = ub[0, 63 - t]"
    kernel = simt_kernel(body, 64, callee, ub=(64, np.int32), out=ints(64), far=np.int64(0))
    assert [[found.code for found in npujax.check(kernel, ints(64), far)] for far in (1, 0)] == [
        [],
        ["data-race"],
    ]


SCRIPTED = """
    for step in pl.range(4):
        tile = simt.tiled_partition(simt.this_thread_block(), widths[step])
        if sides[step, t] >= 0:
            simt.binary_partition(tile, sides[step, t]).sync()
        if writes[step, t] >= 0:
            ub[0, writes[step, t]] = t + 64 * step
        if reads[step, t] >= 0:
            out[step, t] = ub[0, reads[step, t]]
"""


def races_by_brute_force(widths, sides, writes, reads):
    """Whether a write and another access are in no order. Each thread keeps the accesses that it follows."""
    threads = range(sides.shape[1])
    known = [set() for _ in threads]
    accesses = []
    for step, width in enumerate(widths):
        groups = [(t // width, sides[step, t]) if sides[step, t] >= 0 else t for t in threads]
        known = [set().union(*(known[u] for u in threads if groups[u] == groups[t])) for t in threads]
        for is_write, places in ((True, writes[step]), (False, reads[step])):
            for t in np.flatnonzero(places >= 0):
                for earlier, (place, was_write) in enumerate(accesses):
                    if place == places[t] and (is_write or was_write) and earlier not in known[t]:
                        return True
                known[t].add(len(accesses))
                accesses.append((places[t], is_write))
    return False


def test_races_across_random_syncs_equal_a_brute_force_models():
    shape = (4, 40)  # the second warp is not full
    tables = {"widths": ints(4), **{name: ints(*shape) for name in ("sides", "writes", "reads", "out")}}
    kernel = simt_kernel(SCRIPTED, 40, ub=(8, np.int32), **tables)
    verdicts = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        widths = rng.choice(np.int32([8, 16, 32]), 4)
        sides = rng.choice(np.int32([-1, 0, 1]), shape, p=[0.05, 0.75, 0.2])
        writes, reads = np.full((2, *shape), -1, np.int32)
        first = rng.choice([0, 0, 28, 32])
        for number, step in enumerate(sorted(rng.choice(4, rng.integers(2, 4), replace=False))):
            table = reads if number and rng.random() < 0.6 else writes
            table[step, first + rng.integers(8, size=1 + (table is reads))] = 0
        found = npujax.check(kernel, widths, sides, writes, reads, tables["out"])
        verdicts.append(any(each.severity == "error" for each in found))
        assert verdicts[-1] == races_by_brute_force(widths, sides, writes, reads), seed
    assert 10 < sum(verdicts) < 50


@pytest.mark.sampled(1)
def test_members_exchange_through_memory(engine):
    body = """
        g = simt.tiled_partition(simt.this_thread_block(), 8)
        total = x[i]
        for k in pl.range(3):
            ub[0, t] = total
            g.sync()
            total += ub[0, t ^ 1 << k]
            g.sync()
        out[i] = total
    """
    x = np.arange(256, dtype=np.int32) ** 2
    got = run(body, 64, 4, ub=(64, np.int32), x=x, out=ints(256))["out"]
    np.testing.assert_array_equal(got, x.reshape(-1, 8).sum(1).repeat(8))


@pytest.mark.exhaustive
def test_a_sync_waits_for_a_member_that_spins():
    body = """
        g = simt.tiled_partition(simt.this_thread_block(), 8)
        if b == 0:
            if t == 0:
                while simt.atomic_add(flag[0], 0) == 0:
                    pass
                ub[0, 0] = 7
            g.sync()
            out[t] = ub[0, 0]
        elif t == 0:
            simt.atomic_add(flag[0], 1)
    """
    out = ints(8)
    simt_kernel(body, 8, ub=(8, np.int32), flag=ints(1), out=out)[2](ints(1), out)
    assert out.tolist() == [7] * 8
