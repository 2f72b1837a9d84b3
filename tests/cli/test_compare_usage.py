"""What `npujax compare` says to someone who calls it wrongly."""

import shutil

import pytest

from tests.release.test_stored import STORED


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bin", "the device's outputs are missing"),
        ("zeros.bin", "the golden, or the device's output, is missing"),
        ("zeros.bin absent", "absent: error[file]: there is no such"),
        ("zeros.bin zeros.bin", "taken for the golden"),
        ("graph.mlir zeros.bin", "npujax golden graph.mlir"),
        ("bin kernel.py:double", "is a kernel"),
        ("bin/manifest.json zeros.bin", "give its folder, bin"),
        ("bin/output zeros.bin", "give its folder, bin"),
        ("bin bin", "this is a golden"),
        ("bin zeros.bin zeros.bin", "expected 1 output file (y)"),
        ("bin zeros.bin --kernel kernel.py:double", "the golden of a graph"),
        ("ttk zeros.bin --kernel graph.mlir", "made from kernel.py:double"),
        ("ttk zeros.bin --kernel kernel.py", "its kernels are kernel.py:double"),
    ],
)
def test_a_wrong_call_says_what_to_give(command, line, words):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    status, printed, said = command("compare", *line.split())
    assert (status, printed, words in said) == (2, "", True), said


def test_a_golden_given_for_the_devices_output_is_noted(command):
    status, _, said = command("compare", STORED / "bin", STORED / "bin/output/golden.bin")
    assert status == 0 and "is itself a golden" in said
