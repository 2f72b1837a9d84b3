"""The command line on PyPTO Pro scripts and kernels."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = """
import sys

import numpy as np
import pypto_pro.language as pl
from neighbour import THREADS


class Key:
    Step = pl.TilingKeyField(bits=1, values=[1, 2])


@pl.vector_function(mode="simt", max_threads=THREADS)
def scale(x, out, total, count):
    i = pl.simt.block_idx().x * THREADS + pl.simt.thread_idx().x
    if i < count:
        out[i] = x[i] * Step
        pl.simt.atomic_add(total[0], 1)


@pl.jit(tiling_key=Key, datatype={"x": "Element"})
def kernel(
    x: pl.Tensor[[pl.STATIC], pl.DT_FP32],
    out: pl.Tensor[[8], pl.DT_FP32],
    total: pl.Tensor[[1], pl.DT_INT32],
    count: pl.DT_UINT32,
):
    spare = pl.make_tile_group(type=pl.TileType([1, 1024], Element), addrs=208 * 1024, depth=2 * Step)
    with pl.section_vector():
        scale[THREADS](x, out, total, count)


print("loaded")
if __name__ == "__main__":
    x, total = np.ones(8, np.float32), np.zeros(1, np.int32)
    kernel[None, int(sys.argv[2]), {"Step": 1}, {"x": pl.DT_FP32}](x, x, total, int(sys.argv[3]))
    assert total[0] == 8, "too few"
"""
CHOICES = ["--tiling-key", "Step=2", "--datatype", "x=fp16", "--shape", "x=8", "--block-dim", "3"]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("THREADS = 4")
    (path := tmp_path / "my script.py").write_text(SCRIPT)
    yield path
    sys.modules.pop("neighbour", None)


def test_run_gives_the_script_its_arguments_and_reports_its_end(command, script):
    assert command("run", script, -1, 2, 8, "--order-seed=1") == (0, "loaded\n", "")

    status, _, errors = command("run", script, "--", "--strict", 3, 9)
    assert (status, "error[out-of-bounds]: x[8]" in errors, "block 2, thread 0" in errors) == (1, True, True)
    assert "kernel[None" in errors
    assert errors.count("File ") == 1

    status, _, errors = command("run", script, "blocks", 2, 7)
    assert (status, errors.splitlines()[-1], errors.count("File ")) == (1, "AssertionError: too few", 1)

    status, _, errors = command("run", "--strict", "--target", "950PR_950z", script, "--", "--blocks", 9, 8)
    assert (status, "warning[launch]" in errors) == (1, True)
    assert command("run", script.with_name("absent.py"))[0] == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("s.py --chek", "did you mean --check?"),
        ("--chek s.py", "did you mean --check?"),
        ("s.py 1 --mode=float64", "npujax run SCRIPT -- --mode"),
        ("s.py -check", "did you mean --check?"),
        ("x.mlir", "npujax golden x.mlir"),
        ("s.py:kernel", "npujax golden s.py:kernel"),
    ],
)
def test_run_refuses_what_it_would_not_act_on(command, line, words):
    Path("s.py").write_text("print('ran')")
    status, printed, errors = command("run", *line.split())
    assert (status, printed, "error[usage]" in errors, words in errors) == (2, "", True, True), errors


def test_golden_prefills_outputs_by_their_use(command, script, tmp_path):
    folder = tmp_path / "golden"
    status, printed, _ = command(
        "golden", f"{script}:kernel", *CHOICES, "--scalar", "count=6", "--out", folder
    )
    assert (status, "(out, total)" in printed) == (0, True)
    x, out, total, count = (np.load(folder / f"input_{n}.npy") for n in range(4))
    assert (x.dtype, np.isnan(out).all(), total, count) == (np.float16, True, 0, 6)
    np.testing.assert_array_equal(np.load(folder / "golden_0.npy"), [*(x[:6] * 2), np.nan, np.nan])
    assert np.load(folder / "golden_1.npy") == 6


def test_check_runs_the_kernel_and_golden_writes_nothing_after_a_fault(command, script, tmp_path):
    status, printed, errors = command("check", f"{script}:kernel", *CHOICES, "--json")
    (found,) = json.loads(printed)["diagnostics"]
    assert (status, found["code"], found["line"], found["block"]) == (1, "out-of-bounds", 17, 2)
    assert "drew count" in errors
    assert command("check", script, "--entry", "kernel", *CHOICES, "--scalar", 8)[:2] == (
        0,
        "no faults found\n",
    )
    assert command("golden", f"{script}:kernel", *CHOICES, "--out", tmp_path / "golden")[0] == 1
    assert not (tmp_path / "golden").exists()


def test_plan_maps_the_tiles_even_where_they_overflow(command, script):
    status, printed, _ = command("plan", f"{script}:kernel", *CHOICES)
    assert (status, "peak 221,184 of 221,184 bytes" in printed, "spare[3]: 1x1024xf16" in printed) == (
        0,
        True,
        True,
    )
    status, printed, errors = command(
        "plan", f"{script}:kernel", "--tiling-key=Step=2", "--datatype=x=float32", "--shape=8", "--json"
    )
    (kernel,) = json.loads(printed)["kernels"]
    assert (status, "ub-overflow" in errors) == (1, True)
    assert (kernel["ub"]["peak"], kernel["ub"]["capacity"]) == (224 * 1024, 216 * 1024)
    assert kernel["ops"] == {"scale[4]": 1, "atomic_add": 1}


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("", [], "script.py:kernel"),
        (":scale", [], "outer kernel"),
        (":kernel", [], "fields ['Step']"),
        (":kernel", ["--tiling-key", "Step"], "NAME=VALUE"),
        (":kernel", ["--tiling-key", "Step=two"], "an integer"),
        (":kernel", ["--datatype", "x=fp61"], "such as FP16"),
        (":kernel", CHOICES[:4], "--shape x=N"),
        (":kernel", [*CHOICES, "--multi-buffer"], "is for graphs"),
        (":kernel", [*CHOICES, "--fusion-kind", "ANY_PBR"], "is for graphs"),
        (":kernel", [*CHOICES, "--entry", "main"], "already names"),
    ],
)
def test_a_wrong_call_says_what_to_give(command, script, name, flags, words):
    status, _, errors = command("plan", f"{script}{name}", *flags)
    assert (status, words in errors) == (2, True), errors


def test_planning_a_kernel_does_not_load_jax():
    code = "import sys, npujax, examples.histogram as h; npujax.as_function(h.histogram).plan().to_dict()"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", f"{code}; sys.exit('jax' in sys.modules)"], cwd=root)
    assert done.returncode == 0


RACY = """
import numpy as np
import pypto_pro.language as pl


