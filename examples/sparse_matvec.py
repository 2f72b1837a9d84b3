"""y = A @ x for a matrix in compressed sparse rows. Each thread loops over one row, however long."""

import numpy as np

import npujax.language as pl

THREADS = 128
Floats = pl.Tensor[[pl.STATIC], pl.DT_FP32]
Indices = pl.Tensor[[pl.STATIC], pl.DT_INT32]


@pl.vector_function(mode="simt", max_threads=THREADS)
def multiply_rows(starts, columns, values, x, y):
    first = pl.simt.block_idx().x * THREADS + pl.simt.thread_idx().x
    for row in pl.range(first, y.shape[0], pl.simt.grid_dim().x * THREADS):
        total = 0.0
        for k in pl.range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


@pl.jit
def sparse_matvec(starts: Indices, columns: Indices, values: Floats, x: Floats, y: Floats):
    with pl.section_vector():
        multiply_rows[THREADS](starts, columns, values, x, y)


def main():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((700, 300), dtype=np.float32) * (rng.random((700, 300)) < 0.02)
    rows, columns = np.nonzero(matrix)
    starts = np.searchsorted(rows, np.arange(701)).astype(np.int32)
    x, y = rng.standard_normal(300, dtype=np.float32), np.empty(700, np.float32)
    sparse_matvec[None, 4](starts, columns.astype(np.int32), matrix[rows, columns], x, y)

    expected = np.zeros_like(y)
    np.add.at(expected, rows, matrix[rows, columns] * x[columns])  # in the same order, so to the bit
    np.testing.assert_array_equal(y, expected)


if __name__ == "__main__":
    main()
