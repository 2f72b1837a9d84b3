import pypto_pro.language as pl

Vector = pl.Tensor[[4], pl.DT_FP32]


@pl.vector_function(mode="simt", max_threads=4)
def shifted(x, y, by):
    i = pl.simt.thread_idx().x
    y[i] = x[i + by] * 2


@pl.jit
def double(x: Vector, y: Vector, by: pl.DT_INT32):
    with pl.section_vector():
        shifted[4](x, y, by)
