"""What the first release wrote. Every later one must open it whole, so these samples are never made again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import npujax
from tests.support import BF16, assert_same_bits

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _copies(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def loaded(form):
    if form.endswith("pt"):
        pytest.importorskip("torch")
    return npujax.load_golden(form)


def files_in(folder):
    return {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", ["bin", "pt"])  # tests/golden/stored is the sample of npy
def test_a_graphs_golden(form):
    golden = loaded(form)
    x, out = golden.inputs
    assert x.dtype == BF16 and np.isnan(out).all() and golden.labels == ("exact",)
    assert_same_bits(golden.outputs[0], x * x + x)
    assert_same_bits(golden.values["square"], x * x)
    assert_same_bits(golden.references[0], x.astype(float) ** 2 + x.astype(float))
    (output,) = npujax.compare(np.zeros_like(x), golden).to_dict()["outputs"]
    assert output["tried"] and output["worst"][0]["maker"] == "tile 0, core 0"


@pytest.mark.parametrize("form", ["ttk", "ttk-npy", "ttk-pt"])
def test_a_kernels_golden(command, form):
    golden = loaded(form)
    x, _, by = golden.inputs
    assert (by.dtype, by.shape, by) == (np.int32, (), 0)
    assert_same_bits(golden.outputs[0], x * 2)
    assert_same_bits(golden.references[0], x.astype(float) * 2)
    np.where(np.arange(4) == 2, x, x * 2).tofile("output.bin")
    status, printed, _ = command("compare", form, "output.bin", "--kernel", "kernel.py:double")
    assert status == 1 and "block 0, thread 2" in printed and "causes were" not in printed


@pytest.mark.parametrize(
    ("form", "words"),
    [("bin", "graph.mlir --shape 5 --value square"), ("ttk", "kernel.py:double --scalar 0")],
)
def test_the_same_command_writes_the_same_data_under_the_same_names(command, form, words):
    assert command("golden", *words.split(), "--format", form, "--out", "again")[0] == 0
    now = files_in("again")
    for name, path in files_in(form).items():
        if name.name.startswith("scalar_"):  # TTK refuses these in a case's folder
            name = Path("double.npujax", name.name)
        if path.suffix == ".bin":
            assert now[name].read_bytes() == path.read_bytes(), name
        elif path.suffix == ".json":
            assert_only_adds(*(json.loads(each.read_bytes()) for each in (path, now[name])))


def assert_only_adds(old, new, place="$"):
    """Every key is still there, with a value of the same type."""
    assert type(new) is type(old) or old is None, place
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place}.{key}"
            assert_only_adds(value, new[key], f"{place}.{key}")
    elif isinstance(old, list) and old:
        assert new, place
        assert_only_adds(old[0], new[0], f"{place}[0]")


@pytest.mark.parametrize(
    ("sample", "line"),
    [
        ("plan_graph", "plan graph.mlir --shape 5"),
        ("plan_kernel", "plan kernel.py:double"),
        ("check", "check kernel.py:double --scalar 1"),
        ("compare", "compare bin zeros.bin"),
    ],
)
def test_json_only_gains_keys(command, sample, line):
    printed = command(*line.split(), "--json")[1]
    assert_only_adds(json.loads(Path(f"{sample}.json").read_bytes()), json.loads(printed))


def test_a_sweep_resumes_and_its_table_only_gains_columns_at_the_end(command):
    def rows(folder):
        with Path(folder, "results.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    Path("sweep/results.csv").unlink()
    line = "sweep graph.mlir cases.csv --standard exact --workers 1 --out sweep"
    status, printed, _ = command(*line.split())
    assert status == 1 and "1 pass, 1 fail, 1 error, 1 skipped" in printed
    old = rows(STORED / "sweep")
    assert [row[: len(old[0])] for row in rows("sweep")] == old
