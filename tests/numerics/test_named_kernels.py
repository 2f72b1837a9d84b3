"""Six of the vendor's own kernels, from the file to the golden on disk."""

import subprocess
import sys

import numpy as np
import pytest

import npujax
from tests import corpus
from tests.model.graph import evaluate, read
from tests.model.graph.numbers import DTYPES
from tests.numerics.kernels import split_from_tiling
from tests.support import assert_same_bits

pytestmark = [
    corpus.needs_corpus,
    pytest.mark.parametrize(
        "name",
        [
            "tiling_size__mlir_fused_native_layer_norm_0",
            "compile_rms_norm_fp32_split_n__rms_norm_f32",
            "compile_rms_norm_fp32_split_d__rms_norm_f32",
            "compile_rms_norm_fp16_split_n__rms_norm_f16",
            "auto_vectorize_v2_generalization__combo_softmax_odd",
            "tiling_size__transpose_size_alignment_0",
        ],
    ),
]


def recorded(name):
    """(path, entry, the compiler's tiling)."""
    path = corpus.CORPUS / "schedule" / f"{name}.mlir"
    runs = corpus.cases("schedule")[path]["runs"]
    (run,) = (run for run in runs if run["args"] == ["-hfusion-auto-schedule=block-dim=20"])
    ((entry, kernel),) = run["kernels"].items()
    return path, entry, kernel["tiling"]


def test_the_tiling_is_the_compilers(name):
    path, _, tiling = recorded(name)
    (kernel,) = npujax.load(path, block_dim=20).plan().to_dict()["kernels"]
    assert kernel["tiling"] == tiling


@pytest.mark.sampled(1)
def test_the_golden_has_the_models_bits(name, tmp_path):
    path, entry, tiling = recorded(name)
    text, out = path.read_text(encoding="utf-8"), tmp_path / "golden"
    command = [sys.executable, "-m", "npujax", "golden", path, "--out", out, "--block-dim", "20"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr

    function = read(text).functions[entry]
    inputs = [load(out / f"input_{n}.npy", declared) for n, declared in enumerate(function.types)]
    # In these kernels the input of every reduce is the anchor.
    splits = {
        op.line: split_from_tiling(tiling["key"], tiling["tile_sizes"], op.integers("dimensions"))
        for op in function.ops
        if op.name == "linalg.reduce"
    }
    for n, want in enumerate(evaluate(text, *inputs, splits=splits)):
        assert np.isfinite(want.astype(np.float32)).mean() > 0.99  # any two NaNs would compare equal
        assert_same_bits(load(out / f"golden_{n}.npy", function.ops[-1].types[n]), want)


def load(path, declared):
    array = np.load(path)
    path.unlink()  # some hold 128 MiB
    return array.view(DTYPES["bf16"]) if declared.element == "bf16" else array  # npy has no bfloat16
