"""Kernels whose loops run for as long as their data says."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Grid, Peer, covering_grids, simt_variants
from bench.kernels.language import FloatRows, IntegerRows, Integers, first_item, simt_function, thread_count
from bench.kernels.scripts import sums_by_place

# The sum of the table's rows that each bag names.

WIDTH = 64
LARGEST_BAG = 12


@simt_function
def embedding_bag_flat(table, rows, starts, out):
    for i in pl.range(first_item(), out.shape[0] * WIDTH, thread_count()):
        bag = i // WIDTH
        j = i % WIDTH
        total = 0.0
        for k in pl.range(starts[bag], starts[bag + 1]):
            total += table[rows[k], j]
        out[bag, j] = total


@simt_function
def embedding_bag_while(table, rows, starts, out):
    for bag in pl.range(pl.simt.block_idx().x, out.shape[0], pl.simt.grid_dim().x):
        for j in pl.range(pl.simt.thread_idx().x, WIDTH, pl.simt.block_dim().x):
            total = 0.0
            k = pl.simt.cast(starts[bag], pl.DT_INT64)
            while k < starts[bag + 1]:
                total += table[rows[k], j]
                k += 1
            out[bag, j] = total


def embedding_bag_kernel(function, threads):
    @pl.jit
    def kernel(table: FloatRows, rows: Integers, starts: Integers, out: FloatRows):
        with pl.section_vector():
            function[threads](table, rows, starts, out)

    return kernel


def embedding_bag_peer(wp):
    def kernel(table: wp.array2d[float], rows: wp.array[int], starts: wp.array[int], out: wp.array2d[float]):
        bag = wp.tid() // WIDTH
        j = wp.tid() % WIDTH
        total = wp.float32(0.0)
        for k in range(starts[bag], starts[bag + 1]):
            total += table[rows[k], j]
        out[bag, j] = total

    return kernel


def embedding_bag_script(table, rows, starts, out):
    bags = np.repeat(np.arange(len(out)), np.diff(starts))
    return {"out": sums_by_place(bags, table[rows], len(out))}


def embedding_bag(rng: np.random.Generator, scale: int) -> Case:
    bags = 6000 * scale
    table = rng.standard_normal((30_000 * scale, WIDTH), np.float32)
    starts = np.append(0, rng.integers(0, LARGEST_BAG + 1, bags).cumsum()).astype(np.int32)
    rows = rng.integers(0, len(table), starts[-1], np.int32)
    out = np.zeros((bags, WIDTH), np.float32)
    arguments = {"table": table, "rows": rows, "starts": starts, "out": out}
    variants = simt_variants(
        embedding_bag_kernel,
        (embedding_bag_flat, LARGE_GRIDS),
        (embedding_bag_while, [Grid(64, WIDTH), Grid(56, WIDTH)]),
    )
    return Case(arguments, variants, embedding_bag_script, Peer(embedding_bag_peer, out.size), varied="table")


# The length of each sequence, up to its first stop token.

LONGEST = 80


@simt_function
def length_break(tokens, out, stop):
    for sequence in pl.range(first_item(), out.shape[0], thread_count()):
        found = LONGEST
        for k in pl.range(LONGEST):
            if tokens[sequence, k] == stop:
                found = k
                break
        out[sequence] = found


@simt_function
def length_flag(tokens, out, stop):
    sequence = first_item()
    if sequence < out.shape[0]:
        count = 0
        is_open = True
        for k in pl.range(LONGEST):
            is_open = is_open and tokens[sequence, k] != stop
            if is_open:
                count += 1
        out[sequence] = count


@simt_function
def length_while(tokens, out, stop):
    for sequence in pl.range(first_item(), out.shape[0], thread_count()):
        k = 0
        while k < LONGEST and tokens[sequence, k] != stop:
            k += 1
        out[sequence] = k


def length_kernel(function, threads):
    @pl.jit
    def kernel(tokens: IntegerRows, out: Integers, stop: pl.DT_INT32):
        with pl.section_vector():
            function[threads](tokens, out, stop)

    return kernel


def length_peer(wp):
    def kernel(tokens: wp.array2d[int], out: wp.array[int], stop: int):
        sequence = wp.tid()
        k = wp.int32(0)
        while k < LONGEST:
            if tokens[sequence, k] == stop:
                break
            k += 1
        out[sequence] = k

    return kernel


def length_script(tokens, out, stop):
    is_stop = tokens == stop
    return {"out": np.where(is_stop.any(axis=1), is_stop.argmax(axis=1), LONGEST).astype(np.int32)}


def length(rng: np.random.Generator, scale: int) -> Case:
    sequences = 45_000 * scale
    stop = 2
    tokens = rng.integers(stop + 1, 50_000, (sequences, LONGEST), np.int32)
    tokens[np.arange(LONGEST) >= rng.integers(LONGEST // 4, LONGEST + 10, (sequences, 1))] = stop
    arguments = {"tokens": tokens, "out": np.zeros(sequences, np.int32), "stop": stop}
    variants = simt_variants(
        length_kernel,
        (length_break, SMALL_GRIDS),
        (length_flag, covering_grids(sequences)),
        (length_while, SMALL_GRIDS),
    )
    return Case(arguments, variants, length_script, Peer(length_peer, sequences))


CASES = (embedding_bag, length)
