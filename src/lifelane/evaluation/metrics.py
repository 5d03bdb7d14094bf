"""Classification and continual learning metrics, in percent. Undefined ones are omitted or None."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

CALIBRATION_BIN_COUNT = 15
COLLAPSE_MARGIN = 1.1


class ClassMetrics(NamedTuple):
    """Metrics by label, for classes with samples. A class never predicted has no precision."""

    precision: dict[int, float]
    recall: dict[int, float]
    f1: dict[int, float]


class CalibrationBin(NamedTuple):
    """The mean confidence, accuracy and sample count of one bin of a reliability diagram."""

    confidence: float
    accuracy: float
    size: int


@dataclass(frozen=True)
class LabeledPredictions:
    """The true labels of some samples, and one snapshot's predictions for them."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray  # probability of the predicted class

    def select_samples(self, index: np.ndarray) -> LabeledPredictions:
        """Return the subset at `index`, a boolean mask or an array of indices."""
        return LabeledPredictions(self.labels[index], self.predicted[index], self.confidence[index])

    @cached_property
    def accuracy(self) -> float:
        return 100 * float(accuracy_score(self.labels, self.predicted))

    @cached_property
    def per_class(self) -> ClassMetrics:
        present_labels = np.unique(self.labels)
        precision, recall, f1, _ = precision_recall_fscore_support(
            self.labels, self.predicted, labels=present_labels, average=None, zero_division=np.nan
        )

        def to_percentages(fractions: np.ndarray) -> dict[int, float]:
            pairs = zip(present_labels.tolist(), fractions.tolist(), strict=True)
            return {label: 100 * fraction for label, fraction in pairs if not np.isnan(fraction)}

        return ClassMetrics(to_percentages(precision), to_percentages(recall), to_percentages(f1))

    @property
    def mean_class_accuracy(self) -> float:
        """The balanced accuracy: the mean recall of the classes that have samples."""
        return fmean(self.per_class.recall.values())

    def count_confusions(self) -> list[list[int]]:
        """Return the nonzero entries of the confusion matrix as `[actual, predicted, count]`.

        A dense matrix would grow with the square of the class count.
        """
        pairs, counts = np.unique(np.c_[self.labels, self.predicted], axis=0, return_counts=True)
        return np.c_[pairs, counts].tolist()

    def compute_calibration_bins(self) -> list[CalibrationBin]:
        """Return the non-empty ones of `CALIBRATION_BIN_COUNT` equal-width confidence bins."""
        bins = np.ceil(self.confidence * CALIBRATION_BIN_COUNT).clip(1, CALIBRATION_BIN_COUNT)
        is_correct = self.labels == self.predicted
        return [
            CalibrationBin(
                confidence=100 * float(self.confidence[bins == number].mean()),
                accuracy=100 * float(is_correct[bins == number].mean()),
                size=int((bins == number).sum()),
            )
            for number in np.unique(bins)
        ]

    @property
    def calibration_error(self) -> float:
        """The expected calibration error (ECE), in percentage points."""
        bins = self.compute_calibration_bins()
        weighted_gaps = (size * abs(accuracy - confidence) for confidence, accuracy, size in bins)
        return sum(weighted_gaps) / len(self.labels)


@dataclass(frozen=True)
class SnapshotScores:
    """One snapshot's results on an evaluation set."""

    indices: np.ndarray  # of the scored samples: all, or those of the class groups trained so far
    predictions: LabeledPredictions
    known_labels: np.ndarray  # labels that the snapshot can predict
    top5_accuracy: float
    ood_scores: np.ndarray | None


class AnytimeAccuracy:
    """Tracks the accuracy within experiences, and its largest drop after an experience boundary."""

    def __init__(self) -> None:
        self.curve: list[tuple[int, float]] = []  # (training sample count, accuracy)
        self.boundary_scores: SnapshotScores | None = None  # at the end of the latest experience
        self._drops: list[float] = []

    def add_point(self, sample_count: int, scores: SnapshotScores) -> None:
        """Record the `scores` of a snapshot taken after `sample_count` training samples."""
        self.curve.append((sample_count, scores.predictions.accuracy))
        if boundary := self.boundary_scores:
            # Compare on the same samples. Otherwise new classes alone would cause a drop.
            current = scores.predictions.select_samples(np.isin(scores.indices, boundary.indices))
            self._drops.append(max(0.0, boundary.predictions.accuracy - current.accuracy))

    def compute_metrics(self) -> dict[str, float | None]:
        """Return the mean accuracy over all points, and the largest drop."""
        accuracies = [accuracy for _, accuracy in self.curve]
        return {
            "anytime_accuracy": fmean(accuracies) if accuracies else None,
            "worst_dip": max(self._drops, default=None),
        }


def is_at_chance_level(mean_recall: float, class_count: int) -> bool:
    """Return whether `mean_recall`, a fraction, is below `COLLAPSE_MARGIN / class_count`.

    A random or constant classifier has a mean recall of `1 / class_count`.
    """
    return class_count > 1 and mean_recall < COLLAPSE_MARGIN / class_count


def collect_recalls(history: list[LabeledPredictions]) -> dict[int, list[float]]:
    """Return, by label, the recall after every experience in which the class was evaluated."""
    recalls: dict[int, list[float]] = {}
    for predictions in history:
        for label, recall in predictions.per_class.recall.items():
            recalls.setdefault(label, []).append(recall)
    return dict(sorted(recalls.items()))


def compute_forgetting(history: list[LabeledPredictions]) -> float | None:
    """Return the mean over classes of the best earlier recall minus the final recall."""
    drops = [max(earlier) - last for *earlier, last in collect_recalls(history).values() if earlier]
    return fmean(drops) if drops else None


def compute_backward_transfer(group_accuracies: list[dict[str, float]]) -> float | None:
    """Return the mean over earlier class groups of the final accuracy minus the first accuracy.

    Args:
        group_accuracies: For each experience, the accuracy by class group.
    """
    *earlier, final = group_accuracies
    first_accuracies: dict[str, float] = {}
    for accuracies in earlier:
        first_accuracies = accuracies | first_accuracies
    changes = [final[group] - accuracy for group, accuracy in first_accuracies.items()]
    return fmean(changes) if changes else None


def compute_accuracy_metrics(history: list[LabeledPredictions]) -> dict[str, float]:
    """Return the average and final accuracies of `history`, which has one entry per experience."""
    return {
        "amca": fmean(predictions.mean_class_accuracy for predictions in history),
        "average_accuracy": fmean(predictions.accuracy for predictions in history),
        "final_accuracy": history[-1].accuracy,
        "final_mean_class_accuracy": history[-1].mean_class_accuracy,
        "worst_class_recall": min(map(fmean, collect_recalls(history).values())),
    }
