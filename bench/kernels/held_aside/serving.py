"""Kernels of attention in LLM serving."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Grid, Peer, simt_variants
from bench.kernels.language import (
    WARP_SIZE,
    FloatRows,
    IntegerRows,
    Integers,
    first_item,
    simt_function,
    thread_count,
)
from bench.kernels.scripts import rounded_once, sum_in_order, sum_of_neighbours
from bench.kernels.tuning.tiles import tiled_softmax_peer

# Each sequence's keys are gathered from the pages of a cache, and padded with zeros.

PAGE = 16
LONGEST = 30 * PAGE
HEAD = 160
Keys = pl.Tensor[[pl.STATIC, pl.STATIC, HEAD], pl.DT_FP32]


@simt_function
def paged_gather_flat(cache, pages, lengths, out):
    for i in pl.range(first_item(), out.shape[0] * LONGEST * HEAD, thread_count()):
        sequence = i // (LONGEST * HEAD)
        token = i // HEAD % LONGEST
        j = i % HEAD
        key = 0.0
        if token < lengths[sequence]:
            key = cache[pages[sequence, token // PAGE], token % PAGE, j]
        out[sequence, token, j] = key


@simt_function
def paged_gather_store_in_each_arm(cache, pages, lengths, out):
    for sequence in pl.range(pl.simt.block_idx().x, out.shape[0], pl.simt.grid_dim().x):
        for token in pl.range(pl.simt.thread_idx().x, LONGEST, pl.simt.block_dim().x):
            if token < lengths[sequence]:
                page = pages[sequence, token // PAGE]
                for j in pl.range(HEAD):
                    out[sequence, token, j] = cache[page, token % PAGE, j]
            else:
                for j in pl.range(HEAD):
                    out[sequence, token, j] = 0.0


def paged_gather_kernel(function, threads):
    @pl.jit
    def kernel(cache: Keys, pages: IntegerRows, lengths: Integers, out: Keys):
        with pl.section_vector():
            function[threads](cache, pages, lengths, out)

    return kernel


def paged_gather_peer(wp):
    def kernel(
        cache: wp.array3d[float], pages: wp.array2d[int], lengths: wp.array[int], out: wp.array3d[float]
    ):
        sequence = wp.tid() // LONGEST
        token = wp.tid() % LONGEST
        if token < lengths[sequence]:
            page = pages[sequence, token // PAGE]
            for j in range(HEAD):
                out[sequence, token, j] = cache[page, token % PAGE, j]
        else:
            for j in range(HEAD):
                out[sequence, token, j] = 0.0

    return kernel


def paged_gather_script(cache, pages, lengths, out):
    keys = cache[pages].reshape(out.shape)
    keys[np.arange(LONGEST) >= lengths[:, None]] = 0
    return {"out": keys}


def paged_gather(rng: np.random.Generator, scale: int) -> Case:
    sequences = 36 * scale
    cache = rng.standard_normal((1500 * scale, PAGE, HEAD), np.float32)
    lengths = rng.integers(LONGEST // 3, LONGEST + 1, sequences, np.int32)
    pages = rng.choice(len(cache), (sequences, LONGEST // PAGE), replace=False).astype(np.int32)
    pages[np.arange(0, LONGEST, PAGE) >= lengths[:, None]] = -1
    out = np.zeros((sequences, LONGEST, HEAD), np.float32)
    arguments = {"cache": cache, "pages": pages, "lengths": lengths, "out": out}
    variants = simt_variants(
        paged_gather_kernel, (paged_gather_flat, LARGE_GRIDS), (paged_gather_store_in_each_arm, SMALL_GRIDS)
    )
    peer = Peer(paged_gather_peer, sequences * LONGEST)
    return Case(arguments, variants, paged_gather_script, peer, varied="cache")


# The softmax of each row, with a block to a row. The warps exchange their results through UB.

COLUMNS = 1100
THREADS = 256
WARPS = THREADS // WARP_SIZE
LOWEST = -3e38


@pl.vector_function(mode="simt")
def block_max(value, shared):
    largest = pl.simt.warp_reduce_max(value)
    if pl.simt.lane_id() == 0:
        shared[0, pl.simt.thread_idx().x // WARP_SIZE] = largest
    pl.simt.syncthreads()
    for warp in pl.range(WARPS):
        largest = pl.simt.max(largest, shared[0, warp])
    return largest


@pl.vector_function(mode="simt")
def block_sum(value, shared):
    part = pl.simt.warp_reduce_add(value)
    if pl.simt.lane_id() == 0:
        shared[1, pl.simt.thread_idx().x // WARP_SIZE] = part
    pl.simt.syncthreads()
    total = 0.0
    for warp in pl.range(WARPS):
        total += shared[1, warp]
    return total


@simt_function
def softmax_recomputed(x, out, shared):
    thread = pl.simt.thread_idx().x
    for row in pl.range(pl.simt.block_idx().x, x.shape[0], pl.simt.grid_dim().x):
        largest = LOWEST
        for j in pl.range(thread, COLUMNS, THREADS):
            largest = pl.simt.max(largest, x[row, j])
        largest = block_max(largest, shared)
        total = 0.0
        for j in pl.range(thread, COLUMNS, THREADS):
            total += pl.simt.exp(x[row, j] - largest)
        total = block_sum(total, shared)
        for j in pl.range(thread, COLUMNS, THREADS):
            out[row, j] = pl.simt.exp(x[row, j] - largest) / total


@simt_function
def softmax_stored(x, out, shared):
    thread = pl.simt.thread_idx().x
    for row in pl.range(pl.simt.block_idx().x, x.shape[0], pl.simt.grid_dim().x):
        largest = LOWEST
        for start in pl.range(0, COLUMNS, THREADS):
            if start + thread < COLUMNS:
                largest = pl.simt.max(largest, x[row, start + thread])
        largest = block_max(largest, shared)
        total = 0.0
        for start in pl.range(0, COLUMNS, THREADS):
            if start + thread < COLUMNS:
                power = pl.simt.exp(x[row, start + thread] - largest)
                out[row, start + thread] = power
                total += power
        total = block_sum(total, shared)
        for start in pl.range(0, COLUMNS, THREADS):
            if start + thread < COLUMNS:
                out[row, start + thread] /= total


def softmax_kernel(function, threads):
    @pl.jit
    def kernel(x: FloatRows, out: FloatRows):
        shared = pl.make_tile(pl.TileType(shape=[2, WARPS], dtype=pl.DT_FP32), addr=0)
        with pl.section_vector():
            function[threads](x, out, shared)

    return kernel


def softmax_script(x, out):
    powers = rounded_once(np.exp, x - x.max(axis=1, keepdims=True))
    padded = np.pad(powers, [(0, 0), (0, -COLUMNS % THREADS)])
    lanes = sum_in_order(padded.reshape(len(x), -1, WARPS, WARP_SIZE), axis=1)
    return {"out": powers / sum_in_order(sum_of_neighbours(lanes), axis=1)[:, None]}


def softmax(rng: np.random.Generator, scale: int) -> Case:
    x = 3 * rng.standard_normal((1800 * scale, COLUMNS), np.float32)
    grids = [Grid(32, THREADS), Grid(56, THREADS)]
    variants = simt_variants(softmax_kernel, (softmax_recomputed, grids), (softmax_stored, grids))
    arguments = {"x": x, "out": np.zeros_like(x)}
    return Case(
        arguments, variants, softmax_script, Peer(tiled_softmax_peer, len(x)), varied="x", tolerance=1e-6
    )


CASES = (paged_gather, softmax)
