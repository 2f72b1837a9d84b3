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
