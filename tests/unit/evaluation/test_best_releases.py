"""Holding each evaluation set to the best model that was released on it."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from check_support import make_details, make_records, run_check

from lifelane import LifelaneError
from lifelane.common.project import RETAINED_SETS_DIRECTORY
from lifelane.evaluation.check import check_regressions, select_regressed_records
from lifelane.evaluation.params import CheckParams
from lifelane.evaluation.releases import (
    add_best_predictions,
    add_stored_predictions,
    compute_release_coverage,
    write_predictions,
)
from lifelane.history.manifest import History
from lifelane.workspace.release import add_release

SAMPLE_INDICES = np.arange(200)
EMPTY_HISTORY = History.model_construct(releases=[])


def make_january_records(previous_error_count, error_count):
    was_correct, is_correct = previous_error_count <= SAMPLE_INDICES, error_count <= SAMPLE_INDICES
    return make_records(["car"] * 200, was_correct, is_correct, set_names=["january"] * 200)


def release_records(history, records, is_forced=False, classes=("car", "other")):
    name = f"predictions-{len(history.releases):02d}"
    predictions = {record["id"]: record["prediction"] for record in records}
    write_predictions(RETAINED_SETS_DIRECTORY / name, list(classes), predictions)
    return add_release(history, name, "model-00", name, is_forced=is_forced)


def release_error_counts(*error_counts):
    history = EMPTY_HISTORY
    for error_count in error_counts:
        history = release_records(history, make_january_records(0, error_count))
    return history


def check_records(records, history, rename_classes=list):
    return run_check(records, best_releases=add_best_predictions(records, history, rename_classes))


def test_gradual_decline_fails_against_the_best_release():
    history = release_error_counts(10)
    for error_count in range(11, 34):  # each step is within the tolerance
        records = make_january_records(error_count - 1, error_count)
        if not (result := check_records(records, history)).passed:
            break
        history = release_records(history, records)
    (failure,) = result.failures
    # 9 other releases times p = 2^-10 is below the 1% for sets; 8 times 2^-9 is not.
    assert (failure.previous_accuracy, failure.current_accuracy) == (95, 90)
    assert "set 'january' by 5.0 points since release 1" in result.summary
    assert len(select_regressed_records(records, result)) == 10

    history = release_records(history, records, is_forced=True)
    history = release_records(history, make_january_records(20, 21))
    assert check_records(make_january_records(21, 22), history).passed


def test_best_release_is_selected_per_set_on_the_samples_that_it_predicted():
    def make_two_sets(previous_wrong, wrong, sample_count=40):
        indices = np.arange(sample_count)
        set_names = np.where(indices < 20, "january", "february").tolist()
        correct = [~np.isin(indices, previous_wrong), ~np.isin(indices, wrong)]
        return make_records(["car"] * sample_count, *correct, set_names=set_names)

    baseline_wrong = [0, 1, 2, 20, 21]
    history = release_records(EMPTY_HISTORY, make_two_sets([], [], sample_count=20))
    history = release_records(history, make_two_sets([], [0, 20], sample_count=30))
    history = release_records(history, make_two_sets([], baseline_wrong))
    records = make_two_sets(baseline_wrong, baseline_wrong)
    best = add_best_predictions(records, history, list)
    summary = {name: (item.model.release, item.candidate_count) for name, item in best.items()}
    assert summary == {"january": (1, 2), "february": (2, 1)}
    expected = ["car"] * 20 + ["other"] + ["car"] * 9 + [None] * 10
    assert [record["best_prediction"] for record in records] == expected


def test_corrections_and_renames_apply_to_stored_predictions():
    history, records = release_error_counts(0, 40), make_january_records(40, 40)
    assert check_records(records, history).outcome == "regression"
    for record in records[:40]:
        record["label"] = "other"
    assert add_best_predictions(records, history, list) == {}

    records = make_records(["auto"] * 200, *[SAMPLE_INDICES >= 40] * 2, set_names=["january"] * 200)
    assert check_records(records, history, lambda _: ["auto", "other"]).outcome == "regression"


def test_corrupt_predictions_are_reported():
    history = release_error_counts(0, 0)
    Path("data/kept/predictions-00/predictions.npy").write_text("corrupt")
    with pytest.raises(LifelaneError, match=r"predictions\.npy is missing or corrupt"):
        check_records(make_january_records(0, 0), history)


def test_erased_release_is_the_baseline_on_the_samples_that_it_predicted():
    (release,) = release_records(EMPTY_HISTORY, make_january_records(0, 0)[:100]).releases
    records = make_january_records(0, 20)
    for record in records:
        del record["previous_prediction"]
    baseline, classes = add_stored_predictions(records, release, list)
    details = make_details(records, previous_classes=classes)
    details["check"]["baseline"] = asdict(baseline)
    result = check_regressions(records, details, CheckParams())
    overall = result.comparisons[0]
    assert (overall.sample_count, overall.accuracy_change, overall.failed) == (100, -20, True)
    assert baseline.description == "the stored predictions of the erased release 1"
    assert "--released" not in result.next_step


def test_coverage_of_a_release_excludes_the_samples_that_were_replaced():
    history, records = release_error_counts(0, 0), make_january_records(0, 0)
    assert compute_release_coverage(records, history) == {}
    for index, record in enumerate(records[:50]):
        record["id"] = f"{1000 + index:016x}"
    coverage = compute_release_coverage(records, history)
    assert run_check(records, release_coverage=coverage).context.release_coverage == {1: 75}
