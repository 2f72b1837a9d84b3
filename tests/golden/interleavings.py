"""Kernels whose results depend on the order of atomics, each with a twin in plain Python.

A twin is a generator for one thread. It yields wherever another thread may come in between, and yields the
name of a group to wait for all of that group. `interleaved` runs such threads in a random order.
"""

import collections
import dataclasses
import types
from collections.abc import Callable

import numpy as np

import npujax.language as pl

BLOCKS, THREADS, ROUNDS = 3, 64, 4
N = BLOCKS * THREADS
BUCKETS, CAPACITY, WIDTH, SLOTS = 4, 80, 3, 256
Ints = pl.Tensor[[pl.STATIC], pl.DT_INT32]
Floats = pl.Tensor[[pl.STATIC], pl.DT_FP32]
TILE = pl.TileType(shape=[1, THREADS], dtype=pl.DT_INT32)
simt = pl.vector_function(mode="simt", max_threads=THREADS)


@dataclasses.dataclass(frozen=True)
class Case:
    kernel: object
    inputs: Callable  # takes a random generator
    twin: Callable  # takes a `Thread`, and then the arguments


Thread = collections.namedtuple("Thread", "block thread index ub")
CASES = {}


def case(kernel, inputs):
    def register(twin):
        CASES[twin.__name__.removesuffix("_twin")] = Case(kernel, inputs, twin)
        return twin

    return register


