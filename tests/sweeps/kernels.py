"""Kernels and references for the sweeps' tests."""

import os
import signal
from pathlib import Path

import numpy as np

import npujax.language as pl

RMS_NORM = str(Path(__file__).parents[2] / "examples" / "rms_norm.mlir")
HERE = __file__

ROW_SUM = """
func.func @row_sum(%x: tensor<?x?xf32>) -> tensor<?xf32>
    attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %empty = tensor.empty(%rows) : tensor<?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?xf32>) -> tensor<?xf32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) dimensions = [1]
  return %y : tensor<?xf32>
}
"""


def binary(function, element="f32"):
    tensor = f"tensor<?x{element}>"
    return f"""
func.func @binary(%a: {tensor}, %b: {tensor}, %out: {tensor}) -> {tensor}
    attributes {{hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}} {{
  %y = linalg.elemwise_binary {{fun = #linalg.binary_fn<{function}>}} ins(%a, %b : {tensor}, {tensor})
      outs(%out : {tensor}) -> {tensor}
  return %y : {tensor}
}}
"""


def add(a, b, out):
    return a + b


def add_wrongly_at_five(a, b, out):
    return a + b + (len(a) == 5)


def add_and_die(a, b, out):
    """Kill the worker that calls it: once at length 7, and always at length 13."""
    marker = Path(os.environ["DIED"])
    if len(a) == 13 or (len(a) == 7 and not marker.exists()):
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return a + b


@pl.vector_function(mode="simt", max_threads=32)
def scale_each(x, out, factor, count):
    for i in pl.range(pl.simt.block_idx().x * 32 + pl.simt.thread_idx().x, count, pl.simt.grid_dim().x * 32):
        out[i] = x[i] * factor


@pl.jit
def scale(
    out: pl.Tensor[[pl.STATIC], pl.DT_FP32],
    x: pl.Tensor[[pl.STATIC], pl.DT_FP32],
    factor: pl.DT_FP32,
    count: pl.DT_INT32,
):
    with pl.section_vector():
        scale_each[32](x, out, factor, count)


@pl.vector_function(mode="simt", max_threads=64)
def add_up(x, total):
    pl.simt.atomic_add(total[0], x[pl.simt.thread_idx().x])


@pl.jit
def total_of(x: pl.Tensor[[64], pl.DT_FP32], total: pl.Tensor[[1], pl.DT_FP32]):
    with pl.section_vector():
        add_up[64](x, total)


@pl.vector_function(mode="simt", max_threads=8)
def place(x, index, out):
    out[index[pl.simt.thread_idx().x]] = x[pl.simt.thread_idx().x]


@pl.jit
def scatter(
    x: pl.Tensor[[8], pl.DT_FP32], index: pl.Tensor[[8], pl.DT_INT32], out: pl.Tensor[[8], pl.DT_FP32]
):
    with pl.section_vector():
        place[8](x, index, out)


def cancelling(rng, shape):
    """Rows of large values whose true sum is 1."""
    half = (rng.standard_normal((shape[0], shape[1] // 2 - 1)) * 3e3).astype(np.float32)
    return rng.permuted(np.concatenate([half, -half, np.full((shape[0], 2), 0.5, np.float32)], 1), axis=1)


@pl.vector_function(mode="simt", max_threads=32)
def triple_each(x, out):
    out[pl.simt.thread_idx().x] = x[pl.simt.thread_idx().x] * 3.0


@pl.jit(datatype={"x": "Element"})
def triple_untyped(x: pl.Ptr[pl.DT_UINT8], out: pl.Tensor[[32], pl.DT_FP32]):
    with pl.section_vector():
        triple_each[32](pl.make_tensor(pl.make_ptr(x, dtype=pl.DT_FP32), [32], [1]), out)
