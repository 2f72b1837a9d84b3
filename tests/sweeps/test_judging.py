"""What a case does: its verdict, its faults, its goldens and its row."""

import csv

import jax.numpy as jnp
import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.testing import sweep_cases
from tests.support import assert_same_bits
from tests.sweeps import kernels

ADD = npujax.parse(kernels.binary("add"))


def statuses(report):
    return [record.status for record in report.results]


def test_a_sum_that_cancels_passes_and_one_that_drops_an_element_fails(tmp_path):
    program, x = npujax.parse(kernels.ROW_SUM), kernels.cancelling(np.random.default_rng(0), (4, 500))
    (record,) = npujax.sweep(program, [x]).results
    assert (record.status, record.outside) == ("pass", 0) and record.within_bound > 0
    assert record.max_error > 2**-12  # so mixed alone refuses it
    exact = x.astype(np.float64).sum(1)
    bound = 4 * 2.0**-24 * np.abs(x.astype(np.float64)).sum(1)
    device = {"inside": exact + bound, "outside": exact + 8 * bound, "dropped": exact - x[:, -1]}
    for name, sums in device.items():
        np.save(tmp_path / f"{name}.npy", sums.astype(np.float32))
    report = npujax.sweep(program, [{"name": name, "x": x} for name in (*device, "absent")], outputs=tmp_path)
    assert statuses(report) == ["pass", "fail", "fail", "error"]


def test_a_kernels_sum_that_cancels_passes_and_one_that_drops_an_element_fails():
    x = kernels.cancelling(np.random.default_rng(1), (1, 64))[0]
    x *= np.where(np.abs(x) > 1, np.float32(9), np.float32(1))

    def reference(x, total):
        return x[: 64 - (x[0] == 7)].astype(np.float64).sum(keepdims=True)

    report = npujax.sweep(kernels.total_of, [x, np.r_[np.float32(7), x[1:]]], reference=reference)
    assert statuses(report) == ["pass", "fail"]
    assert report.results[0].within_bound == 1


def test_a_step_after_a_rounding_is_within_the_bound_in_compiled_mode():
    program = npujax.trace(
        lambda x, y: jnp.floor(x * y), *[npujax.spec("N", dtype="float32")] * 2, mode="compiled"
    )
    x, y = np.float32([0.7, 2.5]), np.float32([10, 3])  # 0.7f * 10 is just below 7, and rounds to it
    (record,) = npujax.sweep(program, [(x, y)]).results
    assert (record.status, record.max_error, record.within_bound) == ("pass", 1, 1)
    assert not npujax.sweep(program, [(x, y)], reference=lambda x, y: np.float32([7, 8])).passed


def test_one_wrong_element_fails_by_default_and_passes_in_the_standards_share():
    def reference(a, b, out):
        return a + b + np.float32(0.005) * (np.arange(len(a)) == len(a) - 1)

    (record,) = npujax.sweep(ADD, [(300,)], reference=reference).results
    assert (record.status, record.outside) == ("fail", 1) and "element [299]" in record.diagnostics
    assert npujax.sweep(ADD, [(300,)], reference=reference, standard="mixed").passed


def test_a_fault_fails_its_own_case_only():
    ones, holed = np.ones(5, np.int32), np.array([1, 1, 1, 0, 1], np.int32)
    cases = [(ones, ones), (ones, holed), ((3,), (3,)), ((0,), (0,)), ((3,), (4,))]
    report = npujax.sweep(npujax.parse(kernels.binary("div", "i32")), cases)
    assert statuses(report) == ["pass", "fail", "pass", "pass", "error"]
    assert (
        report.results[1].cause.startswith("divide-by-zero") and "element 3" in report.results[1].diagnostics
    )


def test_a_reference_that_raises_or_misshapes_spoils_one_case():
    def reference(a, b, out):
        return {2: lambda: 1 / 0, 3: lambda: a[:1]}.get(len(a), lambda: a + b)()

    report = npujax.sweep(ADD, [(1,), (2,), (3,), (4,)], reference=reference, standard="exact")
    assert statuses(report) == ["pass", "error", "error", "pass"]
    assert "ZeroDivisionError" in report.results[1].diagnostics


