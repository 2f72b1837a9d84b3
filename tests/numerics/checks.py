"""Compares npujax with the model."""

import numpy as np

from tests import vendor
from tests.model.graph import evaluate, splits_of
from tests.model.graph.scheduled import run_scheduled
from tests.support import assert_same_bits


def as_list(results):
    return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]


def modelled(program, text, arguments, entry=None):
    """The model's results, with the reduces split as the program's plan says."""
    return evaluate(text, *arguments, entry=entry, splits=splits_of(program.plan(*arguments).to_dict()))


def assert_same_results(actual, expected):
    for pair in zip(as_list(actual), expected, strict=True):
        assert_same_bits(*pair)


def through_compiler(text, *passes):
    """A function that runs, in the model, what these passes make of @kernel.

    None if they fail, tile nothing, or pass the tiling through memory, which the model does not have.
    """
    finished = vendor.run("opt", text, *passes)
    if finished.returncode or "SHALLOW_VV" in finished.stdout or "memref" in finished.stdout:
        return None
    return lambda *inputs: run_scheduled(finished.stdout, "kernel", *inputs)[0]
