"""Formats, the manifest, damaged files and interrupted writes."""

import hashlib
import json
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import npujax
from npujax.golden.formats import FORMATS
from npujax.ops.dtypes import DTYPES
from tests.golden.programs import mul_add_text
from tests.numerics.kernels import tensor
from tests.simt.build import dt, simt_kernel
from tests.support import BF16, any_bits

STORED = Path(__file__).parent / "stored"


def every_array(dtypes, shapes):
    rng = np.random.default_rng(0)
    arrays = (any_bits(rng, shape, dtype.numpy) for dtype in dtypes for shape in shapes)
    return [np.asarray(x.view(np.uint8) > 127) if x.dtype == bool else x for x in arrays]


def assert_identical(found, expected):
    assert [(x.dtype, x.shape, x.tobytes()) for x in found] == [
        (x.dtype, x.shape, x.tobytes()) for x in expected
    ]


@pytest.fixture(params=FORMATS)
def file_format(request):
    if request.param.endswith("pt"):
        pytest.importorskip("torch")
    return request.param


@pytest.fixture(scope="module")
def passing_graph():
    arrays = every_array(DTYPES, [(), (0, 3), (3, 5)])
    names = {dtype.numpy: dtype.name.replace("u", "ui") for dtype in DTYPES}
    types = [tensor(x.shape, names[x.dtype]) for x in arrays]
    signature, listed = ", ".join(f"%a{n}: {t}" for n, t in enumerate(types)), ", ".join(types)
    values = ", ".join(f"%a{n}" for n in range(len(types)))
    return npujax.parse(f"func.func @f({signature}) -> ({listed}) {{ return {values} : {listed} }}"), arrays


@pytest.fixture(scope="module")
def copying_kernel():
    dtypes = [
        dtype for dtype in DTYPES if dtype.name not in ("f64", "f8E4M3FN", "f8E5M2") and dt(dtype.numpy)
    ]
    sources = every_array(dtypes, [(8,)])
    arrays = {f"x{n}": x for n, x in enumerate(sources)} | {
        f"y{n}": np.zeros_like(x) for n, x in enumerate(sources)
    }
    arrays |= {"count": np.asarray(-7, np.int32), "scale": np.asarray(0.1, np.float32)}
    body = "\n".join(f"y{n}[i] = x{n}[i]" for n in range(len(sources)))
    return simt_kernel(body, 8, **arrays), list(arrays.values()), sources


def test_every_type_of_a_graph_comes_back(tmp_path, file_format, passing_graph):
    program, arrays = passing_graph
    npujax.save_golden(tmp_path / "g", program, *arrays, format=file_format, float64=False)
    golden = npujax.load_golden(shutil.move(tmp_path / "g", tmp_path / "elsewhere"))
    assert_identical(golden.inputs, arrays)
    assert_identical(golden.outputs, arrays)
    assert npujax.compare(arrays, golden, "exact")


def test_every_type_of_a_kernel_comes_back(tmp_path, file_format, copying_kernel):
    kernel, arrays, sources = copying_kernel
    golden = npujax.save_golden(tmp_path, kernel, *arrays, format=file_format, float64=False)
    assert_identical(golden.inputs, arrays)
    assert_identical(golden.outputs, sources)


@pytest.fixture
def saved(command):
    Path("k.mlir").write_text(mul_add_text([2, 8], "bf16"))

    def save(flags=""):
        status, _, errors = command(f"golden k.mlir --out g {flags}")
        assert status == 0, errors
        return sorted(path.relative_to("g").as_posix() for path in Path("g").rglob("*") if path.is_file())

    return save


def test_other_tools_read_the_files(saved):
    assert saved("--format bin") == [
        *(f"input/input_{name}.bin" for name in "abc"),
        "manifest.json",
        "output/float64_0.bin",
        "output/golden.bin",
    ]
    a, b, c = (np.fromfile(f"g/input/input_{name}.bin", BF16) for name in "abc")
    assert Path("g/output/golden.bin").read_bytes() == (a * b + c).tobytes()
    assert (np.fromfile("g/output/float64_0.bin") == a.astype(float) * b + c).all()
    torch = pytest.importorskip("torch")
    shutil.rmtree("g")
    saved("--format pt")
    assert torch.load("g/golden_0.pt").view(torch.int16).numpy().tobytes() == (a * b + c).tobytes()
    assert torch.load("g/golden_0.pt").dtype == torch.bfloat16


