"""A short run of `python -m bench.conformance.fuzz`."""

import pytest

from tests.release import fuzzing


@pytest.mark.parametrize(("suffix", "count"), [("mlir", 150), ("py", 60), ("csv", 200), ("json", 200)])
def test_a_mutant_is_read_or_refused(tmp_path, suffix, count):
    outcomes = {fuzzing.outcome(suffix, seed, tmp_path) for seed in range(count)}
    assert outcomes == {"result", "refusal"}


def test_the_fuzzer_notices_a_traceback_and_a_hang(tmp_path, monkeypatch):
    def spin(*_):
        while True:
            pass

    monkeypatch.setattr(fuzzing, "MOST_SECONDS", 0.05)
    monkeypatch.setattr(fuzzing, "PARSERS", {"wrong": lambda *_: [][0], "slow": spin})
    assert fuzzing.outcome("wrong", 0, tmp_path).startswith("IndexError")
    assert fuzzing.outcome("slow", 0, tmp_path).startswith("Hang")
