"""Kernels on images."""

import numpy as np

import npujax.language as pl
from bench.kernels.case import LARGE_GRIDS, SMALL_GRIDS, Case, Peer, covering_grids, simt_variants
from bench.kernels.language import first_item, simt_function, thread_count

Planes = pl.Tensor[[pl.STATIC, pl.STATIC, pl.STATIC], pl.DT_FP32]

# Max pooling over 3x3 windows, with a stride of 2 and a padding of 1.

SIDE = 112
POOLED = SIDE // 2
LOWEST = -3e38


@simt_function
def max_pool_guarded_taps(x, out):
    for i in pl.range(first_item(), x.shape[0] * POOLED * POOLED, thread_count()):
        plane = i // (POOLED * POOLED)
        h = i // POOLED % POOLED
        w = i % POOLED
        largest = LOWEST
        for dy in pl.range(3):
            for dx in pl.range(3):
                row = 2 * h + dy - 1
                column = 2 * w + dx - 1
                if 0 <= row < SIDE and 0 <= column < SIDE:
                    largest = pl.simt.max(largest, x[plane, row, column])
        out[plane, h, w] = largest


@simt_function
def max_pool_clipped_window(x, out):
    for plane in pl.range(pl.simt.block_idx().x, x.shape[0], pl.simt.grid_dim().x):
        for i in pl.range(pl.simt.thread_idx().x, POOLED * POOLED, pl.simt.block_dim().x):
            h = i // POOLED
            w = i % POOLED
            largest = LOWEST
            for row in pl.range(pl.simt.max(2 * h - 1, 0), pl.simt.min(2 * h + 2, SIDE)):
                for column in pl.range(pl.simt.max(2 * w - 1, 0), pl.simt.min(2 * w + 2, SIDE)):
                    if x[plane, row, column] > largest:
                        largest = x[plane, row, column]
            out[plane, h, w] = largest


def planes_kernel(function, threads):
    @pl.jit
    def kernel(x: Planes, out: Planes):
        with pl.section_vector():
            function[threads](x, out)

    return kernel


def max_pool_peer(wp):
    def kernel(x: wp.array3d[float], out: wp.array3d[float]):
        plane = wp.tid() // POOLED
        h = wp.tid() % POOLED
        for w in range(POOLED):
            largest = wp.float32(LOWEST)
            for dy in range(3):
                for dx in range(3):
                    row = 2 * h + dy - 1
                    column = 2 * w + dx - 1
                    if row >= 0 and row < SIDE and column >= 0 and column < SIDE:
                        largest = wp.max(largest, x[plane, row, column])
            out[plane, h, w] = largest

    return kernel


def max_pool_script(x, out):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1)], constant_values=LOWEST)
    taps = [padded[:, dy : dy + SIDE : 2, dx : dx + SIDE : 2] for dy, dx in np.ndindex(3, 3)]
    return {"out": np.fmax.reduce(taps)}


def max_pool(rng: np.random.Generator, scale: int) -> Case:
    planes = 256 * scale
    x = rng.standard_normal((planes, SIDE, SIDE), np.float32)
    arguments = {"x": x, "out": np.zeros((planes, POOLED, POOLED), np.float32)}
    variants = simt_variants(
        planes_kernel, (max_pool_guarded_taps, LARGE_GRIDS), (max_pool_clipped_window, SMALL_GRIDS)
    )
    return Case(arguments, variants, max_pool_script, Peer(max_pool_peer, planes * POOLED), varied="x")


# Bilinear resizing, with the centres of the pixels aligned.

HEIGHT = 360
WIDTH = 480
RESIZED = 416
DOWN = HEIGHT / RESIZED
ACROSS = WIDTH / RESIZED


@pl.vector_function(mode="simt")
def sample(x, plane, h, w):
    y = pl.simt.max((pl.simt.cast(h, pl.DT_FP32) + 0.5) * DOWN - 0.5, 0.0)
    z = pl.simt.max((pl.simt.cast(w, pl.DT_FP32) + 0.5) * ACROSS - 0.5, 0.0)
    top = pl.simt.cast(y, pl.DT_INT64, mode=pl.RoundMode.CAST_FLOOR)
    left = pl.simt.cast(z, pl.DT_INT64, mode=pl.RoundMode.CAST_FLOOR)
    bottom = pl.simt.min(top + 1, HEIGHT - 1)
    right = pl.simt.min(left + 1, WIDTH - 1)
    down = y - pl.simt.floor(y)
    across = z - pl.simt.floor(z)
    upper = x[plane, top, left] * (1.0 - across) + x[plane, top, right] * across
    lower = x[plane, bottom, left] * (1.0 - across) + x[plane, bottom, right] * across
    return upper * (1.0 - down) + lower * down


@simt_function
def resize_flat(x, out):
    for i in pl.range(first_item(), x.shape[0] * RESIZED * RESIZED, thread_count()):
        plane = i // (RESIZED * RESIZED)
        h = i // RESIZED % RESIZED
        w = i % RESIZED
        out[plane, h, w] = sample(x, plane, h, w)


@simt_function
def resize_thread_per_pixel(x, out):
    h = first_item() // RESIZED
    w = first_item() % RESIZED
    if h < RESIZED:
        for plane in pl.range(x.shape[0]):
            out[plane, h, w] = sample(x, plane, h, w)


def resize_peer(wp):
    def kernel(x: wp.array3d[float], out: wp.array3d[float]):
        plane = wp.tid() // RESIZED
        h = wp.tid() % RESIZED
        y = wp.max((float(h) + 0.5) * DOWN - 0.5, 0.0)
        top = int(y)
        bottom = wp.min(top + 1, HEIGHT - 1)
        for w in range(RESIZED):
            z = wp.max((float(w) + 0.5) * ACROSS - 0.5, 0.0)
            left = int(z)
            right = wp.min(left + 1, WIDTH - 1)
            upper = wp.lerp(x[plane, top, left], x[plane, top, right], z - float(left))
            lower = wp.lerp(x[plane, bottom, left], x[plane, bottom, right], z - float(left))
            out[plane, h, w] = wp.lerp(upper, lower, y - float(top))

    return kernel


def resize_script(x, out):
    def neighbours(ratio, size):
        places = np.maximum((np.arange(RESIZED, dtype=np.float32) + 0.5) * ratio - 0.5, 0)
        before = places.astype(int)
        return before, np.minimum(before + 1, size - 1), places - np.floor(places)

    top, bottom, down = neighbours(DOWN, HEIGHT)
    left, right, across = neighbours(ACROSS, WIDTH)
    lines = x[:, :, left] * (1 - across) + x[:, :, right] * across
    return {"out": lines[:, top] * (1 - down[:, None]) + lines[:, bottom] * down[:, None]}


def resize(rng: np.random.Generator, scale: int) -> Case:
    planes = 9 * scale
    x = rng.random((planes, HEIGHT, WIDTH), np.float32)
    arguments = {"x": x, "out": np.zeros((planes, RESIZED, RESIZED), np.float32)}
    variants = simt_variants(
        planes_kernel, (resize_flat, LARGE_GRIDS), (resize_thread_per_pixel, covering_grids(RESIZED**2))
    )
    peer = Peer(resize_peer, planes * RESIZED, tolerance=1e-4)
    return Case(arguments, variants, resize_script, peer, varied="x")


CASES = (max_pool, resize)
