"""Kernels on images."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Peer, covering_grids, simt_variants
from bench.kernels.language import FloatRows, first_item, simt_function, thread_count

# A 3x3 convolution of one plane, with zeros around it.

WIDTH = 1920


@simt_function
def convolution_flat(image, weights, out, height):
    for i in pl.range(first_item(), height * WIDTH, thread_count()):
        y = i // WIDTH
        x = i % WIDTH
        total = 0.0
        for dy in pl.range(3):
            for dx in pl.range(3):
                if 0 <= y + dy - 1 < height and 0 <= x + dx - 1 < WIDTH:
                    total += weights[dy, dx] * image[y + dy - 1, x + dx - 1]
        out[y, x] = total


@simt_function
def convolution_nested(image, weights, out, height):
    for y in pl.range(pl.simt.block_idx().x, height, pl.simt.grid_dim().x):
        for x in pl.range(pl.simt.thread_idx().x, WIDTH, pl.simt.block_dim().x):
            total = 0.0
            for dy in pl.range(3):
                row = y + dy - 1
                if row < 0 or row >= height:
                    continue
                for dx in pl.range(3):
                    column = x + dx - 1
                    if column >= 0 and column < WIDTH:
                        total += weights[dy, dx] * image[row, column]
            out[y, x] = total


@simt_function
def convolution_one_loop(image, weights, out, height):
    y = first_item() // WIDTH
    x = first_item() % WIDTH
    if y >= image.shape[0]:
        return
    total = 0.0
    for tap in pl.range(9):
        row = y + tap // 3 - 1
        column = x + tap % 3 - 1
        is_inside = 0 <= row < image.shape[0] and 0 <= column < WIDTH
        pixel = image[row, column] if is_inside else 0.0
        total += weights[tap // 3, tap % 3] * pixel
    out[y, x] = total


def convolution_kernel(function, threads):
    @pl.jit
    def kernel(image: FloatRows, weights: FloatRows, out: FloatRows, height: pl.DT_INT32):
        with pl.section_vector():
            function[threads](image, weights, out, height)

    return kernel


def convolution_peer(wp):
    def kernel(image: wp.array2d[float], weights: wp.array2d[float], out: wp.array2d[float], height: int):
        y = wp.tid() // WIDTH
        x = wp.tid() % WIDTH
        total = wp.float32(0.0)
        for dy in range(3):
            for dx in range(3):
                row = y + dy - 1
                column = x + dx - 1
                if row >= 0 and row < height and column >= 0 and column < WIDTH:
                    total += weights[dy, dx] * image[row, column]
        out[y, x] = total

    return kernel


def convolution_script(image, weights, out, height):
    padded = np.pad(image, 1)
    terms = (weights[dy, dx] * padded[dy : dy + height, dx : dx + WIDTH] for dy, dx in np.ndindex(3, 3))
    return {"out": sum(terms)}


def convolution(rng: np.random.Generator, scale: int) -> Case:
    image = rng.random((1080 * scale, WIDTH), np.float32)
    weights = rng.standard_normal((3, 3), np.float32)
    arguments = {"image": image, "weights": weights, "out": np.zeros_like(image), "height": len(image)}
    variants = simt_variants(
        convolution_kernel,
        (convolution_flat, LARGE_GRIDS),
        (convolution_nested, SMALL_GRIDS),
        (convolution_one_loop, covering_grids(image.size)),
    )
    return Case(arguments, variants, convolution_script, Peer(convolution_peer, image.size), varied="image")


# A change of layout, from NHWC to NCHW.

SIDE = 56
PIXELS = SIDE * SIDE
CHANNELS = 96
Nhwc = pl.Tensor[[pl.STATIC, SIDE, SIDE, CHANNELS], pl.DT_FP32]
Nchw = pl.Tensor[[pl.STATIC, CHANNELS, SIDE, SIDE], pl.DT_FP32]


@simt_function
def to_nchw_by_output(x, out):
    for i in pl.range(first_item(), x.shape[0] * CHANNELS * PIXELS, thread_count()):
        w = i % SIDE
        h = i // SIDE % SIDE
        c = i // PIXELS % CHANNELS
        n = i // (PIXELS * CHANNELS)
        out[n, c, h, w] = x[n, h, w, c]


@simt_function
def to_nchw_by_input(x, out):
    rest = first_item()
    if rest < x.shape[0] * PIXELS * CHANNELS:
        c = rest % CHANNELS
        pixel = rest // CHANNELS
        w = pixel % SIDE
        line = pixel // SIDE
        out[line // SIDE, c, line % SIDE, w] = x[line // SIDE, line % SIDE, w, c]


@simt_function
def to_nchw_thread_per_pixel(x, out):
    for i in pl.range(first_item(), x.shape[0] * PIXELS, thread_count()):
        n = i // PIXELS
        h = i % PIXELS // SIDE
        w = i % SIDE
        for c in pl.range(CHANNELS):
            out[n, c, h, w] = x[n, h, w, c]


def to_nchw_kernel(function, threads):
    @pl.jit
    def kernel(x: Nhwc, out: Nchw):
        with pl.section_vector():
            function[threads](x, out)

    return kernel


def to_nchw_peer(wp):
    def kernel(x: wp.array4d[float], out: wp.array4d[float]):
        n = wp.tid() // SIDE
        h = wp.tid() % SIDE
        for c in range(CHANNELS):
            for w in range(SIDE):
                out[n, c, h, w] = x[n, h, w, c]

    return kernel


def to_nchw_script(x, out):
    return {"out": np.ascontiguousarray(x.transpose(0, 3, 1, 2))}


def to_nchw(rng: np.random.Generator, scale: int) -> Case:
    batch = 8 * scale
    x = rng.standard_normal((batch, SIDE, SIDE, CHANNELS), np.float32)
    arguments = {"x": x, "out": np.zeros((batch, CHANNELS, SIDE, SIDE), np.float32)}
    variants = simt_variants(
        to_nchw_kernel,
        (to_nchw_by_output, LARGE_GRIDS),
        (to_nchw_by_input, covering_grids(x.size)),
        (to_nchw_thread_per_pixel, SMALL_GRIDS),
    )
    return Case(arguments, variants, to_nchw_script, Peer(to_nchw_peer, batch * SIDE), varied="x")


CASES = (convolution, to_nchw)