def test_a_ttk_case_holds_ttks_names_and_nothing_else(command, saved):
    saved("--format ttk --case first")
    t = "tensor<f16>"
    fill = f"%r = linalg.fill ins(%s : f16) outs(%out : {t}) -> {t}"
    Path("k.mlir").write_text(f"func.func @f(%out: {t}, %s: f16) -> {t} {{ {fill}\n return %r : {t} }}")
    assert [name for name in saved("--format ttk") if ".npujax/" not in name] == [
        "f/golden_0_float16__shape_scalar.bin",
        "first/golden_0_bfloat16__shape_2x8.bin",
        *(f"first/input_{n}_bfloat16.bin" for n in range(3)),
    ]
    assert "expected one case, but found 2" in command("compare g x.bin")[2]
    Path("g/f/notes.txt").write_text("mine")
    assert command("golden k.mlir --out g --format ttk --force")[0] == 2


@pytest.fixture(scope="module")
def negation():
    return npujax.trace(lambda x: -x, npujax.spec(dtype="float32"))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("add [8,8]", "add_8_8"),
        ("../a/b", "a_b"),
        ("_fp16.", "fp16"),
        ("加法 1", "1"),
        ("n" * 121, "n" * 96),
        ("n" * 300, "n" * 96),
        ("n" * 120, None),
        ("Add-1.b__c", None),
    ],
    ids=range(8),
)
def test_a_ttk_case_lies_where_ttk_looks_for_it(tmp_path, negation, name, start):
    npujax.save_golden(tmp_path, negation, np.float32(2), format="ttk", case=name, float64=False)
    folder = f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:12]}" if start else name
    assert sorted(path.name for path in tmp_path.iterdir()) == [folder, f"{folder}.npujax"]
    assert npujax.load_golden(tmp_path / (folder if "/" in name else name)).outputs == (-2,)


def test_a_ttk_case_that_lies_under_its_own_name_opens_and_is_replaced(tmp_path, negation, monkeypatch):
    def save(x, **keywords):
        npujax.save_golden(tmp_path, negation, np.float32(x), format="ttk", case="a b", **keywords)

    with monkeypatch.context() as patch:
        patch.setattr("npujax.golden.formats.ttk_folder", str)
        save(1)
    assert (tmp_path / "a b").is_dir() and npujax.load_golden(tmp_path / "a b").outputs == (-1,)
    with pytest.raises(npujax.Error, match="already holds a golden"):
        save(2)
    save(2, force=True)
    assert len(list(tmp_path.iterdir())) == 2 and npujax.load_golden(tmp_path / "a b").outputs == (-2,)


@pytest.mark.parametrize("suffix", ["npy", "pt"])
def test_a_ttk_case_stores_rank_0_as_one_element(command, negation, suffix):
    load = np.load if suffix == "npy" else pytest.importorskip("torch").load
    golden = npujax.save_golden("g", negation, np.float32(2), format=f"ttk-{suffix}", case="c")
    assert [x.shape for x in (*golden.inputs, *golden.outputs, *golden.references)] == [()] * 3
    assert [load(path).tolist() for path in sorted(Path("g/c").iterdir())] == [[-2], [2]]
    np.save("one.npy", np.float32([-2]))
    assert command("compare g/c one.npy")[0] == 0
    shutil.rmtree("g/c.npujax")
    Path("k.mlir").write_text(negation.to_mlir())
    assert command("golden k.mlir --input g/c --out again")[0] == 0
    assert command("compare g/c again/golden_0.npy")[0] == 0


@pytest.mark.parametrize("form", ["ttk", "ttk-npy"])
def test_a_ttk_case_with_no_manifest_gives_inputs_and_compares(command, saved, form):
    saved(f"--format {form}")
    shutil.rmtree("g/kernel.npujax")
    Path("g/kernel/input_3_none.bin").touch()
    assert command("golden k.mlir --input g/kernel --seed 5 --out again --format bin")[0] == 0
    status, printed, _ = command("compare g/kernel again/output/golden.bin --standard exact")
    assert status == 0 and "bfloat16[2, 8]" in printed
    next(Path("g/kernel").glob("input_1_*")).unlink()
    assert "without gaps" in command("compare g/kernel again/output/golden.bin")[2]


