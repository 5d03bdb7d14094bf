"""Box conversion and validation. A box is (x, y, width, height) in pixels."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from itertools import cycle
from operator import mul
from typing import Annotated

import numpy as np
from pydantic import Field

from lifelane.common.errors import LifelaneError
from lifelane.shards.images import (
    Box,
    Frame,
    InvalidImageError,
    Size,
    clip_to_size,
    read_size_and_orientation,
)

OVERFLOW_TOLERANCE = 0.05  # the fraction of the frame by which a valid box may exceed its edge
ROUNDING_TOLERANCE = 2  # pixels
MAX_COORDINATE = 1e9
PLACEHOLDER_SIZE = (100_000, 100_000)  # of an unreadable image
MAX_OUTLIER_COUNT = 3  # this many invalid boxes are no evidence of another convention
MIN_EVIDENCE_RATIO = 20  # invalid boxes in the expected convention per invalid box in another

Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE, lt=MAX_COORDINATE, allow_inf_nan=False)]
Coordinates = Sequence[float]


class BoxConvention(StrEnum):
    """The meaning of a box's four numbers."""

    CORNERS = "[left, top, right, bottom]"
    ORIGIN = "[left, top, width, height]"
    CENTER = "[center x, center y, width, height]"

    def convert_box[Value: (float, np.ndarray)](self, values: Sequence[Value]) -> list[Value]:
        """Return `values` as x, y, width and height. Swapped corners give a negative side."""
        x, y, third, fourth = values
        if self is BoxConvention.CORNERS:
            return [x, y, third - x, fourth - y]
        if self is BoxConvention.CENTER:
            return [x - third / 2, y - fourth / 2, third, fourth]
        return [x, y, third, fourth]


def parse_coordinate(text: str, location: str) -> float:
    """Parse a number with a decimal point or comma. `location` starts the error message."""
    with suppress(ValueError):
        if abs(value := float(text.replace(",", "."))) < MAX_COORDINATE:
            return value
    raise LifelaneError(f"{location} is {text[:60]!r}. Write a coordinate in pixels.")


def parse_rotation(value: object) -> float:
    """Return CVAT's `rotation` in degrees, or 0 for a user-defined attribute that is no angle."""
    with suppress(ValueError):
        if value and abs(degrees := float(str(value))) <= 360:
            return degrees
    return 0


def parse_score(value: object) -> float | None:
    """Return a detector's confidence, or None if `value` is no number."""
    with suppress(ValueError):
        if abs(score := float(str(value).replace(",", "."))) < MAX_COORDINATE:
            return score
    return None


def parse_size(width: object, height: object) -> Size | None:
    """Return a declared image size, or None if it is missing or 0, as some tools write it."""
    matches = [
        re.fullmatch(r"\s*([1-9]\d{0,8})([.,]0+)?\s*", str(side)) for side in (width, height)
    ]
    return (int(matches[0][1]), int(matches[1][1])) if matches[0] and matches[1] else None


def get_frame_size(frame: Frame) -> Size | None:
    """Return `frame.size`, reading it from the image if necessary.

    Return None for an unreadable image, so that cropping can report all such images together.
    """
    if frame.size is None:
        with suppress(InvalidImageError):
            frame.size, _ = read_size_and_orientation(frame)
    return frame.size


def scale_to_pixels(values: Coordinates, frame: Frame) -> list[float]:
    """Return normalized `values`, which alternate between x and y, in the pixels of `frame`."""
    # An unreadable image has no size. Its boxes must not be empty, so that cropping reports it.
    return list(map(mul, values, cycle(get_frame_size(frame) or PLACEHOLDER_SIZE)))


def round_box(box: Coordinates) -> Box:
    x, y, width, height = map(round, box)
    return x, y, width, height


def compute_bounds(points: Coordinates) -> Coordinates | None:
    """Return the bounding box of `points`, given as x1, y1, x2, y2, ...; None if fewer than two."""
    if len(points) < 4:
        return None
    xs, ys = points[0::2], points[1::2]
    return BoxConvention.CORNERS.convert_box((min(xs), min(ys), max(xs), max(ys)))


def compute_rotated_bounds(box: Coordinates, degrees: float) -> Coordinates:
    """Return the axis-aligned bounds of `box` after a rotation about its center."""
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    new_width, new_height = width * cos + height * sin, width * sin + height * cos
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height


def clip_box(box: Coordinates, frame_size: Size | None) -> Box:
    """Return `box` rounded and clipped to its frame. Its corners may be swapped."""
    x, y, width, height = round_box(box)
    sorted_box = (min(x, x + width), min(y, y + height), abs(width), abs(height))
    return clip_to_size(sorted_box, frame_size or PLACEHOLDER_SIZE)


def is_empty_box(box: Box | None) -> bool:
    return box is not None and 0 in box[2:]


def _convert_boxes(values: np.ndarray, convention: BoxConvention) -> list[np.ndarray]:
    """Return the origins and the sides of the boxes in the rows of `values`."""
    return np.hsplit(np.column_stack(convention.convert_box(list(values.T))), 2)


def _find_invalid_boxes(
    values: np.ndarray, sizes: np.ndarray, convention: BoxConvention
) -> np.ndarray:
    """Return which `values`, read in `convention`, have a negative side or exceed `sizes`."""
    origins, sides = _convert_boxes(values, convention)
    overflows = np.maximum(-origins, origins + sides - sizes)
    return np.asarray(((sides < 0) | (overflows > ROUNDING_TOLERANCE)).any(axis=1))


def validate_box_convention(
    boxes: Sequence[tuple[Coordinates, Frame]], convention: BoxConvention, source: object
) -> None:
    """Raise if `boxes` do not appear to be in `convention`.

    Any convention parses without error, so only the statistics of a whole file reveal it.

    Args:
        boxes: The four numbers of each box, in pixels, and its frame, which must have a size.
        convention: The convention of the format.
        source: The annotation file or directory, for the error message.
    """
    if not boxes:
        return
    values = np.array([box for box, _ in boxes], float)
    sizes = np.array([frame.size for _, frame in boxes])

    def make_error(is_invalid: np.ndarray, cause: str, remedy: str) -> LifelaneError:
        index = int(is_invalid.argmax())
        return LifelaneError(
            f"{source}: {is_invalid.sum()} of {len(boxes)} boxes {cause}; one is "
            f"[{', '.join(f'{value:g}' for value in values[index])}] in {boxes[index][1].name}. "
            f"Write each box as {convention}{remedy}."
        )

    is_normalized = (values.max(axis=1) > 0) & (values.max(axis=1) < 2)
    if is_normalized.mean() > 0.5:
        raise make_error(is_normalized, "appear to be normalized to [0, 1]", " in pixels")
    is_invalid = _find_invalid_boxes(values, sizes, convention)
    if is_invalid.sum() <= MAX_OUTLIER_COUNT:
        return
    if alternatives := [
        other
        for other in BoxConvention
        if _find_invalid_boxes(values, sizes, other).sum() * MIN_EVIDENCE_RATIO <= is_invalid.sum()
    ]:
        cause = f"fit their image only if read as {' or '.join(alternatives)}"
        raise make_error(is_invalid, cause, ", clipped to the image")
    origins, sides = _convert_boxes(values, convention)
    is_out_of_bounds = (origins + sides > sizes * (1 + OVERFLOW_TOLERANCE)).any(axis=1)
    if is_out_of_bounds.sum() > max(len(boxes) / 2, MAX_OUTLIER_COUNT):
        raise make_error(is_out_of_bounds, "exceed the image bounds", ", at the image's size")
