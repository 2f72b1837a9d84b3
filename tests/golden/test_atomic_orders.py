"""`find_order` finds an order for what threads in any interleaving give, and none for what they cannot."""

import functools
import itertools

import jax
import numpy as np
import pytest

import npujax
import npujax.language as pl
from examples import hash_table, histogram
from npujax.golden.atomics import NoOrder, Replay, Undecided, find_order, order_dependent
from npujax.runtime.kernels.function import run_settings
from npujax.simt.grid.lower import run_grid
from tests.golden.interleavings import (
    BLOCKS,
    CAPACITY,
    CASES,
    ROUNDS,
    THREADS,
    Floats,
    Ints,
    N,
    interleaved,
    ints,
    on_three,
    own_index,
    simt,
)

SEEDS = range(4)


@functools.cache
def function_of(kernel):
    return npujax.as_function(kernel, block_dim=BLOCKS)


def outputs_among(function, arrays):
    facts = function.bind(arrays, {}).analysis
    return [arrays[facts.module.parameters.index(output)] for output in facts.outputs]


def sample(name, seed=0):
    """Return a case's function, its inputs, and its outputs after some interleaving."""
    rng = np.random.default_rng(seed)
    function = function_of(CASES[name].kernel)
    inputs = CASES[name].inputs(rng)
    return function, inputs, outputs_among(function, interleaved(CASES[name].twin, inputs, rng))


def gives(found, outputs):
    if not isinstance(found, Replay):
        return False
    pairs = zip(found.outputs, outputs, strict=True)
    return all(np.allclose(a, b, rtol=2**-22 * (a.dtype.kind == "f"), atol=0) for a, b in pairs)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(4)
def test_an_order_is_found_for_any_interleaving(name):
    for seed in SEEDS:
        function, inputs, outputs = sample(name, seed)
        found = find_order(function, inputs, outputs)
        assert gives(found, outputs), (seed, found)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(6)
def test_no_order_gives_a_foreign_value(name):
    for seed in SEEDS:
        function, inputs, outputs = sample(name, seed)
        written = np.flatnonzero(outputs[-1] != outputs_among(function, inputs)[-1])
        outputs[-1].flat[np.random.default_rng(seed).choice(written)] += 100_001
        assert not gives(find_order(function, inputs, outputs), outputs)


@pytest.mark.parametrize("name", ["looped_tickets", "compact_repeats", "two_levels", "hash_table"])
def test_an_order_is_found_for_a_shuffled_run(name):
    function, inputs, _ = sample(name)
    outputs = list(map(np.asarray, function.with_options(order_seed=5)(*inputs).values()))
    found = find_order(function, inputs, outputs)
    assert gives(found, outputs)
    assert len(found.arrays) > len(inputs)  # it took another order than the emulator's own


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["route", "linked_lists", "staged_in_ub"])
def test_the_replay_is_a_kernel_that_gives_its_outputs(name):
    function, inputs, outputs = sample(name)
    replay = find_order(function, inputs, outputs)
    with jax.enable_x64(True):
        outcome = jax.jit(functools.partial(run_grid, run_settings(replay.analysis, function.options)))(
            replay.arrays
        )
    assert not outcome.faults.diagnostics
    for result, output in zip(outcome.results[: len(outputs)], replay.outputs, strict=True):
        np.testing.assert_array_equal(result, output)


@pytest.mark.parametrize(
    "name",
    [
        "bucket_tickets",
        "looped_tickets",
        "compact",
        "expand",
        "by_warp",
        "by_block",
        "two_levels",
        "linked_lists",
    ],
)
def test_a_repeated_ticket_or_payload_is_refuted(name):
    function, inputs, outputs = sample(name)
    out = outputs[-1]
    target = np.flatnonzero(out != out[0])[0]
    out[target] = out[0]
    found = find_order(function, inputs, outputs)
    assert isinstance(found, NoOrder)
    assert found.output == len(outputs) - 1
    assert "line " in found.reason


def test_the_refutation_names_the_line_and_the_elements():
    function, inputs, (counter, out) = sample("two_phases")
    out[7] = out[150]
    found = find_order(function, inputs, [counter, out])
    atomic = next(
        each for each in function.bind(inputs, {}).analysis.statements if "atomic_add" in each.at.text
    )
    assert f"line {atomic.at.line} " in found.reason
    assert found.elements.tolist() == [7, 150]


def test_a_threads_tickets_may_not_fall():
    function, inputs, (counter, out) = sample("looped_tickets")
    thread = np.flatnonzero(inputs[0][:N] == inputs[0][N : 2 * N])[0]
    out[[thread, N + thread]] = out[[N + thread, thread]]
    found = find_order(function, inputs, [counter, out])
    assert "later atomic" in found.reason
    assert {thread, N + thread} <= set(found.elements.tolist())


def test_a_threads_values_may_not_swap_their_slots():
    function, inputs, (counter, out) = sample("compact")
    x = inputs[0]
    thread = np.flatnonzero((x[:N] > 0) & (x[N : 2 * N] > 0))[0]
    slots = np.flatnonzero(np.isin(out, x[[thread, N + thread]]))
    out[slots] = out[slots[::-1]]
    assert isinstance(find_order(function, inputs, [counter, out]), NoOrder)


