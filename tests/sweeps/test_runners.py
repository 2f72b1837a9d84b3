"""The command, its workers, and what a kill leaves."""

import csv
import importlib.util
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from npujax.cli.commands import app
from tests.sweeps import kernels

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def folder(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    Path("add.mlir").write_text(kernels.binary("add"))
    return tmp_path


def write_table(lengths):
    lines = (f'c{number},"[{n}], [{n}]",fp32' for number, n in enumerate(lengths))
    Path("cases.csv").write_text("\n".join(["case_name,input_shape,input_dtype", *lines]))


def command(*words):
    return [sys.executable, "-m", "npujax", "sweep", "add.mlir", *words]


def run(*words):
    return CliRunner().invoke(app, ["sweep", "add.mlir", *words], catch_exceptions=False)


def rows(out):
    with Path(out, "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.exhaustive
def test_a_killed_sweep_resumes_with_every_case_once(folder, cache):
    write_table([5] * 199 + [6] + [7] * 100)
    Path("slow.py").write_text(
        "import os, time\n"
        "def add(a, b, out):\n"
        "    while len(a) == 6 and os.path.exists('hold'):\n"
        "        time.sleep(0.1)\n"
        "    return a + b\n"
    )
    Path("hold").touch()
    words = ["cases.csv", "--out", "out", "--reference", "slow.py:add", "--workers", "1"]
    process = subprocess.Popen(command(*words), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 300
        while not (Path("out/results.csv").exists() and rows("out")):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only once the worker has gone too
    Path("hold").unlink()
    finished = run(*words)
    assert finished.exit_code == 0 and "kept 128 results" in finished.stdout
    assert [(row["case"], row["status"]) for row in rows("out")] == [(f"c{n}", "pass") for n in range(300)]
    assert any(cache.iterdir())


@pytest.mark.exhaustive
def test_a_killed_worker_costs_no_case(folder, monkeypatch):
    monkeypatch.setenv("DIED", str(folder / "died"))
    write_table([7, 13])
    finished = run(
        "cases.csv", "--out", "out", "--reference", f"{kernels.HERE}:add_and_die", "--workers", "1"
    )
    assert finished.exit_code == 1 and Path("died").exists()
    assert [(row["case"], row["status"]) for row in rows("out")] == [("c0", "pass"), ("c1", "error")]
    assert "worker died" in finished.stdout


@pytest.mark.exhaustive
def test_the_command_of_a_shrunk_case_repeats_it(folder):
    Path("wrong.py").write_text("def add(a, b, out):\n    return a + b + (len(a) > 41)\n")
    words = ["--cases", "12", "--max-elements", "256", "--reference", "wrong.py:add", "--workers", "1"]
    assert run(*words, "--out", "out").exit_code == 1
    (shrunk,) = (row["shrunk"] for row in rows("out") if row["shrunk"])
    again = run(*shlex.split(shrunk.partition(": ")[2])[3:])
    assert again.exit_code == 1 and "a=42 b=42" in again.stdout and "1 case: 1 fail" in again.stdout


_ON_RAY = """
import subprocess, sys
from tests.sweeps.ray_cluster import cluster

with cluster(2) as address:
    import npujax, ray
    from tests.sweeps import kernels

    assert ray.cluster_resources()["CPU"] == 2
    status = subprocess.run([*sys.argv[1:], "--ray", address]).returncode
    reports = [
        npujax.sweep(kernels.total_of, 1, reference=lambda x, total: x.sum(keepdims=True), ray=each)
        for each in (address, None)
    ]
    assert reports[0].passed and reports[0].results == reports[1].results
    print("status", status)
"""


@pytest.mark.skipif(not importlib.util.find_spec("ray") or os.name != "posix", reason="needs Ray")
@pytest.mark.exhaustive
def test_ray_gives_the_local_runners_results(folder):
    write_table([*range(1, 200), 5])
    words = ["cases.csv", "--reference", f"{kernels.HERE}:add_wrongly_at_five"]
    script = [sys.executable, "-c", _ON_RAY, *command(*words, "--out", "ray")]
    finished = subprocess.run(script, capture_output=True, text=True, timeout=600)
    assert "status 1" in finished.stdout, finished.stdout + finished.stderr
    assert run(*words, "--out", "local", "--workers", "1").exit_code == 1
    assert rows("ray") == rows("local") and len(rows("ray")) == 200


def test_a_skipped_case_gives_status_1_and_a_reference_may_import_late(folder):
    table = 'case_name,input_shape,input_dtype\n单精度,"[2], [2]",fp32\n半精度,"[2], [2]",fp16\n'
    Path("cases.csv").write_text(table, "gbk")
    Path("own").mkdir()
    Path("own/neighbour.py").write_text("from operator import add\n")
    Path("own/late.py").write_text(
        "def add(a, b, out):\n    import neighbour\n    return neighbour.add(a, b)\n"
    )
    words = [
        "cases.csv",
        "--encoding",
        "gbk",
        "--reference",
        "own/late.py:add",
        "--out",
        "out",
        "--workers",
        "1",
    ]
    assert run(*words).exit_code == 1
    allowed = run(*words, "--allow-skipped")
    assert allowed.exit_code == 0 and "kept 2 results" in allowed.stdout
    assert "--encoding gbk" in rows("out")[0]["command"]
