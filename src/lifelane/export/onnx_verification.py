"""Comparison of an ONNX model with its snapshot, and of a quantized model with the original."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.nn import functional as F

from lifelane.accel.cpu.onnx_graph import create_session
from lifelane.common.errors import LifelaneError
from lifelane.common.project import SHARDS
from lifelane.models.architecture import Architecture
from lifelane.models.classifier import Classifier, run_classifier
from lifelane.shards.crops import Crops, convert_to_crops
from lifelane.shards.format import INDEX_FILENAME, Split
from lifelane.shards.params import CropRule
from lifelane.shards.samples import Samples

EXAMPLE_BATCH_SIZES = (1, 7)  # not the traced size, so that the dynamic axis is tested
EXAMPLE_FRAME_SIZE = (96, 64)
EXAMPLE_BOXES = ((30, 20, 9, 24), (-4, 40.4, 50, 31), (60.6, 3, 30, 12), (5, 5, 40, 45))

BATCH_SIZE = 8
CALIBRATION_SAMPLE_COUNT = 48
COMPARED_SAMPLE_COUNT = 500
MAX_ACCURACY_DROP = 0.01  # beyond two standard errors
MAX_PROBABILITY_SHIFT = 0.05  # the mean total variation distance
MAX_OOD_SHIFT = 0.1  # the mean relative difference

type Feed = dict[str, np.ndarray]  # the values of a model's inputs


def make_feed(crops: Crops, rule: CropRule) -> Feed:
    """Return `crops` as the inputs of a classifier's graph that does not include the cropping."""
    feed = {"images": crops.pixels.numpy()}
    return feed | {"geometry": crops.geometry} if rule == "context" else feed


def make_example_images(image_count: int, width: int, height: int) -> np.ndarray:
    """Return uint8 images (N, H, W, 3) of random color patches with noise.

    They give activations closer to those of natural images than pure noise does.
    """
    generator = torch.Generator().manual_seed(image_count)
    colors = torch.rand(image_count, 3, 4, 4, generator=generator)
    noise = torch.rand(image_count, 3, height, width, generator=generator)
    images = 215 * F.interpolate(colors, (height, width)) + 40 * noise
    return images.permute(0, 2, 3, 1).to(torch.uint8).contiguous().numpy()


def _list_examples(architecture: Architecture) -> list[tuple[Feed, Crops]]:
    """Return inputs of the exported file, each with the crops that `predict` makes of it."""
    crop_size = architecture.crop_size
    if architecture.crop == "square":
        batches = [make_example_images(size, crop_size, crop_size) for size in EXAMPLE_BATCH_SIZES]
        return [({"images": x}, Crops.from_pixels(torch.from_numpy(x))) for x in batches]
    (frame,) = make_example_images(1, *EXAMPLE_FRAME_SIZE)
    whole_image = np.array([(0, 0, *EXAMPLE_FRAME_SIZE)], np.float32)
    return [
        ({"frame": frame, "boxes": boxes}, convert_to_crops(frame, boxes, crop_size, "context"))
        for boxes in (whole_image, np.array(EXAMPLE_BOXES, np.float32))
    ]


def _compute_differences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the absolute differences, or relative ones where `expected` exceeds 1."""
    return np.abs(actual - expected) / np.maximum(expected, 1)


def measure_max_difference(model: onnx.ModelProto, reference: Classifier) -> float:
    """Return the maximum difference between the outputs of both models on synthetic images."""
    session = create_session(model)
    differences = []
    for feed, crops in _list_examples(reference.architecture):
        outputs = (item for item in run_classifier(reference, [crops]) if item is not None)
        for actual, expected in zip(session.run(None, feed), outputs, strict=True):
            differences.append(_compute_differences(actual, expected.numpy()).max())
    return float(np.max(differences))


@dataclass(frozen=True)
class ProjectCrops:
    """Crops from the shards of the project in the working directory.

    Attributes:
        split_name: The split that they are from.
        batches: The crops, as inputs of a classifier's graph.
        class_names: The label of each crop.
    """

    split_name: str
    batches: list[Feed]
    class_names: np.ndarray

    @classmethod
    def load(
        cls, architecture: Architecture, split_names: tuple[str, ...], max_count: int
    ) -> ProjectCrops:
        """Return a seeded random subset of the first of `split_names` that has samples.

        Raises:
            LifelaneError: If there are no shards, or their crops do not fit `architecture`.
        """
        has_shards = (SHARDS / "train" / INDEX_FILENAME).is_file()
        splits = (Split(SHARDS / name) for name in split_names if has_shards)
        if not (split := next((split for split in splits if split.experiences), None)):
            raise LifelaneError(
                f"--int8 is calibrated and checked on the project's crops, but {SHARDS} has none. "
                "Run it in the model's project, after `dvc repro` or `dvc pull`."
            )
        rule, crop_size = architecture.crop, architecture.crop_size
        if not architecture.accepts_crops(split):
            raise LifelaneError(
                f"--int8: the model takes {rule} crops of {crop_size} px, but {SHARDS} has "
                f"{split.crop} crops of {split.crop_size} px. Set data.crop and data.crop_size to "
                "the model's and run `dvc repro crop`, or omit --int8."
            )
        references = split.list_all_samples()
        indices = np.random.default_rng(0).permutation(len(references))[:max_count]
        references = [references[index] for index in indices]
        samples = Samples.load(references, crop_size, torch.device("cpu"), 0, rule)
        batches = [make_feed(crops, rule) for crops in samples.iter_crops(BATCH_SIZE)]
        return cls(split.directory.name, batches, np.array(split.classes)[samples.labels])

    def compute_outputs(self, model: onnx.ModelProto) -> list[np.ndarray]:
        """Return each output of `model` for all crops."""
        session = create_session(model)
        outputs = [session.run(None, batch) for batch in self.batches]
        return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]


def compare_quantized_outputs(
    model_path: Path,
    crops: ProjectCrops,
    classes: list[str],
    original: list[np.ndarray],
    quantized: list[np.ndarray],
) -> str:
    """Return a sentence that compares the outputs of the two models for `crops`.

    Raises:
        LifelaneError: If quantization reduces the accuracy or shifts the outputs too far.
    """
    labels, original_labels = (np.array(classes)[x[0].argmax(1)] for x in (quantized, original))
    is_correct, was_correct = labels == crops.class_names, original_labels == crops.class_names
    summary = (
        f"On {len(labels)} {crops.split_name} crops, int8 and float32 predict the same class for "
        f"{np.mean(labels == original_labels):.1%}; their accuracies are {is_correct.mean():.1%} "
        f"and {was_correct.mean():.1%}."
    )
    standard_error = math.sqrt(np.sum(is_correct != was_correct)) / len(labels)
    accuracy_drop = was_correct.mean() - is_correct.mean()
    probability_shift = np.abs(quantized[0] - original[0]).sum(1).mean() / 2
    changes = [
        ("reduces the accuracy", accuracy_drop, MAX_ACCURACY_DROP + 2 * standard_error),
        ("shifts the probabilities", probability_shift, MAX_PROBABILITY_SHIFT),
    ]
    if len(original) > 1:
        ood_shift = _compute_differences(quantized[1], original[1]).mean()
        changes.append(("shifts the OOD scores", ood_shift, MAX_OOD_SHIFT))
    for description, change, limit in changes:
        if not change <= limit:  # also true for NaN
            raise LifelaneError(
                f"{model_path}: quantization {description} by {change:.3f} (limit {limit:.3f}), "
                f"so no file was written. {summary} Export it without --int8."
            )
    return summary
