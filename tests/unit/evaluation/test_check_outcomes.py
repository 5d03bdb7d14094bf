"""The outcome of the regression check, and the classes that it names."""

import numpy as np
import pytest
from check_support import MODEL, make_records, run_check


def check_class_drop(sample_count, regressed_count, group_size=1):
    """Check a class of which `regressed_count` samples regress, beside 2,000 unchanged samples."""
    labels = ["bus"] * sample_count + ["car"] * 2000
    indices = np.arange(len(labels))
    groups = np.where(indices < sample_count, indices // group_size, indices)
    return run_check(make_records(labels, indices >= 0, indices >= regressed_count, groups))


@pytest.mark.parametrize(
    ("sample_count", "regressed_count", "group_size", "status", "outcome"),
    [
        (5, 5, 1, "regressed", "regression"),  # p = 1/32
        (4, 4, 1, "inconclusive", "inconclusive"),  # p = 1/16
        (40, 40, 40, "inconclusive", "inconclusive"),  # one track
        (2, 2, 1, "suspect", "pass"),
        (30, 10, 10, "suspect", "pass"),  # one track of three
        (30, 10, 1, "regressed", "regression"),
        (200, 10, 1, "ok", "pass"),  # significant, but within the tolerance of five points
        (200, 11, 1, "regressed", "regression"),
    ],
)
def test_status_of_a_class(sample_count, regressed_count, group_size, status, outcome):
    result = check_class_drop(sample_count, regressed_count, group_size)
    (comparison,) = (item for item in result.comparisons if item.name == "bus")
    assert (comparison.status, result.outcome) == (status, outcome)
    assert comparison.accuracy_change == pytest.approx(-100 * regressed_count / sample_count)
    assert ("class 'bus'" in result.summary) == (status != "ok")
    assert result.regressed_classes == ["bus"] * (status == "regressed")


def test_two_swapped_classes_of_five_are_named_and_do_not_pass():
    labels = ["tram"] * 5 + ["van"] * 5 + ["car"] * 1560
    result = run_check(make_records(labels, [True] * 1570, np.arange(1570) >= 10))
    assert result.outcome == "inconclusive"
    assert "class 'tram' by 100.0 points (5 groups), class 'van' by 100.0" in result.summary


def test_overall_drop_in_few_groups_is_inconclusive():
    indices = np.arange(400)
    records = make_records(indices % 2, indices >= 0, indices >= 50, groups=indices // 50)
    assert run_check(records).outcome == "inconclusive"


def test_class_without_evaluation_samples_is_inconclusive_unless_it_was_removed():
    records = make_records(["car"] * 50, [True] * 50, [True] * 50)
    result = run_check(records, classes=["bus", "car"], previous_classes=["bus", "car"])
    assert (result.outcome, result.unchecked_classes) == ("inconclusive", ["bus"])
    assert "no evaluation samples of 'bus'" in result.summary
    result = run_check(records, previous_classes=["bus", "car"])
    assert (result.outcome, result.removed_classes) == ("pass", ["bus"])


def test_class_that_is_only_in_the_validation_set_is_never_trained_and_not_new():
    records = make_records(["car", "tram"] * 20, [True, False] * 20, [True, False] * 20)
    result = run_check(records, classes=["bus", "car"], previous_classes=["car"])
    assert (result.new_classes, result.untrained_classes) == (["bus"], ["tram"])
    assert result.passed and [item.name for item in result.comparisons] == ["all", "car"]


def test_gains_on_new_classes_do_not_offset_a_regression():
    was_correct = np.arange(100) < 30
    records = make_records(["car"] * 30 + ["bus"] * 70, was_correct, ~was_correct)
    assert run_check(records, previous_classes=["car"]).regressed_classes == ["car"]


def test_gains_on_a_new_increment_do_not_offset_a_regression():
    was_correct, set_names = np.arange(100) < 30, ["old"] * 30 + ["new"] * 70
    result = run_check(make_records([0] * 100, was_correct, ~was_correct, set_names=set_names))
    assert [failure.title for failure in result.failures] == ["set 'old'"]


def check_sets(*set_counts):
    """Check sets of (samples, groups, regressed, fixed). The last one is the newest increment's."""
    names = [*(f"set {number}" for number in range(1, len(set_counts))), MODEL.increment]
    rows = [
        (not regressed <= index < regressed + fixed, index >= regressed, name + str(index % groups))
        + (name,)
        for name, (samples, groups, regressed, fixed) in zip(names, set_counts, strict=True)
        for index in range(samples)
    ]
    result = run_check(make_records([0] * len(rows), *zip(*rows, strict=True)))
    return result.outcome, {item.title: item.status for item in result.comparisons}


def test_gain_on_the_newest_set_does_not_mask_drops_on_sets_with_few_groups():
    outcome, statuses = check_sets((66, 4, 12, 5), (70, 3, 13, 3), (6, 1, 1, 0), (101, 4, 4, 24))
    assert (outcome, statuses["all samples"]) == ("inconclusive", "ok")
    assert (statuses["all earlier sets"], statuses["set 'set 2'"]) == ("inconclusive", "suspect")
    assert check_sets((66, 4, 12, 5), (101, 4, 4, 24))[0] == "inconclusive"


def test_pooled_earlier_sets_can_fail_although_none_can_alone():
    outcome, statuses = check_sets(*[(100, 4, 4, 0)] * 3, (100, 4, 0, 12))
    assert (outcome, statuses["all earlier sets"]) == ("regression", "regressed")


@pytest.mark.parametrize(
    ("set_counts", "status", "outcome"),
    [((60, 3, 12, 0), "inconclusive", "inconclusive"), ((60, 1, 12, 0), "suspect", "pass")],
)
def test_drop_on_an_untestable_set_blocks_only_if_it_is_clear(set_counts, status, outcome):
    actual_outcome, statuses = check_sets(set_counts, (900, 900, 0, 0), (100, 100, 0, 0))
    assert (actual_outcome, statuses["set 'set 1'"]) == (outcome, status)
