"""A long straight line of checked accesses."""

import runpy

import jax
import numpy as np

import npujax
from npujax.runtime.kernels.function import run_settings
from npujax.simt.grid.lower import run_grid

KERNEL = """import npujax.language as pl
@pl.vector_function(mode="simt", max_threads=8)
def each(x, index, out):
    i = pl.simt.thread_idx().x
{}
@pl.jit
def kernel(
    x: pl.Tensor[[32], pl.DT_FP32], index: pl.Tensor[[8], pl.DT_INT32], out: pl.Tensor[[8], pl.DT_FP32]
):
    with pl.section_vector():
        each[8](x, index, out)
"""
X = np.ones(32, np.float32)


def function(folder, lines):
    path = folder / f"kernel_{len(lines)}.py"
    path.write_text(KERNEL.format("\n".join(f"    {line}" for line in lines)), encoding="utf-8")
    return npujax.as_function(runpy.run_path(str(path))["kernel"])


def test_the_compiled_program_grows_no_faster_than_the_kernel(tmp_path):
    def size(count):
        own = function(
            tmp_path, ["a = x[i]", *(f"a = a + x[index[i] + {n}]" for n in range(count)), "out[i] = a"]
        )
        call = own.bind((X, np.zeros(8, np.int32), X[:8]), {})
        run = run_settings(call.analysis, own.options)
        with jax.enable_x64(True):
            lowered = jax.jit(lambda arrays: run_grid(run, arrays).faults.details).lower(call.arrays)
            return lowered.compile().as_text().count(" = ")

    assert size(12) < 3 * size(4)


def test_the_first_fault_is_reported_and_nothing_after_it(tmp_path, unoptimised):
    lines = ["out[0] = x[i] + i", "a = x[index[i] + 26]", "b = x[index[i] + 30]", "out[1] = a + b"]
    found = npujax.check(function(tmp_path, lines), X, np.arange(8, dtype=np.int32), X[:8])
    assert [(each.code, each.line) for each in found] == [("out-of-bounds", 6), ("data-race", 5)]
    assert (found[0].thread, found[0].index) == (6, (32,))
