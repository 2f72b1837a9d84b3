"""Flash attention on a Cube core and two vector cores, with the cross-core flags written by hand.

A step takes 128 queries and 128 keys of one head through four stages:

    Cube: score -> vector: weigh -> Cube: mix -> vector: accumulate

Each vector core has half of the queries. The first two stages run two steps ahead of the others, so that
neither kind of core waits long for the other. Auto Mutex orders the pipes within each core.
"""

import numpy as np

import npujax.language as pl
from npujax.language import Vf as vf

TILE = 128  # queries, and keys, in a step
HALF = 64  # queries on a vector core
DEPTH = 128  # numbers in a query, a key or a value
LANES = 64  # float32 numbers in a register
PITCH = HALF + 1  # rows in a strip of the weights; the spare one avoids bank conflicts
AHEAD = 2
SCALE = DEPTH**-0.5
LOWEST = -1e30

Heads = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC, DEPTH], pl.DT_FP16]
Memory = pl.MemorySpace
Pipe = pl.PipeType

# Three double buffers pass between the cores. Each has a flag for "a slot is full" and one for "is free".
SCORES_FULL, SCORES_FREE, WEIGHTS_FULL, WEIGHTS_FREE, MIXED_FULL, MIXED_FREE = range(6)


def tiles(memory, shape, dtype, address, mutex_ids, layout=None, compact=None, full=None, free=None):
    kind = pl.TileType(shape, dtype, memory, valid_shape=[-1, -1], layout=layout, compact=compact)
    # Only a kernel with `pipeline=` uses fwd_ids and bwd_ids: see pipelined_attention.py.
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids=mutex_ids, fwd_ids=full, bwd_ids=free)


def make_buffers():
    f16 = pl.DT_FP16
    f32 = pl.DT_FP32
    square = [TILE, TILE]
    half = [HALF, TILE]
    column = [HALF, 1]

    scores = tiles(Memory.Vec, half, f32, 0x00000, [0, 1], full=[SCORES_FULL], free=[SCORES_FREE])
    weights = tiles(Memory.Mat, square, f16, 0x00000, [2, 3], full=[WEIGHTS_FULL], free=[WEIGHTS_FREE])
    mixed = tiles(Memory.Vec, half, f32, 0x10000, [4, 5], full=[MIXED_FULL], free=[MIXED_FREE])

    queries = tiles(Memory.Mat, square, f16, 0x10000, [6, 7])
    keys = tiles(Memory.Mat, square, f16, 0x20000, [8, 9], layout=pl.ZN)
    values = tiles(Memory.Mat, square, f16, 0x30000, [10, 11])
    left = tiles(Memory.Left, square, f16, 0, [12, 13], compact=1)
    right = tiles(Memory.Right, square, f16, 0, [14, 15], compact=1)
    product = tiles(Memory.Acc, square, f32, 0, [16, 17], compact=1)

    strips = tiles(Memory.Vec, [PITCH, TILE], f16, 0x20000, [18, 19], layout=pl.NZ)
    output = tiles(Memory.Vec, half, f32, 0x29000, [20])
    result = tiles(Memory.Vec, half, f16, 0x31000, [21])
    peaks = tiles(Memory.Vec, column, f32, 0x35000, [22])
    step_peaks = tiles(Memory.Vec, column, f32, 0x35100, [23])
    totals = tiles(Memory.Vec, column, f32, 0x35200, [24])
    # `weigh` leaves these two for `accumulate`, so they need AHEAD + 1 slots.
    decays = tiles(Memory.Vec, column, f32, 0x35300, [25, 26, 27])
    step_totals = tiles(Memory.Vec, column, f32, 0x35600, [28, 29, 30])

    cube = pl.make_tuple(queries=queries, keys=keys, values=values, left=left, right=right, product=product)
    softmax = pl.make_tuple(
        peaks=peaks, step_peaks=step_peaks, totals=totals, step_totals=step_totals, decays=decays
    )
    vector = pl.make_tuple(strips=strips, output=output, result=result, softmax=softmax)
    return scores, weights, mixed, cube, vector


def tile_count(size):
    return (size + TILE - 1) // TILE


def this_block():
    return pl.get_block_idx() // pl.get_subblock_num()


def count_steps(q, k):
    """Return the number of this block's steps. The blocks take tiles of queries in turn."""
    blocks = pl.get_block_num()
    query_tiles = q.shape[0] * tile_count(q.shape[1])
    return (query_tiles - this_block() + blocks - 1) // blocks * tile_count(k.shape[1])


def make_step(number, q, k):
    """Return where the queries and keys of this block's step `number` start, and how many there are."""
    query_tile = number // tile_count(k.shape[1]) * pl.get_block_num() + this_block()
    query = query_tile % tile_count(q.shape[1]) * TILE
    key = number % tile_count(k.shape[1]) * TILE
    return pl.struct(
        "Step",
        slot=number % (AHEAD + 1),
        head=query_tile // tile_count(q.shape[1]),
        query=query,
        queries=pl.min(TILE, q.shape[1] - query),
        key=key,
        keys=pl.min(TILE, k.shape[1] - key),
        keys_left=k.shape[1] - key,
    )


