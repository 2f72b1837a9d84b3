"""Layout against the compiler: `python -m bench.conformance.layout [COUNT [FIRST_SEED [PART...]]]`.

The parts are corpus, random, dynamic, reshaping, multi-kernel and values.
"""

import itertools
import math
import sys
from collections import Counter

import numpy as np

from npujax.diagnostics import Error
from npujax.fusion.layout.pipeline import laid_out
from npujax.fusion.normalize import normalized
from npujax.fusion.options import FusionOptions
from tests import corpus
from tests.fusion import layout_replay as replay
from tests.fusion.layout_graphs import random_glue
from tests.model.graph.machine import evaluate
from tests.random_graphs import LARGE, random_kernel

EQUAL = "equal"
LARGEST = 1 << 20  # elements in a tensor of a corpus module that is evaluated


def verdict(text, entry=None, shapes=None, multi_kernel=False):
    """None where the compiler gives no valid kernels."""
    if (theirs := replay.scheduler_input(text, multi_kernel)) is None:
        return None
    try:
        expected = replay.read(theirs, entry)
    except Error:
        return None
    found = replay.difference(replay.ours(text, entry, multi_kernel), expected)
    if not found:
        return EQUAL
    if shapes and not _keeps_values(text, theirs, replay.positive_inputs(shapes)):
        return "the compiler's kernel does not give the values of its source"
    return "differs: " + next(line for line in found.split("\n")[2:] if line[0] in "+-")[:150]


def _keeps_values(source, compiled, inputs):
    want = evaluate(source, *inputs)
    try:
        return replay.agree(evaluate(compiled, *inputs), want, 1e-4)
    except (AssertionError, IndexError, ValueError):
        return False


def corpus_verdicts(folder, multi_kernel=False):
    for path, case in corpus.cases(folder).items():
        yield path.name, verdict(path.read_text(encoding="utf-8"), case["entries"][0], None, multi_kernel)


def corpus_values(folder):
    """Whether the layout passes keep the values of each small, static module."""
    for path, case in corpus.cases(folder).items():
        try:
            module = normalized(replay.read(path.read_text(encoding="utf-8"), case["entries"][0]))
        except Error:
            continue
        shapes = [value.type.shape for graph in module.functions.values() for value in graph.values()]
        if "sample_args" in case or any(None in shape or math.prod(shape) > LARGEST for shape in shapes):
            continue
        try:
            want = _results(module)
        except (AssertionError, Error, NotImplementedError, ValueError):
            continue  # the model has no answer for the source
        found = (_results(laid_out(module, FusionOptions(multi_kernel=many))) for many in (False, True))
        yield path.name, EQUAL if all(replay.agree(got, want, 1e-3) for got in found) else "other values"


def _results(module):
    """The inputs are the same numbers whether a mask is declared i1 or i8."""
    types, rng = [arg.type for arg in module.entry.args], np.random.default_rng(0)
    return replay.results_of(module, [rng.uniform(1, 2, t.shape).astype(t.dtype.numpy) for t in types])


def report(title, verdicts, count=None):
    tally = Counter()
    for name, found in itertools.islice((pair for pair in verdicts if pair[1]), count):
        tally[found == EQUAL] += 1
        if found != EQUAL:
            print(f"  {name}: {found}", flush=True)
    print(f"{title}: {tally[True]} of {tally.total()}", flush=True)


def main(count=500, first=200_000, *parts):
    def drawn(draw):
        return ((f"seed {seed}", draw(seed)) for seed in itertools.count(int(first)))

    def reshaping(seed):
        text, shapes = random_glue(seed, dynamic=seed % 4 == 0)
        return verdict(text, shapes=shapes)

    generators = {
        "random": lambda seed: verdict(random_kernel(seed, elements=LARGE).text),
        "dynamic": lambda seed: verdict(random_kernel(seed, elements=LARGE, dynamic=True).text),
        "reshaping": reshaping,
    }
    for part in parts or ("corpus", *generators, "multi-kernel", "values"):
        if part in generators:
            report(f"{part} kernels equal op for op", drawn(generators[part]), int(count))
        elif part == "multi-kernel":
            report("fusion/ equal op for op, with multi-kernel", corpus_verdicts("fusion", multi_kernel=True))
        for folder in corpus.FOLDERS if part == "corpus" else ():
            report(f"{folder}/ equal op for op", corpus_verdicts(folder))
        for folder in corpus.FOLDERS if part == "values" else ():
            report(f"{folder}/ values kept", corpus_values(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
