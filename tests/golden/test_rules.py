"""Outputs whose order is the device's own: legal orders of atomics, and the rules that users state."""

import functools
from pathlib import Path

import numpy as np
import pytest

import npujax
from tests.golden.programs import launched, normal

COUNT = 64


@functools.cache
def compaction():
    """Each thread with a positive input takes a slot, and stores that input's exponential there."""
    body = """
        if x[i] > 0.0:
            out[simt.atomic_add(count[0], 1)] = simt.exp(x[i])
    """
    arrays = {"x": normal(0, COUNT), "count": np.zeros(1, np.int32), "out": np.zeros(COUNT, np.float32)}
    return launched(body, 2, COUNT // 2, **arrays)


def compacted(seed):
    """Return the outputs of a device whose threads come in a random order, and whose exp is 1 ULP high."""
    x = np.random.default_rng(seed).permutation(compaction()[1][0])
    kept = np.nextafter(np.exp(x[x > 0]), np.float32(np.inf))
    return [np.int32([kept.size]), np.pad(kept, (0, COUNT - kept.size))]


def with_one_twice(outputs):
    count, out = outputs
    return [count, np.r_[out[1], out[1:]]]


def test_slots_pass_in_any_legal_order():
    function, inputs = compaction()
    legal = npujax.compare(compacted(1), program=function, inputs=inputs)
    assert legal.passed and "another legal order" in str(legal)
    assert not npujax.compare(with_one_twice(compacted(1)), program=function, inputs=inputs).passed


def test_without_the_kernel_the_order_is_not_decided(command):
    function, inputs = compaction()
    npujax.save_golden("golden", function, *inputs)
    for name, outputs in {"legal": compacted(2), "twice": with_one_twice(compacted(2))}.items():
        Path(name).mkdir()
        for number, output in enumerate(outputs):
            np.save(f"{name}/output_{number}.npy", output)
    status, printed, _ = command("compare golden legal")
    assert status == 1 and "UNDECIDED  out" in printed and "--unordered" in printed
    assert command("compare golden legal --unordered")[0] == 0
    status, printed, _ = command("compare golden twice --unordered")
    assert status == 1 and "FAIL  out" in printed
    Path("mine.py").write_text("def sums(a, g):\n    return abs(a.sum() - g.sum()) < 1e-3\n")
    assert command("compare golden legal --rule out=mine.py:sums")[0] == 0
    assert command("compare golden twice --rule mine.py:sums")[0] == 1


@pytest.mark.exhaustive
def test_a_sweep_finds_the_order_of_the_device_and_of_the_reference(tmp_path):
    function, inputs = compaction()
    for name, outputs in {"legal": compacted(3), "twice": with_one_twice(compacted(3))}.items():
        (tmp_path / name).mkdir()
        for number, output in enumerate(outputs):
            np.save(tmp_path / name / f"output_{number}.npy", output)
    cases = [dict(zip(("x", "count", "out"), inputs, strict=True), name=name) for name in ("legal", "twice")]
    for keywords in ({}, {"unordered": True}, {"reference": lambda *_: compacted(4)}):
        legal, twice = npujax.sweep(function, cases, outputs=tmp_path, **keywords).results
        assert legal.status == "pass" and twice.status != "pass"


def test_unordered_blames_only_the_elements_with_no_match():
    golden = np.arange(100, dtype=np.int32)
    actual = golden[::-1].copy()
    assert npujax.compare(actual, golden, unordered=True).passed
    actual[10] = 3
    (output,) = npujax.compare(actual, golden, unordered=True).to_dict()["outputs"]
    assert not output["passed"] and output["errors"]["outside"] == 1


def test_unordered_frees_only_the_outputs_that_it_names():
    golden = {"slots": np.arange(4), "totals": np.arange(4)}
    assert npujax.compare({"slots": np.arange(4)[::-1]}, golden, unordered="slots").passed
    assert not npujax.compare({"totals": np.arange(4)[::-1]}, golden, unordered="slots").passed


def test_a_rule_may_judge_each_element():
    golden = np.arange(6)
    comparison = npujax.compare(np.array([2, 3, 4, 5, 6, 8]), golden, rule=lambda a, g: a % 2 == g % 2)
    assert [element["index"] for element in comparison.to_dict()["outputs"][0]["worst"]] == [[5]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"unordered": "slot"}, "no output 'slot'"),
        ({"unordered": True, "standard": "mixed"}, "takes no rule"),
        ({"rule": lambda a, g: None}, "must return True, False"),
        ({"rule": lambda a, g: 1 / 0}, "raised ZeroDivisionError"),
        ({"rule": "sorted"}, "must be a function"),
    ],
)
def test_a_bad_rule_is_refused(keywords, message):
    with pytest.raises(npujax.Error, match=message):
        npujax.compare(np.arange(4), np.arange(4), **keywords)