@pytest.mark.parametrize(
    "flags", ["--input a=x.bin --shape a=3x5", "--input x.bin --shape 3x5", "--input x.bin --shape b=3x5"]
)
def test_a_raw_input_takes_its_shape_from_a_flag_or_another_argument(command, flags):
    t = "tensor<?x?xi16>"
    add = f"%r = linalg.elemwise_binary ins(%a, %a : {t}, {t}) outs(%b : {t}) -> {t}"
    Path("k.mlir").write_text(f"func.func @f(%a: {t}, %b: {t}) -> {t} {{ {add}\n return %r : {t} }}")
    np.arange(15, dtype=np.int16).tofile("x.bin")
    assert "does not say what shape" in command("golden k.mlir --out g --input x.bin")[2]
    assert command(f"golden k.mlir --out g {flags}")[0] == 0
    assert (np.load("g/golden_0.npy") == np.arange(0, 30, 2).reshape(3, 5)).all()


def test_a_samples_folder_keeps_its_other_files_and_takes_other_names(command, saved):
    Path("g/output").mkdir(parents=True)
    Path("g/output/output.bin").write_text("mine")
    saved("--format bin")
    names = saved("--format bin --force --rename input/input_a.bin=input/x1_gm.bin")
    assert "input/x1_gm.bin" in names and "input/input_a.bin" not in names
    assert Path("g/output/output.bin").read_text() == "mine" and len(npujax.load_golden("g").inputs) == 3
    Path("g/manifest.json").write_text('{"mine": 1}')
    assert command("golden k.mlir --out g --format bin --force")[0] == 2
    assert command("golden k.mlir --out h --format bin --rename output/golden.bin=../out.bin")[0] == 2


def test_the_manifest_says_where_a_golden_came_from(saved):
    saved("--seed 3 --target ascend910b4 --block-dim 5 --data b=normal:0,1")
    manifest = json.loads(Path("g/manifest.json").read_text())
    assert (manifest["npujax_golden"], manifest["seed"], manifest["target"]) == (1, 3, "Ascend910B4")
    assert manifest["options"]["block_dim"] == 5 and manifest["versions"]["numpy"] == np.__version__
    assert [each["recipe"] for each in manifest["inputs"]] == ["uniform", "normal:0,1", "uniform"]
    assert manifest["kernel"]["text"] == Path("k.mlir").read_text()
    Path("g/manifest.json").write_text("\ufeff" + json.dumps(manifest, indent=8), "utf-8", newline="\r\n")
    assert npujax.load_golden("g").labels == ("exact",)


def edit(name, change):
    return lambda: Path(name).write_bytes(change(Path(name).read_bytes()))


DAMAGE = [
    (edit("out.npy", lambda data: data[:-2]), "expected 32 bytes for bfloat16 of shape (2, 8), but found 30"),
    (edit("out.npy", lambda data: data + b"00"), "but found 34"),
    (edit("out.npy", lambda data: data[:40]), "expected a .npy header"),
    (
        lambda: np.save("out.npy", np.ones((2, 8), np.float16)),
        "expected bfloat16 of shape (2, 8), but found float16",
    ),
    (lambda: np.save("out.npy", np.ones((8, 2), BF16)), "but found bfloat16 of shape (8, 2)"),
    (lambda: np.save("out.npy", np.array([None])), "expected bfloat16, but found object"),
    (
        edit("g/golden_0.npy", lambda data: data[:-1] + b"?"),
        "golden_0.npy: error[file]: it was altered: expected SHA",
    ),
    (edit("g/input_2.npy", lambda data: data[:-1] + b"?"), "input_2.npy: error[file]: it was altered"),
    (edit("g/float64_0.npy", lambda data: data[:-8]), "expected 128 bytes"),
    (Path("g/input_0.npy").unlink, "input_0.npy: error[file]: cannot read it"),
    (edit("g/manifest.json", lambda data: data[:-9]), "expected a whole JSON manifest"),
    (edit("g/manifest.json", lambda data: data.replace(b'"seed": 0', b'"seed": 1')), "it was altered"),
    (
        edit("g/manifest.json", lambda data: data.replace(b'golden": 1', b'golden": 2')),
        "version 1, but found 2",
    ),
]


@pytest.mark.parametrize(("damage", "words"), DAMAGE, ids=[words for _, words in DAMAGE])
def test_a_damaged_file_gets_status_2(command, damage, words):
    shutil.copytree(STORED, "g")
    shutil.copy("g/golden_0.npy", "out.npy")
    assert command("compare g out.npy")[0] == 0
    damage()
    status, printed, errors = command("compare g out.npy")
    assert (status, printed) == (2, "") and words in errors, errors


