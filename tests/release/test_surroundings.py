"""The command in surroundings that fail, and the library in a caller's process."""

import contextlib
import errno
import json
import os
import signal
import sqlite3
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from npujax.golden import files
from tests.release.test_saved_files import GRAPH, KERNEL

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, limits and devices")
GOLDEN = ("golden", "k.mlir", "--out", "g")


@pytest.fixture(autouse=True)
def _sources(tmp_path):
    (tmp_path / "k.mlir").write_text(GRAPH, encoding="utf-8")
    (tmp_path / "k.py").write_text(KERNEL, encoding="utf-8")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_is_a_golden(folder):
    np.testing.assert_array_equal(np.load(folder / "golden_0.npy"), -np.load(folder / "input_0.npy").T)


@pytest.mark.parametrize(
    ("problem", "status", "words"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "g: error[file]: cannot write here: No space"),
        (MemoryError(), 2, "error[limit]"),
    ],
    ids=["ctrl-c", "full disk", "memory"],
)
def test_a_failure_while_writing_loses_nothing(command, tmp_path, monkeypatch, problem, status, words):
    assert command(*GOLDEN)[0] == 0
    before, write = contents(tmp_path), files.write_array

    def write_and_fail(path, array):
        write(path, array)
        if path.name.startswith("golden"):
            raise problem

    monkeypatch.setattr(files, "write_array", write_and_fail)
    ended, printed, said = command(*GOLDEN, "--force", "--seed", "1")
    assert (ended, printed) == (status, "") and words in said
    assert contents(tmp_path) == before


@on_linux
@pytest.mark.parametrize("suffix", [".npy", ".bin"])
@pytest.mark.parametrize("size", [4, 100_000])
def test_no_write_to_a_full_disk_passes_in_silence(tmp_path, suffix, size):
    (path := tmp_path / f"x{suffix}").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        files.write_array(path, np.zeros(size, np.float32))


def test_a_read_only_folder_is_named(command, monkeypatch):
    def refuse(*_, **__):  # permissions do not stop root, under whom tests often run
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert command(*GOLDEN) == (2, "", "g: error[file]: cannot write here: Read-only file system\n")


@pytest.mark.parametrize("form", ["npy", "bin"])
def test_of_two_runs_into_one_folder_the_first_to_finish_stays(command, tmp_path, monkeypatch, form):
    write, first = files.write_array, {}

    def write_and_be_overtaken(path, array):
        monkeypatch.setattr(files, "write_array", write)
        assert command(*GOLDEN, "--format", form, "--seed", "1")[0] == 0
        first.update(contents(tmp_path / "g"))
        write(path, array)

    monkeypatch.setattr(files, "write_array", write_and_be_overtaken)
    status, _, said = command(*GOLDEN, "--format", form)
    assert status == 2 and "already holds a golden" in said
    assert first and contents(tmp_path / "g") == first


@pytest.mark.exhaustive
@on_linux
def test_ctrl_c_ends_a_kernel_that_spins(python, tmp_path):
    spinning = KERNEL.replace("    y[i] = -x[i]", "    while x[i] > 0:\n        y[i] = 1 - y[i]")
    (tmp_path / "k.py").write_text(spinning + SPIN, encoding="utf-8")
    # Tests that run as a background job would otherwise hand down an ignored Ctrl-C.
    command = "import signal, npujax.cli; signal.signal(2, signal.default_int_handler); npujax.cli.main()"
    process = python("-c", command, "run", "k.py", "--max-steps", 2**31 - 2, PYTHONUNBUFFERED="1")
    try:
        assert process.stdout.readline() == "begun\n", process.stderr.read()
        time.sleep(0.3)  # by when it is inside the compiled loop
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=20)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and said.startswith("interrupted") and "Traceback" not in said


SPIN = """
import numpy as np
f[None, 1](np.zeros(4, np.float32), np.zeros(4, np.float32))
print("begun")
f[None, 1](np.ones(4, np.float32), np.zeros(4, np.float32))
"""


@on_linux
def test_results_that_cannot_be_printed(python):
    with Path("/dev/full").open("w") as full:
        process = python("-m", "npujax", "plan", "k.mlir", stdout=full, PYTHONUNBUFFERED="")
        assert process.communicate()[1] == "error[file]: No space left on device\n"
    assert process.returncode == 2
    reading, writing = os.pipe()
    os.close(reading)
    process = python("-m", "npujax", "plan", "k.mlir", stdout=writing, PYTHONUNBUFFERED="")
    os.close(writing)
    assert process.communicate()[1] == ""


