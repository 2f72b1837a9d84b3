"""The kernels of `bench.kernel_cases` as one would write them for NVIDIA Warp: a thread to an item."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

from bench.kernel_cases import BLOCKS, THREADS, WIDTH, Case

wp.config.log_level = wp.LOG_WARNING
Floats, Integers, Matrix = wp.array(dtype=float), wp.array(dtype=int), wp.array2d(dtype=float)


@wp.kernel
def affine(x: Floats, out: Floats, scale: float, bias: float):
    i = wp.tid()
    out[i] = x[i] * scale + bias


@wp.kernel
def matvec(starts: Integers, columns: Integers, values: Floats, x: Floats, out: Floats):
    row = wp.tid()
    total = float(0.0)  # noqa: UP018 - Warp takes a bare literal for a constant
    for k in range(starts[row], starts[row + 1]):
        total += values[k] * x[columns[k]]
    out[row] = total


@wp.kernel
def gather(table: Matrix, rows: Integers, out: Matrix):
    i = wp.tid()
    row = rows[i]
    for column in range(WIDTH):
        out[i, column] = table[row, column]


@wp.kernel
def histogram(samples: Integers, out: Integers):
    wp.atomic_add(out, samples[wp.tid()], 1)


@wp.kernel
def scatter_add(places: Integers, x: Floats, out: Floats):
    i = wp.tid()
    wp.atomic_add(out, places[i], x[i])


@wp.kernel
def tickets(queues: Integers, counters: Integers, out: Integers):
    i = wp.tid()
    out[i] = wp.atomic_add(counters, queues[i], 1)


@wp.kernel
def reduction(x: Floats, out: Floats):
    """Warp has no barrier. Its tiles stand for shared memory, and on the CPU one thread runs a block."""
    block = wp.tid()
    partial = wp.tile_zeros(shape=THREADS, dtype=float)
    for start in range(block * THREADS, x.shape[0], BLOCKS * THREADS):
        partial += wp.tile_load(x, shape=THREADS, offset=start)
    wp.tile_store(out, wp.tile_sum(partial), offset=block)


@wp.kernel
def tiled_add(x: Floats, y: Floats, out: Floats):
    """On flat arrays: on the CPU, a launch over two axes takes several times as long."""
    i = wp.tid()
    out[i] = x[i] + y[i]


# Each kernel, with the tensor that has an element for each thread.
_KERNELS = {
    "affine": (affine, "x"),
    "matvec": (matvec, "out"),
    "gather": (gather, "rows"),
    "histogram": (histogram, "samples"),
    "scatter_add": (scatter_add, "x"),
    "tickets": (tickets, "out"),
    "reduction": (reduction, "out"),
    "tiled_add": (tiled_add, "out"),
}


def launcher(name: str, case: Case) -> tuple[Callable[[], Any], np.ndarray]:
    """A launch on arrays that Warp already holds, and a view of its result."""
    kernel, items = _KERNELS[name]
    arrays = {name: wp.array(tensor, device="cpu") for name, tensor in case.tensors.items()}
    arrays = {name: array.flatten() if kernel is tiled_add else array for name, array in arrays.items()}
    floats = [scalar for scalar in case.scalars if isinstance(scalar, float)]
    launch = wp.launch if kernel is not reduction else functools.partial(wp.launch_tiled, block_dim=THREADS)
    arguments = {"dim": list(arrays[items].shape), "inputs": [*arrays.values(), *floats], "device": "cpu"}
    return functools.partial(launch, kernel, **arguments), arrays["out"].numpy()
