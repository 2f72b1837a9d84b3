"""Kernels whose loops run for as long as their data says."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Grid, Peer, covering_grids, simt_variants
from bench.kernels.language import (
    FloatRows,
    Floats,
    IntegerRows,
    Integers,
    first_item,
    simt_function,
    thread_count,
)
from bench.kernels.scripts import sum_in_order, sums_by_place

# A CSR matrix times a vector.

COLUMNS = 2**17
LONGEST_ROW = 32


@simt_function
def matvec_for(starts, columns, values, x, out):
    for row in pl.range(first_item(), out.shape[0], thread_count()):
        total = 0.0
        for k in pl.range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        out[row] = total


@simt_function
def matvec_while(starts, columns, values, x, out):
    row = first_item()
    if row >= out.shape[0]:
        return
    total = 0.0
    k = starts[row]
    end = starts[row + 1]
    while k < end:
        total += values[k] * x[columns[k]]
        k += pl.const(1, pl.DT_INT32)
    out[row] = total


def matvec_kernel(function, threads):
    @pl.jit
    def kernel(starts: Integers, columns: Integers, values: Floats, x: Floats, out: Floats):
        with pl.section_vector():
            function[threads](starts, columns, values, x, out)

    return kernel


def matvec_peer(wp):
    def kernel(
        starts: wp.array[int],
        columns: wp.array[int],
        values: wp.array[float],
        x: wp.array[float],
        out: wp.array[float],
    ):
        row = wp.tid()
        total = wp.float32(0.0)
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        out[row] = total

    return kernel


def matvec_script(starts, columns, values, x, out):
    rows = np.repeat(np.arange(out.size), np.diff(starts))
    return {"out": sums_by_place(rows, values * x[columns], out.size)}


def matvec(rng: np.random.Generator, scale: int) -> Case:
    rows = COLUMNS * scale
    starts = np.append(0, rng.integers(0, LONGEST_ROW + 1, rows).cumsum()).astype(np.int32)
    arguments = {
        "starts": starts,
        "columns": rng.integers(0, COLUMNS, starts[-1], np.int32),
        "values": rng.standard_normal(starts[-1], np.float32),
        "x": rng.standard_normal(COLUMNS, np.float32),
        "out": np.zeros(rows, np.float32),
    }
    variants = simt_variants(
        matvec_kernel, (matvec_for, [Grid(64, 256), Grid(56, 384)]), (matvec_while, covering_grids(rows))
    )
    return Case(arguments, variants, matvec_script, Peer(matvec_peer, rows), varied="x")


# An ELL matrix times a vector. A row's entries end at its first column of -1.

SLOTS = 24


@simt_function
def ell_break(columns, values, x, out):
    for row in pl.range(first_item(), out.shape[0], thread_count()):
        total = 0.0
        for k in pl.range(SLOTS):
            column = columns[row, k]
            if column < 0:
                break
            total += values[row, k] * x[column]
        out[row] = total


@simt_function
def ell_flag(columns, values, x, out):
    for row in pl.range(first_item(), out.shape[0], thread_count()):
        total = 0.0
        has_ended = False
        for k in pl.range(SLOTS):
            column = columns[row, k]
            if column < 0:
                has_ended = True
            if not has_ended:
                total += values[row, k] * x[column]
        out[row] = total


@simt_function
def ell_while(columns, values, x, out):
    row = first_item()
    if row < out.shape[0]:
        total = 0.0
        k = 0
        while k < SLOTS and columns[row, k] >= 0:
            total += values[row, k] * x[columns[row, k]]
            k += 1
        out[row] = total


def ell_kernel(function, threads):
    @pl.jit
    def kernel(columns: IntegerRows, values: FloatRows, x: Floats, out: Floats):
        with pl.section_vector():
            function[threads](columns, values, x, out)

    return kernel


def ell_peer(wp):
    def kernel(columns: wp.array2d[int], values: wp.array2d[float], x: wp.array[float], out: wp.array[float]):
        row = wp.tid()
        total = wp.float32(0.0)
        for k in range(SLOTS):
            column = columns[row, k]
            if column < 0:
                break
            total += values[row, k] * x[column]
        out[row] = total

    return kernel


def ell_script(columns, values, x, out):
    return {"out": sum_in_order(np.where(columns >= 0, values * x[columns], 0), axis=1)}


def ell(rng: np.random.Generator, scale: int) -> Case:
    rows = 100_000 * scale
    columns = rng.integers(0, COLUMNS, (rows, SLOTS), np.int32)
    columns[np.arange(SLOTS) >= rng.integers(SLOTS // 3, SLOTS + 1, (rows, 1))] = -1
    arguments = {
        "columns": columns,
        "values": rng.standard_normal(columns.shape, np.float32),
        "x": rng.standard_normal(COLUMNS, np.float32),
        "out": np.zeros(rows, np.float32),
    }
    variants = simt_variants(
        ell_kernel, (ell_break, SMALL_GRIDS), (ell_flag, SMALL_GRIDS), (ell_while, covering_grids(rows))
    )
    return Case(arguments, variants, ell_script, Peer(ell_peer, rows), varied="x")


# A binary search for each value, which counts the edges below it.

EDGES = 1000
HALVINGS = EDGES.bit_length()


@simt_function
def search_while(edges, x, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        value = x[i]
        low = 0
        high = EDGES
        while low < high:
            middle = (low + high) // 2
            if edges[middle] < value:
                low = middle + 1
            else:
                high = middle
        out[i] = low


@simt_function
def search_for(edges, x, out, count):
    i = first_item()
    if i < count:
        low = 0
        high = EDGES
        for _ in pl.range(HALVINGS):
            if low < high:
                middle = (low + high) >> 1
                is_below = edges[middle] < x[i]
                low = middle + 1 if is_below else low
                high = high if is_below else middle
        out[i] = low


def search_kernel(function, threads):
    @pl.jit
    def kernel(edges: Floats, x: Floats, out: Integers, count: pl.DT_INT64):
        with pl.section_vector():
            function[threads](edges, x, out, count)

    return kernel


def search_peer(wp):
    def kernel(edges: wp.array[float], x: wp.array[float], out: wp.array[int]):
        i = wp.tid()
        value = x[i]
        low = wp.int32(0)
        high = edges.shape[0]
        while low < high:
            middle = (low + high) // 2
            if edges[middle] < value:
                low = middle + 1
            else:
                high = middle
        out[i] = low

    return kernel


def search_script(edges, x, out, count):
    return {"out": np.where(np.isnan(x), 0, np.searchsorted(edges, x)).astype(np.int32)}


def search(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal(1_000_000 * scale, np.float32)
    edges = np.sort(rng.standard_normal(EDGES, np.float32))
    arguments = {"edges": edges, "x": x, "out": np.zeros(x.size, np.int32), "count": x.size}
    variants = simt_variants(search_kernel, (search_while, LARGE_GRIDS), (search_for, covering_grids(x.size)))
    return Case(arguments, variants, search_script, Peer(search_peer, x.size), varied="x")


CASES = (matvec, ell, search)
