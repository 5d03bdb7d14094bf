"""Statistics of the final model, computed from exact counts so that they are rounded only once."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from lifelane.evaluation.records import PredictionRecord

MAX_MATRIX_CLASSES = 12
MAX_CONFUSION_PAIRS = 50_000  # shared equally among the classes
THRESHOLD_STEPS = 100
type PairCounts = Counter[tuple[str, str]]  # by (label, prediction)


@dataclass(frozen=True)
class MajorityBaseline:
    """The scores, in percent, of always predicting the evaluation set's most frequent class."""

    class_name: str
    accuracy: float
    mean_class_accuracy: float
    outperforms_model: bool  # also in a tie, unless the model makes no mistake


@dataclass(frozen=True)
class ClassStatistics:
    """The counts of one class. A percentage without a denominator is None."""

    name: str
    is_trained: bool
    labeled_count: int
    predicted_count: int
    correct_count: int
    confusions: list[tuple[str, int]]  # (prediction, count), most frequent first

    @property
    def mistake_count(self) -> int:
        return self.labeled_count - self.correct_count

    @property
    def recall(self) -> float | None:
        return compute_percentage(self.correct_count, self.labeled_count)

    @property
    def precision(self) -> float | None:
        return compute_percentage(self.correct_count, self.predicted_count)

    @property
    def f1(self) -> float | None:
        if not self.labeled_count:
            return None
        return compute_percentage(2 * self.correct_count, self.labeled_count + self.predicted_count)


@dataclass(frozen=True)
class ConfusionMatrix:
    """Counts by label (row) and prediction (column).

    If `is_partial`, a last column counts the predictions of all classes outside `classes`.
    """

    classes: list[str]
    class_indices: list[int]  # into the statistics of all classes
    rows: list[list[int]]
    is_partial: bool


@dataclass(frozen=True)
class ThresholdStatistics:
    """The result of accepting only the predictions with a probability of at least `threshold`."""

    threshold: float
    accepted_count: int
    mistake_count: int
    coverage: float

    @property
    def accuracy(self) -> float | None:
        return compute_percentage(self.accepted_count - self.mistake_count, self.accepted_count)


def compute_percentage(count: int, total_count: int) -> float | None:
    return 100 * count / total_count if total_count else None


def count_pairs(records: list[PredictionRecord]) -> PairCounts:
    return Counter((record["label"], record["prediction"]) for record in records)


def compute_class_statistics(
    pair_counts: PairCounts, untrained_classes: set[str]
) -> list[ClassStatistics]:
    """Return every labeled or predicted class by ascending recall, and then by descending size.

    Classes without a recall come last, as do `untrained_classes`, whose recall of 0 is no weakness.
    """
    labeled_counts: Counter[str] = Counter()
    predicted_counts: Counter[str] = Counter()
    confusions = defaultdict(list)
    for (label, prediction), count in pair_counts.most_common():
        labeled_counts[label] += count
        predicted_counts[prediction] += count
        if label != prediction:
            confusions[label].append((prediction, count))
    classes = [
        ClassStatistics(
            name=name,
            is_trained=name not in untrained_classes,
            labeled_count=labeled_counts[name],
            predicted_count=predicted_counts[name],
            correct_count=pair_counts[name, name],
            confusions=confusions[name],
        )
        for name in sorted(labeled_counts | predicted_counts)
    ]
    classes.sort(key=lambda item: (item.recall or 0, -item.labeled_count))
    return sorted(classes, key=lambda item: item.recall is None or not item.is_trained)


def compute_majority_baseline(classes: list[ClassStatistics]) -> MajorityBaseline:
    majority = max(classes, key=lambda item: item.labeled_count)
    sample_count = sum(item.labeled_count for item in classes)
    correct_count = sum(item.correct_count for item in classes)
    return MajorityBaseline(
        class_name=majority.name,
        accuracy=100 * majority.labeled_count / sample_count,
        mean_class_accuracy=100 / sum(item.labeled_count > 0 for item in classes),
        outperforms_model=correct_count <= majority.labeled_count and correct_count < sample_count,
    )


def list_confusion_pairs(classes: list[ClassStatistics]) -> list[tuple[str, str, int]]:
    """Return each class's most frequent (label, prediction, count), by descending count."""
    max_per_class = max(1, MAX_CONFUSION_PAIRS // len(classes))
    pairs = [
        (item.name, prediction, count)
        for item in classes
        for prediction, count in item.confusions[:max_per_class]
    ]
    return sorted(pairs, key=lambda pair: -pair[2])


def compute_confusion_matrix(
    pair_counts: PairCounts, classes: list[ClassStatistics]
) -> ConfusionMatrix:
    """Return the matrix of all classes or, if they are too many, of the most confused ones."""
    labeled_counts = {item.name: item.labeled_count for item in classes}
    candidates = [name for *pair, _ in list_confusion_pairs(classes) for name in pair]
    names = sorted(list(dict.fromkeys([*candidates, *labeled_counts]))[:MAX_MATRIX_CLASSES])
    rows = [[pair_counts[label, prediction] for prediction in names] for label in names]
    is_partial = len(names) < len(classes)
    if is_partial:
        for label, row in zip(names, rows, strict=True):
            row.append(labeled_counts[label] - sum(row))
    class_indices = list(map(list(labeled_counts).index, names))
    return ConfusionMatrix(names, class_indices, rows, is_partial)


def compute_thresholds(records: list[PredictionRecord]) -> list[ThresholdStatistics]:
    """Return the statistics of the thresholds 0, 0.01, ..., 0.99."""
    probabilities = np.array([record["probability"] for record in records])
    is_mistake = np.array([record["label"] != record["prediction"] for record in records])
    rows = []
    for threshold in (step / THRESHOLD_STEPS for step in range(THRESHOLD_STEPS)):
        is_accepted = probabilities >= threshold
        accepted_count, mistake_count = int(is_accepted.sum()), int(is_mistake[is_accepted].sum())
        coverage = 100 * accepted_count / len(records)
        rows.append(ThresholdStatistics(threshold, accepted_count, mistake_count, coverage))
    return rows
