"""Benchmarks of `audit` and `select`: their quality on road-frames, and their cost at scale."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from harness import (
    LIFELANE_ARGUMENTS,
    BenchmarkConfig,
    Measurement,
    make_experience,
    measure_python,
    read_child_cpu_seconds,
    run_python,
    update_params,
    write_coco,
)
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor

from lifelane import Learner
from lifelane.accel.device import describe_environment
from lifelane.common.config import read_params
from lifelane.common.project import PARAMS_FILE, SHARDS, get_feature_cache_directory
from lifelane.curation.audit import audit_labels
from lifelane.curation.features import (
    create_untrained_snapshot,
    extract_sample_features,
    open_extractor,
)
from lifelane.curation.selection import compute_uncertainty, select_samples
from lifelane.export.inputs import iter_crop_batches, read_inputs
from lifelane.learn.groups import index_groups
from lifelane.learn.logistic import LogisticHead
from lifelane.methods.params import FeatureReplayParams
from lifelane.models.feature_cache import CachedFeatureExtractor
from lifelane.models.params import ModelParams
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.format import SampleReference, Split
from lifelane.workspace.init import create_project
from lifelane.workspace.use import apply_presets

AUDIT_SEEDS, SELECTION_SEEDS = range(3), range(10)  # 400 random labels vary by several points
NOISE_FRACTION, REVIEWED_COUNT = 0.05, 100
INITIAL_COUNT, LABEL_COUNT = 100, 400
PRIOR = 0.5  # `train.prior` of the own-data presets
OBJECT_COUNT, BOXES_PER_FRAME, FRAME_SIZE, CLASS_COUNT = 200_000, 10, (640, 480), 10
CROP_SIZE = 112


def _count_detected_changes(samples: list[SampleReference], features: Tensor, seed: int) -> int:
    """Change labels to random other classes, and count those among the audit's first rows."""
    rng, labels = np.random.default_rng(seed), np.array([sample.label for sample in samples])
    rows = rng.choice(len(labels), round(NOISE_FRACTION * len(labels)), replace=False)
    class_count = labels.max() + 1
    labels[rows] = (labels[rows] + rng.integers(1, class_count, len(rows))) % class_count
    noisy = [replace(item, label=int(label)) for item, label in zip(samples, labels, strict=True)]
    results = audit_labels(noisy, features, np.bincount(labels))
    changed_ids = {samples[row].id for row in rows}
    return sum(result.sample.id in changed_ids for result in results[:REVIEWED_COUNT])


def _fit_head(samples: list[SampleReference], features: Tensor, rows: list[int]) -> Tensor:
    """Return `feature_replay`'s head for `rows`, as a (width + 1, classes) matrix."""
    rows = sorted(rows, key=lambda row: samples[row].label)
    labels = torch.tensor([samples[row].label for row in rows])
    groups = index_groups(np.array([samples[row].group for row in rows]))
    class_count = max(sample.label for sample in samples) + 1
    basis = torch.linalg.qr(features[rows].T).Q  # the solution lies in this span, so it is faster
    head = LogisticHead(features[rows] @ basis, labels, class_count, FeatureReplayParams().c)
    weight, bias = head.fit(groups=groups)
    counts = labels.bincount(minlength=class_count)
    return torch.vstack([basis @ weight.T, bias + PRIOR * counts.log()])


def _select_rounds(
    samples: list[SampleReference], features: Tensor, rows: list[int], counts: list[int]
) -> list[int]:
    """Return `rows` and `counts` more, with the head refitted before each round."""
    for count in counts:
        uncertainty = torch.ones(len(samples))
        if rows:
            head = _fit_head(samples, features, rows)
            uncertainty = compute_uncertainty((features @ head[:-1] + head[-1]).softmax(1))
        uncertainty[rows] = -1
        rows = rows + select_samples(features, uncertainty, features[rows], count, seed=0)
    return rows


