"""Kernels that compute each element of the result from one or two elements of the input."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Peer, covering_grids, simt_variants
from bench.kernels.language import (
    FloatRows,
    Floats,
    HalfRows,
    chunk_length,
    first_item,
    simt_function,
    thread_count,
)
from bench.kernels.scripts import rounded_once, widened

# A scale and a bias.

ELEMENTS = 4 * 2**20


@simt_function
def affine_grid_stride(x, out, count, scale, bias):
    for i in pl.range(first_item(), count, thread_count()):
        out[i] = x[i] * scale + bias


@simt_function
def affine_while(x, out, count, scale, bias):
    i = first_item()
    while i < count:
        out[i] = x[i] * scale + bias
        i += thread_count()


@simt_function
def affine_chunks(x, out, count, scale, bias):
    start = pl.simt.block_idx().x * chunk_length(count)
    end = pl.simt.min(start + chunk_length(count), x.shape[0])
    for i in pl.range(start + pl.simt.thread_idx().x, end, pl.simt.block_dim().x):
        out[i] = x[i] * scale + bias


def affine_kernel(function, threads):
    @pl.jit
    def kernel(x: Floats, out: Floats, count: pl.DT_UINT32, scale: pl.DT_FP32, bias: pl.DT_FP32):
        with pl.section_vector():
            function[threads](x, out, count, scale, bias)

    return kernel


def affine_peer(wp):
    def kernel(x: wp.array[float], out: wp.array[float], scale: float, bias: float):
        i = wp.tid()
        out[i] = x[i] * scale + bias

    return kernel


def affine_script(x, out, count, scale, bias):
    return {"out": x * scale + bias}


def affine(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal(ELEMENTS * scale, np.float32)
    arguments = {"x": x, "out": np.zeros_like(x), "count": x.size, "scale": 1.7, "bias": 0.3}
    variants = simt_variants(
        affine_kernel,
        (affine_grid_stride, LARGE_GRIDS),
        (affine_while, LARGE_GRIDS),
        (affine_chunks, LARGE_GRIDS),
    )
    return Case(arguments, variants, affine_script, Peer(affine_peer, x.size), varied="x")


# The gated activation of a feed-forward layer, in float16. Each row holds the gates, and then the values.

HIDDEN = 2816


@pl.vector_function(mode="simt")
def gated(gate, value):
    wide = pl.simt.cast(gate, pl.DT_FP32)
    silu = wide / (1.0 + pl.simt.exp(-wide))
    return pl.simt.cast(silu * pl.simt.cast(value, pl.DT_FP32), pl.DT_FP16)


@simt_function
def silu_and_mul_block_per_token(x, out):
    for token in pl.range(pl.simt.block_idx().x, out.shape[0], pl.simt.grid_dim().x):
        for j in pl.range(pl.simt.thread_idx().x, HIDDEN, pl.simt.block_dim().x):
            out[token, j] = gated(x[token, j], x[token, HIDDEN + j])


@simt_function
def silu_and_mul_guarded(x, out):
    i = first_item()
    if i < out.shape[0] * HIDDEN:
        token = i // HIDDEN
        j = i % HIDDEN
        out[token, j] = gated(x[token, j], x[token, HIDDEN + j])


def silu_and_mul_kernel(function, threads):
    @pl.jit
    def kernel(x: HalfRows, out: HalfRows):
        with pl.section_vector():
            function[threads](x, out)

    return kernel


def silu_and_mul_peer(wp):
    def kernel(x: wp.array2d[wp.float16], out: wp.array2d[wp.float16]):
        token = wp.tid()
        for j in range(HIDDEN):
            gate = float(x[token, j])
            out[token, j] = wp.float16(gate / (1.0 + wp.exp(-gate)) * float(x[token, HIDDEN + j]))

    return kernel


def silu_and_mul_script(x, out):
    gates, values = np.split(widened(x), 2, axis=1)
    return {"out": (gates / (1 + rounded_once(np.exp, -gates)) * values).astype(x.dtype)}


def silu_and_mul(rng: np.random.Generator, scale: int) -> Case:
    tokens = 600 * scale
    x = rng.standard_normal((tokens, 2 * HIDDEN), np.float32).astype(np.float16)
    out = np.zeros((tokens, HIDDEN), np.float16)
    variants = simt_variants(
        silu_and_mul_kernel,
        (silu_and_mul_block_per_token, SMALL_GRIDS),
        (silu_and_mul_guarded, covering_grids(out.size)),
    )
    peer = Peer(silu_and_mul_peer, tokens, tolerance=1e-3)
    return Case({"x": x, "out": out}, variants, silu_and_mul_script, peer, varied="x", tolerance=1e-3)


# Quantisation to int8, with a given scale for each channel.

CHANNELS = 1536
Codes = pl.Tensor[[pl.STATIC, CHANNELS], pl.DT_INT8]


@simt_function
def quantise_clamp(x, scales, out, count):
    for i in pl.range(first_item(), count, thread_count()):
        row = i // CHANNELS
        channel = i % CHANNELS
        code = pl.simt.rint(x[row, channel] / scales[channel])
        out[row, channel] = pl.simt.cast(pl.simt.min(pl.simt.max(code, -127.0), 127.0), pl.DT_INT32)


@simt_function
def quantise_store_in_each_arm(x, scales, out, count):
    for row in pl.range(pl.simt.block_idx().x, x.shape[0], pl.simt.grid_dim().x):
        for channel in pl.range(pl.simt.thread_idx().x, CHANNELS, pl.simt.block_dim().x):
            code = x[row, channel] / scales[channel]
            if code > 127.0:
                out[row, channel] = 127
            elif code < -127.0:
                out[row, channel] = -127
            else:
                out[row, channel] = pl.simt.cast(code, pl.DT_INT32, mode=pl.RoundMode.CAST_RINT)


@simt_function
def quantise_early_return(x, scales, out, count):
    i = first_item()
    if i >= count:
        return
    row = i // CHANNELS
    channel = i - row * CHANNELS
    code = pl.simt.cast(x[row, channel] / scales[channel], pl.DT_INT32, mode=pl.RoundMode.CAST_RINT)
    out[row, channel] = pl.simt.min(pl.simt.max(code, -127), 127)


def quantise_kernel(function, threads):
    @pl.jit
    def kernel(x: FloatRows, scales: Floats, out: Codes, count: pl.DT_INT32):
        with pl.section_vector():
            function[threads](x, scales, out, count)

    return kernel


def quantise_peer(wp):
    def kernel(x: wp.array2d[float], scales: wp.array[float], out: wp.array2d[wp.int8]):
        row = wp.tid()
        for channel in range(CHANNELS):
            code = wp.rint(x[row, channel] / scales[channel])
            out[row, channel] = wp.int8(wp.clamp(code, -127.0, 127.0))

    return kernel


def quantise_script(x, scales, out, count):
    return {"out": np.fmin(np.fmax(np.rint(x / scales), -127), 127).astype(np.int8)}


def quantise(rng: np.random.Generator, scale: int) -> Case:
    x = rng.standard_normal((2000 * scale, CHANNELS), np.float32)
    scales = rng.uniform(0.015, 0.03, CHANNELS).astype(np.float32)
    arguments = {"x": x, "scales": scales, "out": np.zeros(x.shape, np.int8), "count": x.size}
    variants = simt_variants(
        quantise_kernel,
        (quantise_clamp, LARGE_GRIDS),
        (quantise_store_in_each_arm, SMALL_GRIDS),
        (quantise_early_return, covering_grids(x.size)),
    )
    return Case(arguments, variants, quantise_script, Peer(quantise_peer, len(x)), varied="x")


CASES = (affine, silu_and_mul, quantise)
