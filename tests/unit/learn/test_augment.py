"""Image augmentation and resizing, compared with NumPy and Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import make_images

from lifelane.learn.augment import augment_images, sample_transforms
from lifelane.learn.params import AugmentParams
from lifelane.models.architecture import Architecture, Preprocessing

IDENTITY_TRANSFORM = {
    "scale_x": 1,
    "scale_y": 1,
    "shift_x": 0,
    "shift_y": 0,
    "gain": 1,
    "gamma": 1,
    "contrast": 1,
}


def make_preprocessing(crop_size, input_size, resize_mode):
    architecture = Architecture("", True, crop_size, input_size, resize_mode, (0, 0, 0), (1, 1, 1))
    return Preprocessing(architecture, torch.device("cpu"))


def apply_transform(gray_values, params, **transform):
    """Return an 8 x 8 grayscale image after `transform`, on a scale of 0 to 255."""
    pixels = torch.tensor(gray_values, dtype=torch.uint8).view(1, 8, 8, 1).expand(1, 8, 8, 3)
    transforms = torch.tensor(list((IDENTITY_TRANSFORM | transform).values())).float()
    images = augment_images(pixels, transforms, params, make_preprocessing(8, 8, "bilinear"))
    return 255 * images[0, 0].numpy()


def test_shift_and_flip_equal_flipped_crop_of_padded_image():
    params, pixels = AugmentParams(flip=True, shift=0.125), make_images([0] * 400, size=32)
    transforms = sample_transforms(params, 400, 32, np.random.default_rng(0))
    preprocessing = make_preprocessing(32, 32, "nearest")
    outputs = augment_images(
        torch.tensor(pixels), torch.tensor(transforms).float(), params, preprocessing
    )
    offsets = np.rint(transforms[2:4] * 16).astype(int) + 4
    assert set(offsets.flat) == set(range(9)) and set(transforms[0]) == {-1, 1}
    for image, output, flip, x, y in zip(pixels, outputs, transforms[0], *offsets, strict=True):
        expected = np.pad(image, [(4, 4), (4, 4), (0, 0)], "symmetric")[y : y + 32, x : x + 32]
        assert np.array_equal((output * 255).round().permute(1, 2, 0), expected[:, :: int(flip)])


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("gain", 1.5, (76.5, 255)),  # 306 is clipped
        ("gamma", 2, (10.2, 163.2)),  # 0.2² and 0.8²
        ("contrast", 0.5, (89.25, 165.75)),  # halfway to the mean, 127.5
        ("contrast", 2, (0, 255)),
    ],
)
def test_photometric_transform(name, value, expected):
    params = AugmentParams(**{name: 0.5})
    actual = apply_transform(np.repeat([51, 204], 32), params, **{name: value})
    assert actual.ravel() == pytest.approx(np.repeat(expected, 32), abs=1e-3)


def test_twofold_zoom_halves_slope_of_ramp():
    ramp = np.tile(20 * np.arange(8), 8)
    actual = apply_transform(ramp, AugmentParams(zoom=0.5), scale_x=0.5, scale_y=0.5)
    assert actual[3] == pytest.approx(35 + 10 * np.arange(8), abs=1e-3)


def test_sampled_transforms_span_configured_ranges():
    params = AugmentParams(zoom=0.2, gain=0.3, gamma=0.4, contrast=0.5)
    transforms = sample_transforms(params, 5000, 32, np.random.default_rng(0))
    max_factors = np.exp([0.3, 0.4, 0.5])
    assert transforms.max(1) == pytest.approx([1.2, 1.2, 0, 0, *max_factors], abs=0.01)
    assert transforms.min(1) == pytest.approx([0.8, 0.8, 0, 0, *1 / max_factors], abs=0.01)


@pytest.mark.parametrize("size", [5, 20])
def test_bicubic_resizing_matches_pillow(size):
    image = np.random.default_rng(0).integers(100, 150, (12, 12, 3), np.uint8)
    actual = make_preprocessing(12, size, "bicubic")(torch.tensor(image[None]))
    expected = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BICUBIC))
    assert 255 * actual[0].permute(1, 2, 0).numpy() == pytest.approx(expected, abs=1.2)
