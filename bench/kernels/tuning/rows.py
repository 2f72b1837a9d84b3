"""Reductions, with a thread, a warp or a block to each result."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import SMALL_GRIDS, Case, Grid, Peer, covering_grids, simt_variants
from bench.kernels.language import (
    WARP_SIZE,
    FloatRows,
    Floats,
    Integers,
    first_item,
    simt_function,
    thread_count,
)
from bench.kernels.scripts import rounded_once, rsqrt, sum_in_order, sum_of_halves, sum_of_neighbours

# The first stage of a sum: each block folds its threads' totals in UB, between barriers.

PARTS = 64
THREADS = 1024
LEVELS = 10


@simt_function
def reduction_block_per_part(x, out, partial, count):
    thread = pl.simt.thread_idx().x
    total = 0.0
    for i in pl.range(first_item(), count, thread_count()):
        total += x[i]
    partial[0, thread] = total
    pl.simt.syncthreads()
    for level in pl.range(1, LEVELS + 1):
        half = THREADS >> level
        if thread < half:
            partial[0, thread] += partial[0, thread + half]
        pl.simt.syncthreads()
    if thread == 0:
        out[pl.simt.block_idx().x] = partial[0, 0]


@simt_function
def reduction_while(x, out, partial, count):
    thread = pl.simt.thread_idx().x
    for part in pl.range(pl.simt.block_idx().x, PARTS, pl.simt.grid_dim().x):
        total = 0.0
        for i in pl.range(part * THREADS + thread, count, PARTS * THREADS):
            total += x[i]
        partial[0, thread] = total
        pl.simt.syncthreads()
        half = THREADS // 2
        while half > 0:
            if thread < half:
                partial[0, thread] += partial[0, thread + half]
            pl.simt.syncthreads()
            half //= 2
        if thread == 0:
            out[part] = partial[0, 0]


def reduction_kernel(function, threads):
    @pl.jit
    def kernel(x: Floats, out: Floats, count: pl.DT_UINT32):
        partial = pl.make_tile(pl.TileType(shape=[1, threads], dtype=pl.DT_FP32), addr=0)
        with pl.section_vector():
            function[threads](x, out, partial, count)

    return kernel


def reduction_peer(wp):
    # Warp has no barrier. Its tiles stand for shared memory, and on the CPU one thread runs a block.
    def kernel(x: wp.array[float], out: wp.array[float]):
        part = wp.tid()
        partial = wp.tile_zeros(shape=THREADS, dtype=float)
        for start in range(part * THREADS, x.shape[0], PARTS * THREADS):
            partial += wp.tile_load(x, shape=THREADS, offset=start)
        wp.tile_store(out, wp.tile_sum(partial), offset=part)

    return kernel


def reduction_script(x, out, count):
    return {"out": sum_of_halves(sum_in_order(x.reshape(-1, PARTS, THREADS), axis=0))}


def reduction(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal(4 * 2**20 * scale, np.float32)
    arguments = {"x": x, "out": np.zeros(PARTS, np.float32), "count": x.size}
    variants = simt_variants(
        reduction_kernel,
        (reduction_block_per_part, [Grid(PARTS, THREADS)]),  # another grid would give other sums
        (reduction_while, [Grid(32, THREADS), Grid(56, THREADS)]),
    )
    peer = Peer(reduction_peer, PARTS, tolerance=1e-2, tile_threads=THREADS)
    return Case(arguments, variants, reduction_script, peer, varied="x")


# RMS norm, with a warp to a row.

WIDTH = 1536


@simt_function
def rms_norm_warp_reduce(x, gains, out, epsilon):
    for row in pl.range(first_item() // WARP_SIZE, x.shape[0], thread_count() // WARP_SIZE):
        squares = 0.0
        for j in pl.range(pl.simt.lane_id(), WIDTH, WARP_SIZE):
            squares += x[row, j] * x[row, j]
        factor = pl.simt.rsqrt(pl.simt.warp_reduce_add(squares) / WIDTH + epsilon)
        for j in pl.range(pl.simt.lane_id(), WIDTH, WARP_SIZE):
            out[row, j] = x[row, j] * factor * gains[j]


@simt_function
def rms_norm_shuffles(x, gains, out, epsilon):
    row = first_item() // WARP_SIZE
    lane = pl.simt.thread_idx().x % WARP_SIZE
    if row >= x.shape[0]:
        return
    squares = 0.0
    for k in pl.range(WIDTH // WARP_SIZE):
        value = x[row, k * WARP_SIZE + lane]
        squares += value * value
    for level in pl.range(5):
        squares += pl.simt.warp_shfl_xor(squares, pl.simt.cast(1 << level, pl.DT_INT32))
    factor = pl.simt.rsqrt(squares / WIDTH + epsilon)
    for k in pl.range(WIDTH // WARP_SIZE):
        j = k * WARP_SIZE + lane
        out[row, j] = x[row, j] * factor * gains[j]


def rms_norm_kernel(function, threads):
    @pl.jit
    def kernel(x: FloatRows, gains: Floats, out: FloatRows, epsilon: pl.DT_FP32):
        with pl.section_vector():
            function[threads](x, gains, out, epsilon)

    return kernel


def rms_norm_peer(wp):
    def kernel(x: wp.array2d[float], gains: wp.array[float], out: wp.array2d[float], epsilon: float):
        row = wp.tid()
        squares = wp.float32(0.0)
        for j in range(WIDTH):
            squares += x[row, j] * x[row, j]
        factor = 1.0 / wp.sqrt(squares / float(WIDTH) + epsilon)
        for j in range(WIDTH):
            out[row, j] = x[row, j] * factor * gains[j]

    return kernel


def rms_norm_script(x, gains, out, epsilon):
    lanes = sum_in_order((x * x).reshape(len(x), -1, WARP_SIZE), axis=1)
    factors = rounded_once(rsqrt, sum_of_neighbours(lanes) / WIDTH + epsilon)
    return {"out": x * factors[:, None] * gains}


def rms_norm(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal((2000 * scale, WIDTH), np.float32)
    arguments = {"x": x, "gains": rng.random(WIDTH, np.float32), "out": np.zeros_like(x), "epsilon": 1e-6}
    variants = simt_variants(
        rms_norm_kernel,
        (rms_norm_warp_reduce, SMALL_GRIDS),
        (rms_norm_shuffles, covering_grids(len(x) * WARP_SIZE)),
    )
    return Case(arguments, variants, rms_norm_script, Peer(rms_norm_peer, len(x)), varied="x", tolerance=1e-6)


# The best expert of each token, and its score. The first of equal scores wins.

EXPERTS = 96


@simt_function
def arg_max_if(scores, experts, out):
    for token in pl.range(first_item(), scores.shape[0], thread_count()):
        best = scores[token, 0]
        chosen = 0
        for expert in pl.range(1, EXPERTS):
            if scores[token, expert] > best:
                best = scores[token, expert]
                chosen = expert
        experts[token] = chosen
        out[token] = best


@simt_function
def arg_max_while(scores, experts, out):
    token = first_item()
    if token < scores.shape[0]:
        best = scores[token, 0]
        chosen = 0
        expert = 1
        while expert < EXPERTS:
            score = scores[token, expert]
            chosen = expert if score > best else chosen
            best = pl.simt.max(best, score)
            expert += 1
        experts[token] = chosen
        out[token] = best


def arg_max_kernel(function, threads):
    @pl.jit
    def kernel(scores: FloatRows, experts: Integers, out: Floats):
        with pl.section_vector():
            function[threads](scores, experts, out)

    return kernel


def arg_max_peer(wp):
    def kernel(scores: wp.array2d[float], experts: wp.array[int], out: wp.array[float]):
        token = wp.tid()
        best = scores[token, 0]
        chosen = wp.int32(0)
        for expert in range(1, EXPERTS):
            score = scores[token, expert]
            if score > best:
                best = score
                chosen = expert
        experts[token] = chosen
        out[token] = best

    return kernel


def arg_max_script(scores, experts, out):
    chosen = np.where(np.isnan(scores[:, 0]), 0, np.nanargmax(scores, axis=1))  # nothing beats a first NaN
    return {"experts": chosen.astype(np.int32), "out": scores[np.arange(len(scores)), chosen]}


def arg_max(rng: np.random.Generator, scale: int) -> Case:
    tokens = 30_000 * scale
    arguments = {
        "scores": rng.standard_normal((tokens, EXPERTS), np.float32),
        "experts": np.zeros(tokens, np.int32),
        "out": np.zeros(tokens, np.float32),
    }
    variants = simt_variants(
        arg_max_kernel, (arg_max_if, SMALL_GRIDS), (arg_max_while, covering_grids(tokens))
    )
    return Case(arguments, variants, arg_max_script, Peer(arg_max_peer, tokens), varied="scores")


CASES = (reduction, rms_norm, arg_max)
