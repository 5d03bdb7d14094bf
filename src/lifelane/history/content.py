"""Deciding whether an image shows the same content as a stored crop or thumbnail."""

from enum import IntEnum

import numpy as np
from PIL import Image
from scipy.ndimage import morphological_gradient

from lifelane.formats.annotations import Annotation
from lifelane.shards.context import compute_box_geometry, compute_context_window, covers_frame
from lifelane.shards.images import Box, Size, compute_square_region, crop_image
from lifelane.shards.params import CropRule

MAX_COMPARISON_SIZE = 32
MIN_TOLERANCE = 6  # in gray levels
EDGE_TOLERANCE, STRICT_EDGE_TOLERANCE = 0.2, 0.1  # relative to the local contrast
MAX_ALIASING = 0.5  # relative to the contrast within one pixel of the smaller frame
ERROR_SPREAD = 4  # the largest plausible error, relative to the median one
MAX_COLOR_DIFFERENCE = 24
MIN_GRADIENT = 2
MAX_OPPOSITE_GRADIENT_SHARE = 0.1
UNKNOWN_FRAME_SIZE = (2**16, 2**16)  # shards of format 1 do not record it

Region = tuple[float, float, float, float]  # left, top, right, bottom


class Agreement(IntEnum):
    """How closely a region of a new frame agrees with a stored crop."""

    DIFFERENT = 0
    ALIASED = 1  # equal, if the frame was resized without antialiasing
    EQUAL = 2


def are_gray_levels_close(
    first: np.ndarray,
    second: np.ndarray,
    edge_tolerance: float = EDGE_TOLERANCE,
    slack: np.ndarray | int = 0,
) -> bool:
    """Return whether no pixel differs by more than resampling, compression and `slack` explain.

    Their errors are spread over the image or lie at its edges, unlike those of another object.
    """
    differences = np.abs(first - second)
    if (floor := MIN_TOLERANCE + ERROR_SPREAD * np.median(differences)) >= differences.max():
        return True
    contrast = np.minimum(*(morphological_gradient(image, 3) for image in (first, second)))
    return bool((differences <= floor + edge_tolerance * contrast + slack).all())


def _resize_square(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BILINEAR)


def _have_same_content(
    gray: np.ndarray, color_difference: int, edge_tolerance: float, slack: np.ndarray
) -> bool:
    """Compare two crops by gray levels, colors and the signs of gradients.

    The signs tell a copy from another exposure of the same scene, whose noise is independent.
    `slack` has an additional tolerance for each pixel.
    """
    gradients = np.diff(gray)
    signs = np.sign(gradients.prod(0))[np.abs(gradients).min(0) >= MIN_GRADIENT + slack[:, 1:]]
    return bool(
        are_gray_levels_close(gray[0], gray[1], edge_tolerance, slack)
        and color_difference <= MAX_COLOR_DIFFERENCE + slack.mean()
        and np.sum(signs < 0) <= MAX_OPPOSITE_GRADIENT_SHARE * len(signs)
    )


def _estimate_aliasing(crop: Image.Image, resolution: float, errors: np.ndarray) -> np.ndarray:
    """Return how much of each of `errors` can be due to sampling `crop` at `resolution`.

    Nearest-neighbor resizing replaces the mean of a pixel's area by one point in it. Unlike another
    object, that causes errors at all edges, in proportion to their contrast.
    """
    pixel_size = crop.width / resolution
    window_size = max(3, round(pixel_size) | 1)
    ranges = Image.fromarray(morphological_gradient(np.asarray(crop.convert("L")), window_size))
    contrast = np.asarray(_resize_square(ranges, len(errors)), float)
    contrast *= min(1, pixel_size / (window_size - 1))
    is_edge = contrast >= np.median(contrast)
    median_ratio = float(np.median(errors[is_edge] / np.maximum(contrast[is_edge], 1)))
    return contrast * min(MAX_ALIASING, ERROR_SPREAD * median_ratio)


def _compare_crops(
    stored: Image.Image, crop: Image.Image, resolution: float, is_resized: bool
) -> Agreement:
    """Compare two crops whose window spans `resolution` pixels of the smaller frame."""
    size = min(max(2, int(resolution) // 2), stored.width, MAX_COMPARISON_SIZE)
    images = [_resize_square(image, size) for image in (stored, crop)]
    colors = np.array([np.asarray(image.resize((2, 2))) for image in images], int)
    color_difference = np.abs(colors[0] - colors[1]).max()
    gray = np.array([np.asarray(image.convert("L")) for image in images], int)
    if _have_same_content(gray, color_difference, STRICT_EDGE_TOLERANCE, np.zeros((size, size))):
        return Agreement.EQUAL
    if is_resized:
        slack = _estimate_aliasing(stored, resolution, np.abs(gray[0] - gray[1]))
        if _have_same_content(gray, color_difference, EDGE_TOLERANCE, slack):
            return Agreement.ALIASED
    return Agreement.DIFFERENT


def compare_samples(
    image: Image.Image, annotations: list[Annotation], rule: CropRule
) -> list[Agreement]:
    """Return how the region of each of one stored frame's `annotations` agrees with `image`."""
    if not annotations:
        return []
    frame_size = annotations[0].frame.size or image.size
    # A crop's window depends on the frame's resolution, so it is cut at the stored one.
    restored = image.resize(frame_size, Image.Resampling.BICUBIC)
    scale = min(1, image.width / restored.width, image.height / restored.height)
    agreements = []
    for annotation in annotations:
        stored = Image.fromarray(annotation.sample.read_pixels())
        crop = crop_image(restored, annotation.box, stored.width, rule)
        left, top, right, bottom = _compute_window(annotation.box, frame_size, rule)
        resolution = scale * min(right - left, bottom - top)
        agreements.append(_compare_crops(stored, crop, resolution, image.size != frame_size))
    return agreements


def read_object(annotation: Annotation, rule: CropRule, size: int) -> Image.Image:
    """Return the part of a crop inside its box, at `size`.

    Unlike the whole crop, whose margin is in pixels, it does not depend on the frame's resolution.
    """
    frame_size = annotation.frame.size or UNKNOWN_FRAME_SIZE
    left, top, right, bottom = _compute_window(annotation.box, frame_size, rule)
    x, y, width, height = annotation.box or (0, 0, *frame_size)
    crop = Image.fromarray(annotation.sample.read_pixels())
    corners = np.array([[x - left, y - top], [x + width - left, y + height - top]])
    start, end = ((corners / (right - left, bottom - top)).clip(0, 1) * crop.width).tolist()
    return crop.resize((size, size), Image.Resampling.BOX, (start[0], start[1], end[0], end[1]))


def _compute_window(box: Box | None, frame_size: Size, rule: CropRule) -> Region:
    """Return the region of the frame that the crop of `box` shows. It may exceed the frame."""
    if box and rule == "context" and not covers_frame(box, frame_size):
        return compute_context_window(box)
    if box and rule == "square":
        return compute_square_region(box, *frame_size)
    width, height = frame_size
    window_width = window_height = float(min(frame_size))
    if rule == "context":
        geometry = compute_box_geometry(None, frame_size)
        window_width = width / geometry.width_fraction
        window_height = height / geometry.height_fraction
    left, top = (width - window_width) / 2, (height - window_height) / 2
    return left, top, left + window_width, top + window_height
