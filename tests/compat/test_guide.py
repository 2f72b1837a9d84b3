"""The examples of the vendor's SIMT guide, read where it lies and run exactly as printed."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import npujax
from npujax.compat.script import run_script

GUIDE = Path(__file__).parents[3] / "shared" / "guides" / "simt.zh.txt"
pytestmark = pytest.mark.skipif(not GUIDE.exists(), reason="the SIMT guide is not in ../shared/guides")
pytest.importorskip("torch")

# What the guide leaves to its reader.
COPY_HOST = """
Row = pl.Tensor[[1, 1024], pl.DT_FP32]

@pl.jit(arch="a5")
def copy_kernel(source: Row, output: Row):
    with pl.section_vector():
        copy_3d[8, 8, 4](source, output)

source, output = torch.randn(1, 1024).to("npu:0"), torch.zeros(1, 1024, device="npu:0")
copy_kernel[None, 4](source, output)
torch.testing.assert_close(output, source, rtol=0, atol=0)
"""
ADD_HOST = """
@pl.jit(arch="a5")
def add_kernel(x: pl.Tensor[[2, 128], pl.DT_FP32], rows: pl.DT_INT32, columns: pl.DT_INT32):
    kind = pl.TileType(shape=[2, 128], dtype=pl.DT_FP32, valid_shape=[-1, -1])
    data = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0]).current()
    with pl.section_vector():
        pl.load(data, x, [0, 0])
        pl.set_validshape(data, [rows, columns])
        add_valid[128, 2](data, 0.25)
        pl.set_validshape(data, [2, 128])
        pl.store(x, data, [0, 0])

expected = torch.randn(2, 128)
x = expected.npu()
add_kernel(x, 1, 100)
expected[:1, :100] += 0.25
torch.testing.assert_close(x.cpu(), expected, rtol=0, atol=0)
"""
GATHER_INPUTS = """
input_tensor = torch.randn(INPUT_ROWS, WIDTH, device="npu:0")
indices = torch.randint(0, INPUT_ROWS, (1, OUTPUT_ROWS), dtype=torch.int32, device="npu:0")
output = torch.zeros(OUTPUT_ROWS, WIDTH, device="npu:0")
"""
GATHER_CHECK = "torch.testing.assert_close(output, input_tensor[indices[0]], rtol=0, atol=0)"


def scripts():
    """The guide's code is each run of ASCII lines that starts with an import or a launch."""
    runs = itertools.groupby(GUIDE.read_text(encoding="utf-8").splitlines(), str.isascii)
    texts = ["\n".join(lines) for is_ascii, lines in runs if is_ascii]
    code = [text for text in texts if re.match(r"\s*(import |gather_kernel\[)", text)]
    functions, outer, host, copy_3d, add_valid, gather, launch = code
    start = "import torch\ntorch.manual_seed(0)"
    parts = {
        "affine": [functions, outer, host],
        "copy_3d": [start, copy_3d, COPY_HOST],
        "add_valid": [start, add_valid, ADD_HOST],
        "gather": [start, gather, GATHER_INPUTS, launch, GATHER_CHECK],
    }
    return {name: "\n".join(texts) for name, texts in parts.items()}


@pytest.mark.exhaustive
def test_the_examples_pass_under_npujax_run(tmp_path):
    path = tmp_path / "guide.py"
    path.write_text("\n".join(f"{text}\nprint('{name}')" for name, text in scripts().items()))
    done = subprocess.run([sys.executable, "-m", "npujax", "run", path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, list(scripts()), "")


@pytest.mark.parametrize(
    ("name", "right", "wrong", "failure"),
    [
        ("affine", "scale + bias\n", "scale - bias\n", AssertionError),
        ("affine", "index < count", "index <= count", npujax.Error),
        ("copy_3d", "dims.y * dims.z", "dims.y", AssertionError),
        ("add_valid", "row < data", "row <= data", AssertionError),
        ("gather", "[input_row, col]", "[row, col]", AssertionError),
    ],
)
def test_a_wrong_variant_fails(tmp_path, name, right, wrong, failure):
    path, text = tmp_path / "wrong.py", scripts()[name]
    assert text.count(right) == 1
    path.write_text(text.replace(right, wrong))
    with pytest.raises(failure, match=r"not equal|out-of-bounds"):
        run_script(path, check=False)  # so that wrong values are what fails
