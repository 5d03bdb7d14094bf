"""Benchmarks of `feature_replay`: feature extraction, head fitting and complete runs."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import baselines
import numpy as np
import torch
from harness import (
    BenchmarkConfig,
    Measurement,
    add_validation_frame,
    load_json,
    make_experience,
    measure_interleaved,
    measure_stage,
    run_dvc,
    run_python,
    time_call,
    update_params,
    write_coco,
)
from PIL import Image

from lifelane import Learner
from lifelane.methods.feature_replay import FeatureReplay
from lifelane.models.features import LocalFeatureExtractor
from lifelane.shards.crops import Crops
from lifelane.workspace.init import create_project
from lifelane.workspace.use import apply_presets

CROP_SIZE = 112
BOXES_PER_FRAME = 100


def _make_learner(config: BenchmarkConfig, class_count: int = 10) -> Learner:
    """Return a learner that has observed one image per class."""
    learner = Learner("feature_replay", data={"crop_size": CROP_SIZE}, device=config.device.type)
    images, _ = make_experience(class_count, CROP_SIZE, range(class_count))
    learner.observe(images, range(class_count))
    return learner


def benchmark_extraction(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the default frozen backbone."""
    state = _make_learner(config)._state
    extractor = LocalFeatureExtractor(state.trainer.create_snapshot())
    image_count = 2048 if config.is_gpu else 128
    images, _ = make_experience(image_count, CROP_SIZE, range(10))
    pixels, backbone = torch.from_numpy(images).to(config.device), state.config.model.backbone
    durations = measure_interleaved(
        partial(time_call, extractor, Crops.from_pixels(pixels), repeats=3),
        *baselines.list_plain_runs(
            config.device, baselines.time_plain_extraction, backbone, pixels
        ),
    )
    milliseconds = (1000 * seconds / image_count for seconds in durations)
    description = f"features, DINOv2-S at 112 px, {extractor.environment['precision']}"
    yield Measurement(description, "ms / image", *milliseconds)


def benchmark_online_learning(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time fitting the head to a full buffer, and alternating `observe` and `predict` calls."""
    for class_count in (10, 1000):
        yield from _measure_online_learning(config, class_count)


def _measure_online_learning(config: BenchmarkConfig, class_count: int) -> Iterator[Measurement]:
    learner, rng = _make_learner(config, class_count), np.random.default_rng(0)
    trainer = learner._state.trainer
    labels = rng.integers(class_count, size=20_000)
    centers = rng.normal(size=(class_count, trainer.network.width)) / 10
    features = centers[labels] + rng.normal(size=(len(labels), trainer.network.width))
    assert isinstance(trainer.method, FeatureReplay)
    trainer.method.observe(torch.from_numpy(features / 2).half().to(config.device), labels)
    trainer._count_samples(map(str, labels))
    description = f"fit the head, 20,000 features of {class_count} classes"
    yield Measurement(description, "s", time_call(trainer.create_snapshot))

    images, labels = make_experience(2400, CROP_SIZE, range(class_count))  # enough for two refits
    batches = np.split(np.arange(len(labels)), len(labels) // 5)

    def run_stream() -> None:
        for indices in batches:
            learner.observe(images[indices], labels[indices])
            learner.predict(images[indices])

    pixels = torch.from_numpy(images[:5]).to(config.device)
    lower_bound = 2 * 1000 * time_call(trainer.get_classifier().encode, pixels, repeats=21)
    milliseconds = 1000 * time_call(run_stream) / len(batches)
    description = f"observe 5, then predict 5, {class_count} classes (lower bound: extraction only)"
    yield Measurement(description, "ms", milliseconds, lower_bound=lower_bound)


def benchmark_road_stream(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the pipeline on road-stream, with a cold and then a warm feature cache."""
    if not config.data_directory:
        return
    create_project(Path())
    apply_presets(["soda10m", "frozen-vit"], config.data_directory / "road-stream")
    commands = {
        "dvc repro, road-stream, frozen-vit": ["repro"],
        "rerun with another head option": ["exp", "run", "-S", "methods.feature_replay.c=3"],
        "rerun with the same heads": ["exp", "run", "-S", "train.prior=0.5"],
    }
    for description, arguments in commands.items():
        seconds = time_call(run_dvc, *arguments)
        metrics = load_json("results/metrics.json")
        scores = f"AMCA {metrics['amca']}, accuracy {metrics['average_accuracy']}"
        yield Measurement(f"{description}, {scores}", "s", seconds)


def _write_random_box_dataset(box_count: int, root: Path) -> None:
    """Write a COCO dataset of random boxes in one noise image, to avoid feature cache hits."""
    rng, size = np.random.default_rng(box_count), 512
    (root / "train").mkdir(parents=True)
    image_path = root / "noise.jpg"
    Image.fromarray(rng.integers(256, size=(size, size, 3), dtype=np.uint8)).save(image_path)
    corners = rng.integers(size - 100, size=(box_count, 2))
    extents = rng.integers(20, 100, (box_count, 2))
    frames = {}
    for index, boxes in enumerate(np.c_[corners, extents].reshape(-1, BOXES_PER_FRAME, 4).tolist()):
        os.link(image_path, root / f"train/{index}.jpg")
        frames[f"{index}.jpg"] = [(box_index % 10, box) for box_index, box in enumerate(boxes)]
    write_coco(root, frames, (size, size))


def benchmark_dataset_scaling(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the train stage on one large experience. On a CPU, small images limit it to minutes."""
    create_project(Path())
    crop_size, input_size = (CROP_SIZE, CROP_SIZE) if config.is_gpu else (56, 28)
    for box_count in (37_000, 370_000):
        root = f"frames{box_count}"
        _write_random_box_dataset(box_count, Path(root))
        add_validation_frame(Path(root))
        update_params(
            method="feature_replay",
            data={"source": "coco", "root": root, "val_fraction": 0, "crop_size": crop_size},
            scenario={"kind": "chunks", "chunks": 1},
            model={"input_size": input_size},
        )
        run_python("stages/crop.py")
        seconds, peak_mb = measure_stage("train")
        description = f"features and fitting, {box_count} boxes at {input_size} px"
        yield Measurement(f"{description}, peak {peak_mb} MB", "s", seconds)