@pl.jit
def kernel(out: pl.Tensor[[1], pl.DT_INT32]):
    out[0] = pl.get_block_idx()


if __name__ == "__main__":
    kernel[None, 3](np.zeros(1, np.int32))
"""


RACY_THE_SECOND_TIME = """
import numpy as np
import pypto_pro.language as pl


@pl.jit
def kernel(out: pl.Tensor[[1], pl.DT_INT32], writers: pl.DT_INT64):
    if pl.get_block_idx() < writers:
        out[0] = pl.get_block_idx()


for writers in (1, 2):
    kernel[None, 2](np.zeros(1, np.int32), writers)
"""


def test_only_the_flag_checks_later_launches(command, tmp_path):
    (path := tmp_path / "later.py").write_text(RACY_THE_SECOND_TIME)
    assert command("run", path)[0] == 0
    status, _, errors = command("run", "--check", path)
    assert (status, "error[data-race]" in errors) == (1, True)


def test_a_racy_launch_in_its_file_does_not_keep_a_kernel_from_being_planned(command, tmp_path):
    (path := tmp_path / "eager.py").write_text(RACY.replace('__name__ == "__main__"', "True"))
    assert command("plan", f"{path}:kernel")[0] == 0


def test_every_command_that_checks_reports_a_race(command, tmp_path):
    (path := tmp_path / "racy.py").write_text(RACY)
    assert command("run", "--no-check", path)[0] == 0
    status, _, errors = command("run", path)
    assert (status, "error[data-race]" in errors) == (1, True)
    status, printed, _ = command("check", f"{path}:kernel", "--block-dim", 3, "--json")
    assert (status, [(x["code"], x["count"]) for x in json.loads(printed)["diagnostics"]]) == (
        1,
        [("data-race", 2)],
    )
    assert command("golden", f"{path}:kernel", "--block-dim", 3, "--out", tmp_path / "golden")[0] == 1
    assert not (tmp_path / "golden").exists()