@pytest.mark.skipif(version("jaxlib") in ("0.10.0", "0.10.1"), reason="these get no cache")
@pytest.mark.exhaustive
def test_the_cache_is_filled_and_may_be_damaged(python, tmp_path):
    assert python("-m", "npujax", *GOLDEN).communicate()[1] == ""
    entries = list((tmp_path / "cache" / "npujax" / "jax").iterdir())
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    assert python("-m", "npujax", *GOLDEN, "--force", "--seed", "1").communicate()[1] == ""
    assert_is_a_golden(tmp_path / "g")


LOADED = """
import atexit, sys
from npujax.cli import main
atexit.register(lambda: print(sorted({"jax", "rich", "sympy", "torch"} & set(sys.modules))))
main()
"""


def test_a_kernel_runs_with_no_cache_and_loads_only_what_it_needs(python, tmp_path):
    process = python("-c", LOADED, "golden", "k.py:f", "--out", "g", XDG_CACHE_HOME=str(tmp_path / "k.py"))
    printed, said = process.communicate()
    assert (process.returncode, said, printed.splitlines()[-1]) == (0, "", "['jax']")
    assert python("-c", LOADED, "plan", "k.mlir").communicate()[0].splitlines()[-1] == "[]"


CALLER = """
import json, os, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np, npujax

def settings():
    filters = [each for each in warnings.filters if each[2] is npujax.KernelWarning]
    return dict(jax.config.values), dict(os.environ), filters

def work(n):
    start.wait()
    x = np.arange(4, dtype=np.float32) + n
    if n % 2:
        import k
        y = np.zeros_like(x)
        k.f[None, 1](x, y)
        assert not npujax.check(k.f, x, y)
        return y.tolist()
    npujax.save_golden(f"g{n}", shared, x.reshape(2, 2))
    return np.asarray(npujax.load("k.mlir", mode="compiled")(x.reshape(2, 2))).T.ravel().tolist()

before, start, shared = settings(), threading.Barrier(6), npujax.load("k.mlir")
sys.setswitchinterval(1e-4)
print(json.dumps(list(ThreadPoolExecutor(6).map(work, range(6)))))
assert settings() == before and jax.numpy.ones(1).dtype == np.float32
"""


@pytest.mark.exhaustive
def test_threads_get_their_own_results_and_no_setting_changes(python, tmp_path):
    (tmp_path / "k.py").write_text(KERNEL.replace("pypto_pro", "npujax"), encoding="utf-8")
    process = python("-c", CALLER)
    printed, said = process.communicate()
    assert process.returncode == 0, said
    assert json.loads(printed) == [[-n - i for i in range(4)] for n in range(6)]
    for n in (0, 2, 4):
        assert_is_a_golden(tmp_path / f"g{n}")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("module", "extra", "words"),
    [
        ("torch", "torch", (*GOLDEN, "--format", "pt")),
        ("openpyxl", "xlsx", ("sweep", "k.mlir", "cases.xlsx")),
        ("ray", "ray", ("sweep", "k.mlir", "--cases", "1", "--ray", "local")),
        ("torch", "torch", ("golden", "uses_torch.py:f", "--out", "g")),
        ("torch", "torch", ("run", "uses_torch.py")),
    ],
)
def test_a_missing_extra_gives_the_install_command(command, tmp_path, monkeypatch, module, extra, words):
    (tmp_path / "uses_torch.py").write_text(f"import torch\n{KERNEL}", encoding="utf-8")
    monkeypatch.setitem(sys.modules, module, None)
    status, _, said = command(*words)
    assert status == 2 and f"pip install 'npujax[{extra}]'" in said and "Traceback" not in said


def test_a_sweep_of_a_later_format_is_left_alone(command, tmp_path):
    (tmp_path / "s").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "s" / "progress.sqlite")) as database:
        database.execute("pragma user_version = 2")
    before = contents(tmp_path)
    status, _, said = command("sweep", "k.mlir", "--cases", "1", "--out", "s")
    assert status == 2 and "expected format version 1, but found 2" in said
    assert contents(tmp_path) == before
