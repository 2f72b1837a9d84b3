"""Compares npujax with the model."""

import numpy as np

from tests.model.graph import evaluate, splits_of
from tests.support import assert_same_bits


def as_list(results):
    return [np.asarray(result) for result in (results if isinstance(results, tuple) else [results])]


def modelled(program, text, arguments, entry=None):
    """The model's results, with the reduces split as the program's plan says."""
    return evaluate(text, *arguments, entry=entry, splits=splits_of(program.plan(*arguments).to_dict()))


def assert_same_results(actual, expected):
    for pair in zip(as_list(actual), expected, strict=True):
        assert_same_bits(*pair)
