"""Weighted sums of embedding rows, and the gradient with respect to the table, from the same kernel."""

import jax
import numpy as np

import npujax
import npujax.language as pl

WORDS, WIDTH, BAGS, ITEMS = 500, 64, 20, 150


@pl.vector_function(mode="simt", max_threads=WIDTH)
def sum_bag(table, words, weights, starts, out):
    bag, column = pl.simt.block_idx().x, pl.simt.thread_idx().x
    total = 0.0
    for item in pl.range(starts[bag], starts[bag + 1]):
        total += weights[item] * table[words[item], column]
    out[bag, column] = total


@pl.jit
def embedding_bag(
    table: pl.Tensor[[WORDS, WIDTH], pl.DT_FP32],
    words: pl.Tensor[[ITEMS], pl.DT_INT32],
    weights: pl.Tensor[[ITEMS], pl.DT_FP32],
    starts: pl.Tensor[[BAGS + 1], pl.DT_INT32],
    out: pl.Tensor[[BAGS, WIDTH], pl.DT_FP32],
):
    with pl.section_vector():
        sum_bag[WIDTH](table, words, weights, starts, out)


def main():
    rng = np.random.default_rng(0)
    table = rng.standard_normal((WORDS, WIDTH), dtype=np.float32)
    words, weights = rng.integers(0, WORDS, ITEMS, dtype=np.int32), rng.random(ITEMS, dtype=np.float32)
    bags = np.sort(rng.integers(0, BAGS, ITEMS))
    starts = np.searchsorted(bags, np.arange(BAGS + 1)).astype(np.int32)
    function = npujax.as_function(embedding_bag, block_dim=BAGS)

    def embed(table):
        return function(table, words, weights, starts, np.zeros((BAGS, WIDTH), np.float32))["out"]

    expected = np.zeros((BAGS, WIDTH), np.float32)
    np.add.at(expected, bags, weights[:, None] * table[words])
    np.testing.assert_array_equal(embed(table), expected)

    slopes = jax.grad(lambda table: embed(table).sum())(table)
    np.testing.assert_allclose(slopes[:, 0], np.bincount(words, weights, WORDS), rtol=1e-6)


if __name__ == "__main__":
    main()
