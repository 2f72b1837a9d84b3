"""The public HFusion modules and the compiler's recorded answers, if they lie beside the checkout."""

import functools
import json
from pathlib import Path

import pytest

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "hfusion-corpus"
FOLDERS = ("schedule", "fusion", "ops")

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="../shared/hfusion-corpus is absent")


@functools.cache
def cases(folder):
    """{path: recorded case}; empty without the corpus."""
    if not CORPUS.is_dir():
        return {}
    recorded = json.loads((CORPUS / folder / "expected.json").read_text(encoding="utf-8"))["cases"]
    return {CORPUS / folder / name: case for name, case in recorded.items()}
