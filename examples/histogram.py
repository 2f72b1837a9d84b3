"""A histogram of bytes: each block counts into its own UB, then adds its counts to the total."""

import numpy as np

import npujax.language as pl

SAMPLES, BINS = 100_000, 256


@pl.vector_function(mode="simt", max_threads=BINS)
def count(samples, totals, local):
    thread = pl.simt.thread_idx().x
    local[0, thread] = 0
    pl.simt.syncthreads()
    for i in pl.range(pl.simt.block_idx().x * BINS + thread, SAMPLES, pl.simt.grid_dim().x * BINS):
        pl.simt.atomic_add(local[0, samples[i]], 1)
    pl.simt.syncthreads()
    pl.simt.atomic_add(totals[thread], local[0, thread])


@pl.jit
def histogram(samples: pl.Tensor[[SAMPLES], pl.DT_UINT8], totals: pl.Tensor[[BINS], pl.DT_INT32]):
    local = pl.make_tile(pl.TileType(shape=[1, BINS], dtype=pl.DT_INT32), addr=0)
    with pl.section_vector():
        count[BINS](samples, totals, local)


def main():
    samples = np.random.default_rng(0).binomial(255, 0.3, SAMPLES).astype(np.uint8)
    totals = np.zeros(BINS, np.int32)
    histogram[None, 8](samples, totals)
    np.testing.assert_array_equal(totals, np.bincount(samples, minlength=BINS))


if __name__ == "__main__":
    main()