def own_rows(step):
    """Return the first of the step's queries that this vector core has, and their number."""
    half = (step.queries + 1) // 2  # as DualModeSplitM divides them
    first = pl.get_subblock_idx() * half
    return first, pl.min(half, step.queries - first)


def shaped(tile, rows, columns):
    pl.set_validshape(tile, [rows, columns])
    return tile


def multiply(target, a, b, rows, inner, columns, cube):
    """Multiply two matrices in L1, and give each vector core half of the product's rows."""
    left = shaped(cube.left.next(), rows, inner)
    right = shaped(cube.right.next(), inner, columns)
    product = shaped(cube.product.next(), rows, columns)
    pl.move(left, a)
    pl.move(right, b)
    pl.matmul(product, left, right)
    pl.move(target, product, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)


@pl.vector_function
def raise_peaks(scores, step_peaks, peaks, decays, rows, columns):
    """Update each row's largest score. `decays` gets the factor by which its earlier weights shrink."""
    every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    in_low = vf.update_mask(columns, dtype=pl.DT_FP32)
    in_high = vf.update_mask(pl.max(columns - LANES, 0), dtype=pl.DT_FP32)
    lowest = vf.full(LOWEST, every, dtype=pl.DT_FP32)
    for row in pl.range(rows):
        low = vf.load_align(scores, row * TILE)
        high = vf.load_align(scores, row * TILE + LANES)
        high = vf.select(high, lowest, in_high)
        larger = vf.max(low, high, in_low)
        peak = vf.reduce_max(larger, in_low)
        vf.store_align(step_peaks + row, peak, every, dist=pl.StoreDist.FIRST_ELEMENT)
    vf.mem_bar(mode=pl.MemBarMode.VST_VLD)

    in_rows = vf.update_mask(rows, dtype=pl.DT_FP32)
    old = vf.load_align(peaks, 0)
    new = vf.load_align(step_peaks, 0)
    new = vf.muls(new, SCALE, in_rows)
    new = vf.max(new, old, in_rows)
    decay = vf.exp_sub(old, new, in_rows)
    vf.store_align(peaks, new, in_rows)
    vf.store_align(decays, decay, in_rows)


@pl.vector_function
def exponentiate(scores, peaks, strips, step_totals, rows, columns):
    """Write the weights exp(score - peak) as float16 in the NZ layout, and the sum of each row."""
    every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    every_f16 = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP16)
    in_low = vf.update_mask(columns, dtype=pl.DT_FP32)
    in_high = vf.update_mask(pl.max(columns - LANES, 0), dtype=pl.DT_FP32)
    vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
    for row in pl.range(rows):
        peak = vf.load_align(peaks, row, dist=pl.LoadDist.BRC_B32)
        low = vf.load_align(scores, row * TILE)
        high = vf.load_align(scores, row * TILE + LANES)
        low = vf.muls(low, SCALE, in_low)
        high = vf.muls(high, SCALE, in_high)
        low = vf.exp_sub(low, peak, in_low)  # the lanes beyond the last key become 0
        high = vf.exp_sub(high, peak, in_high)
        both = vf.add(low, high, every)
        total = vf.reduce_sum(both, every)
        vf.store_align(step_totals + row, total, every, dist=pl.StoreDist.FIRST_ELEMENT)

        # A cast leaves its results in the even lanes, so those of the two registers make up the row.
        low_f16 = vf.astype(low, every, dtype=pl.DT_FP16)
        high_f16 = vf.astype(high, every, dtype=pl.DT_FP16)
        weights, _ = vf.de_interleave(low_f16, high_f16)
        # Each block of 16 weights goes to another strip, and the pointer then moves on to the next row.
        vf.store_align(
            strips,
            weights,
            every_f16,
            data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY,
            block_stride=PITCH,
            repeat_stride=1,
            post_update=True,
        )


@pl.vector_function
def decay_and_add(output, mixed, totals, step_totals, decays, rows):
    """Shrink each row's output and total weight by its decay, and add those of this step."""
    every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    for row in pl.range(rows):
        decay = vf.load_align(decays, row, dist=pl.LoadDist.BRC_B32)
        for column in pl.range(0, DEPTH, LANES):
            sums = vf.load_align(output, row * DEPTH + column)
            terms = vf.load_align(mixed, row * DEPTH + column)
            sums = vf.mul_dst_add(decay, terms, every)
            vf.store_align(output + row * DEPTH + column, sums, every)

    in_rows = vf.update_mask(rows, dtype=pl.DT_FP32)
    decay = vf.load_align(decays, 0)
    total = vf.load_align(totals, 0)
    step_total = vf.load_align(step_totals, 0)
    total = vf.mul_dst_add(decay, step_total, in_rows)
    vf.store_align(totals, total, in_rows)


def score(step, q, k, scores, cube):
    """Stage 1, on the Cube: scores = queries @ keys.T."""
    if step.key == 0:
        pl.load(shaped(cube.queries.next(), step.queries, DEPTH), q, [step.head, step.query, 0])
    keys = shaped(cube.keys.next(), DEPTH, step.keys)
    pl.load(keys, k, [step.head, step.key, 0], order=[2, 1])
    multiply(scores.next(), cube.queries.current(), keys, step.queries, DEPTH, step.keys, cube)