def test_tickets_may_not_cross_a_barrier():
    function, inputs, (counter, out) = sample("two_phases")
    out[[0, 32]] = out[[32, 0]]
    assert "barrier" in find_order(function, inputs, [counter, out]).reason


def test_a_slot_that_stayed_empty_is_refuted():
    function, inputs, (counter, out) = sample("compact")
    out[5] = 0
    assert find_order(function, inputs, [counter, out]).elements.tolist() == [5]


def test_a_token_in_another_experts_slot_is_refuted():
    function, inputs, (counter, tokens, rows) = sample("route")
    strangers = ~np.isin(tokens[CAPACITY : 2 * CAPACITY], np.flatnonzero(inputs[0] == 0) % N)
    tokens[3] = tokens[CAPACITY + np.flatnonzero(strangers)[0]]
    found = find_order(function, inputs, [counter, tokens, rows])
    assert (found.output, found.elements.tolist()) == (1, [3])


@pytest.mark.parametrize(("name", "value"), [("capped_tickets", 0), ("first_visit", 1)])
def test_too_many_winners_are_refuted(name, value):
    function, inputs, (counter, out) = sample(name)
    out[np.flatnonzero(out != value)[0]] = value
    assert isinstance(find_order(function, inputs, [counter, out]), NoOrder)


@pytest.mark.parametrize(("name", "element"), [("route", 4), ("compact", -1), ("last_block", 0)])
def test_an_element_that_is_wrong_in_every_order_is_left_to_the_caller(name, element):
    function, inputs, outputs = sample(name)
    outputs[-1][element] += 3
    replay = find_order(function, inputs, outputs)
    wrong = np.flatnonzero(~np.isclose(replay.outputs[-1], outputs[-1]))
    assert wrong.tolist() == [element % outputs[-1].size]


