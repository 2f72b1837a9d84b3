"""Warp functions, against loops over the active lanes."""

import numpy as np
import pytest

from tests.simt.build import ints, refusal, run, some_of
from tests.support import BF16, any_bits, assert_same_bits, ordinary

THREADS = 72  # two warps and a quarter


def test_lane_masks_and_votes_see_only_active_lanes(engine):
    calls = [
        "lane_id()",
        *(f"lanemask_{name}()" for name in ("eq", "lt", "le", "gt", "ge")),
        "warp_active_mask()",
    ]
    calls += [f"warp_{name}({flag})" for flag in ("x[i]", "x[i] > 0") for name in ("ballot", "any", "all")]
    body = "if t % 3:\n" + "".join(f"    out[i, {n}] = simt.{call}\n" for n, call in enumerate(calls))
    x = np.concatenate([np.arange(THREADS) % 5, np.repeat([0, 2, 0], [32, 32, 8])]).astype(np.int32)
    expected = np.zeros((2 * THREADS, len(calls)), np.int64)
    for i in range(2 * THREADS):
        t, lane = i % THREADS, i % THREADS % 32
        active = [k for k in range(32) if t - lane + k < THREADS and (t - lane + k) % 3]
        voters = [k for k in active if x[i - lane + k]]
        masks = [[lane], range(lane), range(lane + 1), range(lane + 1, 32), range(lane, 32)]
        signed = [sum(-(2**31) if k == 31 else 1 << k for k in mask) for mask in masks]
        votes = [sum(1 << k for k in voters), bool(voters), voters == active]
        expected[i] = [lane, *signed, sum(1 << k for k in active), *votes, *votes] if t % 3 else 0
    np.testing.assert_array_equal(run(body, THREADS, 2, x=x, out=np.zeros_like(expected))["out"], expected)


@pytest.mark.parametrize(
    "dtype",
    some_of(
        [np.int32, np.uint32, np.int64, np.uint64, np.float16, BF16, np.float32], np.int64, BF16, np.float32
    ),
)
def test_shuffles_move_every_bit(dtype, engine):
    body = """
        out[0, i] = simt.warp_shfl(x[i], control[i], width=width)
        out[1, i] = simt.warp_shfl_up(x[i], simt.cast(control[i], pl.DT_UINT32), width=width)
        out[2, i] = simt.warp_shfl_down(x[i], 3, width=width)
        out[3, i] = simt.warp_shfl_xor(x[i], 21)
    """
    rng, i = np.random.default_rng(0), np.arange(128)
    x, control, width = any_bits(rng, 128, dtype), rng.integers(0, 32, 128, dtype=np.int32), 8
    got = run(body, 64, 2, x=x, control=control, width=np.int32(width), out=np.zeros((4, 128), dtype))["out"]
    p = i % width
    sources = [
        i - p + control % width,
        np.where(p >= control, i - control, i),
        np.where(p + 3 < width, i + 3, i),
        i ^ 21,
    ]
    assert got.tobytes() == x[np.array(sources)].tobytes()


@pytest.mark.parametrize(
    "dtype", some_of([np.int32, np.uint32, np.float16, np.float32], np.uint32, np.float16)
)
def test_reductions_pair_neighbouring_active_lanes(dtype, engine):
    def tree(values):
        if len(values) == 1:
            return values[0]
        halves = [tree(values[: len(values) // 2]), tree(values[len(values) // 2 :])]
        present = [half for half in halves if half is not None]
        return present[0] + present[1] if len(present) == 2 else next(iter(present), None)

    body = "if t % 5:\n" + "".join(
        f"    out[{n}, t] = simt.warp_reduce_{name}(x[t])\n" for n, name in enumerate(("add", "max", "min"))
    )
    x, expected = ordinary(np.random.default_rng(0), THREADS, dtype), np.zeros((3, THREADS), dtype)
    for t in filter(lambda t: t % 5, range(THREADS)):
        lanes = [x[k] if k < THREADS and k % 5 else None for k in range(t & -32, (t & -32) + 32)]
        present = [value for value in lanes if value is not None]
        expected[:, t] = tree(lanes), max(present), min(present)
    assert_same_bits(run(body, THREADS, x=x, out=np.zeros_like(expected))["out"], expected)


def test_a_value_from_an_inactive_lane_may_be_ignored_but_not_used():
    body = """
        total = x[t]
        for level in pl.range(3):
            total += simt.warp_shfl_down(total, simt.cast(4 >> level, pl.DT_UINT32))
        if t < {}:
            out[t] = total
    """
    x = np.arange(8, dtype=np.int32)
    assert run(body.format(1), 8, x=x, out=ints(8))["out"][0] == 28
    found = refusal(run, body.format(2), 8, x=x, out=ints(8))
    assert (found.code, found.thread, found.source.strip()) == ("inactive-lane", 1, "out[t] = total")


def test_a_shuffle_control_out_of_range_is_a_fault():
    found = refusal(run, "x[t] = simt.warp_shfl(x[t], simt.cast(t + 2, pl.DT_INT32))", 32, x=ints(32))
    assert (found.code, found.thread) == ("out-of-bounds", 30)
