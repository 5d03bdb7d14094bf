"""The inference module that every method produces, and the function that runs it over batches."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device, translate_torch_errors
from lifelane.accel.precision import select_precision
from lifelane.common.errors import LifelaneError
from lifelane.models.architecture import Preprocessing
from lifelane.models.deferred_backbone import resolve_backbone
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops


class ClassifierOutput(NamedTuple):
    probabilities: Tensor  # (N, class count)
    ood_scores: Tensor | None  # (N,), or None without an OOD detector


class Classifier(nn.Module):
    """Maps uint8 crops to class probabilities. Further training does not change it.

    Args:
        snapshot: The weights and settings to run.
        backbone: A module to use instead of building an optimized copy of `snapshot.backbone`:
            an existing copy, or the original for ONNX export.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, snapshot: Snapshot, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.classes, self.architecture = snapshot.classes, snapshot.architecture
        self.device, self.crop_size = snapshot.weight.device, snapshot.architecture.crop_size
        self.batch_size = 256 if self.device.type == "cuda" else 32
        self.preprocess = Preprocessing(snapshot.architecture, self.device)
        self.backbone = _optimize_backbone(snapshot) if backbone is None else backbone
        self.register_buffer("weight", snapshot.weight.detach().clone())
        self.register_buffer("bias", snapshot.bias.detach().clone())
        self.projection, self.ood_detector = snapshot.projection, snapshot.familiarity
        self._normalize_features, self._average_flip = snapshot.unit_length, snapshot.mirror
        self._round_to_float16 = snapshot.has_reusable_features

    @classmethod
    def from_head(cls, snapshot: Snapshot) -> Classifier:
        """Return a classifier without a backbone, for features that are computed elsewhere."""
        return cls(snapshot, nn.Identity())

    def compute_features(self, images: Tensor, geometry: Tensor | None = None) -> Tensor:
        """Return the features (N, width) of preprocessed float `images` (N, 3, H, W)."""
        features = self.architecture.pool_features(self.backbone(images), geometry)
        return F.normalize(features) if self._normalize_features else features

    def encode(self, pixels: Tensor, geometry: Tensor | None = None) -> Tensor:
        """Return the head's input features (N, width) for uint8 `pixels` (N, H, W, 3)."""
        features = self.compute_features(self.preprocess(pixels), geometry)
        if self._average_flip:
            flipped_images = self.preprocess(pixels.flip(2))
            features = (features + self.compute_features(flipped_images, geometry)) / 2
        # Reusable features are stored in float16, and computed ones must equal stored ones.
        return features.to(torch.float16).float() if self._round_to_float16 else features

    def encode_crops(self, crops: Crops) -> Tensor:
        """Return the result of `encode` for `crops` on any device."""
        geometry = copy_to_device(crops.geometry, self.device)
        return self.encode(crops.pixels.to(self.device), geometry)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the logits (N, class count) for `features` from `encode`."""
        if self.projection is not None:
            features = (features @ self.projection.float()).relu()
        return F.linear(features, self.weight, self.bias)

    def classify_features(self, features: Tensor) -> ClassifierOutput:
        """Return the probabilities and OOD scores for `features` from `encode`."""
        ood_scores = self.ood_detector.compute_scores(features) if self.ood_detector else None
        return ClassifierOutput(self.compute_logits(features).softmax(1), ood_scores)

    def forward(self, pixels: Tensor, geometry: Tensor | None = None) -> ClassifierOutput:
        return self.classify_features(self.encode(pixels, geometry))


def _optimize_backbone(snapshot: Snapshot) -> nn.Module:
    """Return an inference copy. Imports are deferred, so that `from_head` needs no timm."""
    backbone = resolve_backbone(snapshot.backbone)
    precision = select_precision(snapshot.precision, snapshot.weight.device)
    if precision.has_int8_features:
        from lifelane.models.int8_transformer import Int8Transformer

        return Int8Transformer(backbone, snapshot.architecture.features == "multilayer")

    from lifelane.accel.folding import build_inference_backbone

    return build_inference_backbone(backbone, precision)


@translate_torch_errors()
def run_classifier(classifier: Classifier, batches: Iterable[Crops | Tensor]) -> ClassifierOutput:
    """Classify `batches` one at a time, and concatenate the outputs on the classifier's device.

    Args:
        classifier: The classifier to run.
        batches: Crops on any device, or their features on the classifier's.

    Raises:
        LifelaneError: If a probability is not finite, or the device runs out of memory.
    """
    # The empty first elements define the shapes when there are no batches.
    probabilities = [classifier.weight.new_empty(0, len(classifier.classes))]
    ood_scores = [classifier.weight.new_empty(0)]
    for batch in filter(len, batches):
        features = classifier.encode_crops(batch) if isinstance(batch, Crops) else batch
        output = classifier.classify_features(features.float())
        probabilities.append(output.probabilities)
        if output.ood_scores is not None:
            ood_scores.append(output.ood_scores)
    all_probabilities = torch.cat(probabilities)
    if not all_probabilities.isfinite().all():
        raise LifelaneError("the model predicts NaN, because training diverged. Lower train.lr.")
    all_ood_scores = torch.cat(ood_scores) if classifier.ood_detector else None
    return ClassifierOutput(all_probabilities, all_ood_scores)
