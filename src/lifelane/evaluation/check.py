"""The regression check: paired comparisons of the current model with released ones."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from lifelane.common.names import make_natural_sort_key
from lifelane.common.project import CURRENT_SET_NAME
from lifelane.evaluation.check_result import (
    CheckContext,
    CheckResult,
    Comparison,
    ModelReference,
    Scope,
    Status,
)
from lifelane.evaluation.params import CheckParams
from lifelane.evaluation.records import PredictionRecord, is_regressed
from lifelane.evaluation.significance import find_significant_drops, run_permutation_test

# These add up to 5%. Classes get most of it, because they have the fewest samples.
SIGNIFICANCE_LEVELS: dict[Scope, float] = {"overall": 0.005, "set": 0.01, "class": 0.035}
# Limits for drops that are not significant, in percentage points. See `_classify_drop`.
SUSPECT_DROP, INCONCLUSIVE_DROP, INCONCLUSIVE_AGGREGATE_DROP = 30, 50, 10
UNCORRECTED_SIGNIFICANCE_LEVEL = 0.05
MIN_LOST_SAMPLES = 3
MIN_TESTABLE_SET_GROUPS = 7  # n groups give a p-value of at least 2^-n, and a set needs 1%


@dataclass
class _PairedCounts:
    """The results of `reference` and the current model on one subset of the samples."""

    name: str
    reference: ModelReference
    candidate_count: int = 1
    is_aggregate: bool = False  # whether it has all samples, or all those of the earlier sets
    outcomes: Counter[tuple[bool, bool]] = field(default_factory=Counter)  # (reference, current)
    group_losses: Counter[str] = field(default_factory=Counter)

    def add_sample(self, record: PredictionRecord, reference_prediction: str) -> None:
        was_correct = reference_prediction == record["label"]
        is_correct = record["prediction"] == record["label"]
        self.outcomes[was_correct, is_correct] += 1
        self.group_losses[record["group"]] += was_correct - is_correct

    def list_trimmed_losses(self) -> np.ndarray:
        """Return 1 per regressed sample and -1 per fixed one, minus the largest group loss."""
        regressed_count = self.outcomes[True, False] - max(0, *self.group_losses.values())
        return np.repeat([1, -1], [regressed_count, self.outcomes[False, True]])


def check_regressions(
    records: list[PredictionRecord], details: dict[str, Any], params: CheckParams
) -> CheckResult:
    """Compare the current model with the baseline overall, per evaluation set and per class.

    Each set is also compared with its best release, and the sets before the newest one are pooled.
    Only the classes of the earlier model count, so that gains on new ones cannot offset a drop.

    Args:
        records: The content of predictions.json.
        details: The content of details.json.
        params: The tolerated accuracy drops.
    """
    context = TypeAdapter(CheckContext).validate_python(details["check"])
    classes, labels = set(context.classes), {record["label"] for record in records}
    if context.baseline is None:
        return CheckResult(context, [], [], [], [], untrained_classes=sorted(labels - classes))
    previous_classes = set(details["previous"]["classes"])
    records = [record for record in records if "previous_prediction" in record]
    counts_by_scope = _count_outcomes(records, context, previous_classes)
    comparisons = [
        comparison
        for scope, counts in counts_by_scope.items()
        for comparison in _compare_models(scope, counts, params)
    ]
    return CheckResult(
        context,
        comparisons,
        new_classes=sorted(classes - previous_classes),
        removed_classes=sorted(previous_classes - classes - labels),
        unchecked_classes=sorted(
            (previous_classes & classes) - {item["label"] for item in records}
        ),
        untrained_classes=sorted(labels - classes - previous_classes),
    )


def select_regressed_records(
    records: list[PredictionRecord], check_result: CheckResult
) -> list[PredictionRecord]:
    """Return the regressed records: those of flagged classes first, then by descending probability.

    In a set that failed against its best release, they include that release's correct ones.
    """
    flagged = check_result.select_comparisons("regressed", "inconclusive", "suspect")
    flagged_classes = {item.name for item in flagged if item.scope == "class"}
    drifted_sets = {
        item.name for item in flagged if item.reference != check_result.context.baseline
    }

    def has_regressed(record: PredictionRecord) -> bool:
        if "previous_prediction" in record and is_regressed(record):
            return True
        is_lost = record.get("best_prediction") == record["label"] != record["prediction"]
        return is_lost and record["set"] in drifted_sets

    return sorted(
        filter(has_regressed, records),
        key=lambda record: (record["label"] not in flagged_classes, -record["probability"]),
    )


def _count_outcomes(
    records: list[PredictionRecord], context: CheckContext, previous_classes: set[str]
) -> dict[Scope, list[_PairedCounts]]:
    assert context.baseline
    subsets: dict[Scope, dict[str, list[PredictionRecord]]] = {
        scope: defaultdict(list) for scope in SIGNIFICANCE_LEVELS
    }
    best_counts = {
        name: _PairedCounts(name, best.model, best.candidate_count)
        for name, best in context.best_releases.items()
    }
    earlier_sets = {item["set"] for item in records} - {context.model.increment, CURRENT_SET_NAME}
    for record in records:
        if record["label"] in previous_classes:
            subsets["overall"]["all"].append(record)
            if record["set"] in earlier_sets:
                subsets["overall"]["earlier"].append(record)
            subsets["set"][record["set"]].append(record)
            subsets["class"][record["label"]].append(record)
        if best_prediction := record.get("best_prediction"):
            best_counts[record["set"]].add_sample(record, best_prediction)
    if len({record["set"] for record in records}) == 1:
        subsets["set"].clear()  # it would repeat the overall comparison
    if len(earlier_sets) == 1 or earlier_sets >= subsets["set"].keys():
        subsets["overall"].pop("earlier", None)  # it would repeat that set, or all samples

    counts_by_scope: dict[Scope, list[_PairedCounts]] = {scope: [] for scope in subsets}
    for scope, subsets_by_name in subsets.items():
        for name, subset in subsets_by_name.items():
            is_aggregate = scope == "overall" or (scope == "set" and earlier_sets == {name})
            counts = _PairedCounts(name, context.baseline, is_aggregate=is_aggregate)
            counts_by_scope[scope].append(counts)
            for record in subset:
                counts.add_sample(record, record["previous_prediction"])
    counts_by_scope["set"] += best_counts.values()
    return counts_by_scope


def _compare_models(
    scope: Scope, subsets: list[_PairedCounts], params: CheckParams
) -> list[Comparison]:
    """Return the comparisons of one scope, which are corrected as one family of tests."""
    tolerance = params.class_tolerance if scope == "class" else params.tolerance
    tests = [
        run_permutation_test(
            np.fromiter(counts.group_losses.values(), int),
            tolerance * counts.outcomes.total() / 100,
        )
        for counts in subsets
    ]
    multiplicities = [counts.candidate_count for counts in subsets]
    significant_flags = find_significant_drops(tests, multiplicities, SIGNIFICANCE_LEVELS[scope])
    clear_flags = _find_clear_drops(subsets, tolerance) if scope == "set" else significant_flags
    comparisons = []
    for index, (counts, test) in enumerate(zip(subsets, tests, strict=True)):
        outcomes = counts.outcomes
        status: Status = "ok"
        if significant_flags[index]:
            status = "regressed"
        elif test.exceeds_tolerance:
            status = _classify_drop(scope, counts, test.p_value, clear_flags[index])
        regressed_count, fixed_count = outcomes[True, False], outcomes[False, True]
        comparison = Comparison(
            scope=scope,
            name=counts.name,
            reference=counts.reference,
            sample_count=outcomes.total(),
            group_count=len(counts.group_losses),
            previous_accuracy=100 * (outcomes[True, True] + regressed_count) / outcomes.total(),
            current_accuracy=100 * (outcomes[True, True] + fixed_count) / outcomes.total(),
            regressed_count=regressed_count,
            fixed_count=fixed_count,
            p_value=test.p_value,
            status=status,
        )
        comparisons.append(comparison)
    return sorted(comparisons, key=lambda comparison: make_natural_sort_key(comparison.name))


def _find_clear_drops(subsets: list[_PairedCounts], tolerance: float) -> list[bool]:
    """Return whether each drop would be significant if its samples were independent.

    The group with the largest loss is omitted, since equal models often differ on one whole track.
    """
    tests = [
        replace(
            run_permutation_test(
                counts.list_trimmed_losses(), tolerance * counts.outcomes.total() / 100
            ),
            group_count=1,  # equal weights
        )
        for counts in subsets
    ]
    multiplicities = [counts.candidate_count for counts in subsets]
    return find_significant_drops(tests, multiplicities, UNCORRECTED_SIGNIFICANCE_LEVEL)


def _classify_drop(scope: Scope, counts: _PairedCounts, p_value: float, is_clear: bool) -> Status:
    """Return the status of a drop that exceeds its tolerance, but is not significant.

    Among many small classes, some lose half of their few samples by chance. So a large drop blocks
    a release only if it is significant before the correction, or no sample is left correct.
    A set with too few groups can never fail, so its drop blocks a release if it `is_clear`.
    """
    outcomes = counts.outcomes
    loss = outcomes[True, False] - outcomes[False, True]
    drop = 100 * loss / outcomes.total()
    is_total_loss = loss >= MIN_LOST_SAMPLES and not outcomes[True, True] + outcomes[False, True]
    if drop >= INCONCLUSIVE_DROP and (is_total_loss or p_value <= UNCORRECTED_SIGNIFICANCE_LEVEL):
        return "inconclusive"
    is_untestable = scope == "set" and len(counts.group_losses) < MIN_TESTABLE_SET_GROUPS
    if drop >= INCONCLUSIVE_AGGREGATE_DROP and (counts.is_aggregate or is_untestable):
        return "inconclusive" if counts.is_aggregate or is_clear else "suspect"
    return "suspect" if drop >= SUSPECT_DROP else "ok"
