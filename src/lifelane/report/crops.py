"""Crops as JPEG thumbnails, with the geometry that is needed to draw their boxes."""

import base64
import io
import math
from typing import TypedDict

from PIL import Image

from lifelane.shards.format import SampleReference, Split, format_id
from lifelane.shards.images import compute_square_region
from lifelane.shards.params import CropRule

THUMBNAIL_SIZE = 112
JPEG_QUALITY = 85


class Crop(TypedDict):
    """An image that the page displays at `aspect_ratio`, which undoes the crop rule's stretch."""

    uri: str
    aspect_ratio: float  # width / height
    box: list[float] | None  # left, top, width and height, as fractions of the crop


def encode_data_uri(image_type: str, content: bytes) -> str:
    """Return `content` as a data URI with the MIME type `image/<image_type>`."""
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def find_samples(split: Split, ids: set[str]) -> dict[str, SampleReference]:
    """Return the samples of `split` by id, for those of `ids` that it contains."""
    return {
        sample_id: sample
        for sample in split.list_all_samples()
        if (sample_id := format_id(sample.id)) in ids
    }


def encode_crop(sample: SampleReference, rule: CropRule) -> Crop:
    image, buffer = Image.fromarray(sample.read_pixels()), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    aspect_ratio, fractions = _locate_box(sample, rule)
    return Crop(
        uri=encode_data_uri("jpeg", buffer.getvalue()),
        aspect_ratio=round(aspect_ratio, 4),
        box=fractions and [round(fraction, 4) for fraction in fractions],
    )


def _locate_box(sample: SampleReference, rule: CropRule) -> tuple[float, list[float] | None]:
    """Return the `aspect_ratio` and the `box` of the sample's `Crop`."""
    metadata = sample.read_metadata()
    box, frame_size = metadata["box"], metadata.get("frame_size")
    if rule == "context":
        width, height, log_aspect, _ = sample.read_geometry()
        fractions = [(1 - width) / 2, (1 - height) / 2, width, height] if box else None
        return math.exp(log_aspect) * height / width, fractions
    if not (box and frame_size):  # an evaluation set that 0.2.0 retained has no frame sizes
        return 1, None
    left, top, right, _ = compute_square_region(box, *frame_size)
    return 1, [value / (right - left) for value in (box[0] - left, box[1] - top, *box[2:])]