def benchmark_quality(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Measure both on the frozen default backbone's features."""
    if not config.data_directory:
        return
    create_project(Path())
    apply_presets(["coco"], config.data_directory / "road-frames")
    run_python("stages/crop.py")
    params, split = read_params(PARAMS_FILE), Split(SHARDS / "train")
    snapshot = create_untrained_snapshot(ModelParams(), split.crop, split.crop_size, "auto")
    samples, val_samples = split.list_all_samples(), Split(SHARDS / "val").list_all_samples()
    with open_extractor(params, snapshot, "auto") as extractor:
        features, val_features = (
            extract_sample_features(extractor, items, split).float()
            for items in (samples, val_samples)
        )
    counts = [_count_detected_changes(samples, features, seed) for seed in AUDIT_SEEDS]
    yield Measurement(f"audit: changed labels in the first 100, {counts}", "labels", fmean(counts))

    def measure_accuracy(name: str, selections: list[list[int]]) -> Measurement:
        labels, scores = [sample.label for sample in val_samples], []
        for head in (_fit_head(samples, features, rows) for rows in selections):
            predictions = (val_features @ head[:-1] + head[-1]).argmax(1)
            scores.append(round(100 * balanced_accuracy_score(labels, predictions), 1))
        return Measurement(f"mean class accuracy, {name}, {scores}", "%", fmean(scores))

    generators = map(np.random.default_rng, SELECTION_SEEDS)
    orders = [rng.permutation(len(samples)).tolist() for rng in generators]
    yield measure_accuracy("400 random labels", [order[:LABEL_COUNT] for order in orders])
    for rounds in ([100, 200], [300]):
        selections = [
            _select_rounds(samples, features, order[:INITIAL_COUNT], rounds) for order in orders
        ]
        yield measure_accuracy(f"100 random, then {rounds} selected", selections)
    for rounds in ([LABEL_COUNT], [100, 300]):
        selection = _select_rounds(samples, features, [], rounds)
        yield measure_accuracy(f"no labels, then {rounds} selected", [selection])


def _classify_aspects(log_aspects: np.ndarray) -> np.ndarray:
    return np.floor(4 * log_aspects).astype(int) % CLASS_COUNT


class _SyntheticExtractor:
    """Fills the cache in place of the backbone, with noisy features of a box's aspect ratio."""

    preferred_batch_size = 1024

    def __init__(self, snapshot: Snapshot) -> None:
        self.environment = describe_environment(snapshot.weight.device, snapshot.precision)
        self._centers = torch.randn(CLASS_COUNT, snapshot.weight.shape[1]) / 10

    def __call__(self, crops: Crops) -> Tensor:
        centers = self._centers[_classify_aspects(crops.geometry[:, 2])]
        return (centers + torch.randn_like(centers) / 2).half()


def _write_frames(root: Path, seed: int) -> None:
    """Write a COCO dataset of random boxes, whose frames are links to one smooth image."""
    rng, image_path = np.random.default_rng(seed), Path(f"{root}.jpg")
    (root / "train").mkdir(parents=True)
    noise = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
    noise.resize(FRAME_SIZE).save(image_path, quality=90)
    sides = rng.integers(20, 100, (OBJECT_COUNT, 2))
    boxes = np.c_[rng.integers(np.array(FRAME_SIZE) - sides), sides].tolist()
    labels = _classify_aspects(np.log(sides[:, 0] / sides[:, 1])).tolist()
    pairs, frames = list(zip(labels, boxes, strict=True)), {}
    for start in range(0, OBJECT_COUNT, BOXES_PER_FRAME):
        os.link(image_path, root / f"train/{start}.jpg")
        frames[f"{start}.jpg"] = pairs[start : start + BOXES_PER_FRAME]
    write_coco(root, frames, FRAME_SIZE)


def _measure_command(*arguments: object) -> Iterator[Measurement]:
    start_cpu_seconds = read_child_cpu_seconds()
    seconds, peak_mb = measure_python(*LIFELANE_ARGUMENTS, *arguments)
    description = f"lifelane {arguments[0]}, {OBJECT_COUNT:,} objects with cached features"
    yield Measurement(description, "s", seconds)
    yield Measurement(description, "CPU s", read_child_cpu_seconds() - start_cpu_seconds)
    yield Measurement(description, "peak MB", peak_mb)


def benchmark_scale(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time both commands as processes, with the default crops and feature width."""
    create_project(Path())
    _write_frames(Path("labeled"), seed=0)
    apply_presets(["coco"], Path("labeled"))
    update_params(data={"image_format": "jpg", "published_splits": True})  # PNGs would need 15 GB
    run_python("stages/crop.py")
    split = Split(SHARDS / "train")
    model_path = Path("results/snapshots/experience_0001.safetensors")
    learner = Learner("feature_replay", data={"crop": "context", "crop_size": CROP_SIZE})
    learner.observe(*make_experience(3 * CLASS_COUNT, CROP_SIZE, range(CLASS_COUNT)))
    learner.export(model_path)
    snapshot = load_snapshot(model_path, config.device)
    cache_directory = get_feature_cache_directory()
    extractor = CachedFeatureExtractor(_SyntheticExtractor(snapshot), snapshot, cache_directory)
    extract_sample_features(extractor, split.list_all_samples(), split)
    yield from _measure_command("audit", "-o", "audit.csv")

    _write_frames(Path("pool"), seed=1)
    inputs = read_inputs([Path("pool/train")], Path("pool/train.json"), Path())
    for crops in iter_crop_batches(inputs, snapshot.architecture, extractor.preferred_batch_size):
        extractor(crops)
    pool = ("pool/train", "--boxes", "pool/train.json")
    yield from _measure_command("select", *pool, "--count", 1000, "-o", "selection.csv")
