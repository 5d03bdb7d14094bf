"""Aggregation of a run's scores into metrics.json, details.json and predictions.json."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lifelane.common.config import Params
from lifelane.common.errors import LifelaneError
from lifelane.evaluation.dataset import EvaluationSet
from lifelane.evaluation.metrics import (
    LabeledPredictions,
    SnapshotScores,
    collect_recalls,
    compute_accuracy_metrics,
    compute_backward_transfer,
    compute_forgetting,
    is_at_chance_level,
)
from lifelane.evaluation.records import PredictionRecord
from lifelane.models.ood import OOD_THRESHOLD
from lifelane.shards.format import METADATA_KEYS, format_id

MIN_CLASSES_FOR_TOP5 = 10
type Metrics = dict[str, Any]
type Breakdown = dict[str, dict[str, LabeledPredictions]]  # by condition, then by its value


def round_metrics(value: Any) -> Any:
    """Return `value` with floats rounded to two decimals and None entries removed, recursively."""
    if isinstance(value, dict):
        return {key: round_metrics(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [round_metrics(item) for item in value]
    return round(value, 2) if isinstance(value, float) else value


@dataclass
class RunSummary:
    """The scores of one run, convertible to the contents of its result files.

    Args:
        evaluation_set: The samples that were scored.
        experiences: The scores after each experience, by experience number.
        previous: For a continued run, the previous model's scores on all samples.
        run_metadata: The content of run.json.

    Raises:
        LifelaneError: If `experiences` is empty.
    """

    evaluation_set: EvaluationSet
    experiences: dict[int, SnapshotScores]
    previous: SnapshotScores | None
    run_metadata: Params

    def __post_init__(self) -> None:
        split = self.evaluation_set.split
        if not self.experiences:
            raise LifelaneError(
                f"{split.directory} has no samples of a trained class. Add some to the dataset's "
                f"{split.directory.name} split, or change evaluate.split."
            )
        self._history = [scores.predictions for scores in self.experiences.values()]
        self._final = list(self.experiences.values())[-1]
        self._group_labels = {
            str(number): self.evaluation_set.register_classes(names)
            for number, names in enumerate(split.class_groups, 1)
        }
        self._reports_top5 = len(self.evaluation_set.classes) >= MIN_CLASSES_FOR_TOP5

    def to_metrics(self) -> Metrics:
        """Return the content of metrics.json, which is small enough for `dvc metrics diff`."""
        return round_metrics(self.compute_metrics())

    def compute_metrics(self) -> Metrics:
        """Return the content of metrics.json without rounding."""
        split, final = self.evaluation_set.split, self._final
        precisions = final.predictions.per_class.precision.values()
        group_accuracies = list(map(self._compute_group_accuracies, self._history))
        metrics: Metrics = {
            "method": self.run_metadata["params"]["method"],
            "seed": self.run_metadata["params"]["seed"],
            "split": split.directory.name,
            "synthetic_data": split.synthetic,
            **compute_accuracy_metrics(self._history),
            "forgetting": self._compute_forgetting(),
            "backward_transfer": compute_backward_transfer(group_accuracies),
            "final_mean_class_precision": fmean(precisions) if precisions else None,
            "final_mean_class_f1": fmean(final.predictions.per_class.f1.values()),
            "calibration_error": final.predictions.calibration_error,
            "collapsed": self._has_collapsed(),
        }
        if self._is_retained_set_missing() and self._find_unscored_classes():
            del metrics["worst_class_recall"]  # the worst class may be an unscored one
        if self._reports_top5:
            top5_accuracies = [scores.top5_accuracy for scores in self.experiences.values()]
            metrics["average_top5_accuracy"] = fmean(top5_accuracies)
            metrics["final_top5_accuracy"] = final.top5_accuracy
        if final.ood_scores is not None:
            metrics["unfamiliar"] = 100 * float(np.mean(final.ood_scores > OOD_THRESHOLD))
        if self.previous:
            previous = self.previous.predictions.select_samples(final.indices)
            metrics["previous"] = _get_accuracies(previous)
        metrics["experiences"] = {
            str(number): _get_accuracies(scores.predictions)
            for number, scores in self.experiences.items()
        }
        metrics["rules"] = self.run_metadata["rules"]
        return {key: value for key, value in metrics.items() if value is not None}

    def to_details(self) -> Metrics:
        """Return the content of details.json: metrics per class, condition and experience."""
        histories: dict[str, dict[str, list[LabeledPredictions]]] = {}
        experiences = {}
        for number, scores in self.experiences.items():
            breakdown = self._split_by_condition(scores)
            for condition, subsets in breakdown.items():
                for value, subset in subsets.items():
                    histories.setdefault(condition, {}).setdefault(value, []).append(subset)
            experiences[str(number)] = self._summarize_experience(scores, breakdown)
        recalls = collect_recalls(self._history)
        average_recalls = {label: fmean(values) for label, values in recalls.items()}
        calibration_bins = self._final.predictions.compute_calibration_bins()
        details: Metrics = {
            "classes": self.evaluation_set.classes,
            "unscored": self._find_unscored_classes(),
            "left_out": dict(+self.evaluation_set.excluded_counts),  # unary plus drops zero counts
            "average_recall": self._index_by_class_name(average_recalls),
            "calibration": [calibration_bin._asdict() for calibration_bin in calibration_bins],
            "by": {
                key: {value: self._summarize_history(history) for value, history in values.items()}
                for key, values in histories.items()
            },
            "experiences": experiences,
        }
        if self.previous:
            details["previous"] = {
                "classes": self._get_class_names(self.previous.known_labels),
                "has_earlier_months": not self._is_retained_set_missing(),
            }
        # For the report: rounding 42.553 to two decimals and then to one would give 42.5.
        final_subsets = {
            key: {
                value: {"size": len(subset.labels), **_get_accuracies(subset)}
                for value, subset in subsets.items()
            }
            for key, subsets in self._split_by_condition(self._final).items()
        }
        unrounded = self.compute_metrics() | {"by": final_subsets}
        return round_metrics(details) | {"unrounded": unrounded}

    def to_records(self) -> list[PredictionRecord]:
        """Return the content of predictions.json: one record per sample of the final scores."""
        dataset, final = self.evaluation_set, self._final
        records = []
        for position, index in enumerate(final.indices.tolist()):
            metadata, sample = dataset.metadata[index], dataset.samples[index]
            attributes = {key: metadata[key] for key in metadata if key not in METADATA_KEYS}
            record: PredictionRecord = {
                "set": dataset.set_names[index],
                "sample": dataset.source_indices[index],
                "id": format_id(sample.id),
                "group": format_id(sample.group),
                "frame": metadata["frame"],
                "box": metadata["box"],
                "attributes": attributes,
                "label": dataset.classes[dataset.labels[index]],
                "prediction": dataset.classes[final.predictions.predicted[position]],
                "probability": round(float(final.predictions.confidence[position]), 4),
            }
            if final.ood_scores is not None:
                record["unfamiliarity"] = round(float(final.ood_scores[position]), 3)
            if self.previous:
                previous_label = self.previous.predictions.predicted[index]
                record["previous_prediction"] = dataset.classes[previous_label]
            records.append(record)
        return records

    def _has_collapsed(self) -> bool:
        """Return whether the final model is at chance level on the classes that it can predict."""
        known_labels = set(self._final.known_labels.tolist())
        all_recalls = self._final.predictions.per_class.recall
        recalls = [recall for label, recall in all_recalls.items() if label in known_labels]
        return bool(recalls) and is_at_chance_level(fmean(recalls) / 100, len(recalls))

    def _is_retained_set_missing(self) -> bool:
        """Return whether a continued run lacks the evaluation set of the previous increment.

        lifelane 0.2.0 named that set after the saved learner in `train.continue_from`.
        """
        set_name = Path(self.run_metadata["params"]["train"]["continue_from"]).stem
        return (
            bool(self.previous and set_name)
            and set_name not in self.evaluation_set.retained_set_names
        )

    def _compute_forgetting(self) -> float | None:
        """Return the forgetting. The previous model, if there is one, starts the history.

        A model counts only for the classes that it has, so a new class is no negative forgetting.
        """
        if self._is_retained_set_missing():
            return None
        history = []
        for scores in filter(None, (self.previous, *self.experiences.values())):
            is_counted = np.isin(scores.indices, self._final.indices)
            is_counted &= np.isin(scores.predictions.labels, scores.known_labels)
            if is_counted.any():
                history.append(scores.predictions.select_samples(is_counted))
        return compute_forgetting(history)

    def _find_unscored_classes(self) -> list[str]:
        """Return the final model's classes that have no evaluation samples."""
        labels = np.setdiff1d(self._final.known_labels, self.evaluation_set.labels)
        return self._get_class_names(labels)

    def _summarize_history(self, history: list[LabeledPredictions]) -> Metrics:
        """Return one condition's metrics. A continued run has forgetting for the whole set only."""
        forgetting = None if self.previous else compute_forgetting(history)
        return compute_accuracy_metrics(history) | {"forgetting": forgetting}

    def _summarize_experience(self, scores: SnapshotScores, breakdown: Breakdown) -> Metrics:
        predictions = scores.predictions
        return {
            **self._summarize_subset(predictions),
            "precision": self._index_by_class_name(predictions.per_class.precision),
            "f1": self._index_by_class_name(predictions.per_class.f1),
            "calibration_error": predictions.calibration_error,
            "top5_accuracy": scores.top5_accuracy if self._reports_top5 else None,
            **self._summarize_class_groups(predictions),
            "by": {
                key: {value: self._summarize_subset(subset) for value, subset in subsets.items()}
                for key, subsets in breakdown.items()
            },
            "confusion": predictions.count_confusions(),
        }

    def _summarize_subset(self, predictions: LabeledPredictions) -> Metrics:
        recall = self._index_by_class_name(predictions.per_class.recall)
        return {"size": len(predictions.labels), **_get_accuracies(predictions), "recall": recall}

    def _summarize_class_groups(self, predictions: LabeledPredictions) -> Metrics:
        """Return the accuracy on each class group, on the newest one, and on all older ones."""
        if not (masks := self._compute_group_masks(predictions)):
            return {}
        is_new = list(masks.values())[-1]
        old_accuracy = None if is_new.all() else predictions.select_samples(~is_new).accuracy
        return {
            "group_accuracy": self._compute_group_accuracies(predictions),
            "old_classes_accuracy": old_accuracy,
            "new_classes_accuracy": predictions.select_samples(is_new).accuracy,
        }

    def _compute_group_masks(self, predictions: LabeledPredictions) -> dict[str, np.ndarray]:
        """Return a sample mask for each class group that has samples in `predictions`."""
        groups = self._group_labels.items()
        masks = {group: np.isin(predictions.labels, labels) for group, labels in groups}
        return {group: mask for group, mask in masks.items() if mask.any()}

    def _compute_group_accuracies(self, predictions: LabeledPredictions) -> dict[str, float]:
        masks = self._compute_group_masks(predictions)
        return {group: predictions.select_samples(mask).accuracy for group, mask in masks.items()}

    def _split_by_condition(self, scores: SnapshotScores) -> Breakdown:
        breakdown = {}
        for condition, column in self.evaluation_set.conditions.items():
            values = column[scores.indices]
            breakdown[condition] = {
                str(value): scores.predictions.select_samples(values == value)
                for value in np.unique(values)
            }
        return breakdown

    def _get_class_names(self, labels: np.ndarray) -> list[str]:
        return [self.evaluation_set.classes[label] for label in labels]

    def _index_by_class_name(self, by_label: dict[int, float]) -> dict[str, float]:
        return {self.evaluation_set.classes[label]: value for label, value in by_label.items()}


def _get_accuracies(predictions: LabeledPredictions) -> dict[str, float]:
    return {
        "accuracy": predictions.accuracy,
        "mean_class_accuracy": predictions.mean_class_accuracy,
    }