def weigh(step, scores, weights, vector):
    """Stage 2, on each vector core: turn its rows of scores into weights, and put those in L1."""
    first, rows = own_rows(step)
    softmax = vector.softmax
    own_scores = scores.next()
    peaks = softmax.peaks.current()
    strips = shaped(vector.strips.next(), rows, step.keys)
    if step.key == 0:
        pl.expands(peaks, LOWEST)
    raise_peaks(own_scores, softmax.step_peaks.current(), peaks, softmax.decays[step.slot], rows, step.keys)
    exponentiate(own_scores, peaks, strips, softmax.step_totals[step.slot], rows, step.keys)
    pl.insert(weights.next(), strips, [first, 0])


def mix(step, v, weights, mixed, cube):
    """Stage 3, on the Cube: mixed = weights @ values."""
    values = shaped(cube.values.next(), step.keys, DEPTH)
    pl.load(values, v, [step.head, step.key, 0])
    all_weights = shaped(weights.next(), step.queries, step.keys)
    multiply(mixed.next(), all_weights, values, step.queries, step.keys, DEPTH, cube)


def accumulate(step, mixed, out, vector):
    """Stage 4, on each vector core: add to the output. After the last keys, divide it and store it."""
    first, rows = own_rows(step)
    softmax = vector.softmax
    output = shaped(vector.output.current(), rows, DEPTH)
    totals = shaped(softmax.totals.current(), rows, 1)
    if step.key == 0:
        pl.expands(output, 0.0)
        pl.expands(totals, 0.0)
    step_totals = softmax.step_totals[step.slot]
    decay_and_add(output, mixed.next(), totals, step_totals, softmax.decays[step.slot], rows)
    if step.keys_left <= TILE:
        result = shaped(vector.result.current(), rows, DEPTH)
        pl.expand_div(output, output, totals)
        pl.cast(result, output, mode=pl.RoundMode.CAST_RINT)
        pl.store(out, result, [step.head, step.query + first, 0])


@pl.jit
def flash_attention(q: Heads, k: Heads, v: Heads, out: Heads):
    scores, weights, mixed, cube, vector = make_buffers()
    steps = count_steps(q, k)

    with pl.section_cube():
        for _ in pl.range(2):  # the reader of a buffer starts by giving a credit for each slot
            pl.system.set_cross_core(pipe=Pipe.MTE1, event_id=WEIGHTS_FREE)
        for number in pl.range(steps + AHEAD):
            early = make_step(number, q, k)
            late = make_step(pl.max(number - AHEAD, 0), q, k)
            if number < steps:
                pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=SCORES_FREE)
                score(early, q, k, scores, cube)
                pl.system.set_cross_core(pipe=Pipe.FIX, event_id=SCORES_FULL)
            if number >= AHEAD:
                pl.system.wait_cross_core(pipe=Pipe.MTE1, event_id=WEIGHTS_FULL)
                pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=MIXED_FREE)
                mix(late, v, weights, mixed, cube)
                pl.system.set_cross_core(pipe=Pipe.MTE1, event_id=WEIGHTS_FREE)
                pl.system.set_cross_core(pipe=Pipe.FIX, event_id=MIXED_FULL)

    with pl.section_vector():
        for _ in pl.range(2):
            pl.system.set_cross_core(pipe=Pipe.V, event_id=SCORES_FREE)
            pl.system.set_cross_core(pipe=Pipe.V, event_id=MIXED_FREE)
        for number in pl.range(steps + AHEAD):
            early = make_step(number, q, k)
            late = make_step(pl.max(number - AHEAD, 0), q, k)
            if number < steps:
                pl.system.wait_cross_core(pipe=Pipe.V, event_id=SCORES_FULL)
                pl.system.wait_cross_core(pipe=Pipe.MTE3, event_id=WEIGHTS_FREE)
                weigh(early, scores, weights, vector)
                pl.system.set_cross_core(pipe=Pipe.V, event_id=SCORES_FREE)
                pl.system.set_cross_core(pipe=Pipe.MTE3, event_id=WEIGHTS_FULL)
            if number >= AHEAD:
                pl.system.wait_cross_core(pipe=Pipe.V, event_id=MIXED_FULL)
                accumulate(late, mixed, out, vector)
                pl.system.set_cross_core(pipe=Pipe.V, event_id=MIXED_FREE)


def compare_with_numpy(kernel):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 150, DEPTH)).astype(np.float16)
    k, v = rng.standard_normal((2, 2, 300, DEPTH)).astype(np.float16)
    out = np.empty_like(q)
    kernel[None, 2](q, k, v, out)
    weights = np.exp(q.astype(np.float64) @ k.transpose(0, 2, 1) * SCALE)
    np.testing.assert_allclose(out, weights @ v / weights.sum(axis=2, keepdims=True), atol=5e-4)


def main():
    compare_with_numpy(flash_attention)


if __name__ == "__main__":
    main()
