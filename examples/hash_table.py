"""Counts keys in an open-addressing hash table, whose slots threads claim with compare-and-swap."""

import numpy as np

import npujax.language as pl

KEYS, SLOTS, THREADS = 2000, 1024, 256
EMPTY = -1


@pl.vector_function(mode="simt")
def claim(table, key: pl.DT_INT32) -> pl.DT_INT64:
    slot = (key * 2654435761 >> 12) % SLOTS
    while True:
        owner = pl.simt.atomic_cas(table[slot], EMPTY, key)
        if owner in (EMPTY, key):
            return slot
        slot = (slot + 1) % SLOTS


@pl.vector_function(mode="simt", max_threads=THREADS)
def insert(keys, table, counts):
    i = pl.simt.block_idx().x * THREADS + pl.simt.thread_idx().x
    if i < KEYS:
        pl.simt.atomic_add(counts[claim(table, keys[i])], 1)


@pl.jit
def hash_table(
    keys: pl.Tensor[[KEYS], pl.DT_INT32],
    table: pl.Tensor[[SLOTS], pl.DT_INT32],
    counts: pl.Tensor[[SLOTS], pl.DT_INT32],
):
    with pl.section_vector():
        insert[THREADS](keys, table, counts)


def main():
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(0, 2**31, 700), KEYS).astype(np.int32)
    table, counts = np.full(SLOTS, EMPTY, np.int32), np.zeros(SLOTS, np.int32)
    hash_table[None, 8](keys, table, counts)

    used = np.argsort(table)[np.count_nonzero(table == EMPTY) :]
    np.testing.assert_array_equal((table[used], counts[used]), np.unique(keys, return_counts=True))


if __name__ == "__main__":
    main()
