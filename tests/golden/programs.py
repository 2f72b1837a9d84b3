"""The kernels into whose outputs the tests plant faults, with seeded inputs."""

import functools

import numpy as np

import npujax
from tests.numerics.kernels import DEVICE, Rows, kernel, one_op_kernel, reduce_kernel, tensor
from tests.simt.build import simt_kernel

MUL, ADD = (f"linalg.elemwise_binary {{fun = #linalg.binary_fn<{name}>}}" for name in ("mul", "add"))


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def mul_add_text(shape, element="f32"):
    t = tensor(shape, element)
    return kernel(
        [t] * 3,
        t,
        f"%product = {MUL} ins(%a, %b : {t}, {t}) outs(%empty : {t}) -> {t}",
        f"%result = {ADD} ins(%product, %c : {t}, {t}) outs(%empty : {t}) -> {t}",
    )


@functools.cache
def mul_add():
    """41 tiles of 512 on 4 cores; the last has 100 elements."""
    size = 40 * 512 + 100
    program = npujax.parse(mul_add_text([size]), tile_sizes=[512], block_dim=4)
    return program, list(normal(0, 3, size))


@functools.cache
def row_sum():
    """Each row is summed in 3 tiles of 256."""
    return npujax.parse(reduce_kernel((96, 768), [1]), tile_sizes=[1, 256], block_dim=4), [normal(1, 96, 768)]


def cast(source, target, size, mode="rint"):
    op = f"hfusion.cast {{round_mode = #hfusion.round_mode<{mode}>}}"
    return npujax.parse(one_op_kernel(op, (size,), [source], target))


def softmax_floor_text():
    rows = Rows(32, 32, "f32")
    grown = rows.apply("exp", "%a")
    total = rows.op("linalg.broadcast", [rows.reduce("addf", grown, 0.0)], rows.matrix, "dimensions = [1]")
    result = rows.apply("exp", rows.apply("floor", rows.reduce("addf", rows.apply("div", grown, total), 0.0)))
    body = "\n  ".join([*rows.lines, f"return {result} : {rows.column}"])
    return f"func.func @kernel(%a: {rows.matrix}) -> {rows.column} {DEVICE} {{\n  {body}\n}}\n"


def launched(body, blocks, threads, **arrays):
    return npujax.as_function(simt_kernel(body, threads, **arrays), blocks), list(arrays.values())


@functools.cache
def simt_mul_add():
    """8 blocks of 64 threads, one element each."""
    a, b, c = normal(2, 3, 512)
    return launched("out[i] = x[i] * y[i] + z[i]", 8, 64, x=a, y=b, z=c, out=np.full(512, np.nan, np.float32))


@functools.cache
def scatter_add():
    cells = np.random.default_rng(3).integers(0, 40, 512, np.int32)
    arrays = {"cells": cells, "x": normal(3, 512), "out": np.zeros(40, np.float32)}
    return launched("simt.atomic_add(out[cells[i]], x[i])", 8, 64, **arrays)
