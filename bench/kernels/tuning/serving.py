"""Kernels of LLM serving that find their rows through a table."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Grid, Peer, covering_grids, simt_variants
from bench.kernels.language import FloatRows, HalfRows, Integers, first_item, simt_function, thread_count

# An embedding look-up.

WIDTH = 128


@simt_function
def gather_thread_per_row(table, rows, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        row = rows[i]
        for column in pl.range(WIDTH):
            out[i, column] = table[row, column]


@simt_function
def gather_flat(table, rows, out, count):
    for i in pl.range(first_item(), count * WIDTH, thread_count()):
        out[i // WIDTH, i % WIDTH] = table[rows[i // WIDTH], i % WIDTH]


@simt_function
def gather_block_per_row(table, rows, out, count):
    for i in pl.range(pl.simt.block_idx().x, count, pl.simt.grid_dim().x):
        row = rows[i]
        for column in pl.range(pl.simt.thread_idx().x, WIDTH, pl.simt.block_dim().x):
            out[i, column] = table[row, column]


def gather_kernel(function, threads):
    @pl.jit
    def kernel(table: FloatRows, rows: Integers, out: FloatRows, count: pl.DT_UINT32):
        with pl.section_vector():
            function[threads](table, rows, out, count)

    return kernel


def gather_peer(wp):
    def kernel(table: wp.array2d[float], rows: wp.array[int], out: wp.array2d[float]):
        i = wp.tid()
        row = rows[i]
        for column in range(WIDTH):
            out[i, column] = table[row, column]

    return kernel


def gather_script(table, rows, out, count):
    return {"out": table[rows]}


def gather(rng: np.random.Generator, scale: int) -> Case:
    table = rng.standard_normal((100_000 * scale, WIDTH), np.float32)
    rows = rng.integers(0, len(table), 12_288 * scale, np.int32)
    out = np.zeros((rows.size, WIDTH), np.float32)
    arguments = {"table": table, "rows": rows, "out": out, "count": rows.size}
    variants = simt_variants(
        gather_kernel,
        (gather_thread_per_row, [Grid(48, 256), Grid(33, 384)]),
        (gather_flat, LARGE_GRIDS),
        (gather_block_per_row, [Grid(64, 128), Grid(56, 64)]),
    )
    return Case(arguments, variants, gather_script, Peer(gather_peer, rows.size), varied="table")


# Rotary position embedding, which turns each element of a head's first half with its twin in the second.

HEADS = 12
HALF = 48
POSITIONS = 4096
Heads = pl.Tensor[[pl.STATIC, HEADS, 2 * HALF], pl.DT_FP32]


@pl.vector_function(mode="simt")
def rotate(x, cos, sin, out, token, position, head, j):
    first = x[token, head, j]
    second = x[token, head, HALF + j]
    out[token, head, j] = first * cos[position, j] - second * sin[position, j]
    out[token, head, HALF + j] = second * cos[position, j] + first * sin[position, j]


@simt_function
def rope_flat(x, positions, cos, sin, out, tokens):
    for i in pl.range(first_item(), tokens * HEADS * HALF, thread_count()):
        token = i // (HEADS * HALF)
        rotate(x, cos, sin, out, token, positions[token], i // HALF % HEADS, i % HALF)


@simt_function
def rope_block_per_token(x, positions, cos, sin, out, tokens):
    token = pl.simt.block_idx().x
    position = positions[token]
    for i in pl.range(pl.simt.thread_idx().x, HEADS * HALF, pl.simt.block_dim().x):
        rotate(x, cos, sin, out, token, position, i // HALF, i % HALF)


@simt_function
def rope_nested(x, positions, cos, sin, out, tokens):
    for token in pl.range(first_item(), tokens, thread_count()):
        position = positions[token]
        for head in pl.range(HEADS):
            for j in pl.range(HALF):
                rotate(x, cos, sin, out, token, position, head, j)


def rope_kernel(function, threads):
    @pl.jit
    def kernel(
        x: Heads, positions: Integers, cos: FloatRows, sin: FloatRows, out: Heads, tokens: pl.DT_INT32
    ):
        with pl.section_vector():
            function[threads](x, positions, cos, sin, out, tokens)

    return kernel


def rope_peer(wp):
    def kernel(
        x: wp.array3d[float],
        positions: wp.array[int],
        cos: wp.array2d[float],
        sin: wp.array2d[float],
        out: wp.array3d[float],
    ):
        token = wp.tid() // HEADS
        head = wp.tid() % HEADS
        position = positions[token]
        for j in range(HALF):
            first = x[token, head, j]
            second = x[token, head, HALF + j]
            out[token, head, j] = first * cos[position, j] - second * sin[position, j]
            out[token, head, HALF + j] = second * cos[position, j] + first * sin[position, j]

    return kernel


def rope_script(x, positions, cos, sin, out, tokens):
    first, second = np.split(x, 2, axis=2)
    cosines = cos[positions, None]
    sines = sin[positions, None]
    return {"out": np.concatenate([first * cosines - second * sines, second * cosines + first * sines], 2)}


def rope(rng: np.random.Generator, scale: int) -> Case:
    tokens = 2000 * scale
    x = rng.standard_normal((tokens, HEADS, 2 * HALF), np.float32)
    angles = np.outer(np.arange(POSITIONS), 10_000 ** (-np.arange(HALF) / HALF))
    arguments = {
        "x": x,
        "positions": rng.integers(0, POSITIONS, tokens, np.int32),
        "cos": np.cos(angles).astype(np.float32),
        "sin": np.sin(angles).astype(np.float32),
        "out": np.zeros_like(x),
        "tokens": tokens,
    }
    variants = simt_variants(
        rope_kernel,
        (rope_flat, LARGE_GRIDS),
        (rope_block_per_token, [Grid(tokens, 256), Grid(tokens, 192)]),
        (rope_nested, [Grid(32, 64), Grid(33, 32)]),
    )
    return Case(arguments, variants, rope_script, Peer(rope_peer, tokens * HEADS), varied="x")


# New keys and values go to their slots in a paged cache. The slot of a padding token is -1.

PAGE = 16
KV_WIDTH = 640
Cache = pl.Tensor[[pl.STATIC, PAGE, KV_WIDTH], pl.DT_FP16]


@simt_function
def kv_scatter_block_per_token(keys, values, slots, key_cache, value_cache):
    token = pl.simt.block_idx().x
    slot = slots[token]
    if slot < 0:
        return
    for j in pl.range(pl.simt.thread_idx().x, KV_WIDTH, pl.simt.block_dim().x):
        key_cache[slot // PAGE, slot % PAGE, j] = keys[token, j]
        value_cache[slot // PAGE, slot % PAGE, j] = values[token, j]


@simt_function
def kv_scatter_flat(keys, values, slots, key_cache, value_cache):
    for i in pl.range(first_item(), keys.shape[0] * KV_WIDTH, thread_count()):
        token = i // KV_WIDTH
        j = i % KV_WIDTH
        slot = slots[token]
        if slot >= 0:
            key_cache[slot // PAGE, slot % PAGE, j] = keys[token, j]
            value_cache[slot // PAGE, slot % PAGE, j] = values[token, j]


@simt_function
def kv_scatter_continue(keys, values, slots, key_cache, value_cache):
    for token in pl.range(pl.simt.block_idx().x, keys.shape[0], pl.simt.grid_dim().x):
        slot = slots[token]
        if slot < 0:
            continue
        page = slot // PAGE
        offset = slot % PAGE
        for j in pl.range(pl.simt.thread_idx().x, KV_WIDTH, pl.simt.block_dim().x):
            key_cache[page, offset, j] = keys[token, j]
            value_cache[page, offset, j] = values[token, j]


def kv_scatter_kernel(function, threads):
    @pl.jit
    def kernel(keys: HalfRows, values: HalfRows, slots: Integers, key_cache: Cache, value_cache: Cache):
        with pl.section_vector():
            function[threads](keys, values, slots, key_cache, value_cache)

    return kernel


def kv_scatter_peer(wp):
    def kernel(
        keys: wp.array2d[wp.float16],
        values: wp.array2d[wp.float16],
        slots: wp.array[int],
        key_cache: wp.array3d[wp.float16],
        value_cache: wp.array3d[wp.float16],
    ):
        token = wp.tid()
        slot = slots[token]
        if slot >= 0:
            page = slot // PAGE
            offset = slot % PAGE
            for j in range(KV_WIDTH):
                key_cache[page, offset, j] = keys[token, j]
                value_cache[page, offset, j] = values[token, j]

    return kernel


def kv_scatter_script(keys, values, slots, key_cache, value_cache):
    def filled(cache, rows):
        result = cache.astype(rows.dtype)
        result.reshape(-1, KV_WIDTH)[slots[slots >= 0]] = rows[slots >= 0]
        return result

    return {"key_cache": filled(key_cache, keys), "value_cache": filled(value_cache, values)}


def kv_scatter(rng: np.random.Generator, scale: int) -> Case:
    tokens = 1800 * scale
    pages = 200 * scale
    slots = rng.choice(pages * PAGE, tokens, replace=False).astype(np.int32)
    slots[rng.random(tokens) < 0.1] = -1
    keys, values = rng.standard_normal((2, tokens, KV_WIDTH), np.float32).astype(np.float16)
    key_cache, value_cache = rng.standard_normal((2, pages, PAGE, KV_WIDTH), np.float32).astype(np.float16)
    arguments = {
        "keys": keys,
        "values": values,
        "slots": slots,
        "key_cache": key_cache,
        "value_cache": value_cache,
    }
    variants = simt_variants(
        kv_scatter_kernel,
        (kv_scatter_block_per_token, [Grid(tokens, 256), Grid(tokens, 320)]),
        (kv_scatter_flat, covering_grids(keys.size // 8)),  # eight elements to a thread
        (kv_scatter_continue, SMALL_GRIDS),
    )
    return Case(arguments, variants, kv_scatter_script, Peer(kv_scatter_peer, tokens), varied="keys")


CASES = (gather, rope, kv_scatter)