def test_a_few_values_repeated_in_long_loops_are_found_warp_by_warp():
    function = function_of(CASES["compact"].kernel)
    rng = np.random.default_rng(0)
    x = rng.integers(-5, 40, ROUNDS * N).astype(np.int32)
    warps = x.reshape(-1, 32)
    times = np.cumsum(rng.random((ROUNDS, N // 32)) * rng.lognormal(0, 2, N // 32), axis=0)
    stream = rng.permuted(warps, axis=1)[np.argsort(times.ravel())].ravel()
    out = np.append(stream[stream > 0], ints(np.count_nonzero(x <= 0)))
    outputs = [np.int32([np.count_nonzero(x > 0)]), out]
    assert gives(find_order(function, [x, ints(1), ints(x.size)], outputs), outputs)


def test_outputs_that_were_saved_in_a_wider_type_are_read():
    function, inputs, outputs = sample("compact")
    assert gives(find_order(function, inputs, [output.astype(np.int64) for output in outputs]), outputs)


def test_there_is_one_order_if_no_two_threads_meet():
    function, (x, counter, out), outputs = sample("compact")
    x[1:] = 0
    x[0] = 7
    replay = find_order(function, [x, counter, out], outputs)
    assert replay.outputs[1].tolist() == [7] + [0] * (out.size - 1)


def test_an_output_that_was_not_given_is_not_needed():
    function, inputs, (_, tokens, rows) = sample("route")
    np.testing.assert_array_equal(find_order(function, inputs, [None, None, rows]).outputs[1], tokens)


def test_a_hash_table_that_lost_a_key_is_refuted():
    function, inputs, (table, counts) = sample("hash_table")
    table[np.flatnonzero(table >= 0)[0]] = -1
    assert isinstance(find_order(function, inputs, [table, counts]), NoOrder)


def test_two_keys_may_not_each_have_come_after_the_other():
    function, _, _ = sample("hash_table")
    homes = np.arange(N) + 10
    homes[:2] = 0, 1
    homes[2] = 0
    keys = (homes * pow(7, -1, 256) % 256 + 256 * np.arange(N)).astype(np.int32)
    for cells in itertools.permutations(range(3)):
        table = ints(256, -1)
        table[homes[3:]] = keys[3:]
        table[list(cells)] = keys[:3]
        found = find_order(function, [keys, ints(256, -1), ints(256)], [table, None])
        assert isinstance(found, NoOrder if cells[1] == 0 else Replay), cells


@simt
def crossing(x, counter, out):
    i = own_index()
    if i < 3:
        for j in pl.range(2):
            out[2 * i + j] = pl.simt.atomic_add(counter[x[2 * i + j]], 1)


def test_every_result_of_a_small_kernel_is_decided_as_enumeration_says():
    function = function_of(on_three(crossing))
    cells = np.int32([0, 1, 1, 0, 0, 0])
    legal = set()
    for turns in set(itertools.permutations([0, 0, 1, 1, 2, 2])):
        events = [2 * thread + turns[:time].count(thread) for time, thread in enumerate(turns)]
        legal.add(tuple(cells[events[: events.index(e)]].tolist().count(cells[e]) for e in range(6)))
    for (a, d, e, f), (b, c) in itertools.product(itertools.permutations(range(4)), [(0, 1), (1, 0), (1, 1)]):
        found = find_order(function, [cells, ints(2), ints(6)], [None, np.int32([a, b, c, d, e, f])])
        assert isinstance(found, Replay if (a, b, c, d, e, f) in legal else NoOrder)


@simt
def locked(x, counter, out):
    if pl.simt.thread_idx().x == 0:
        while pl.simt.atomic_cas(counter[0], 0, 1) != 0:
            pass
        out[pl.simt.block_idx().x] = x[0]
        x[0] = x[0] + 1
        pl.simt.threadfence()
        pl.simt.atomic_exch(counter[0], 0)


def test_the_holders_of_a_lock_are_not_decided():
    function = function_of(on_three(locked))
    inputs = [ints(1), ints(1), ints(BLOCKS)]
    assert isinstance(find_order(function, inputs, [np.int32([3]), ints(1), np.int32([0, 1, 2])]), Replay)
    for out in ([2, 0, 1], [0, 0, 0]):
        found = find_order(function, inputs, [np.int32([max(out) + 1]), ints(1), np.int32(out)])
        assert isinstance(found, Undecided)
        assert "not decided" in found.reason


@simt
def handed_on(x, counter, out):
    first = pl.simt.cast(0, pl.DT_INT32)
    if own_index() == 0:
        first = pl.simt.atomic_add(counter[0], 1)
        out[0] = first
    shared = pl.simt.warp_shfl(first, 0)
    if own_index() == 1 and shared >= 0:
        out[1] = pl.simt.atomic_add(counter[0], 1)


@simt
def two_tickets(counter, out):
    out[2 * pl.simt.block_idx().x + pl.simt.thread_idx().x] = pl.simt.atomic_add(counter[0], 1)


@pl.jit
def in_turns(turn: Ints, counter: Ints, out: Ints):
    with pl.section_vector():
        while turn[0] != pl.get_block_idx():
            pass
        two_tickets[2](counter, out)
        turn[0] = turn[0] + 1


@pytest.mark.parametrize(
    ("kernel", "legal", "illegal"),
    [(on_three(handed_on), [0, 1], [1, 0]), (in_turns, [1, 0, 2, 3, 5, 4], [2, 3, 0, 1, 4, 5])],
)
def test_tickets_may_not_cross_a_shuffle_or_a_polled_flag(kernel, legal, illegal):
    function = function_of(kernel)
    inputs = [ints(1), ints(1), ints(len(legal))]
    unknown = [None] * (len(outputs_among(function, inputs)) - 1)
    assert find_order(function, inputs, [*unknown, np.int32(legal)]).outputs[-1].tolist() == legal
    found = find_order(function, inputs, [*unknown, np.int32(illegal)])
    assert not isinstance(found, Replay) or found.outputs[-1].tolist() == legal


@simt
def scaled_tickets(counter, out, by):
    out[own_index()] = pl.simt.atomic_add(counter[0], 1) * by


@pl.jit
def scaled_kernel(counter: Ints, out: Ints, by: pl.DT_INT32):
    with pl.section_vector():
        scaled_tickets[THREADS](counter, out, by)


@pytest.mark.parametrize("counters", [1, 20_000])
def test_a_scalar_argument_and_a_large_tensor(counters):
    outputs = [np.append(np.int32(N), ints(counters - 1)), 3 * np.arange(N, dtype=np.int32)[::-1]]
    assert gives(find_order(function_of(scaled_kernel), [ints(counters), ints(N), 3], outputs), outputs)


@simt
def statistics(x, sums, extremes, copy):
    i = own_index()
    pl.simt.atomic_add(sums[0], x[i])
    pl.simt.atomic_max(extremes[0], x[i])
    pl.simt.atomic_min(extremes[1], x[i])
    copy[i] = i


@pl.jit
def statistics_kernel(x: Floats, sums: Floats, extremes: Floats, copy: Ints):
    with pl.section_vector():
        statistics[THREADS](x, sums, extremes, copy)


@pytest.mark.parametrize(
    ("kernel", "shapes", "expected"),
    [
        (statistics_kernel, [(N,), (1,), (2,), (N,)], [False, False, False]),
        (histogram.histogram, [], [False]),
        (hash_table.hash_table, [], [True, True]),
        (CASES["route"].kernel, [(9,)] * 5, [False, True, True]),
        (CASES["staged_in_ub"].kernel, [(9,)] * 3, [False, True]),
        (CASES["records"].kernel, [(9,)] * 3, [False, True]),
        (CASES["last_writer"].kernel, [(9,)] * 3, [True]),
        (on_three(locked), [(9,)] * 3, [True, True, True]),
    ],
)
def test_which_outputs_depend_on_the_order(kernel, shapes, expected):
    assert order_dependent(function_of(kernel).describe(shapes).analysis) == expected
