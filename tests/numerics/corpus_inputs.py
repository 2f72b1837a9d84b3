"""Arguments for the corpus's modules, at their smallest sample shapes."""

import math
import re

import numpy as np

from tests import corpus
from tests.model.graph import read
from tests.model.graph.numbers import DTYPES
from tests.model.graph.text import walk
from tests.support import ordinary


def modules():
    """(path, recorded case) of every module."""
    return [item for folder in corpus.FOLDERS for item in corpus.cases(folder).items()]


def _size(sample):
    return sum(math.prod(item) for item in sample if isinstance(item, list))


def smallest_sample(text, case, entry):
    """Per argument a shape as a list, an integer, or None for any scalar."""
    if entry in case.get("sample_args", {}):
        return min(case["sample_args"][entry], key=_size)
    return [None if t.shape is None else list(t.shape) for t in read(text).functions[entry].types]


def largest_tensor(text, case):
    """A lower bound on the element count of the module's largest tensor."""
    ops = [op for function in read(text).functions.values() for op in walk(function.ops)]
    shapes = [declared.shape for op in ops for declared in op.types if declared.shape]
    for entry in case["entries"]:
        shapes += [item for item in smallest_sample(text, case, entry) if isinstance(item, list)]
    return max((math.prod(size or 1 for size in shape) for shape in shapes), default=1)


def arguments(text, case, entry, draw=ordinary):
    rng, function = np.random.default_rng(0), read(text).functions[entry]
    takes_counts = re.search(r"hfusion\.(gather|histogram)|\b(shli|shrsi|shrui)\b", text)
    values = []
    for item, declared in zip(smallest_sample(text, case, entry), function.types, strict=True):
        dtype = DTYPES[declared.element]
        if isinstance(item, int):
            values.append(dtype.type(item))
        elif dtype.kind == "i" and takes_counts:
            values.append(rng.integers(0, 4, item).astype(dtype))
        else:
            values.append((ordinary if dtype == np.dtype(bool) else draw)(rng, tuple(item or ()), dtype))
    return values
