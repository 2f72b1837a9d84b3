"""Kernels whose threads meet in memory."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, Case, Peer, covering_grids, simt_variants
from bench.kernels.language import Floats, Integers, chunk_length, first_item, simt_function, thread_count
from bench.kernels.scripts import sums_by_place

ELEMENTS = 4 * 2**20
BINS = 256

# A histogram.


@simt_function
def histogram_grid_stride(samples, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        pl.simt.atomic_add(out[samples[i]], 1)


@simt_function
def histogram_chunks(samples, out, count):
    start = pl.simt.block_idx().x * chunk_length(count)
    for offset in pl.range(pl.simt.thread_idx().x, chunk_length(count), pl.simt.block_dim().x):
        if start + offset < count:
            pl.simt.atomic_add(out[samples[start + offset]], 1)


def histogram_kernel(function, threads):
    @pl.jit
    def kernel(samples: Integers, out: Integers, count: pl.DT_UINT32):
        with pl.section_vector():
            function[threads](samples, out, count)

    return kernel


def histogram_peer(wp):
    def kernel(samples: wp.array[int], out: wp.array[int]):
        wp.atomic_add(out, samples[wp.tid()], 1)

    return kernel


def histogram_script(samples, out, count):
    return {"out": np.bincount(samples).astype(np.int32)}


def histogram(rng: np.random.Generator, scale: int) -> Case:
    samples = rng.integers(0, BINS, ELEMENTS * scale, np.int32)
    arguments = {"samples": samples, "out": np.zeros(BINS, np.int32), "count": samples.size}
    variants = simt_variants(
        histogram_kernel, (histogram_grid_stride, LARGE_GRIDS), (histogram_chunks, LARGE_GRIDS)
    )
    return Case(arguments, variants, histogram_script, Peer(histogram_peer, samples.size))


# Floats that are added to cells, in the order of the items.

CELLS = 2**16


@simt_function
def scatter_add_grid_stride(places, x, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        pl.simt.atomic_add(out[places[i]], x[i])


@simt_function
def scatter_add_guarded(places, x, out, count):
    i = first_item()
    if i < x.shape[0]:
        pl.simt.atomic_add(out[places[i]], x[i])


def scatter_add_kernel(function, threads):
    @pl.jit
    def kernel(places: Integers, x: Floats, out: Floats, count: pl.DT_UINT32):
        with pl.section_vector():
            function[threads](places, x, out, count)

    return kernel


def scatter_add_peer(wp):
    def kernel(places: wp.array[int], x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        wp.atomic_add(out, places[i], x[i])

    return kernel


def scatter_add_script(places, x, out, count):
    return {"out": sums_by_place(places, x, CELLS)}


def scatter_add(rng: np.random.Generator, scale: int) -> Case:
    places = rng.integers(0, CELLS, ELEMENTS * scale, np.int32)
    x = rng.standard_normal(places.size, np.float32)
    arguments = {"places": places, "x": x, "out": np.zeros(CELLS, np.float32), "count": x.size}
    variants = simt_variants(
        scatter_add_kernel,
        (scatter_add_grid_stride, LARGE_GRIDS),
        (scatter_add_guarded, covering_grids(x.size)),
    )
    return Case(arguments, variants, scatter_add_script, Peer(scatter_add_peer, x.size), varied="x")


# Each item draws its place in a queue, as a token does in the queue of its expert.


@simt_function
def tickets_grid_stride(queues, counters, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        out[i] = pl.simt.atomic_add(counters[queues[i]], 1)


@simt_function
def tickets_early_return(queues, counters, out, count):
    i = first_item()
    if i >= count:
        return
    out[i] = pl.simt.atomic_add(counters[queues[i]], 1)


def tickets_kernel(function, threads):
    @pl.jit
    def kernel(queues: Integers, counters: Integers, out: Integers, count: pl.DT_UINT32):
        with pl.section_vector():
            function[threads](queues, counters, out, count)

    return kernel


def tickets_peer(wp):
    def kernel(queues: wp.array[int], counters: wp.array[int], out: wp.array[int]):
        i = wp.tid()
        out[i] = wp.atomic_add(counters, queues[i], 1)

    return kernel


def tickets_script(queues, counters, out, count):
    order = np.argsort(queues.astype(np.uint8), kind="stable")
    lengths = np.bincount(queues)
    places = np.empty_like(queues)
    places[order] = np.arange(count) - np.repeat(lengths.cumsum() - lengths, lengths)
    return {"counters": lengths.astype(np.int32), "out": places}


def tickets(rng: np.random.Generator, scale: int) -> Case:
    queues = rng.integers(0, BINS, ELEMENTS * scale, np.int32)
    counters = np.zeros(BINS, np.int32)
    arguments = {"queues": queues, "counters": counters, "out": np.zeros_like(queues), "count": queues.size}
    variants = simt_variants(
        tickets_kernel,
        (tickets_grid_stride, LARGE_GRIDS),
        (tickets_early_return, covering_grids(queues.size)),
    )
    return Case(arguments, variants, tickets_script, Peer(tickets_peer, queues.size))


CASES = (histogram, scatter_add, tickets)
