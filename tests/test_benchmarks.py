"""The runner of the benchmarks, on its quickest case."""

import json

import pytest

from benchmarks import _runner


def test_each_quick_case_is_one_that_exists():
    assert len(_runner.select(_runner.QUICK)) == len(_runner.QUICK)


@pytest.mark.slow
def test_a_result_is_written_as_it_ends_and_a_late_side_is_stopped(
    shared_data, tmp_path, monkeypatch
):
    out, cases = tmp_path / "results.jsonl", _runner.select(["MemGuard"])
    _runner._compare(cases, out, is_quick=False)
    monkeypatch.setattr(_runner, "_QUICK_SECONDS", 0.2)
    _runner._compare(cases, out, is_quick=True)
    whole, late = map(json.loads, out.read_text().splitlines())
    assert whole["ours"]["answer"] == whole["theirs"]["answer"]
    assert whole["ours"]["first"] > 0
    assert late["ours"]["answer"].startswith("stopped after")
    assert late["theirs"]["answer"] == "not run: no time was left"
