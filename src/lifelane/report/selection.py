"""Selection of the samples that the report shows, within limits that bound the page's size."""

from collections.abc import Iterable

import numpy as np

from lifelane.common.grouping import group_by_key
from lifelane.evaluation.records import PredictionRecord

MAX_LISTED_MISTAKES = 20_000
MAX_MISTAKE_CROPS = 2000
MAX_REGRESSED_SAMPLES = 200
MAX_CLASS_EXAMPLES = 200
MAX_EXAMPLES_PER_CLASS = 4


def subsample_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced `items` in input order, including the last."""
    if not items:
        return []
    indices = np.linspace(len(items) - 1, 0, max_count, dtype=int)
    return [items[index] for index in np.unique(indices)]


def _interleave_groups[Item](groups: Iterable[list[Item]]) -> list[Item]:
    """Return the first item of each group, then the second of each, and so on; large ones first."""
    ranked = [pair for group in sorted(groups, key=len, reverse=True) for pair in enumerate(group)]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]


def sort_round_robin(records: Iterable[PredictionRecord]) -> list[PredictionRecord]:
    """Return `records` so that any prefix covers as many labels, then predictions, as possible.

    Within one (label, prediction) pair, the highest probability comes first.
    """
    by_probability = sorted(records, key=lambda record: -record["probability"])
    return _interleave_groups(
        _interleave_groups(group_by_key(group, lambda record: record["prediction"]).values())
        for group in group_by_key(by_probability, lambda record: record["label"]).values()
    )


def select_mistakes(records: list[PredictionRecord]) -> list[PredictionRecord]:
    mistakes = (record for record in records if record["label"] != record["prediction"])
    return sort_round_robin(mistakes)[:MAX_LISTED_MISTAKES]


def select_regressed_samples(
    regressed: list[PredictionRecord], flagged_classes: set[str]
) -> list[PredictionRecord]:
    """Return the first of the `regressed` records, alternating among `flagged_classes` first."""
    records = sort_round_robin(regressed)
    records.sort(key=lambda record: record["label"] not in flagged_classes)
    return records[:MAX_REGRESSED_SAMPLES]


def select_class_examples(records: list[PredictionRecord]) -> list[PredictionRecord]:
    """Return evenly spaced samples of each class, or of evenly spaced classes, sorted by label."""
    groups_by_label = group_by_key(records, lambda record: record["label"])
    groups = [groups_by_label[label] for label in sorted(groups_by_label)]
    count_per_class = min(MAX_EXAMPLES_PER_CLASS, max(1, MAX_CLASS_EXAMPLES // len(groups)))
    return [
        record
        for group in subsample_evenly(groups, MAX_CLASS_EXAMPLES)
        for record in subsample_evenly(group, count_per_class)
    ]
