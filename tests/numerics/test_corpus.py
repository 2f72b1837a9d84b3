"""A sample of the corpus's small modules; bench/conformance/bits.py runs them all."""

import pytest

import npujax
from tests import corpus
from tests.numerics import corpus_inputs
from tests.numerics.checks import assert_same_results, modelled

SAMPLE = 12


@corpus.needs_corpus
@pytest.mark.parametrize("share", range(SAMPLE))
def test_a_module_gives_the_models_bits(share):
    modules = corpus_inputs.modules()
    for path, case in modules[share * len(modules) // SAMPLE :]:
        text = path.read_text(encoding="utf-8")
        if corpus_inputs.largest_tensor(text, case) <= 50_000:
            break
    for entry in case["entries"]:
        program, arguments = npujax.load(path, entry=entry), corpus_inputs.arguments(text, case, entry)
        assert_same_results(program(*arguments), modelled(program, text, arguments, entry))
