"""`golden`, `plan` and `check` on graphs, as a user types them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.numerics.kernels import DEVICE, kernel, one_op_kernel, reduce_kernel
from tests.support import BF16, assert_same_bits

EXAMPLES = Path(__file__).parents[2] / "examples"
ADD = "linalg.elemwise_binary {fun = #linalg.binary_fn<add>}"
DIVIDE = "linalg.elemwise_binary {fun = #linalg.binary_fn<div>}"


@pytest.fixture
def npujax(command):
    """Run a command line on `text`, saved as k.mlir."""

    def run(line, text=None):
        if text is not None:
            Path("k.mlir").write_text(text, encoding="utf-8")
        return command(*line.split())

    return run


def add(shape=(4, 8), element="f32"):
    return one_op_kernel(ADD, shape, [element] * 2, element)


def dynamic_add():
    size = (
        "%c0 = arith.constant 0 : index\n%n = tensor.dim %a, %c0 : tensor<?x8xf32>\n%empty = tensor.empty(%n)"
    )
    return add(("?", 8)).replace("%empty = tensor.empty()", size)


def arrays(*names):
    return [np.load(f"g/{name}.npy") for name in names]


@pytest.mark.parametrize(("element", "dtype"), [("f32", np.float32), ("bf16", BF16), ("i64", np.int64)])
def test_a_golden_and_its_inputs_come_back(npujax, element, dtype):
    assert npujax("golden k.mlir --out g", add(element=element))[0] == 0
    a, b, golden = (array.view(dtype) for array in arrays("input_0", "input_1", "golden_0"))
    assert_same_bits(golden, a + b)
    assert npujax("golden k.mlir --out h --input g/golden_0.npy --input b=g/input_1.npy")[0] == 0
    assert_same_bits(np.load("h/golden_0.npy").view(dtype), golden + b)


def test_the_seed_decides_the_inputs(npujax):
    drawn = []
    for seed in (1, 1, 2):
        npujax(f"golden k.mlir --out g --force --seed {seed}", add())
        drawn.append(b"".join(array.tobytes() for array in arrays("input_0", "input_1")))
    assert drawn[0] == drawn[1] != drawn[2] and drawn[0][:128] != drawn[0][128:]


@pytest.mark.parametrize(
    "flags", ["--shape 5x8", "--shape 5x8 --shape 5,8", "--shape b=5X8", "--input five.npy"]
)
def test_dynamic_sizes_follow_from_those_that_are_given(npujax, flags):
    np.save("five.npy", np.ones((8, 5), ">f4").T)
    assert npujax(f"golden k.mlir --out g {flags}", dynamic_add())[0] == 0
    a, b, golden = arrays("input_0", "input_1", "golden_0")
    assert golden.shape == (5, 8) and (golden == a + b).all()


def test_destinations_are_prefilled(npujax):
    f, i = "tensor<8xf32>", "tensor<8xi32>"
    text = f"""func.func @f(%x: {f}, %out: {f}, %whole: {i}, %total: {f}) -> ({f}, {i}, {f}) {DEVICE} {{
      %a = linalg.elemwise_unary ins(%x : {f}) outs(%out : {f}) -> {f}
      %b = hfusion.cast ins(%x : {f}) outs(%whole : {i}) -> {i}
      %c = hfusion.store {{atomic_kind = #hfusion.atomic_kind<add>}} ins(%a : {f}) outs(%total : {f}) -> {f}
      return %a, %b, %c : {f}, {i}, {f}
    }}"""
    assert npujax("golden k.mlir --out g", text)[0] == 0
    out, whole, total, a, c = arrays("input_1", "input_2", "input_3", "golden_0", "golden_2")
    assert np.isnan(out).all() and whole.tobytes() == b"\xa5" * 32 and not total.any()
    assert_same_bits(c, a)


def test_a_scalar_argument(npujax):
    t = "tensor<8xf16>"
    text = kernel([t, "f16"], t, f"%result = {ADD} ins(%a, %b : {t}, f16) outs(%empty : {t}) -> {t}")
    assert npujax("golden k.mlir --out g --scalar b=0.1", text)[0] == 0
    a, b, golden = arrays("input_0", "input_1", "golden_0")
    assert b == np.float16(0.1) and (golden == a + b).all()


BAD = [
    ("golden missing.mlir --out g", None, "missing.mlir: error[file]"),
    ("golden k.mlir --out g", "", "k.mlir:1: error[syntax]"),
    ("golden k.mlir --out g", add().replace("outs(", "outs"), "k.mlir:3:"),
    (
        "golden k.mlir --out g",
        add().replace("elemwise_binary", "elemwise_binery"),
        "the op linalg.elemwise_binery",
    ),
    ("golden k.mlir --out g --shape 5x8", add(), "%a is tensor<4x8xf32>, but got the shape (5, 8)"),
    ("golden k.mlir --out g --shape 4x8 --shape 4x8 --shape 4x8", add(), "--shape is given 3 times"),
    ("golden k.mlir --out g --shape 4by8", add(), "sizes such as 8x4096"),
    ("golden k.mlir --out g --shape c=4x8", add(), "there is no argument 'c'"),
    ("golden k.mlir --out g", dynamic_add(), "--shape a=Nx8"),
    ("golden k.mlir --out g --shape 5x8 --shape 6x8", dynamic_add(), "error[shape]"),
    ("golden k.mlir --out g --input wide.npy", add(), "%a must be float32, but is float64"),
    ("golden k.mlir --out g --input short.npy", add(), "short.npy: error[file]"),
    ("golden k.mlir --out g --input k.mlir", add(), "k.mlir: error[file]"),
    ("golden k.mlir --out g --input objects.npy", add(), "objects.npy: error[file]"),
    ("golden k.mlir --out g --entry main", add(), "the functions are kernel"),
    ("golden k.mlir --out g --max-bytes 10", add(), "error[limit]"),
    ("golden k.mlir --out k.mlir/g", add(), "cannot write here"),
    ("plan k.mlir --target 910Z", add(), "unknown target"),
    ("plan k.mlir --target 910b", add(), "one part: Ascend910B1, Ascend910B2,"),
    ("plan k.mlir --target 950", add(), "one part: Ascend950PR_"),
    ("plan k.mlir --shape a=Nx8", dynamic_add(), "a number for each size, as in 64x8"),
    ("plan k.mlir --max-steps 3", add(), "max_steps is for PyPTO Pro kernels"),
    ("plan k.mlir --tiling-key Split=3", add(), "tiling_key is for PyPTO Pro kernels"),
    ("plan k.mlir --scheduler rows.py:Rows", add(), "rows.py: error[file]"),
    ("check k.mlir --tile-sizes 8", add(), "tile_sizes has 1 sizes"),
]


@pytest.mark.parametrize(("line", "text", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_bad_input_gets_status_2_and_leaves_nothing(npujax, line, text, cause):
    np.save("wide.npy", np.ones((4, 8)))
    np.save("objects.npy", np.array([None]))
    Path("short.npy").write_bytes(Path("wide.npy").read_bytes()[:-8])
    status, _, messages = npujax(line, text)
    assert status == 2 and cause in messages
    assert not [path for path in Path().iterdir() if path.is_dir()]


def test_a_fault_gets_status_1_and_leaves_nothing(npujax):
    np.save("zeros.npy", np.zeros(8, np.int32))
    for line in ("golden k.mlir --out g", "check k.mlir"):
        status, _, messages = npujax(
            f"{line} --input b=zeros.npy", one_op_kernel(DIVIDE, (8,), ["i32"] * 2, "i32")
        )
        assert status == 1 and "k.mlir:3:3: error[divide-by-zero]" in messages
    assert npujax("golden k.mlir --out g --tile-sizes 48000", add((48000,)))[0] == 1
    assert not Path("g").exists()


@pytest.mark.parametrize("line", ["golden k.mlir --out g", "plan k.mlir", "check k.mlir"])
def test_warnings_fail_only_when_strict(npujax, line):
    text = reduce_kernel((4, 8), [1], start="%empty")
    assert npujax(f"{line} --strict", text)[0] == 1 and not Path("g").exists()
    status, _, messages = npujax(line)
    assert status == 0 and messages.count("warning[unfilled-init]") == 1


def test_a_folder_is_replaced_only_on_request_and_only_if_it_is_a_golden(npujax):
    assert npujax("golden k.mlir --out g", add())[0] == 0
    assert npujax("golden k.mlir --out g --seed 1")[0] == 2
    assert npujax("golden k.mlir --out g --force", reduce_kernel((4, 8), [1]))[0] == 0
    assert not Path("g/input_1.npy").exists()
    Path("g/notes.txt").write_text("mine")
    assert npujax("golden k.mlir --out g --force")[0] == 2
    assert Path("g/notes.txt").read_text() == "mine"


def test_json(npujax):
    status, printed, _ = npujax("plan k.mlir --json --tile-sizes 48000", add((48000,)))
    (planned,) = json.loads(printed)["kernels"]
    assert status == 1 and planned["ub"]["peak"] > planned["ub"]["capacity"]
    assert (planned["name"], planned["kind"]) == ("kernel", "PURE_ELEMWISE")
    status, printed, _ = npujax("check k.mlir --json --tile-sizes 100")
    assert status == 1 and [found["code"] for found in json.loads(printed)["diagnostics"]] == ["misaligned"]


def test_schedulers_by_name_and_from_a_file(npujax):
    assert "key 100" in npujax("plan k.mlir --scheduler PureElemwise", add())[1]
    text = (EXAMPLES / "softmax.mlir").read_text(encoding="utf-8")
    Path("rows.py").write_text((EXAMPLES / "row_scheduler.py").read_text(encoding="utf-8"), encoding="utf-8")
    status, printed, _ = npujax("plan k.mlir --shape 8x5000 --scheduler rows.py:RowScheduler", text)
    assert status == 0 and "forall row in range(0, x.0, tile0) on 48 cores" in printed


@pytest.mark.parametrize("arguments", [["--help"], ["plan", str(EXAMPLES / "layer_norm.mlir")]])
def test_help_and_plan_do_not_load_jax(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "npujax", *arguments]
    finished = subprocess.run(line, capture_output=True, text=True, check=True)
    assert " typer\n" in finished.stderr and " jax\n" not in finished.stderr
