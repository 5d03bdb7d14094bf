"""The description of a backbone, its input preprocessing and its feature pooling."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.models.params import FeatureMode, ResizeMode, ResolvedModelConfig
from lifelane.models.pooling import pool_over_boxes
from lifelane.shards.context import BoxGeometry
from lifelane.shards.format import Split
from lifelane.shards.params import CropRule

# The L2 norm of each normalized feature block. At this scale a zero-initialized head learns fast.
FEATURE_NORM = 10


@dataclass(frozen=True)
class Architecture:
    """The settings needed to rebuild and run a backbone. The field names are keys in snapshots."""

    backbone: str
    last_relu: bool
    crop_size: int
    input_size: int
    resize: ResizeMode
    mean: tuple[float, ...]
    std: tuple[float, ...]
    features: FeatureMode = "pooled"
    prefix_tokens: int = 0
    crop: CropRule = "square"
    bit_depth: int = 0  # the scale of the training images with more than 8 bits, if any

    def make_untrained_config(self) -> ResolvedModelConfig:
        """Return a configuration that builds this backbone with random weights."""
        return ResolvedModelConfig(
            backbone=self.backbone,
            weights="random",
            input_size=self.input_size,
            features=self.features,
        )

    def accepts_crops(self, split: Split) -> bool:
        """Return whether `split` was cropped with this rule and size."""
        return (self.crop, self.crop_size) == (split.crop, split.crop_size)

    def pool_features(self, output: Tensor, geometry: Tensor | None = None) -> Tensor:
        """Return features (N, width) from a backbone's `output`.

        `geometry` (N, 4) locates the boxes. By default the objects fill their crops.
        """
        if self.features == "pooled":
            return output
        if self.features == "multilayer":
            if geometry is None:
                geometry = output.new_tensor(BoxGeometry()).expand(output.shape[0], -1)
            return FEATURE_NORM * pool_over_boxes(output, geometry, self.prefix_tokens)
        if output.ndim == 2:
            return FEATURE_NORM * F.normalize(output)
        class_token, mean_patch = output[:, 0], output[:, self.prefix_tokens :].mean(1)
        return FEATURE_NORM * torch.cat([F.normalize(class_token), F.normalize(mean_patch)], 1)


class Preprocessing(nn.Module):
    """Converts uint8 crops (N, H, W, 3) to the backbone's normalized and resized input."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        super().__init__()
        self.input_size, self.resize_mode = architecture.input_size, architecture.resize
        self.register_buffer("mean", torch.tensor(architecture.mean).view(1, 3, 1, 1).to(device))
        self.register_buffer("std", torch.tensor(architecture.std).view(1, 3, 1, 1).to(device))

    @staticmethod
    def to_float(pixels: Tensor) -> Tensor:
        """Convert uint8 (N, H, W, 3) to float (N, 3, H, W) in [0, 1], in channels-last layout."""
        return pixels.permute(0, 3, 1, 2) / 255

    def normalize_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def resize_images(self, images: Tensor) -> Tensor:
        size, mode = self.input_size, self.resize_mode
        if images.shape[-1] != size:
            # Antialiasing matches Pillow's bicubic filter when downscaling.
            images = F.interpolate(images, (size, size), mode=mode, antialias=mode == "bicubic")
        return images.contiguous(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.resize_images(self.normalize_images(self.to_float(pixels)))