def interleaved(twin, inputs, rng):
    """Return the arguments after all threads have run, each at a random speed of its own."""
    arrays = [array.copy() for array in inputs]
    ubs = [types.SimpleNamespace() for _ in range(BLOCKS)]
    threads = [Thread(index // THREADS, index % THREADS, index, ubs[index // THREADS]) for index in range(N)]
    running = [twin(thread, *arrays) for thread in threads]
    speeds = rng.lognormal(0, rng.choice([0, 1, 3]), N)
    is_ready = np.ones(N, bool)
    waiting = collections.defaultdict(list)
    while is_ready.any():
        index = rng.choice(N, p=speeds * is_ready / speeds[is_ready].sum())
        request = next(running[index], "done")
        is_ready[index] = request is None
        if request not in (None, "done"):
            size = {"warp": 32, "block": THREADS, "grid": N}[request]
            group = waiting[request, index // size]
            group.append(index)
            if len(group) == size:
                is_ready[group] = True
                group.clear()
    assert not any(waiting.values())
    return arrays


def add(array, index, amount=1):
    old = array[index]
    array[index] = old + amount
    return old


def ints(size, value=0):
    return np.full(size, value, np.int32)


def drawn(rng, low, high, size=N):
    return rng.integers(low, high, size).astype(np.int32)


def floats(rng, size):
    return rng.standard_normal(size).astype(np.float32)


@pl.vector_function(mode="simt")
def own_index() -> pl.DT_INT32:
    return pl.simt.cast(pl.simt.block_idx().x * THREADS + pl.simt.thread_idx().x, pl.DT_INT32)


def on_three(function):
    """Return a kernel that launches a function of three integer tensors."""

    @pl.jit
    def kernel(x: Ints, counter: Ints, out: Ints):
        with pl.section_vector():
            function[THREADS](x, counter, out)

    return kernel


def with_tiles(function):
    @pl.jit
    def kernel(x: Ints, counter: Ints, out: Ints):
        local = pl.make_tile(TILE, addr=0)
        shared = pl.make_tile(TILE, addr=256)
        staged = pl.make_tile(TILE, addr=512)
        with pl.section_vector():
            function[THREADS](x, counter, out, local, shared, staged)

    return kernel


@simt
def bucket_tickets(x, counter, out):
    i = own_index()
    out[i] = pl.simt.atomic_add(counter[x[i]], 1) * 2 + 1000 * x[i]


@case(on_three(bucket_tickets), lambda rng: [drawn(rng, 0, BUCKETS), drawn(rng, 0, 9, BUCKETS), ints(N)])
def bucket_tickets_twin(me, x, counter, out):
    yield
    out[me.index] = add(counter, x[me.index]) * 2 + 1000 * x[me.index]


@simt
def offsets(x, counter, out):
    out[own_index()] = pl.simt.atomic_add(counter[0], x[own_index()])


@case(on_three(offsets), lambda rng: [drawn(rng, 0, 5), ints(1), ints(N)])
def offsets_twin(me, x, counter, out):
    yield
    out[me.index] = add(counter, 0, x[me.index])


CASES["balance"] = Case(
    CASES["offsets"].kernel, lambda rng: [drawn(rng, -5, 6), ints(1), ints(N)], offsets_twin
)


@simt
def looped_tickets(x, counter, out):
    for i in pl.range(own_index(), ROUNDS * N, N):
        out[i] = pl.simt.atomic_add(counter[x[i]], 1)


@case(on_three(looped_tickets), lambda rng: [drawn(rng, 0, 2, ROUNDS * N), ints(2), ints(ROUNDS * N)])
def looped_tickets_twin(me, x, counter, out):
    for i in range(me.index, ROUNDS * N, N):
        yield
        out[i] = add(counter, x[i])


@simt
def two_phases(x, counter, out):
    if pl.simt.thread_idx().x < 32:
        out[own_index()] = pl.simt.atomic_add(counter[0], 1)
    pl.simt.syncthreads()
    if pl.simt.thread_idx().x >= 32:
        out[own_index()] = pl.simt.atomic_add(counter[0], 1)


@case(on_three(two_phases), lambda rng: [ints(1), ints(1), ints(N)])
def two_phases_twin(me, x, counter, out):
    for phase in range(2):
        yield
        if me.thread // 32 == phase:
            out[me.index] = add(counter, 0)
        yield "block"


@simt
def capped_tickets(x, counter, out):
    i = own_index()
    slot = pl.simt.atomic_add(counter[x[i]], 1)
    if slot < 20:
        out[i] = slot
    else:
        out[i] = -1


@case(on_three(capped_tickets), lambda rng: [drawn(rng, 0, BUCKETS), ints(BUCKETS), ints(N)])
def capped_tickets_twin(me, x, counter, out):
    yield
    slot = add(counter, x[me.index])
    out[me.index] = slot if slot < 20 else -1


@simt
def compact(x, counter, out):
    for i in pl.range(own_index(), ROUNDS * N, N):
        if x[i] > 0:
            out[pl.simt.atomic_add(counter[0], 1)] = x[i]


def values_below(limit):
    return lambda rng: [drawn(rng, -limit // 3, limit, ROUNDS * N), ints(1), ints(ROUNDS * N)]


@case(on_three(compact), values_below(2**30))
def compact_twin(me, x, counter, out):
    for i in range(me.index, ROUNDS * N, N):
        yield
        if x[i] > 0:
            out[add(counter, 0)] = x[i]


CASES["compact_repeats"] = dataclasses.replace(CASES["compact"], inputs=values_below(100))


@simt
def partition(x, counter, out):
    value = x[own_index()]
    if value % 2 == 0:
        out[pl.simt.atomic_add(counter[0], 1)] = value
    else:
        out[pl.simt.atomic_sub(counter[1], 1) - 1] = value


@case(on_three(partition), lambda rng: [drawn(rng, 1, 50), np.int32([0, N]), ints(N)])
def partition_twin(me, x, counter, out):
    yield
    out[add(counter, 1, -1) - 1 if x[me.index] % 2 else add(counter, 0)] = x[me.index]


@simt
def expand(x, counter, out):
    count = x[own_index()] % 4
    start = pl.simt.atomic_add(counter[0], pl.simt.cast(count, pl.DT_INT32))
    for j in pl.range(count):
        out[start + j] = x[own_index()] // 4 + pl.simt.cast(j, pl.DT_INT32)


@case(on_three(expand), lambda rng: [drawn(rng, 4, 2**30), ints(1), ints(3 * N)])
def expand_twin(me, x, counter, out):
    count = x[me.index] % 4
    yield
    start = add(counter, 0, count)
    out[start : start + count] = x[me.index] // 4 + np.arange(count)


CASES["expand_repeats"] = dataclasses.replace(
    CASES["expand"], inputs=lambda rng: [drawn(rng, 4, 400), ints(1), ints(3 * N)]
)


@simt
def route(experts, x, counter, tokens, rows):
    i = own_index()
    first = pl.simt.atomic_add(counter[experts[i]], 1)
    second = pl.simt.atomic_add(counter[experts[N + i]], 1)
    if first < CAPACITY:
        tokens[experts[i] * CAPACITY + first] = i
        for j in pl.range(WIDTH):
            rows[(experts[i] * CAPACITY + first) * WIDTH + j] = x[i * WIDTH + j] * 0.3
    if second < CAPACITY:
        tokens[experts[N + i] * CAPACITY + second] = i
        for j in pl.range(WIDTH):
            rows[(experts[N + i] * CAPACITY + second) * WIDTH + j] = x[i * WIDTH + j] * 0.3


@pl.jit
def route_kernel(experts: Ints, x: Floats, counter: Ints, tokens: Ints, rows: Floats):
    with pl.section_vector():
        route[THREADS](experts, x, counter, tokens, rows)


def route_inputs(rng):
    experts = np.argsort(rng.random((BUCKETS, N)) * [[1], [1], [1], [2]], axis=0)[:2].astype(np.int32)
    rows = np.zeros(BUCKETS * CAPACITY * WIDTH, np.float32)
    return [experts.ravel(), floats(rng, N * WIDTH), ints(BUCKETS), ints(BUCKETS * CAPACITY, -1), rows]


@case(route_kernel, route_inputs)
def route_twin(me, experts, x, counter, tokens, rows):
    for expert in experts[me.index :: N]:
        yield
        slot = add(counter, expert)
        if slot < CAPACITY:
            tokens[expert * CAPACITY + slot] = me.index
            # In float64, so that some products are a rounding off.
            rows.reshape(-1, WIDTH)[expert * CAPACITY + slot] = x.reshape(N, WIDTH)[me.index] * np.float64(
                0.3
            )


@simt
def capped_floats(x, counter, out):
    for i in pl.range(own_index(), ROUNDS * N, N):
        if x[i] > 0.0:
            slot = pl.simt.atomic_add(counter[0], 1)
            if slot < N:
                out[slot] = x[i] * 0.3


@pl.jit
def capped_floats_kernel(x: Floats, counter: Ints, out: Floats):
    with pl.section_vector():
        capped_floats[THREADS](x, counter, out)


@case(capped_floats_kernel, lambda rng: [floats(rng, ROUNDS * N), ints(1), np.zeros(N, np.float32)])
def capped_floats_twin(me, x, counter, out):
    for i in range(me.index, ROUNDS * N, N):
        yield
        if x[i] > 0:
            slot = add(counter, 0)
            if slot < N:
                out[slot] = x[i] * np.float64(0.3)


@simt
def by_warp(x, counter, out):
    value = x[own_index()]
    kept = pl.simt.warp_ballot(value > 0)
    start = pl.simt.cast(0, pl.DT_INT32)
    if pl.simt.lane_id() == 0:
        start = pl.simt.atomic_add(counter[0], pl.simt.cast(pl.simt.popcount(kept), pl.DT_INT32))
    slot = pl.simt.warp_shfl(start, 0) + pl.simt.popcount(kept & pl.simt.lanemask_lt())
    if value > 0:
        out[slot] = value


@case(on_three(by_warp), lambda rng: [drawn(rng, -9, 9), ints(1), ints(N)])
def by_warp_twin(me, x, counter, out):
    yield
    if me.thread % 32 == 0:
        values = x[me.index : me.index + 32]
        kept = values[values > 0]
        start = add(counter, 0, kept.size)
        out[start : start + kept.size] = kept


@simt
def by_block(x, counter, out, local, shared, staged):
    if pl.simt.thread_idx().x == 0:
        shared[0, 0] = pl.simt.atomic_add(counter[0], THREADS)
    pl.simt.syncthreads()
    out[own_index()] = shared[0, 0] + pl.simt.cast(pl.simt.thread_idx().x, pl.DT_INT32)


@case(with_tiles(by_block), lambda rng: [ints(1), ints(1), ints(N)])
def by_block_twin(me, x, counter, out):
    yield
    if me.thread == 0:
        me.ub.start = add(counter, 0, THREADS)
    yield "block"
    out[me.index] = me.ub.start + me.thread


@pl.vector_function(mode="simt")
def local_slot(keeps: pl.DT_BOOL, local) -> pl.DT_INT32:
    if pl.simt.thread_idx().x == 0:
        local[0, 0] = 0
    pl.simt.syncthreads()
    slot = pl.simt.cast(0, pl.DT_INT32)
    if keeps:
        slot = pl.simt.atomic_add(local[0, 0], 1)
    pl.simt.syncthreads()
    return slot


@pl.vector_function(mode="simt")
def block_start(counter, local, shared) -> pl.DT_INT32:
    if pl.simt.thread_idx().x == 0:
        shared[0, 0] = pl.simt.atomic_add(counter[0], local[0, 0])
    pl.simt.syncthreads()
    return shared[0, 0]


def two_level_slot(me, keeps, counter):
    me.ub.count = ints(1)
    yield "block"
    slot = add(me.ub.count, 0) if keeps else 0
    yield "block"
    if me.thread == 0:
        me.ub.start = add(counter, 0, me.ub.count[0])
    yield "block"
    return me.ub.start + slot


@simt
def two_levels(x, counter, out, local, shared, staged):
    value = x[own_index()]
    slot = local_slot(value > 0, local)
    start = block_start(counter, local, shared)
    if value > 0:
        out[start + slot] = value


@case(with_tiles(two_levels), lambda rng: [drawn(rng, -(2**29), 2**30), ints(1), ints(N)])
def two_levels_twin(me, x, counter, out):
    slot = yield from two_level_slot(me, x[me.index] > 0, counter)
    if x[me.index] > 0:
        out[slot] = x[me.index]


CASES["two_levels_repeats"] = dataclasses.replace(
    CASES["two_levels"], inputs=lambda rng: [drawn(rng, -3, 6), ints(1), ints(N)]
)


@simt
def staged_in_ub(x, counter, out, local, shared, staged):
    value = x[own_index()]
    slot = local_slot(value > 0, local)
    if value > 0:
        staged[0, slot] = value
    start = block_start(counter, local, shared)
    if pl.simt.thread_idx().x < local[0, 0]:
        out[start + pl.simt.thread_idx().x] = staged[0, pl.simt.thread_idx().x]


CASES["staged_in_ub"] = dataclasses.replace(CASES["two_levels"], kernel=with_tiles(staged_in_ub))


@simt
def two_level_tickets(x, counter, out, local, shared, staged):
    keeps = x[own_index()] > 0
    slot = local_slot(keeps, local)
    start = block_start(counter, local, shared)
    if keeps:
        out[own_index()] = start + slot


@case(with_tiles(two_level_tickets), lambda rng: [drawn(rng, -3, 6), ints(1), ints(N, -1)])
def two_level_tickets_twin(me, x, counter, out):
    slot = yield from two_level_slot(me, x[me.index] > 0, counter)
    if x[me.index] > 0:
        out[me.index] = slot


@simt
def shuffle_tile(x, local, staged):
    staged[0, pl.simt.atomic_add(local[0, 0], 1)] = x[own_index()]


@pl.jit
def stored_tile(x: Ints, out: pl.Tensor[[BLOCKS, THREADS], pl.DT_INT32]):
    local = pl.make_tile(TILE, addr=0)
    staged = pl.make_tile(TILE, addr=256)
    with pl.section_vector():
        pl.expands(local, 0)
        shuffle_tile[THREADS](x, local, staged)
        pl.store(out, staged, [pl.get_block_idx(), 0])


@case(stored_tile, lambda rng: [drawn(rng, 1, 100), ints((BLOCKS, THREADS))])
def stored_tile_twin(me, x, out):
    me.ub.count = ints(1)
    yield "block"
    out[me.block, add(me.ub.count, 0)] = x[me.index]


@simt
def last_block(x, counter, out, local, shared, staged):
    block = pl.simt.cast(pl.simt.block_idx().x, pl.DT_INT32)
    if pl.simt.thread_idx().x == 0:
        x[block] = x[block] * 2
        pl.simt.threadfence()
        shared[0, 0] = pl.simt.atomic_add(counter[0], 1)
    pl.simt.syncthreads()
    if shared[0, 0] == BLOCKS - 1 and pl.simt.thread_idx().x == 0:
        total = x[0]
        for other in pl.range(1, BLOCKS):
            total = total + x[other]
        out[0] = total
        out[1] = block
        counter[0] = 0


@case(with_tiles(last_block), lambda rng: [drawn(rng, 1, 100, BLOCKS), ints(1), ints(2, -1)])
def last_block_twin(me, x, counter, out):
    if me.thread == 0:
        x[me.block] *= 2
        yield
        if add(counter, 0) == BLOCKS - 1:
            yield
            out[:] = x.sum(), me.block
            counter[0] = 0


@simt
def linked_lists(x, counter, out):
    out[own_index()] = pl.simt.atomic_exch(counter[x[own_index()]], own_index())


@case(on_three(linked_lists), lambda rng: [drawn(rng, 0, BUCKETS), ints(BUCKETS, -1), ints(N)])
def linked_lists_twin(me, x, counter, out):
    yield
    out[me.index] = counter[x[me.index]]
    counter[x[me.index]] = me.index


@simt
def last_writer(x, counter, out):
    pl.simt.atomic_exch(counter[x[own_index()]], own_index())


@case(on_three(last_writer), lambda rng: [drawn(rng, 0, BUCKETS), ints(BUCKETS, -1), ints(1)])
def last_writer_twin(me, x, counter, out):
    yield
    counter[x[me.index]] = me.index


@simt
def running_max(x, counter, out):
    out[own_index()] = pl.simt.atomic_max(counter[0], x[own_index()])


@case(on_three(running_max), lambda rng: [drawn(rng, 0, 500), ints(1, -(2**31)), ints(N)])
def running_max_twin(me, x, counter, out):
    yield
    out[me.index] = counter[0]
    counter[0] = max(counter[0], x[me.index])


@simt
def records(x, counter, out):
    if x[own_index()] < pl.simt.atomic_min(counter[0], x[own_index()]):
        out[own_index()] = 1


@case(on_three(records), lambda rng: [drawn(rng, 0, 500), ints(1, 1000), ints(N)])
def records_twin(me, x, counter, out):
    yield
    out[me.index] = x[me.index] < counter[0]
    counter[0] = min(counter[0], x[me.index])


@simt
def first_visit(x, counter, out):
    if pl.simt.atomic_exch(counter[x[own_index()]], 1) == 0:
        out[own_index()] = 1


@case(on_three(first_visit), lambda rng: [drawn(rng, 0, 30), ints(30), ints(N)])
def first_visit_twin(me, x, counter, out):
    yield
    out[me.index] = counter[x[me.index]] == 0
    counter[x[me.index]] = 1


@simt
def hash_table(x, counter, out):
    key = x[own_index()]
    slot = key * 7 % SLOTS
    while True:
        owner = pl.simt.atomic_cas(counter[slot], -1, key)
        if owner == -1 or owner == key:
            break
        slot = (slot + 1) % SLOTS
    pl.simt.atomic_add(out[slot], 1)


@case(on_three(hash_table), lambda rng: [rng.choice(drawn(rng, 0, 10**6), N), ints(SLOTS, -1), ints(SLOTS)])
def hash_table_twin(me, x, table, counts):
    key = x[me.index]
    slot = key * 7 % SLOTS
    yield
    while table[slot] not in (-1, key):
        slot = (slot + 1) % SLOTS
        yield
    table[slot] = key
    counts[slot] += 1


@simt
def first_with_each_key(x, counter, out):
    key = x[own_index()]
    if pl.simt.atomic_cas(counter[key], -1, key) == -1:
        out[key] = own_index()


@case(on_three(first_with_each_key), lambda rng: [drawn(rng, 0, 30), ints(30, -1), ints(30, -1)])
def first_with_each_key_twin(me, x, table, out):
    key = x[me.index]
    yield
    if table[key] == -1:
        table[key] = key
        out[key] = me.index


@simt
def ring(x, counter, out):
    out[pl.simt.atomic_add(counter[0], 1) % SLOTS] = x[own_index()]


@case(on_three(ring), lambda rng: [drawn(rng, 1, 1000), ints(1, 200), ints(SLOTS)])
def ring_twin(me, x, counter, out):
    yield
    out[add(counter, 0) % SLOTS] = x[me.index]


@simt
def free_list(x, counter, out):
    out[own_index()] = x[pl.simt.atomic_sub(counter[0], 1) - 1]


@case(on_three(free_list), lambda rng: [drawn(rng, 1, 10**5), ints(1, N), ints(N)])
def free_list_twin(me, x, counter, out):
    yield
    out[me.index] = x[add(counter, 0, -1) - 1]


@simt
def until_full(x, counter, out):
    for i in pl.range(own_index(), ROUNDS * N, N):
        slot = pl.simt.atomic_add(counter[0], 1)
        if slot >= SLOTS:
            return
        out[slot] = x[i]


@case(on_three(until_full), lambda rng: [drawn(rng, 1, 2**30, ROUNDS * N), ints(1), ints(SLOTS)])
def until_full_twin(me, x, counter, out):
    for i in range(me.index, ROUNDS * N, N):
        yield
        slot = add(counter, 0)
        if slot >= SLOTS:
            return
        out[slot] = x[i]


# Many of these products are neighbouring floats, so a rounding can make one look like another.
CASES["crowded_floats"] = dataclasses.replace(
    CASES["capped_floats"],
    inputs=lambda rng: [1 + floats(rng, ROUNDS * N) / 1000, ints(1), np.zeros(N, np.float32)],
)
