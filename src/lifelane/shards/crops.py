"""A batch of crops with the geometry of their boxes, and its creation from a caller's images."""

import hashlib
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lifelane.common.errors import LifelaneError
from lifelane.shards.context import Box, BoxGeometry, Size, compute_box_geometry
from lifelane.shards.images import clip_to_size, convert_to_rgb, crop_image
from lifelane.shards.params import CropRule

type SingleImage = Image.Image | np.ndarray | Tensor
type Images = SingleImage | Sequence[SingleImage]
type Boxes = np.ndarray | Tensor | Sequence[Sequence[float]]
type Crop = tuple[np.ndarray, BoxGeometry]


def make_default_geometry(count: int) -> np.ndarray:
    """Return the geometry of `count` objects that fill their crops."""
    return np.tile(np.array(BoxGeometry(), np.float32), (count, 1))


@dataclass(frozen=True)
class Crops:
    """The input of a classifier. Indexing selects a subset.

    Attributes:
        pixels: uint8 of shape (N, H, W, 3).
        geometry: float32 of shape (N, 4) on the host, with the fields of `BoxGeometry`.
    """

    pixels: Tensor
    geometry: np.ndarray

    @classmethod
    def from_pixels(cls, pixels: Tensor) -> Crops:
        """Return crops that their objects fill."""
        return cls(pixels, make_default_geometry(len(pixels)))

    @classmethod
    def stack(cls, crops: Iterable[Crop]) -> Crops:
        """Return one batch of at least one crop."""
        pixels, geometry = zip(*crops, strict=True)
        return cls(torch.from_numpy(np.stack(pixels)), np.array(geometry, np.float32))

    @classmethod
    def concatenate(cls, batches: Sequence[Crops]) -> Crops:
        pixels = torch.cat([batch.pixels for batch in batches])
        return cls(pixels, np.concatenate([batch.geometry for batch in batches]))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: slice | list[int]) -> Crops:
        return Crops(self.pixels[rows], self.geometry[rows])

    def compute_content_hashes(self) -> np.ndarray:
        """Return an int64 hash of each crop's pixels and geometry."""
        rows = zip(self.pixels.cpu().numpy(), self.geometry, strict=True)
        digests = (hashlib.sha256(image.tobytes() + box.tobytes()).digest() for image, box in rows)
        return np.frombuffer(b"".join(digest[:8] for digest in digests), "<i8")

    def split(self, batch_size: int) -> list[Crops]:
        return [self[start : start + batch_size] for start in range(0, len(self), batch_size)]

    def to(self, device: torch.device) -> Crops:
        return Crops(self.pixels.to(device, non_blocking=device.type == "cuda"), self.geometry)


def iter_image_crops(
    image: Image.Image, boxes: Iterable[Box | None], crop_size: int, rule: CropRule
) -> Iterator[Crop]:
    """Yield the pixels and the geometry of each of `boxes`."""
    for box in boxes:
        geometry = compute_box_geometry(box, image.size) if rule == "context" else BoxGeometry()
        yield np.asarray(crop_image(image, box, crop_size, rule)), geometry


def convert_to_crops(
    images: Images, boxes: Boxes | None, crop_size: int, rule: CropRule, bit_depth: int = 0
) -> Crops:
    """Return new crops of whole `images`, or of `boxes` if `images` is their frame.

    Raises:
        LifelaneError: If an image is not uint8 RGB, or a box is not within the frame.
    """
    shape = (crop_size, crop_size, 3)
    if boxes is not None:
        frame = _convert_frame(images, bit_depth)
        crops = list(iter_image_crops(frame, _convert_boxes(boxes, frame.size), crop_size, rule))
    elif isinstance(images, Image.Image):
        raise LifelaneError("images: expected a batch, but got a single image. Wrap it in a list.")
    elif not np.iterable(images):
        raise LifelaneError(f"images is {reprlib.repr(images)}. Pass a list or an array of images.")
    elif isinstance(images, np.ndarray | Tensor) and images.shape[1:] == shape:
        return Crops.from_pixels(_copy_pixels(images))
    else:
        frames = (_convert_to_image(image, bit_depth) for image in images)
        crops = [next(iter_image_crops(frame, [None], crop_size, rule)) for frame in frames]
    if not crops:
        return Crops.from_pixels(torch.empty(0, *shape, dtype=torch.uint8))
    return Crops.stack(crops)


def _copy_pixels(images: np.ndarray | Tensor) -> Tensor:
    pixels = images.clone() if isinstance(images, Tensor) else torch.from_numpy(images.copy())
    if pixels.dtype != torch.uint8:
        raise LifelaneError(f"images: the dtype is {pixels.dtype}. Pass uint8 RGB, from 0 to 255.")
    return pixels.contiguous()


def _convert_frame(frame: Images, bit_depth: int) -> Image.Image:
    if isinstance(frame, Sequence):
        raise LifelaneError("images: with `boxes`, pass their one frame instead of a list.")
    return _convert_to_image(frame, bit_depth)


def _convert_to_image(image: Any, bit_depth: int) -> Image.Image:
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
    else:
        image = _convert_array(np.asarray(image.cpu() if isinstance(image, Tensor) else image))
    if 0 in image.size:
        raise LifelaneError(f"images: an element is {image.width}x{image.height}. Remove it.")
    return convert_to_rgb(image, bit_depth)


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        raise LifelaneError(
            f"images: an element has dtype {array.dtype} and shape {array.shape}. Each image must "
            "be a PIL image, or uint8 RGB of shape (H, W, 3)."
        )
    return Image.fromarray(array)


def _convert_boxes(boxes: Boxes, frame_size: Size) -> list[Box]:
    """Return `boxes` rounded and clipped to the frame, as the boxes of a dataset are."""
    remedy = "Pass one row of (x, y, width, height) in pixels per object."
    try:
        rows = np.asarray(boxes.tolist() if isinstance(boxes, Tensor) else boxes, float)
        clipped = [clip_to_size(row, frame_size) for row in rows.tolist()]
    except TypeError, ValueError, OverflowError:
        raise LifelaneError(f"boxes: expected finite numbers of shape (N, 4). {remedy}") from None
    for row, box in zip(rows.tolist(), clipped, strict=True):
        if 0 in box[2:]:
            width, height = frame_size
            raise LifelaneError(
                f"boxes: {row} covers no whole pixel of the {width}x{height} frame. {remedy}"
            )
    return clipped
