"""The output and the exit code of `lifelane check`, on given predictions."""

import hashlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from check_support import BASELINE, make_details, make_records, run_check
from typer.testing import CliRunner

from lifelane import LifelaneError
from lifelane.cli import app
from lifelane.common.files import write_file, write_json
from lifelane.history.manifest import History
from lifelane.workspace import check, model_selection
from lifelane.workspace.evaluation_results import EvaluationResults, load_evaluation_results
from lifelane.workspace.release import add_release


@pytest.fixture
def set_regressed_count(monkeypatch, tmp_path):
    """Return a function that makes the command see that many regressed samples of 4 or more."""

    def set_count(count):
        labels = ["bus"] * max(4, count) + ["car"] * 1000
        records = make_records(labels, [True] * len(labels), np.arange(len(labels)) >= count)
        results = EvaluationResults(tmp_path, records, run_check(records))
        monkeypatch.setattr(check, "load_evaluation_results", lambda _: results)

    (tmp_path / "params.yaml").write_text("seed: 0")
    monkeypatch.setattr(check, "validate_results_are_current", lambda: None)
    return set_count


@pytest.mark.parametrize(
    ("regressed_count", "outcome", "exit_code"),
    [(0, "pass", 0), (8, "regression", 1), (4, "inconclusive", 3)],
)
def test_outcome_determines_json_and_exit_code(
    set_regressed_count, regressed_count, outcome, exit_code
):
    set_regressed_count(regressed_count)
    result = CliRunner().invoke(app, ["check", "--json"])
    document = json.loads(result.stdout)
    assert (document["outcome"], result.exit_code) == (outcome, exit_code)
    assert document["regressed_classes"] == ["bus"] * (outcome == "regression")
    assert document["baseline"]["sha256"] == BASELINE.sha256

    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == exit_code and document["summary"] in result.stdout
    assert "against release 1 of increment 1 (january)" in result.stdout


def test_error_is_not_reported_as_a_regression():
    result = CliRunner().invoke(app, ["check", "--json"])
    assert (json.loads(result.stdout)["outcome"], result.exit_code) == ("inconclusive", 3)
    assert result.stderr.startswith("error: there is no params.yaml")


@pytest.mark.parametrize(("regressed_count", "exit_code"), [(0, 0), (4, 3)])
def test_closed_pipe_keeps_the_exit_code(
    set_regressed_count, regressed_count, exit_code, monkeypatch
):
    set_regressed_count(regressed_count)
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert check.run_regression_check() == exit_code


def test_result_of_another_model_or_baseline_is_rejected():
    records = make_records(["car"], [True], [True])
    details, snapshot_path = (
        make_details(records),
        Path("results/snapshots/experience_1.safetensors"),
    )
    write_file(snapshot_path, "weights")
    write_json(Path("results/details/predictions.json"), records)
    write_json(Path("results/details/details.json"), details)
    with pytest.raises(LifelaneError, match="is not the evaluated model"):
        load_evaluation_results({})

    details["check"]["model"]["sha256"] = hashlib.sha256(b"weights").hexdigest()
    write_json(Path("results/details/details.json"), details)
    params = {"data": {"source": "history", "root": "history"}}
    history = add_release(History(directory="history", crop_size=8), BASELINE.sha256, "model-0")
    history.save()
    assert load_evaluation_results(params).check.passed
    add_release(history, "another hash", "model-1").save()
    with pytest.raises(LifelaneError, match="no comparison with the released model"):
        load_evaluation_results(params)


def test_forced_export_prints_the_reason_that_it_overrides(monkeypatch, capsys):
    monkeypatch.setattr(model_selection, "_find_rejection_reason", lambda *_: "The check failed.")
    path = Path("results/snapshots")
    assert model_selection.select_export_model(path, use_released=False, force=True) == path
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: --force") and line.endswith("The check failed.")
