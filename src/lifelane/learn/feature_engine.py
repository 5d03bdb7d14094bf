"""The engine for methods that fit a head to the features of a frozen backbone."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.accel.precision import INT8_SUFFIX
from lifelane.common.config import Section
from lifelane.learn.adaptation import adapt_backbone
from lifelane.learn.engine import Engine
from lifelane.learn.feature_method import FeatureMethod, Head
from lifelane.learn.monitor import PrequentialResult, TrainingMonitor
from lifelane.models.checksums import hash_weights
from lifelane.models.classifier import Classifier
from lifelane.models.feature_cache import get_result_cache
from lifelane.models.features import (
    FeatureExtractor,
    FeatureExtractorFactory,
    LocalFeatureExtractor,
)
from lifelane.models.lora import merge_lora
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

ADAPTATION_PROGRESS_FRACTION = 0.7  # of the first experience


class FeatureEngine(Engine[FeatureMethod[Section]]):
    """Passes features to a `FeatureMethod`, and fits its head when a snapshot is requested."""

    has_expensive_fit = True  # a fit takes as long as extracting hundreds of features
    _extractor_factory: FeatureExtractorFactory | None = None
    _external_extractor: FeatureExtractor | None = None
    _cached_head: Head | None = None  # valid until the next batch or class
    _prequential_classifier: Classifier | None = None

    @cached_property
    def _backbone_snapshot(self) -> Snapshot:
        """A snapshot of the frozen backbone. Its head is a placeholder."""
        snapshot = Snapshot.from_network(self.network)
        snapshot = replace(snapshot, backbone_origin=self.network.backbone_origin)
        return replace(snapshot, frozen_sha256=hash_weights(self.network.backbone))

    @property
    def backbone_sha256(self) -> str:
        return self._backbone_snapshot.frozen_sha256

    @cached_property
    def _local_extractor(self) -> LocalFeatureExtractor:
        return LocalFeatureExtractor(self._backbone_snapshot)

    @property
    def _extractor(self) -> FeatureExtractor:
        return self._external_extractor or self._local_extractor

    def set_extractor_factory(self, factory: FeatureExtractorFactory) -> None:
        self._extractor_factory = factory
        precision = self._create_external_extractor(factory).environment["precision"]
        is_int8_planned = self.network.precision == "int8" and not self.rules.has_trained
        if is_int8_planned and not precision.endswith(INT8_SUFFIX):
            self.network.precision = "auto"  # remote GPUs compute the features
            self._reset_extractors()

    def _create_external_extractor(self, factory: FeatureExtractorFactory) -> FeatureExtractor:
        extractor = self._external_extractor = factory(self._backbone_snapshot)
        self.extractor_environment = extractor.environment
        self.method.result_cache = get_result_cache(extractor)
        return extractor

    @property
    def is_adaptation_pending(self) -> bool:
        network = self.network
        is_requested = network.adapt_samples != 0 and not self.rules.has_trained
        return is_requested and network.backbone_summary.has_lora_layers

    def adapt_backbone(self, samples: Samples, monitor: TrainingMonitor) -> None:
        network, factory = self.network, self._extractor_factory or LocalFeatureExtractor
        on_progress = monitor.reserve_progress(ADAPTATION_PROGRESS_FRACTION)
        adaptation = adapt_backbone(network, self._backbone_snapshot, samples, factory, on_progress)
        if adaptation is None:
            return
        if network.is_backbone_deferred:
            network.backbone = adaptation.backbone
        else:  # in place, because a custom method may hold a reference to the backbone
            merge_lora(network.backbone, adaptation.factors)
        network.backbone_origin = {**network.backbone_origin, "lora": adaptation.factors}
        self.method.adapted_groups = adaptation.groups
        self._reset_extractors()

    def _reset_extractors(self) -> None:
        """Discard everything that was derived from the backbone's weights or precision."""
        del self._backbone_snapshot
        vars(self).pop("_local_extractor", None)
        if self._extractor_factory:
            self._create_external_extractor(self._extractor_factory)

    def prepare_prequential_evaluation(self, create_snapshot: Callable[[], Snapshot]) -> None:
        if self.rules.has_trained:
            self._prequential_classifier = Classifier.from_head(create_snapshot())

    def handle_new_classes(self, names: list[str]) -> None:
        super().handle_new_classes(names)
        self.record_parameter_count()
        self._cached_head = None

    def end_experience(self) -> None:
        super().end_experience()
        self._cached_head = None
        self._prequential_classifier = None

    def select_samples(self, samples: Samples) -> np.ndarray:
        return self.method.select_samples(samples)

    def get_batch_size(self) -> int:
        return self._extractor.preferred_batch_size

    def train_batch(
        self, crops: Crops, labels: np.ndarray, keys: np.ndarray
    ) -> PrequentialResult | None:
        features = self._extractor(crops)
        self._cached_head = None
        self.network.processed_image_count += len(labels)
        self.method.batch_keys, self.method.batch_crops = keys, crops
        self.method.observe(features, labels)
        self.method.batch_keys = self.method.batch_crops = None
        stored_count = self.method.samples_held()
        # The head is fitted to all stored samples at once, so they count as one batch.
        self.rules.update_maxima(samples_held=stored_count, largest_batch=max(stored_count, 1))
        if self._prequential_classifier is None:
            return None
        return _evaluate_features(self._prequential_classifier, features, labels)

    def create_snapshot(self) -> Snapshot:
        if self._cached_head is None:
            self._cached_head = self.method.fit()
        head_fields = self._cached_head._asdict()
        return replace(self._backbone_snapshot, classes=self.network.classes, **head_fields)

    def create_classifier(self, snapshot: Snapshot) -> Classifier:
        return Classifier(snapshot, self._local_extractor.classifier.backbone)


def _evaluate_features(
    classifier: Classifier, features: Tensor, labels: np.ndarray
) -> PrequentialResult:
    """Return predictions and losses. The loss is NaN for a class that `classifier` lacks."""
    logits = classifier.compute_logits(features.float())
    targets = copy_to_device(labels, features.device)
    is_known_class = targets < len(classifier.classes)
    losses = F.cross_entropy(logits, targets.where(is_known_class, 0), reduction="none")
    return PrequentialResult(logits.argmax(1), losses.where(is_known_class, torch.nan))
