"""Ranking labels by their out-of-fold margin under a linear probe."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.common.grouping import rank_within_groups
from lifelane.common.tables import Row, format_csv
from lifelane.learn.groups import assign_folds, index_groups
from lifelane.learn.logistic import CHUNK_SIZE, FOLD_COUNT, LogisticHead
from lifelane.models.result_cache import NO_CACHE, ResultCache
from lifelane.shards.format import SampleReference, format_id

PROBE_C = 1.0  # a smoother probe than the model's head fits fewer of the wrong labels
MAX_PROBE_SAMPLES = 20_000  # that the probes are fitted to; all samples are scored
# The first eight columns are those of corrections.csv, so `label` is the suggested one.
AUDIT_HEADER = "id,frame,x,y,width,height,increment,label,current_label,margin"


class AuditedLabel(NamedTuple):
    """A sample's label, as judged by a probe that has not seen the sample's group.

    Attributes:
        sample: The sample, with its current label.
        suggested_label: The index of the most probable class.
        margin: (q - p) / (q + p), where p is the probability of the current label, and q the
            highest one of another class. Unlike q - p, it is high if only p is certain to be low.
    """

    sample: SampleReference
    suggested_label: int
    margin: float


def subsample_classes(labels: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` rows of the ascending `labels`, thinning the largest classes."""
    return np.sort(rank_within_groups(labels).argsort(kind="stable")[:max_count])


def audit_labels(
    samples: Sequence[SampleReference],
    features: Tensor,
    class_counts: np.ndarray,
    result_cache: ResultCache = NO_CACHE,
) -> list[AuditedLabel]:
    """Return `samples` by descending margin, without those whose class lies in a single fold.

    Args:
        samples: The labeled samples. Their order does not affect the result.
        features: Their features, of shape (N, width) and any float dtype.
        class_counts: The number of labels of each class in the dataset that `samples` are from.
        result_cache: Memoizes the probes.
    """
    keys = np.array([(item.group, item.id, item.label) for item in samples], np.int64)
    order = np.lexsort(keys.reshape(-1, 3).T[1:])
    if len(order) == 0 or keys[order[0], 2] == keys[order[-1], 2]:
        return []
    groups, _, labels = keys[order].T.copy()
    folds = assign_folds(labels, index_groups(groups), FOLD_COUNT)

    def score_labels() -> list[Tensor]:
        arrays = _score_out_of_fold(features, order, labels, folds, class_counts)
        return list(map(torch.from_numpy, arrays))

    scores = result_cache.memoize_result(score_labels, features, keys, class_counts)
    suggestions, margins = (tensor.cpu().numpy() for tensor in scores)
    return [
        AuditedLabel(samples[int(order[row])], int(suggestions[row]), float(margins[row]))
        for row in np.argsort(-margins, kind="stable")
        if folds[row] >= 0
    ]


def _score_out_of_fold(
    features: Tensor,
    order: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    class_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the suggested labels and margins of `features[order]`, whose `labels` ascend."""
    probe_rows, device = subsample_classes(labels, MAX_PROBE_SAMPLES), features.device

    def read_features(rows: np.ndarray) -> Tensor:
        return features[copy_to_device(order[rows], device)].float()

    probe_labels = copy_to_device(labels[probe_rows], device)
    head = LogisticHead(read_features(probe_rows), probe_labels, len(class_counts), PROBE_C)
    log_prior = torch.tensor(class_counts, dtype=torch.float32, device=device).log()
    margins, suggestions = np.zeros(len(labels)), labels.copy()
    for fold in np.unique(folds[folds >= 0]):
        weight, bias = head.fit_subset(copy_to_device(folds[probe_rows] != fold, device))
        held_out = np.flatnonzero(folds == fold)
        for rows in np.split(held_out, range(CHUNK_SIZE, len(held_out), CHUNK_SIZE)):
            logits = F.linear(read_features(rows), weight, bias + log_prior).cpu().numpy()
            suggestions[rows] = logits.argmax(1)
            margins[rows] = compute_margins(logits, labels[rows])
    return suggestions, margins


def compute_margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the `AuditedLabel.margin` of each row."""
    is_label = np.arange(logits.shape[1]) == labels[:, None]
    differences = np.where(is_label, -np.inf, logits).max(1) - logits[is_label]
    return np.asarray(np.tanh(differences.astype(float) / 2))


def format_audit_csv(results: Sequence[AuditedLabel], classes: Sequence[str]) -> str:
    """Return a table whose rows are valid in corrections.csv."""
    rows: list[Row] = [AUDIT_HEADER.split(",")]
    for sample, suggested_label, margin in results:
        metadata = sample.read_metadata()
        location = [metadata["frame"], *(metadata["box"] or [""] * 4), sample.increment]
        labels = [classes[suggested_label], classes[sample.label]]
        rows.append([format_id(sample.id), *location, *labels, round(margin, 6)])
    return format_csv(rows)