def test_raw_outputs_of_the_wrong_size_or_kind(command):
    np.zeros(16, np.float32).tofile("wide.bin")
    shutil.copy(STORED / "golden_0.npy", "headed.bin")
    for name, words in (
        ("wide", "expected 32 bytes for bfloat16 of shape (2, 8), but found 64"),
        ("headed", "a .npy file"),
    ):
        status, _, errors = command(f"compare '{STORED}' {name}.bin")
        assert status == 2 and words in errors


def test_the_golden_may_come_last(command):
    shutil.copy(STORED / "golden_0.npy", "out.npy")
    status, printed, said = command(f"compare out.npy '{STORED}'")
    assert (status, printed) == command(f"compare '{STORED}' out.npy")[:2] and f"took {STORED}" in said
    with pytest.raises(npujax.Error, match="the golden is the second argument"):
        npujax.compare(npujax.load_golden(STORED), "out.npy")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_runs_no_code(command):
    np.save("trap.npy", np.array([Trap()]))
    Path("pickled.npy").write_bytes(pickle.dumps(Trap()))
    pytest.importorskip("torch").save(Trap(), "trap.pt")
    for name in ("trap.npy", "pickled.npy", "trap.pt"):
        assert command(f"compare '{STORED}' {name}")[0] == 2
    assert not Path("ran").exists()


def test_the_stored_golden_of_format_1_still_opens_and_explains():
    golden = npujax.load_golden(STORED)
    a, b, c = golden.inputs
    assert_identical(golden.outputs, [a * b + c])
    assert_identical([golden.values["product"]], [a * b])
    fused = (a.astype(np.float32) * b + c).astype(BF16)
    assert "--contract" in str(npujax.compare(fused, golden, "exact"))


KILLED_WRITES = """
import json, os, shutil, sys, warnings
from itertools import count
from pathlib import Path
import numpy as np
import npujax
from npujax.golden.case import Case, Input, Output
from npujax.golden.formats import Format
from npujax.golden.reader import read_case
from npujax.golden.writer import write_case

warnings.simplefilter("ignore")
form, replaces = Format(sys.argv[1]), sys.argv[2] == "replacing"

def write(value, force):
    x = np.full(4, value, np.float32)
    inputs = (Input("x", x), Input(f"only_in_{value}", x))
    write_case(Path("top/g"), Case(inputs, (Output("y", x, x.astype(float)),)), form, force=force)

def start():
    shutil.rmtree("top", ignore_errors=True)
    Path("top/g").mkdir(parents=True)
    if replaces:
        write(1, False)

def loaded():
    try:
        case = read_case(Path("top/g"))
    except npujax.Error:
        return []
    return sorted({float(each.array[0]) for each in (*case.inputs, *case.outputs)})

def seen_by_other_tools():
    paths = (p for p in Path("top/g").rglob("*") if p.name.startswith(("input_", "golden")))
    paths = (p for p in paths if "/." not in str(p))
    return sorted({float(np.frombuffer(p.read_bytes()[-4:], np.float32)[0]) for p in paths})

start()
write(3, True)
clean = set(Path("top").rglob("*"))
for last in count():
    start()
    if not (child := os.fork()):
        steps = count()
        events = ("open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir")
        sys.addaudithook(lambda event, _: event in events and next(steps) == last and os.kill(os.getpid(), 9))
        write(2, replaces)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(json.dumps([status, loaded(), seen_by_other_tools()]))
    write(3, force=bool(loaded()))
    assert loaded() == [3]
    assert set(Path("top").rglob("*")) == clean, set(Path("top").rglob("*")) ^ clean
    if not status:
        break
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("form", ["npy", "bin", "ttk"])
@pytest.mark.parametrize(("kind", "before"), [("replacing", [1]), ("first", [])])
@pytest.mark.sampled(1)
def test_a_write_killed_at_any_step_mixes_nothing_and_a_rerun_clears_up(tmp_path, form, kind, before):
    done = subprocess.run(
        [sys.executable, "-c", KILLED_WRITES, form, kind], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *killed, finished = map(json.loads, done.stdout.splitlines())
    statuses, loaded, seen = zip(*killed, strict=True)
    assert finished == [0, [2], [2]] and set(statuses) == {-signal.SIGKILL}
    assert list(loaded) == sorted(loaded) and loaded.count(before) > 10
    assert all(values in (before, [2]) for values in loaded)
    assert all(len(values) <= 1 for values in seen)
