"""Kernels that compute each element of the result from the matching elements of the inputs."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Peer, covering_grids, simt_variants
from bench.kernels.language import (
    FloatRows,
    Floats,
    IntegerRows,
    chunk_length,
    first_item,
    simt_function,
    thread_count,
)
from bench.kernels.scripts import rounded_once

# A bias, and then GELU in its tanh form.

WIDTH = 3072
SLOPE = 0.7978845608
CUBIC = 0.044715


@pl.vector_function(mode="simt")
def gelu(v):
    return 0.5 * v * (1.0 + pl.simt.tanh(SLOPE * (v + CUBIC * v * v * v)))


@simt_function
def bias_gelu_grid_stride(x, bias, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        out[i] = gelu(x[i] + bias[i % WIDTH])


@simt_function
def bias_gelu_nested(x, bias, out, count):
    for row in pl.range(pl.simt.block_idx().x, count // WIDTH, pl.simt.grid_dim().x):
        for j in pl.range(pl.simt.thread_idx().x, WIDTH, pl.simt.block_dim().x):
            out[row * WIDTH + j] = gelu(x[row * WIDTH + j] + bias[j])


def bias_gelu_kernel(function, threads):
    @pl.jit
    def kernel(x: Floats, bias: Floats, out: Floats, count: pl.DT_INT32):
        with pl.section_vector():
            function[threads](x, bias, out, count)

    return kernel


def bias_gelu_peer(wp):
    def kernel(x: wp.array[float], bias: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        v = x[i] + bias[i % WIDTH]
        out[i] = 0.5 * v * (1.0 + wp.tanh(SLOPE * (v + CUBIC * v * v * v)))

    return kernel


def bias_gelu_script(x, bias, out, count):
    v = (x.reshape(-1, WIDTH) + bias).ravel()
    return {"out": 0.5 * v * (1 + rounded_once(np.tanh, SLOPE * (v + CUBIC * v * v * v)))}


def bias_gelu(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal(650 * scale * WIDTH, np.float32)
    bias = rng.standard_normal(WIDTH, np.float32)
    arguments = {"x": x, "bias": bias, "out": np.zeros_like(x), "count": x.size}
    variants = simt_variants(
        bias_gelu_kernel, (bias_gelu_grid_stride, LARGE_GRIDS), (bias_gelu_nested, SMALL_GRIDS)
    )
    peer = Peer(bias_gelu_peer, x.size)
    return Case(arguments, variants, bias_gelu_script, peer, varied="x", tolerance=1e-5)


# A step of Adam, in place.

MEAN_DECAY = 0.9
SQUARE_DECAY = 0.999
EPSILON = 1e-8


@pl.vector_function(mode="simt")
def update(weights, slopes, means, squares, rate, i):
    slope = slopes[i]
    means[i] = MEAN_DECAY * means[i] + (1.0 - MEAN_DECAY) * slope
    squares[i] = SQUARE_DECAY * squares[i] + (1.0 - SQUARE_DECAY) * slope * slope
    weights[i] -= rate * means[i] / (pl.simt.sqrt(squares[i]) + EPSILON)


@simt_function
def adam_grid_stride(weights, slopes, means, squares, rate, count):
    for i in pl.range(first_item(), count, thread_count()):
        update(weights, slopes, means, squares, rate, i)


@simt_function
def adam_chunks(weights, slopes, means, squares, rate, count):
    start = pl.simt.block_idx().x * chunk_length(count)
    end = pl.simt.min(start + chunk_length(count), count)
    i = start + pl.simt.thread_idx().x
    while i < end:
        update(weights, slopes, means, squares, rate, i)
        i += pl.simt.block_dim().x


@simt_function
def adam_guarded(weights, slopes, means, squares, rate, count):
    i = first_item()
    if i < weights.shape[0]:
        update(weights, slopes, means, squares, rate, i)


def adam_kernel(function, threads):
    @pl.jit
    def kernel(
        weights: Floats, slopes: Floats, means: Floats, squares: Floats, rate: pl.DT_FP32, count: pl.DT_INT64
    ):
        with pl.section_vector():
            function[threads](weights, slopes, means, squares, rate, count)

    return kernel


def adam_peer(wp):
    def kernel(
        weights: wp.array[float],
        slopes: wp.array[float],
        means: wp.array[float],
        squares: wp.array[float],
        rate: float,
    ):
        i = wp.tid()
        slope = slopes[i]
        mean = MEAN_DECAY * means[i] + (1.0 - MEAN_DECAY) * slope
        square = SQUARE_DECAY * squares[i] + (1.0 - SQUARE_DECAY) * slope * slope
        means[i] = mean
        squares[i] = square
        weights[i] = weights[i] - rate * mean / (wp.sqrt(square) + EPSILON)

    return kernel


def adam_script(weights, slopes, means, squares, rate, count):
    means = MEAN_DECAY * means + (1 - MEAN_DECAY) * slopes
    squares = SQUARE_DECAY * squares + (1 - SQUARE_DECAY) * slopes * slopes
    weights = weights - rate * means / (np.sqrt(squares) + EPSILON)
    return {"weights": weights, "means": means, "squares": squares}


def adam(rng: np.random.Generator, scale: int) -> Case:
    count = 1_200_007 * scale
    weights, slopes, means = rng.standard_normal((3, count), np.float32)
    arguments = {
        "weights": weights,
        "slopes": slopes,
        "means": means,
        "squares": rng.random(count, np.float32),
        "rate": 1e-3,
        "count": count,
    }
    variants = simt_variants(
        adam_kernel,
        (adam_grid_stride, LARGE_GRIDS),
        (adam_chunks, LARGE_GRIDS),
        (adam_guarded, covering_grids(count)),
    )
    return Case(arguments, variants, adam_script, Peer(adam_peer, count), varied="slopes")


# Weights of four bits, eight to a word, with a scale for each group of columns.

COLUMNS = 2560
WORDS = COLUMNS // 8
GROUP = 128


@simt_function
def unpack_thread_per_word(packed, scales, out):
    for i in pl.range(first_item(), packed.shape[0] * WORDS, thread_count()):
        row = i // WORDS
        place = i % WORDS
        word = packed[row, place]
        scale = scales[row, place * 8 // GROUP]
        for k in pl.range(8):
            out[row, place * 8 + k] = pl.simt.cast((word >> 4 * k & 15) - 8, pl.DT_FP32) * scale


@simt_function
def unpack_thread_per_weight(packed, scales, out):
    row = first_item() // COLUMNS
    column = first_item() % COLUMNS
    if row >= out.shape[0]:
        return
    code = packed[row, column >> 3] >> 4 * (column & 7) & 15
    out[row, column] = pl.simt.cast(code - 8, pl.DT_FP32) * scales[row, column // GROUP]


def unpack_kernel(function, threads):
    @pl.jit
    def kernel(packed: IntegerRows, scales: FloatRows, out: FloatRows):
        with pl.section_vector():
            function[threads](packed, scales, out)

    return kernel


def unpack_peer(wp):
    def kernel(packed: wp.array2d[int], scales: wp.array2d[float], out: wp.array2d[float]):
        row = wp.tid() // WORDS
        place = wp.tid() % WORDS
        word = packed[row, place]
        scale = scales[row, place * 8 // GROUP]
        for k in range(8):
            out[row, place * 8 + k] = float((word >> 4 * k & 15) - 8) * scale

    return kernel


def unpack_script(packed, scales, out):
    codes = packed[:, :, None] >> np.arange(0, 32, 4, np.int32) & 15
    return {"out": (codes - 8).reshape(out.shape).astype(np.float32) * scales.repeat(GROUP, axis=1)}


def unpack(rng: np.random.Generator, scale: int) -> Case:
    rows = 1200 * scale
    packed = rng.integers(-(2**31), 2**31, (rows, WORDS), np.int32)
    out = np.zeros((rows, COLUMNS), np.float32)
    arguments = {"packed": packed, "scales": rng.random((rows, COLUMNS // GROUP), np.float32), "out": out}
    variants = simt_variants(
        unpack_kernel,
        (unpack_thread_per_word, LARGE_GRIDS),
        (unpack_thread_per_weight, covering_grids(out.size)),
    )
    return Case(arguments, variants, unpack_script, Peer(unpack_peer, packed.size), varied="scales")


CASES = (bias_gelu, adam, unpack)
