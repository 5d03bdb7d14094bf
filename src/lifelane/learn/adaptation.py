"""Adaptation of a frozen backbone to the first experience: its samples, and whether it helps."""

import copy
import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.common.progress import ProgressCallback
from lifelane.learn.feature_method import MIN_CALIBRATION_COUNT
from lifelane.learn.logistic import LogisticHead, fit_logit_scale
from lifelane.learn.lora_training import LoraTrainer
from lifelane.models.checksums import hash_weights
from lifelane.models.deferred_backbone import DeferredBackbone, resolve_backbone
from lifelane.models.feature_cache import get_result_cache
from lifelane.models.features import FeatureExtractor, FeatureExtractorFactory
from lifelane.models.lora import merge_lora
from lifelane.models.network import Network
from lifelane.models.result_cache import ResultCache
from lifelane.models.snapshot import Snapshot
from lifelane.shards.format import derive_id
from lifelane.shards.samples import Samples

HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.2, 600
PROBE_SAMPLE_COUNT = 1000  # initialize the head, and train the linear probes of `auto`
PROBE_C = 10.0
# `auto` adapts if the experience has enough samples, and the frozen backbone makes enough errors.
# It keeps the result if the held-out Brier score improves.
AUTO_MIN_SAMPLES, AUTO_MAX_SAMPLES = 1000, 5000
AUTO_MIN_BRIER_SCORE = 0.05


class Adaptation(NamedTuple):
    """The result of LoRA training."""

    factors: Tensor  # packed
    groups: np.ndarray  # of the samples that they were trained on
    backbone: DeferredBackbone  # a copy with the factors merged into it


def split_samples(samples: Samples, max_count: int, seed: int) -> tuple[Samples, Samples]:
    """Return at most `max_count` shuffled samples to adapt on, and whole groups that are held out.

    Both depend only on ids and groups, so correcting another sample's label changes neither.
    """
    ranks, group_ranks = (
        np.array([derive_id(seed, value) for value in samples.keys[name].tolist()])
        for name in ("id", "group")
    )
    held_out_count = min(int(HELD_OUT_FRACTION * len(samples)), MAX_HELD_OUT_COUNT)
    is_held_out = _select_groups(group_ranks, held_out_count)
    order = ranks.argsort(kind="stable")
    return samples[order[~is_held_out[order]][:max_count]], samples[order[is_held_out[order]]]


def _select_groups(group_ranks: np.ndarray, target_count: int) -> np.ndarray:
    """Return a mask of the lowest ranks, with about `target_count` samples and never most."""
    ranks, sizes = np.unique(group_ranks, return_counts=True)
    selected_ranks, selected_count = [], 0
    for rank, size in zip(ranks.tolist(), sizes.tolist(), strict=True):
        if selected_count + size > target_count and 2 * selected_count >= target_count:
            break
        if 2 * (selected_count + size) <= len(group_ranks):
            selected_ranks.append(rank)
            selected_count += size
    return np.isin(group_ranks, selected_ranks)


