"""Runs a kernel as the vendor's scheduler left it: loops over tiles, and a tiling function."""

from typing import NamedTuple

import numpy as np

from tests.model.graph.machine import evaluate
from tests.model.graph.numbers import DTYPES
from tests.model.graph.text import read


class Tiling(NamedTuple):
    key: int
    tile_sizes: list
    parallel_cores: int
    reduce_cores: int
    buffer_bytes: int


def run_scheduled(text, name, *inputs, multi_core=False):
    """(results, tiling) of a kernel with static shapes, given its inputs.

    Its outputs, which scheduling puts after them, start as zeros. With `multi_core` the kernel runs once
    for each core that shares its reduce, in core order, on the same output.
    """
    function, tiling_name = read(text).functions[name], f"{name}_tiling_function"
    tensors = [*inputs]
    tensors += [
        np.zeros(t.shape, DTYPES[t.element]) for t in function.types[len(inputs) :] if t.shape is not None
    ]
    if len(tensors) == len(function.types):  # rank 0, or the pipeline has folded the tiling in
        return evaluate(text, *tensors, entry=name), None
    fields = evaluate(text, *tensors, entry=tiling_name)
    key, *tile_sizes, parallel_cores, reduce_cores, buffer_bytes = map(int, fields)
    for core in range(reduce_cores) if multi_core else [None]:
        results = evaluate(text, *tensors, *fields, entry=name, core=core)
        tensors[-len(results) :] = results
    return results, Tiling(key, tile_sizes, parallel_cores, reduce_cores, buffer_bytes)
