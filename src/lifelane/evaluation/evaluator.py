"""Scoring of a run's snapshots, shared by the evaluate stage and by sweep trials."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import translate_torch_errors
from lifelane.common.config import Params
from lifelane.common.progress import ProgressCallback, ignore_progress, iter_with_progress
from lifelane.evaluation.dataset import EvaluationSet
from lifelane.evaluation.metrics import LabeledPredictions, SnapshotScores
from lifelane.evaluation.summary import RunSummary
from lifelane.models.classifier import Classifier, ClassifierOutput, run_classifier
from lifelane.models.features import FeatureExtractorFactory, LocalFeatureExtractor
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

BATCHES_PER_CHUNK = 4
FEATURE_BATCH_SIZE = 256  # with 10,000 classes, 1,024 nearly doubles the peak memory


class Evaluator:
    """Scores snapshots on one evaluation set and collects the results of a run.

    Args:
        evaluation_set: The samples to score.
        device: The device of the snapshots.
        resident_mb: The size above which the samples are streamed from disk.
        extractor_factory: Creates the feature extractor for a snapshot with a frozen backbone.

    Attributes:
        on_progress: Receives the completed fraction of each pass of a backbone over the samples.
    """

    def __init__(
        self,
        evaluation_set: EvaluationSet,
        device: torch.device,
        resident_mb: int,
        extractor_factory: FeatureExtractorFactory = LocalFeatureExtractor,
    ) -> None:
        self._evaluation_set, self._extractor_factory = evaluation_set, extractor_factory
        crop_size = evaluation_set.split.crop_size
        samples = Samples.load(
            evaluation_set.samples, crop_size, device, resident_mb, evaluation_set.split.crop
        )
        self._samples = samples.replace_labels(evaluation_set.labels)
        self._feature_cache: dict[tuple[str, ...], Tensor] = {}  # for the latest backbone only
        self._experience_scores: dict[int, SnapshotScores] = {}
        self._previous_scores: SnapshotScores | None = None
        self.on_progress: ProgressCallback = ignore_progress

    def add_experience(self, number: int, snapshot: Snapshot) -> SnapshotScores | None:
        """Score the `snapshot` taken after experience `number`; record and return the scores."""
        if scores := self.score_snapshot(snapshot):
            self._experience_scores[number] = scores
        return scores

    def set_previous_model(self, snapshot: Snapshot, rename: Mapping[str, str]) -> None:
        """Score the `snapshot` that the run is compared with. `rename` is `data.rename`."""
        classes = self._evaluation_set.rename_earlier_classes(snapshot.classes, rename)
        snapshot = replace(snapshot, classes=classes)
        self._previous_scores = self.score_snapshot(snapshot, all_samples=True)

    def summarize_run(self, run_metadata: Params) -> RunSummary:
        """Return the summary of the recorded scores. `run_metadata` is the content of run.json."""
        return RunSummary(
            self._evaluation_set, self._experience_scores, self._previous_scores, run_metadata
        )

    @translate_torch_errors()
    def score_snapshot(
        self, snapshot: Snapshot, all_samples: bool = False
    ) -> SnapshotScores | None:
        """Return the scores of `snapshot`, or None if there is no sample to score.

        In a class-incremental scenario, only samples of the snapshot's classes are scored, unless
        `all_samples` is true.
        """
        known_labels = self._evaluation_set.register_classes(snapshot.classes)
        indices = np.arange(len(self._samples))
        if self._evaluation_set.split.class_groups and not all_samples:
            indices = indices[np.isin(self._evaluation_set.labels, known_labels)]
        if not len(indices):
            return None
        confidences, top5_indices, ood_scores = [], [], []
        for output in self._classify_samples(snapshot, indices):
            top5 = output.probabilities.topk(min(5, len(known_labels)))
            confidences.append(top5.values[:, 0])
            top5_indices.append(top5.indices)
            if output.ood_scores is not None:
                ood_scores.append(output.ood_scores)
        top5_labels = known_labels[torch.cat(top5_indices).cpu().numpy()]
        labels = self._evaluation_set.labels[indices]
        confidence = torch.cat(confidences).cpu().numpy()
        return SnapshotScores(
            indices=indices,
            predictions=LabeledPredictions(labels, top5_labels[:, 0], confidence),
            known_labels=known_labels,
            top5_accuracy=100 * float((top5_labels == labels[:, None]).any(1).mean()),
            ood_scores=torch.cat(ood_scores).cpu().numpy() if ood_scores else None,
        )

    def _classify_samples(
        self, snapshot: Snapshot, indices: np.ndarray
    ) -> Iterator[ClassifierOutput]:
        """Yield the outputs in chunks, since all samples' probabilities may not fit in memory."""
        batches: Iterator[Crops | Tensor]
        if snapshot.has_reusable_features:
            classifier = Classifier.from_head(snapshot)
            batches = iter(self._get_features(snapshot)[indices].split(FEATURE_BATCH_SIZE))
        else:
            classifier = Classifier(snapshot)
            samples = (
                self._samples if len(indices) == len(self._samples) else self._samples[indices]
            )
            batches = self._iter_crops(samples, classifier.batch_size)
        for chunk in batched(batches, BATCHES_PER_CHUNK, strict=False):
            yield run_classifier(classifier, chunk)

    def _get_features(self, snapshot: Snapshot) -> Tensor:
        """Return the features of all samples, extracting them if the frozen backbone changed."""
        key = (snapshot.frozen_sha256, snapshot.precision, repr(snapshot.architecture))
        if key not in self._feature_cache:
            extractor = self._extractor_factory(snapshot)
            batches = self._iter_crops(self._samples, extractor.preferred_batch_size)
            self._feature_cache = {key: torch.cat(list(map(extractor, batches)))}
        return self._feature_cache[key]

    def _iter_crops(self, samples: Samples, batch_size: int) -> Iterator[Crops]:
        batches = samples.iter_crops(batch_size)
        return iter_with_progress(batches, math.ceil(len(samples) / batch_size), self.on_progress)
