"""A seeded sample of the conformance run, and proof that the run notices what it should."""

import dataclasses

import pytest

from helpers import DEFAULT, SPREAD, export, runtime
from jaxship.formats.reader import SavedModel
from jaxship_versions.targets import find_target
from tools.conformance import corpus, report, runner, selection

PROGRAMS = (
    "generate_with_kv_cache|mixture_of_experts|convolutions|spectrogram|order_statistics|mapped_indexing|"
    "rematerialized_gradient|solves"
)


@pytest.mark.long
@pytest.mark.parametrize(
    ("pattern", "sample"), [(f"^programs/({PROGRAMS})$", 0), ("^harnesses/", 30), ("^symbolic harnesses/(?!random)", 8)]
)
def test_a_seeded_sample_is_right_on_the_oldest_default_and_newest(pattern, sample):
    records = [
        record
        for record in runner.run(selection.select(pattern, sample), list(map(find_target, SPREAD)))
        if record["results"]
    ]
    outcomes = [(record["case"], target, result) for record in records for target, result in record["results"].items()]
    assert len(records) >= 0.9 * max(sample, 8)
    assert [outcome for outcome in outcomes if outcome[2]["status"] != runner.RIGHT] == []


def test_the_run_tells_wrong_from_late_from_refused():
    case = corpus.CASES["per_platform"]
    question = runner.Question(case)
    wrong, late = export(lambda x: 2.001 * x, question.specs), export(case.fn, question.specs, platforms="cuda")
    assert [question.grade(SavedModel(model), runtime(DEFAULT))[0] for model in (wrong, late)] == [
        runner.WRONG,
        runner.LATE,
    ]
    python = dataclasses.replace(case, fn=lambda x: corpus.jax.pure_callback(abs, x, x))
    assert next(runner.run([python], [find_target(DEFAULT)]))["results"][DEFAULT]["status"] == runner.REFUSED


def test_a_bug_of_ours_has_its_own_count_and_fails_the_run(monkeypatch):
    monkeypatch.setattr("jaxship.lower.lowerings.linalg.panels.eliminate", None)
    records = {"case": next(runner.run([corpus.CASES["solves"]], [find_target(DEFAULT)]))}
    result = records["case"]["results"][DEFAULT]
    assert result["status"] == runner.CRASHED and "lu.py" in result["detail"]
    assert report.violations(records, "jaxship") and f"| {DEFAULT} | 0 | 0 | 0 | 0 | 1 |" in report.table(records)