def adapt_backbone(
    network: Network,
    snapshot: Snapshot,
    samples: Samples,
    create_extractor: FeatureExtractorFactory,
    on_progress: ProgressCallback,
) -> Adaptation | None:
    """Return the adaptation that `network.adapt_samples` requests, or None if `auto` declines.

    Args:
        network: Provides the backbone, which is not modified.
        snapshot: The snapshot of that backbone.
        samples: The first experience. Every sample must have an id and a group.
        create_extractor: If it returns a cached extractor, the factors are cached too.
        on_progress: Receives the completed fraction of the training steps.
    """
    is_auto = network.adapt_samples == "auto"
    if is_auto and len(samples) < AUTO_MIN_SAMPLES:
        return None
    max_count = AUTO_MAX_SAMPLES if network.adapt_samples == "auto" else network.adapt_samples
    uncounted_samples = samples.exclude_from_read_count()
    training, held_out = _relabel_samples(
        *split_samples(uncounted_samples, max_count, network.seed)
    )
    if not training.labels.any() or (is_auto and len(held_out) < MIN_CALIBRATION_COUNT):
        logging.getLogger("lifelane").warning(
            "Not adapting the backbone: the first experience has too few classes or groups."
        )
        return None
    _, first_rows = np.unique(training.labels, return_index=True)  # the head needs every class
    probe = training[np.union1d(first_rows, np.arange(min(len(training), PROBE_SAMPLE_COUNT)))]
    extractor = create_extractor(snapshot)
    frozen_score = _score_features(extractor, probe, held_out) if is_auto else 1
    if frozen_score < AUTO_MIN_BRIER_SCORE:
        return None

    def train_factors() -> list[Tensor]:
        logging.getLogger("lifelane").warning(
            "Adapting the backbone on %d samples. Its features are then computed anew.",
            len(training),
        )
        features, class_counts = _extract_features(extractor, probe), np.bincount(training.labels)
        trainer = LoraTrainer(network, features, probe.labels, class_counts)
        return [trainer.train_epoch(training, on_progress)]

    inputs = (network.seed, network.precision, training.labels, training.compute_content_hashes())
    result_cache = get_result_cache(extractor)
    (factors,) = result_cache.memoize_result(train_factors, *inputs)
    backbone = _defer_merged_backbone(network.backbone, factors, result_cache)
    samples.read_counter.record_reads(training.stream_indices)
    network.processed_image_count += len(training)
    if is_auto:
        adapted = replace(snapshot, backbone=backbone, frozen_sha256=backbone.sha256)
        adapted_score = _score_features(create_extractor(adapted), probe, held_out)
        logging.getLogger("lifelane").warning(
            "Held-out Brier score: %.3f frozen, %.3f adapted. The lower one is used.",
            frozen_score,
            adapted_score,
        )
        if adapted_score >= frozen_score:
            return None
    return Adaptation(factors.cpu(), np.unique(training.keys["group"]), backbone)


def _defer_merged_backbone(
    backbone: nn.Module, factors: Tensor, result_cache: ResultCache
) -> DeferredBackbone:
    """Return a copy of `backbone` with `factors`, which is not built if its checksum is cached."""

    def build_merged_backbone() -> nn.Module:
        module = copy.deepcopy(resolve_backbone(backbone))
        merge_lora(module, factors)
        if isinstance(backbone, DeferredBackbone):
            backbone.build_backbone.cache_clear()  # or this closure would keep it on the device
        return module

    merged_backbone = DeferredBackbone(build_merged_backbone)

    def hash_merged_backbone() -> list[Tensor]:
        return [torch.tensor(list(hash_weights(merged_backbone).encode()))]

    (checksum_bytes,) = result_cache.memoize_result(hash_merged_backbone, factors)
    merged_backbone.sha256 = bytes(checksum_bytes.tolist()).decode()
    return merged_backbone


def _relabel_samples(training: Samples, held_out: Samples) -> tuple[Samples, Samples]:
    """Number the classes in order of first occurrence, and drop held-out samples of others."""
    labels = {old: new for new, old in enumerate(dict.fromkeys(training.labels.tolist()))}
    held_out = held_out[np.flatnonzero(np.isin(held_out.labels, list(labels)))[:MAX_HELD_OUT_COUNT]]
    training, held_out = (
        samples.replace_labels(np.array([labels[label] for label in samples.labels], int))
        for samples in (training, held_out)
    )
    return training, held_out


def _extract_features(extractor: FeatureExtractor, samples: Samples) -> Tensor:
    batches = samples.iter_crops(extractor.preferred_batch_size)
    return torch.cat([extractor(crops) for crops in batches]).float()


def _score_features(extractor: FeatureExtractor, probe: Samples, held_out: Samples) -> float:
    """Return the Brier score on `held_out` of a linear probe, at its best logit scale."""
    class_counts = np.bincount(probe.labels, minlength=held_out.labels.max() + 1)
    labels, targets = (copy_to_device(item.labels, item.device) for item in (probe, held_out))
    head = LogisticHead(_extract_features(extractor, probe), labels, len(class_counts), PROBE_C)
    weight, bias = head.fit(calibrate=False)
    logits = F.linear(_extract_features(extractor, held_out), weight, bias)
    offsets = logits.new_tensor(class_counts).clamp(min=1).log()
    probabilities = (fit_logit_scale(logits, targets, offsets) * logits + offsets).softmax(1)
    return (probabilities - F.one_hot(targets, len(class_counts))).square().sum(1).mean().item()
