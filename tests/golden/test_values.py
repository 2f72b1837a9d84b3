"""Labels, intermediate values, traced NaNs, the choice of reference, and the report."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import npujax
import npujax.testing
from examples.tiled_softmax import softmax
from tests.golden import programs
from tests.golden.programs import normal
from tests.numerics.kernels import Rows, reduce_kernel
from tests.simt.build import outer_kernel
from tests.support import assert_same_bits

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_graphs_outputs_are_labelled(tmp_path):
    def outputs(x):
        return x * x + x, jnp.exp(x) + 1, jnp.exp(x).sum(1), x.max(1), (x * 9).astype("int32").sum(1)

    golden = npujax.save_golden(tmp_path, npujax.trace(outputs, npujax.spec(4, 8, dtype="float32")))
    assert golden.labels == ("exact", "ulp-bounded", "order-dependent", "exact", "exact")
    (x,) = golden.inputs
    assert (golden.references[0] == x.astype(float) * x + x).all() and golden.references[4] is None


def test_a_kernels_outputs_are_labelled(tmp_path):
    body = """
        doubled[i] = x[i] * 2.0
        flags[i] = 0
        if simt.exp(x[i]) > 1.5:
            flags[i] = 1
        simt.atomic_add(total[0], x[i])
        simt.atomic_add(count[0], 1)
    """
    floats, integers = np.zeros(8, np.float32), np.zeros(8, np.int32)
    arrays = {"x": floats, "doubled": floats, "flags": integers, "total": floats[:1], "count": integers[:1]}
    golden = npujax.save_golden(tmp_path, programs.launched(body, 1, 8, **arrays)[0])
    assert golden.labels == ("exact", "ulp-bounded", "order-dependent", "exact")


@pytest.mark.parametrize("options", [{}, {"contract": True}, {"deterministic": False, "order_seed": 1}])
def test_a_value_has_the_bits_that_the_fused_kernel_gave_it(tmp_path, options):
    """The output is the sum times two, so it shows the sum's bits, tiling and all."""
    rows = Rows(2, 3000, "f32")
    inner = rows.apply("add", square := rows.apply("mul", "%a", "%a"), "%a")
    result = rows.apply("mul", total := rows.reduce("addf", inner, 0.0), 2.0)
    lines = "\n".join([*rows.lines, f"return {result} : {rows.column}"])
    text = f"func.func @f(%a: {rows.matrix}) -> {rows.column} {{\n{lines}\n}}"
    program, x = npujax.parse(text, tile_sizes=[1, 256], **options), normal(0, 2, 3000)
    golden = npujax.save_golden(tmp_path, program, x, values=[square, total], float64=False)
    assert_same_bits(golden.outputs[0], program(x))
    assert_same_bits(golden.values[total[1:]] * 2, program(x))
    assert_same_bits(golden.values[square[1:]], x * x)


def test_a_value_is_held_against_a_dump(command):
    shutil.copy(EXAMPLES / "softmax.mlir", "k.mlir")
    assert "did you mean shifted" in command("golden k.mlir --shape 4x9 --out g --value shiftd")[2]
    assert command("golden k.mlir --shape 4x9 --out g --value %shifted,top")[0] == 0
    x = np.load("g/input_0.npy").astype(np.float32)
    (x - x.max(1, keepdims=True)).tofile("shifted.bin")
    x.min(1).tofile("top.bin")
    status, printed, _ = command("compare g shifted=shifted.bin top=top.bin")
    assert status == 1 and "PASS  %shifted" in printed and "FAIL  %top" in printed


def test_a_nan_is_traced_to_the_op_that_made_it(command):
    shutil.copy(EXAMPLES / "softmax.mlir", "k.mlir")
    x = np.ones((3, 4), np.float16)
    x[1, 2] = np.inf
    np.save("x.npy", x)
    status, _, notes = command("golden k.mlir --input x.npy --out g")
    assert (
        status == 0
        and "NaN is first made by sub (%shifted) at line 18, element [1, 2], from inf, inf" in notes
    )
    assert "that infinity is in the input %x, element [1, 2]" in notes
    assert "first made by sub" in command("compare g g/golden_0.npy")[1]


def test_a_kernels_infinity_is_traced(tmp_path):
    x, out = np.arange(8, dtype=np.float32) - 5, np.zeros(8, np.float32)
    function, inputs = programs.launched("y = 1.0 / x[i]\nout[i] = y + 1.0", 2, 4, x=x, out=out)
    (output,) = npujax.save_golden(tmp_path, function, *inputs).manifest["outputs"]
    assert re.fullmatch(
        r"infinity is first made by div at line \d+, in block 1, thread 1", output["nonfinite"]
    )


