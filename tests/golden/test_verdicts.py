"""Bad outputs that a lenient reading of a standard would let through in silence."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import npujax
from npujax.golden.api import compare_case
from npujax.golden.case import Case, Output, TileMap
from npujax.golden.standards import find_standard
from tests.golden import programs
from tests.numerics.kernels import one_op_kernel


def softmax(shape, spread):
    powers = np.exp(np.random.default_rng(0).uniform(-spread, spread, shape))
    return powers / powers.sum(1, keepdims=True)


def compared(actual, reference, tiles=None):
    case = Case((), (Output("y", reference.astype(actual.dtype), reference, tiles=tiles),))
    return compare_case(case, {0: actual}, find_standard("mixed"))


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("spread", [1, 15])  # at 15, half of the golden is zero too
def test_lost_tiles_below_atol_get_a_warning(tiled, spread):
    reference = softmax((40, 1000), spread) / 50
    tiles = TileMap((40, 1000), (0,), (4,), 8) if tiled else None
    actual = reference.astype(np.float16)
    assert "warning" not in str(compared(np.where(actual, np.nextafter(actual, 1), 0), reference, tiles))
    actual[12:20] = 0
    comparison = compared(actual, reference, tiles)
    assert comparison.passed and "the device holds 0.0 there" in str(comparison)
    assert f"far-off values fill {'tiles 3-4 of 10' if tiled else 'the run of elements'}" in str(comparison)
    assert "fill the whole output" in str(compared(np.zeros_like(actual), reference, tiles))


def test_an_integer_op_that_the_compiler_takes_through_floats_may_not_be_off_by_one():
    op = "linalg.elemwise_binary {fun = #linalg.binary_fn<add>}"
    program = npujax.parse(one_op_kernel(op, (16,), ["i8", "i8"], "i8"), mode="compiled")
    x = np.arange(16, dtype=np.int8)
    assert npujax.compare(x + x, program=program, inputs=[x, x])
    assert not npujax.compare(x + x + 1, program=program, inputs=[x, x])


def test_an_unrelated_threshold_leaves_a_cast_exact_under_the_dual_benchmark():
    program, x = programs.cast("f32", "f16", 3), np.float32([1.0004, 2, 3])
    rounded_up = np.float16([1.001, 2, 3])
    assert not npujax.compare(rounded_up, standard="L0", program=program, inputs=[x], nonfinite=1)
    assert npujax.compare(rounded_up, standard="L0", program=program, inputs=[x], mare_ratio=10)


@pytest.mark.parametrize("files", ["output.bin golden.bin", "golden.bin output.bin"])
def test_a_bare_golden_is_known_by_its_name(command, files):
    np.float32([2]).tofile("golden.bin")
    np.float32([1]).tofile("output.bin")
    status, out, _ = command(f"compare {files} --dtype f32")
    assert status == 1 and "is 1, not 2" in out


def test_a_manifest_with_its_keys_in_another_order_still_guards_its_files(command):
    shutil.copytree(Path(__file__).parent / "stored", "stored")
    manifest = Path("stored/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), sort_keys=True))
    np.save("stored/golden_0.npy", np.zeros_like(np.load("stored/golden_0.npy")))
    shutil.copy("stored/golden_0.npy", "output.npy")
    status, _, err = command("compare stored/golden_0.npy output.npy")
    assert status == 2 and "altered" in err


def test_an_explanation_takes_under_ten_bytes_an_element():
    reference = np.random.default_rng(0).standard_normal(4_000_000)
    reference[0] = 1e-40
    golden = reference.astype(np.float32)
    actual = np.nextafter(golden, np.float32(9))
    actual[:4096] = np.nan
    case = Case((), (Output("y", golden, reference),))
    tracemalloc.start()
    text = str(compare_case(case, {0: actual}, find_standard("mixed")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "never written" in text and peak < 10 * actual.size
