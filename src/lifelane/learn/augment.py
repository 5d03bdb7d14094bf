"""Image augmentation on the device.

The random parameters are sampled on the host, so that a training step is a pure function.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.params import AugmentParams
from lifelane.models.architecture import Preprocessing

TRANSFORM_PARAMETER_COUNT = 7  # per image


def sample_transforms(
    params: AugmentParams, image_count: int, crop_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return random transform parameters of shape (TRANSFORM_PARAMETER_COUNT, image_count).

    The rows are x scale (negative for a flip), y scale, x shift, y shift, gain, gamma and contrast.
    """
    uniform = rng.uniform(-1, 1, (TRANSFORM_PARAMETER_COUNT, image_count))
    flip, zoom, offset_x, offset_y, gain, gamma, contrast = uniform
    scale = 1 + params.zoom * zoom
    scale_x = np.copysign(scale, flip) if params.flip else scale
    # Shifts are whole pixels, so that a shift alone causes no blur. The grid spans [-1, 1].
    max_shift = int(params.shift * crop_size) + 0.499
    shift_x, shift_y = np.round(np.array([offset_x, offset_y]) * max_shift) * 2 / crop_size
    photometric = np.exp([params.gain * gain, params.gamma * gamma, params.contrast * contrast])
    return np.vstack([scale_x, scale, shift_x, shift_y, photometric])


def augment_images(
    pixels: Tensor, transforms: Tensor, params: AugmentParams, preprocessing: Preprocessing
) -> Tensor:
    """Return the augmented, normalized and resized network input for a batch.

    Args:
        pixels: uint8 images of shape (N, H, W, 3).
        transforms: The result of `sample_transforms`, on the device of `pixels`.
        params: Determines which transforms are applied.
        preprocessing: The network's normalization and input size.
    """
    transforms = transforms.view(TRANSFORM_PARAMETER_COUNT, -1, 1, 1, 1)
    scale_x, scale_y, shift_x, shift_y, gain, gamma, contrast = transforms
    images = preprocessing.to_float(pixels)
    if params.gamma:
        images = images**gamma
    if params.contrast:
        images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast).clamp(0, 1)
    if params.gain:
        images = (images * gain).clamp(max=1)
    images = preprocessing.normalize_images(images)
    if not (params.flip or params.shift or params.zoom):
        return preprocessing.resize_images(images)
    mode = preprocessing.resize_mode
    if mode == "bicubic":  # grid_sample's bicubic mode has no antialiasing
        images, mode = preprocessing.resize_images(images), "bilinear"
    # A single resampling flips, shifts, zooms and resizes to the input size.
    last_center = 1 - 1 / preprocessing.input_size
    axis = torch.linspace(-last_center, last_center, preprocessing.input_size, device=pixels.device)
    grid_x = axis.view(1, -1, 1) * scale_x + shift_x
    grid_y = axis.view(-1, 1, 1) * scale_y + shift_y
    grid = torch.cat(torch.broadcast_tensors(grid_x, grid_y), dim=3)
    images = F.grid_sample(images, grid, mode, "reflection", align_corners=False)
    return images.contiguous(memory_format=torch.channels_last)
