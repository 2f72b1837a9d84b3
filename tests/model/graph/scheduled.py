"""Runs a kernel as the vendor's scheduler left it: loops over tiles, and a tiling function."""

import re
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


def run_scheduled(text, name, *arguments, multi_core=False):
    """(results, tiling) of a kernel with static shapes, given the arguments of its source function.

    Outputs start as zeros. With `multi_core` the kernel runs once for each core that shares its reduce,
    in core order, on the same output.
    """
    declared = read(text).functions[name].types
    # Scheduling puts outputs among the arguments, and marks each input with its old position.
    roles = re.findall(r"hacc\.(in|out)put_idx<(\d+)>", re.search(rf"func\.func @{name}\(.*", text)[0])
    tensors = [
        arguments[int(position)] if role == "in" else np.zeros(type_.shape, DTYPES[type_.element])
        for (role, position), type_ in zip(roles, declared, strict=False)
    ]
    if len(tensors) == len(declared):  # rank 0, or the pipeline has folded the tiling in
        return evaluate(text, *tensors, entry=name), None
    fields = evaluate(text, *tensors, entry=f"{name}_tiling_function")
    key, *tile_sizes, parallel_cores, reduce_cores, buffer_bytes = map(int, fields)
    for core in range(reduce_cores) if multi_core else [None]:
        results = evaluate(text, *tensors, *fields, entry=name, core=core)
        tensors = [
            results[int(at)] if role == "out" else x for (role, at), x in zip(roles, tensors, strict=True)
        ]
    return results, Tiling(key, tile_sizes, parallel_cores, reduce_cores, buffer_bytes)
