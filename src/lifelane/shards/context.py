"""The `context` crop rule: a window around a box, stretched halfway to a square."""

import math
from typing import NamedTuple

from PIL import Image

Box = tuple[int, int, int, int]  # x, y, width, height
Size = tuple[int, int]  # width, height

WINDOW_SCALE = 1.15
WINDOW_MARGIN = 28  # in pixels of the frame, so that a tiny object gets its surroundings
FILL_COLOR = (124, 116, 104)  # ImageNet's mean, which most backbones normalize to 0
REFERENCE_SIZE = 1 / 32  # of a typical box, relative to its frame


class BoxGeometry(NamedTuple):
    """The position of an object in its crop, and its shape in the frame.

    The defaults describe an object that fills a square image.

    Attributes:
        width_fraction: The box's width relative to the crop's. The box is centered.
        height_fraction: The same for the height.
        log_aspect: log(width / height) in the frame.
        log_size: log(size / REFERENCE_SIZE), where size is sqrt(box area / frame area). It does
            not depend on the frame's resolution, and is 0 for a whole image.
    """

    width_fraction: float = 1
    height_fraction: float = 1
    log_aspect: float = 0
    log_size: float = 0


def compute_context_window(box: Box) -> tuple[float, float, float, float]:
    """Return the window around `box` as (left, top, right, bottom). It may exceed the frame."""
    x, y, width, height = box
    half_width, half_height = (
        (WINDOW_SCALE * math.sqrt(side * max(width, height)) + WINDOW_MARGIN) / 2
        for side in (width, height)
    )
    center_x, center_y = x + width / 2, y + height / 2
    return (
        center_x - half_width,
        center_y - half_height,
        center_x + half_width,
        center_y + half_height,
    )


def covers_frame(box: Box, frame_size: Size) -> bool:
    return tuple(box) == (0, 0, *frame_size)


def compute_box_geometry(box: Box | None, frame_size: Size) -> BoxGeometry:
    """Return the geometry of the crop that `crop_context` cuts from a frame of `frame_size`."""
    if box is None or covers_frame(box, frame_size):
        width, height = frame_size
        width_fraction, height_fraction = (math.sqrt(side / max(frame_size)) for side in frame_size)
        return BoxGeometry(width_fraction, height_fraction, math.log(width / height))
    left, top, right, bottom = compute_context_window(box)
    _, _, width, height = box
    size = math.sqrt(width * height / math.prod(frame_size))
    return BoxGeometry(
        width_fraction=width / (right - left),
        height_fraction=height / (bottom - top),
        log_aspect=math.log(width / height),
        log_size=math.log(size / REFERENCE_SIZE),
    )


def crop_context(image: Image.Image, box: Box | None, crop_size: int) -> Image.Image:
    """Return the window around `box`, or the whole image if it is None, at `crop_size`.

    A box that covers the image is equivalent to None. Pixels outside the image have FILL_COLOR.
    """
    if box is None or covers_frame(box, image.size):
        return _pad_whole_image(image, crop_size)
    left, top, right, bottom = compute_context_window(box)
    support = math.ceil(max(right - left, bottom - top) / crop_size)  # of the resampling filter
    x, y = math.floor(left) - support, math.floor(top) - support
    canvas_size = (math.ceil(right) + support - x, math.ceil(bottom) + support - y)
    canvas = Image.new("RGB", canvas_size, FILL_COLOR)
    canvas.paste(image, (-x, -y))
    window = (left - x, top - y, right - x, bottom - y)
    return canvas.resize((crop_size, crop_size), Image.Resampling.BILINEAR, window)


def _pad_whole_image(image: Image.Image, crop_size: int) -> Image.Image:
    fractions = compute_box_geometry(None, image.size)[:2]
    width, height = (math.ceil(crop_size * fraction) for fraction in fractions)
    crop = Image.new("RGB", (crop_size, crop_size), FILL_COLOR)
    position = ((crop_size - width) // 2, (crop_size - height) // 2)
    crop.paste(image.resize((width, height), Image.Resampling.BILINEAR), position)
    return crop
