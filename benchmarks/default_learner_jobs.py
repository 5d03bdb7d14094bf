"""The default learner's accuracy on imperfect boxes, and the speed of its adaptation."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import baselines
import numpy as np
import timm
import torch
from harness import (
    BenchmarkConfig,
    Measurement,
    make_experience,
    measure_interleaved,
    run_dvc,
    run_lifelane,
    time_call,
)
from PIL import Image
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from torch import nn

from lifelane import Learner, Predictor
from lifelane.common.grouping import group_by_key
from lifelane.common.progress import ignore_progress
from lifelane.learn.feature_method import FeatureMethod
from lifelane.learn.lora_training import BATCH_SIZE, LoraTrainer
from lifelane.models.lora import RANK, find_lora_layers
from lifelane.shards.samples import Samples

CROP_SIZE = 112
# The frame's scale, and the largest error of a box's edge relative to its side.
CONDITIONS = {
    "exact boxes": (1, 0),
    "edges off by up to 15%": (1, 0.15),
    "half the resolution": (0.5, 0),
    "twice the resolution": (2, 0),
}


def score_condition(
    predictor: Predictor, root: Path, scale: float, max_error: float
) -> tuple[float, float]:
    """Return the accuracy and the balanced accuracy on the validation boxes of road-frames."""
    document, rng = json.loads((root / "val.json").read_bytes()), np.random.default_rng(0)
    class_names = {category["id"]: category["name"] for category in document["categories"]}
    filenames = {image["id"]: image["file_name"] for image in document["images"]}
    labels, predictions = [], []
    for image_id, items in group_by_key(document["annotations"], lambda a: a["image_id"]).items():
        frame = Image.open(root / "val" / filenames[image_id])
        frame = frame.resize((round(scale * frame.width), round(scale * frame.height)))
        corners, sizes = np.hsplit(scale * np.array([item["bbox"] for item in items]), 2)
        start_errors, end_errors = rng.uniform(-max_error, max_error, (2, *sizes.shape)) * sizes
        boxes = np.hstack([corners + start_errors, (sizes + end_errors - start_errors).clip(1)])
        predictions += predictor.predict(frame, boxes).labels
        labels += [class_names[item["category_id"]] for item in items]
    accuracy = accuracy_score(labels, predictions)
    return 100 * accuracy, 100 * balanced_accuracy_score(labels, predictions)


def benchmark_robustness(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Train the `coco` preset on road-frames, and score it under each of CONDITIONS."""
    if not config.data_directory:
        return
    root = config.data_directory / "road-frames"
    run_lifelane("init", ".")
    run_lifelane("use", "coco", "--data", root)
    run_dvc("repro", "train")
    predictor = Predictor.load(device=config.device.type)
    for name, condition in CONDITIONS.items():
        accuracy, balanced_accuracy = score_condition(predictor, root, *condition)
        yield Measurement(f"road-frames, {name}", "accuracy", accuracy)
        yield Measurement(f"road-frames, {name}", "balanced accuracy", balanced_accuracy)


class PlainLora(nn.Module):
    """The usual LoRA, as a parametrization of a layer's weight."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, RANK))

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight + self.up @ self.down


def time_plain_adaptation(device: torch.device, step_count: int, autocast: bool) -> float:
    """Return the seconds that `step_count` LoRA steps take in a plain loop."""
    name = FeatureMethod.default_model.backbone
    network = timm.create_model(name, img_size=CROP_SIZE, num_classes=10).requires_grad_(False)
    for layer in find_lora_layers(network):
        nn.utils.parametrize.register_parametrization(layer, "weight", PlainLora(layer))
    baselines.set_layout(network.to(device), autocast).get_classifier().requires_grad_()
    optimizer = torch.optim.AdamW([item for item in network.parameters() if item.requires_grad])
    images = torch.randn(BATCH_SIZE, 3, CROP_SIZE, CROP_SIZE, device=device)
    labels = torch.randint(10, (BATCH_SIZE,), device=device)

    def run_steps(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            logits = baselines.run_network(network, images, autocast)
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()

    run_steps(1)  # warmup
    return time_call(run_steps, step_count)


def benchmark_adaptation(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the LoRA step on the default backbone."""
    data, step_count = {"crop": "context", "crop_size": CROP_SIZE}, 50 if config.is_gpu else 2
    network = Learner("slda", data=data, device=config.device.type)._trainer.network
    images, labels = make_experience(BATCH_SIZE * step_count, CROP_SIZE, range(10))
    samples = Samples.from_pixels(torch.from_numpy(images).to(config.device), labels)
    features = torch.randn(len(labels), network.width, device=config.device)
    trainer = LoraTrainer(network, features, labels, np.bincount(labels))
    trainer.train_epoch(samples, ignore_progress)  # warmup
    durations = measure_interleaved(
        partial(time_call, trainer.train_epoch, samples, ignore_progress),
        *baselines.list_plain_runs(config.device, time_plain_adaptation, config.device, step_count),
    )
    scale = 1000 / step_count
    description = f"adaptation, DINOv2-S at {CROP_SIZE} px, batch {BATCH_SIZE}"
    yield Measurement(description, "ms / step", *(scale * seconds for seconds in durations))
