"""A resumed sweep keeps nothing stale, and its goldens match its results."""

import os
import py_compile
import shutil
import threading

import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.testing import sweep_cases
from tests.sweeps import kernels

ADD = npujax.parse(kernels.binary("add"))
KEPT = ("kept 1 results of an earlier run",)


def statuses(report):
    return [record.status for record in report.results]


def rewrite_unseen(path, array):
    """Keep the file's size and times, as `cp -p` or an archive would."""
    before = path.stat()
    array.tofile(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_kernel_whose_ir_changes_is_run_again(tmp_path):
    def swept(factor):
        @pl.jit
        def kernel(x: pl.Tensor[[1], pl.DT_FP32], out: pl.Tensor[[1], pl.DT_FP32]):
            out[0] = x[0] * factor

        factor = None  # now only the IR shows what the kernel has captured
        return npujax.sweep(kernel, 1, out=tmp_path / "out", reference=lambda x, out: x * 2)

    assert swept(2).passed
    assert swept(2).notes == KEPT
    assert statuses(swept(30)) == ["fail"]


def test_a_graph_or_a_reference_that_changes_is_run_again(tmp_path):
    settings, calls = {"by": [1]}, []

    def reference(a, b, out):
        calls.append(len(a))
        return a + b * settings["by"][0]

    def swept(program):
        return npujax.sweep(program, cases=[(3,)], out=tmp_path, reference=reference)

    assert swept(ADD).passed
    assert swept(ADD).notes == KEPT and calls == [3]
    settings["by"][0] = -1
    assert statuses(swept(ADD)) == ["fail"]
    assert swept(npujax.parse(kernels.binary("sub"))).passed
    settings["by"][0] = 1
    assert statuses(swept(npujax.parse(kernels.binary("sub")))) == ["fail"]


def test_the_contents_of_inputs_and_of_a_devices_outputs_count(tmp_path):
    table, given, output = tmp_path / "cases.csv", tmp_path / "a.bin", tmp_path / "device" / "c.bin"
    table.write_text(
        "testcase_name,input_shapes,input_dtypes,manual_input_binaries\n"
        "c,\"((3,), (3,))\",float32,\"('a.bin', 'a.bin')\"\n"
    )
    ones = np.ones(3, np.float32)
    output.parent.mkdir()
    ones.tofile(given)
    (2 * ones).tofile(output)

    def swept():
        return npujax.sweep(ADD, table, out=tmp_path / "out", outputs=output.parent)

    assert swept().passed
    os.utime(output, (0, 0))
    assert swept().notes == KEPT
    rewrite_unseen(output, 4 * ones)
    assert statuses(swept()) == ["fail"]
    rewrite_unseen(given, 2 * ones)
    assert swept().passed


def test_failed_reruns_the_failures_and_keeps_no_pass_of_another_kernel(tmp_path):
    seen = []

    def reference(a, b, out):
        seen.append(len(a))
        return a + b if len(a) == 3 else a - b

    def swept(program, **keywords):
        return statuses(npujax.sweep(program, [(3,), (4,)], out=tmp_path, reference=reference, **keywords))

    assert swept(ADD) == swept(ADD, failed=True) == ["pass", "fail"]
    assert seen[2:] == [4]
    assert swept(npujax.parse(kernels.binary("sub")), failed=True) == ["fail", "pass"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "read",
    [
        lambda stem: np.load(f"{stem}.npy"),
        lambda stem: np.memmap(f"{stem}.bin", np.float32),
        lambda stem: np.fromfile(f"{stem}.bin", np.float32),
    ],
)
def test_a_file_whose_name_the_reference_computes_is_watched(tmp_path, read):
    def save(value):
        np.save(tmp_path / "by_3.npy", np.float32([value]))
        np.float32([value]).tofile(tmp_path / "by_3.bin")

    def reference(a, b, out):
        with open(tmp_path / f"calls_{len(a)}", "a") as log:
            log.write("called\n")
        return a + b * np.array(read(tmp_path / f"by_{len(a)}"))

    def swept(**keywords):
        return npujax.sweep(ADD, [(3,), (3,)], out=tmp_path / "out", reference=reference, **keywords)

    assert statuses(swept()) == ["error", "error"]
    save(1)
    assert swept().passed
    assert swept().notes == ("kept 2 results of an earlier run",)
    save(2)
    assert statuses(swept(only="case_0")) == ["fail"]
    assert statuses(swept()) == ["fail", "fail"]


def test_a_file_that_is_edited_during_a_sweep_is_not_taken_for_the_references_cache(tmp_path):
    factor = tmp_path / "factor.txt"
    factor.write_text("1")

    def reference(a, b, out):
        by = float(factor.read_text())
        editor = threading.Thread(target=factor.write_text, args=["2"])
        editor.start()
        editor.join()
        return a + b * by

    assert npujax.sweep(ADD, [(3,)], out=tmp_path / "out", reference=reference).passed
    assert not npujax.sweep(ADD, [(3,)], out=tmp_path / "out", reference=reference).passed


@pytest.mark.exhaustive
def test_a_module_whose_name_the_reference_computes_is_watched(command, tmp_path):
    (tmp_path / "add.mlir").write_text(kernels.binary("add"))
    (tmp_path / "reference.py").write_text(
        "from importlib import import_module\nf = lambda a, b, out: a + b * import_module(f'by_{a.dtype}').BY"
    )
    line = "sweep add.mlir --cases 1 --reference reference.py:f --workers 1 --no-shrink --out out --shape 3"
    (tmp_path / "by_float32.py").write_text("BY = 1\n")
    py_compile.compile(tmp_path / "by_float32.py")  # so that the worker opens only the compiled file
    assert command(*line.split())[0] == 0
    assert "kept 1" in command(*line.split())[1]
    (tmp_path / "by_float32.py").write_text("BY = 30\n")
    assert command(*line.split())[0] == 1


def test_force_with_failed_discards_nothing(tmp_path):
    cases = [((3,), (4,))]
    npujax.sweep(ADD, cases, out=tmp_path)
    with pytest.raises(npujax.Error, match="would discard"):
        npujax.sweep(ADD, cases, out=tmp_path, force=True, failed=True)
    assert npujax.sweep(ADD, cases, out=tmp_path).notes == KEPT


def test_under_higher_limits_only_the_cases_that_met_one_are_redone(tmp_path):
    def swept(**options):
        report = npujax.sweep(ADD, [((3,), (3,)), ((300,), (300,))], out=tmp_path, workers=1, **options)
        return [record.cause.split(" ")[0] for record in report.results], report.notes

    assert swept(max_bytes=1000) == (["", "limit"], ())
    assert swept(max_bytes=1000, tiles_per_step=1) == (["", "limit"], ("kept 2 results of an earlier run",))
    causes, notes = swept(max_ops=99)
    assert "limit" not in causes and notes[0] == KEPT[0]
    with pytest.raises(npujax.Error, match="another kernel"):
        swept(saturate=True)


@pytest.fixture(scope="module")
def sum_and_quotient():
    specs = [npujax.spec(4, dtype="int32")] * 2
    return npujax.trace(lambda x, y: x + y, *specs), npujax.trace(lambda x, y: x // y, *specs)


def case(name, y):
    return {"name": name, "x": np.full(4, 8, np.int32), "y": np.full(4, y, np.int32)}


def goldens_in(out):
    folders = (path for path in (out / "goldens").iterdir() if path.suffix != ".npujax")
    return {path.name[:4]: int(npujax.load_golden(path).outputs[0][0]) for path in folders}


@pytest.mark.parametrize("form", ["npy", "bin", "ttk"])
@pytest.mark.sampled(1)
def test_goldens_match_the_results(tmp_path, sum_and_quotient, form):
    old, new = sum_and_quotient
    cases = [case("kept [1]", 2), case("zero", 0), case("last", 4)]

    def swept(program, cases, **keywords):
        npujax.sweep(program, cases, out=tmp_path, goldens=form, **keywords)
        return goldens_in(tmp_path)

    assert swept(old, cases) == {"kept": 10, "zero": 8, "last": 12}
    assert swept(new, cases) == {"kept": 4, "last": 2}
    assert swept(old, cases, only="last") == {"kept": 4, "last": 12}
    assert swept(new, cases[:2], force=True) == {"kept": 4}
    folder = min((tmp_path / "goldens").iterdir())
    golden = next(folder.rglob("golden*"))
    manifest = next((tmp_path / "goldens").rglob("manifest.json"))
    for damage in (
        golden.unlink,
        manifest.unlink,
        lambda: golden.write_bytes(golden.read_bytes()[:-1] + b"?"),
        lambda: manifest.write_text("{"),
        lambda: shutil.rmtree(tmp_path / "goldens"),
    ):
        damage()
        assert swept(new, cases[:2]) == {"kept": 4}
    assert npujax.sweep(new, cases[:2], out=tmp_path, goldens=form).notes[0].startswith("kept 2")
    (folder / "output_0.bin").write_text("a device's")
    npujax.sweep(old, cases, out=tmp_path, force=True)
    assert list((tmp_path / "goldens").rglob("*")) == [folder, folder / "output_0.bin"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["npy", "bin", "ttk"])
def test_what_the_sweep_did_not_write_stays_among_its_goldens(tmp_path, sum_and_quotient, form):
    old, new = sum_and_quotient
    cases = [case("kept", 2), case("zero", 0)]
    goldens = tmp_path / "goldens"
    npujax.sweep(old, cases, out=tmp_path, goldens=form)
    before = set(goldens.rglob("*"))
    shutil.copytree(goldens / "kept", goldens / "kept.copy")
    shutil.copytree(goldens / "kept", goldens / "zero" / "earlier")
    npujax.save_golden(goldens / "mine", old, (4,), (4,))
    for name in ("kept/output_0.bin", "kept/golden_of_a_card.npy", "zero/input_of_mine.bin"):
        (goldens / name).write_text("mine")
    mine = set(goldens.rglob("*")) - before
    assert statuses(npujax.sweep(new, cases, out=tmp_path, goldens=form)) == ["pass", "fail"]
    assert npujax.load_golden(goldens / "kept").outputs[0][0] == 4
    with pytest.raises(npujax.Error, match="would remove goldens"):
        npujax.sweep(new, cases, out=tmp_path, failed=True)
    assert npujax.sweep(new, cases, out=tmp_path, goldens=form).notes[0].startswith("kept 2")
    npujax.sweep(new, cases, out=tmp_path, force=True)
    assert set(goldens.rglob("*")) == mine | {goldens / "kept", goldens / "zero"}


def test_a_golden_whose_record_never_arrived_is_removed_too(tmp_path, sum_and_quotient):
    def interrupted(x, y):
        raise KeyboardInterrupt

    old, new = sum_and_quotient
    with pytest.raises(KeyboardInterrupt):
        npujax.sweep(old, [case("lost", 2)], out=tmp_path, goldens="npy", reference=interrupted)
    assert goldens_in(tmp_path) == {"lost": 10}
    npujax.sweep(new, [case("kept", 2)], out=tmp_path, goldens="npy")
    assert goldens_in(tmp_path) == {"kept": 4}


@pytest.mark.parametrize(
    ("row", "is_excused"),
    [("float16,ND,True", False), ("float32,FRACTAL_NZ,True", False), ("float16,ND,False", True)],
)
def test_a_skipped_case_fails_the_sweep_unless_it_is_disabled_or_allowed(tmp_path, row, is_excused):
    table = tmp_path / "cases.csv"
    shapes = '"((3,), (3,))"'
    table.write_text(
        f"input_shapes,input_dtypes,input_formats,is_enabled\n{shapes},float32,ND,True\n{shapes},{row}\n"
    )
    report = npujax.sweep(ADD, table)
    assert statuses(report) == ["pass", "skipped"]
    assert report.passed == is_excused == ("--allow-skipped" not in str(report))
    assert npujax.sweep(ADD, table, allow_skipped=True).passed
    assert bool(sweep_cases(ADD, table)[1].marks) == is_excused
    assert sweep_cases(ADD, table, allow_skipped=True)[1].marks
    with pytest.raises(AssertionError):
        sweep_cases(ADD, table)[1].values[0].check()


def test_the_summary_says_what_a_sweep_against_itself_leaves_unchecked():
    alone = str(npujax.sweep(ADD, [(3,)]))
    assert "\nchecked: " in alone and "\nnot checked: that it computes what you intend" in alone
    assert "not checked" not in str(npujax.sweep(ADD, [(3,)], reference=kernels.add))