def test_a_kernel_is_checked_for_races_and_bounds():
    x, order = np.ones(8, np.float32), np.arange(8, dtype=np.int32)
    cases = [(x * n, index) for n, index in enumerate([order, order // 2, order + 1, order[::-1]])]
    cases[1] = order.astype(np.float32), order // 2
    causes = [record.cause.partition(" ")[0] for record in npujax.sweep(kernels.scatter, cases).results]
    assert causes == ["", "data-race", "out-of-bounds", ""]


def test_generated_cases_of_a_dynamic_kernel():
    with pytest.raises(npujax.Error, match="the integer count has no value"):
        npujax.sweep(kernels.scale, 2)
    given = {"shapes": {"x": "N", "out": "N"}, "scalars": {"count": "N"}, "standard": "exact", "block_dim": 2}
    report = npujax.sweep(kernels.scale, 2, reference=lambda out, x, factor, count: x * factor, **given)
    assert [record.shapes for record in report.results] == [f"out={n} x={n} count={n}" for n in (31, 32)]
    assert report.passed and "N is one more than the grid" in report.missed_edges


@pytest.mark.parametrize("form", ["npy", "bin", "ttk"])
def test_goldens_load_and_stay_in_their_folder(tmp_path, form):
    out = tmp_path / "out"
    npujax.sweep(ADD, [{"name": "first", "a": (3,)}, {"name": "../../x", "a": (4,)}], out=out, goldens=form)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    golden = npujax.load_golden(out / "goldens" / "first")
    assert_same_bits(golden.outputs[0], golden.inputs[0] + golden.inputs[1])


def test_users_text_stays_text(tmp_path):
    names = ["=1+1", "@SUM(A1)", "-2", "0012", "1-2", "1e5", "Mar-1", "TRUE", "用例", 'a,"b"', "plain_1"]
    npujax.sweep(ADD, [{"name": name, "a": (2,)} for name in names], out=tmp_path, reference=kernels.add)
    assert (tmp_path / "results.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["case"] for row in csv.DictReader(file)] == [f"'{n}" for n in names[:8]] + names[8:]


def test_resuming_rerunning_and_refusing(tmp_path):
    seen, cases = [], [(n,) for n in range(1, 8)]

    def counted(a, b, out):
        seen.append(len(a))
        return kernels.add_wrongly_at_five(a, b, out)

    def mended(a, b, out):
        seen.append(len(a))
        return a + b

    npujax.sweep(ADD, cases[:6], out=tmp_path, reference=counted)
    assert npujax.sweep(ADD, cases, out=tmp_path, reference=counted).counts["fail"] == 1
    assert sorted(seen) == list(range(1, 8))
    for changed in ({"reference": mended}, {"reference": counted, "seed": 1}):
        with pytest.raises(npujax.Error, match="another kernel, reference, seed or options"):
            npujax.sweep(ADD, cases, out=tmp_path, **changed)
    report = npujax.sweep(ADD, cases, out=tmp_path, reference=mended, failed=True)
    assert sorted(seen[7:]) == list(range(1, 8)) and report.passed


def test_a_folder_of_other_results_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(npujax.Error, match="no sweep of npujax's"):
        npujax.sweep(ADD, [(1,)], out=tmp_path, force=True)
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize("case", sweep_cases(ADD, 4, max_elements=256, reference=kernels.add))
def test_cases_as_pytest_parameters(case):
    case.check()
    a, b, out = case.arguments()
    assert a.shape == b.shape == out.shape and np.isnan(out).all()


def test_a_pytest_parameter_fails_with_the_cause():
    (parameter,) = sweep_cases(ADD, [(5,)], reference=kernels.add_wrongly_at_five)
    with pytest.raises(AssertionError, match="wrong y"):
        parameter.values[0].check()


def test_the_float64_run_of_a_sweep_gives_an_untyped_pointer_its_own_bytes():
    x = np.random.default_rng(0).standard_normal(32, np.float32)
    function = npujax.as_function(kernels.triple_untyped, datatype={"x": pl.DT_FP32})
    report = npujax.sweep(function, [(x, np.zeros(32, np.float32))], standard="mixed")
    assert statuses(report) == ["pass"]