def test_a_tile_sums_infinity_is_traced(tmp_path):
    body = """
        kind = pl.TileType(shape=[8, 64], dtype=pl.DT_FP32)
        tile, spare = pl.make_tile(kind, addr=0), pl.make_tile(kind, addr=2048)
        column = pl.make_tile(pl.TileType(shape=[8, 1], dtype=pl.DT_FP32), addr=4096)
        pl.load(tile, x, [0, 0]); pl.system.bar_all()
        pl.sum(column, tile, spare, dim=0); pl.system.bar_all()
        pl.store(out, column, [0, 0])
    """
    x, out = np.ones((8, 64), np.float32), np.zeros((8, 1), np.float32)
    kernel = outer_kernel(body, x=x, out=out)[None, 1]
    for value, words in (
        (3e38, "is first made by sum at line"),
        (np.inf, "is in the input x, element [2, 0]"),
    ):
        x[2, :2] = value
        (output,) = npujax.save_golden(tmp_path / str(value), kernel, x, out).manifest["outputs"]
        assert words in output["nonfinite"]


@pytest.mark.exhaustive
def test_a_tile_ops_nan_is_traced(tmp_path):
    x = np.ones((45, 100), np.float32)
    x[9, 3] = np.inf
    (output,) = npujax.save_golden(tmp_path, softmax[None, 2], x, x.shape, float64=False).manifest["outputs"]
    assert re.fullmatch(r"NaN is first made by expand_sub at line \d+, in block 1", output["nonfinite"])
    assert output["label"]["kind"] == "order-dependent"


def test_golden_reports_what_check_finds_in_a_kernel(command):
    source = (EXAMPLES / "tiled_softmax.py").read_text(encoding="utf-8")
    Path("k.py").write_text(source.replace("hand_over(V, MTE3)", "pass"))
    status, _, errors = command("golden k.py:softmax --out g")
    assert status == 1 and "error[missing-sync]" in errors and not Path("g").exists()


def test_the_reference_that_judges(tmp_path):
    """A float16 sum misses `mixed` by its own rounding. A faithful device passes, as does a better one."""
    golden = npujax.save_golden(tmp_path, npujax.parse(reduce_kernel((64, 512), [1], "f16")))
    (faithful,), better = golden.outputs, golden.references[0].astype(np.float16)
    assert (
        npujax.compare(better, golden)
        and npujax.compare(faithful, golden)
        and npujax.compare(faithful, golden, "L2")
    )
    assert "own arithmetic misses mixed" in str(npujax.compare(faithful, golden, "mixed"))
    assert not npujax.compare(faithful, golden, against="float64") and not npujax.compare(
        better, golden, against="golden"
    )
    assert not npujax.compare(faithful + 1, golden) and not npujax.compare(faithful + 1, golden, "L0")


def test_a_float64_mode_golden_takes_the_devices_type(command):
    Path("k.mlir").write_text(programs.mul_add_text([8]))
    assert command("golden k.mlir --out g --mode float64")[0] == 0
    a, b, c = npujax.load_golden("g").inputs
    (a * b + c).tofile("out.bin")
    assert command("compare g out.bin")[0] == 0


def test_the_assertions_message_is_the_explanation():
    program, (a, b, c) = programs.mul_add()
    npujax.testing.assert_matches(a * b + c, program=program, inputs=[a, b, c])
    actual = np.where(np.arange(a.size) // 512 == 9, np.float32(0), a * b + c)
    with pytest.raises(AssertionError, match="all lie in tile 9 of 41"):
        npujax.testing.assert_matches(actual, a * b + c, program=program, inputs=[a, b, c])


@pytest.mark.parametrize(
    ("actual", "keywords", "words"),
    [
        (np.ones(3, np.int32), {}, "expected float32 of shape"),
        (np.ones(3), {}, "but found float64"),
        (np.ones((3, 1), np.float32), {}, r"shape \(3, 1\)"),
        ([np.ones(3, np.float32)] * 2, {}, "expected 1 outputs"),
        ({}, {}, "no output to compare"),
        (np.ones(3, np.float32), {"inputs": []}, "go together"),
        (np.ones(3, np.float32), {"against": "float64"}, "no float64 reference"),
    ],
)
def test_a_wrong_call_is_refused(actual, keywords, words):
    with pytest.raises(npujax.Error, match=words):
        npujax.compare(actual, np.ones(3, np.float32), **keywords)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_names_as_text(command):
    name, file = "<script>alert(1)</script>", "<img src=x>.mlir"
    Path(file).write_text(programs.mul_add_text([2048]).replace("@kernel", f'@"{name}"'))
    assert command(f"golden '{file}' --out g --tile-sizes 512")[0] == 0
    actual = np.load("g/golden_0.npy")
    actual[512:1024] = np.nan
    np.save("out.npy", actual)
    status, printed, _ = command("compare g out.npy --json --html r.html")
    (output,) = json.loads(printed, parse_constant=pytest.fail)["outputs"]
    assert (status, output["never_written"], output["histogram"]["counts"][-1]) == (1, 512, 512)
    page = Page(Path("r.html").read_text())
    assert (
        name in page.text
        and file in page.text
        and not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    )
    assert [found["aria-label"] for tag, found in page.tags if tag == "svg"] == [
        "Error map",
        "ULP histogram",
        "UB map",
    ]
    assert all(found["href"].startswith("data:") for _, found in page.tags if "href" in found)
    assert next(found["d"] for tag, found in page.tags if tag == "path").count("M") == 3
    assert command("compare g out.npy --html out.npy")[0] == 2
