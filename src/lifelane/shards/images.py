"""Decoding image files to 8-bit RGB, and cropping them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.shards.context import Box, Size, crop_context
from lifelane.shards.params import CropRule

CROP_MARGIN = 5
SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
NEAR_WHITE_THRESHOLD = 224
MAX_INLINE_ERRORS = 20
MISSING_IMAGE_REASON = "is annotated but does not exist"
MAX_SATURATED_FRACTION = 0.01  # hot pixels may exceed a dataset's bit depth
STRIP_HEIGHT = 256

AXIS_SWAPPING_ORIENTATIONS = range(5, 9)
# For each EXIF orientation, the transposition from displayed to stored.
INVERSE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class InvalidImageError(LifelaneError):
    """An image that is missing, cannot be decoded, or does not have the annotated size."""

    @property
    def reason(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.reason}. Replace or remove the image."


@dataclass(slots=True, eq=False)
class Frame:
    """An image file and its metadata."""

    path: Path
    name: str
    size: Size | None = None  # the image size that the annotations state
    attributes: dict[str, str] = field(default_factory=dict)
    archive: Path | None = None  # the source archive, if `path` is an extracted copy
    ignores_orientation: bool = False  # whether the boxes refer to the stored pixels, without EXIF
    bit_depth: int = 0  # the scale of an image with more than 8 bits, or 0 to infer it

    def __str__(self) -> str:
        return f"{self.name} in {self.archive}" if self.archive else str(self.path)

    def set_subdirectory(self, subdirectory: str) -> Frame:
        """Store `subdirectory` as an attribute that `scenario.by` can select, and return self."""
        if subdirectory:
            self.attributes.setdefault("folder", subdirectory)
        return self


def _infer_bit_depth(values: np.ndarray) -> int:
    """Return the number of significant bits in a 16-bit image.

    Cameras store 10, 12 or 14 bits in 16. Scaled as 16-bit data, such images are almost black.
    """
    is_scaled_from_8_bits = any(not (values % factor).any() for factor in (256, 257))
    if is_scaled_from_8_bits and len(np.unique(values)) > 2:  # fewer levels may be a coincidence
        return 16
    return next(bit_depth for bit_depth in SENSOR_BIT_DEPTHS if values.max() < 2**bit_depth)


def _convert_to_8_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() < 2**16:
        raise LifelaneError(
            f"pixel values range from {values.min()} to {values.max()}, so the black and white "
            "levels are unknown; save the image with 8 or 16 bits per channel"
        )
    if image.mode == "F" and values.max() <= 1:
        return Image.fromarray((values * 255).round().astype(np.uint8))
    bit_depth = bit_depth or _infer_bit_depth(values)
    if (values > 2**bit_depth - 1).mean() > MAX_SATURATED_FRACTION:
        raise LifelaneError(
            f"pixel values reach {values.max()}, but the earlier data has {bit_depth} bits; "
            "rescale the image, or start again from all the data with `lifelane use`"
        )
    converted = Image.fromarray(np.minimum(values // 2 ** (bit_depth - 8), 255).astype(np.uint8))
    converted.info["bit_depth"] = bit_depth
    return converted


def get_bit_depth(image: Image.Image) -> int:
    """Return the depth from which `convert_to_rgb` scaled `image`, or 0 if it did not."""
    return int(image.info.get("bit_depth", 0))


def _composite_on_background(image: Image.Image, color: str) -> Image.Image:
    """Composite in strips, because a whole RGBA copy takes four bytes per pixel."""
    output = Image.new("RGB", image.size)
    for top in range(0, image.height, STRIP_HEIGHT):
        strip = image.crop((0, top, image.width, min(top + STRIP_HEIGHT, image.height)))
        background = Image.new("RGBA", strip.size, color)
        output.paste(Image.alpha_composite(background, strip.convert("RGBA")), (0, top))
    return output


def convert_to_rgb(image: Image.Image, bit_depth: int = 0) -> Image.Image:
    """Return an image of any Pillow mode as the 8-bit RGB that a viewer displays.

    A transparent image gets a white background, or a black one if its content is white too. An
    image with more than 8 bits is scaled from `bit_depth`, or if that is 0 from its own maximum.
    """
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):  # convert() would clip to white
        image = _convert_to_8_bits(image, bit_depth)
    if image.has_transparency_data:  # convert() would reveal the colors of transparent pixels
        composite = _composite_on_background(image, "white")
        if np.min(composite.getextrema()) < NEAR_WHITE_THRESHOLD:
            return composite
        del composite
        return _composite_on_background(image, "black")
    return image if image.mode == "RGB" else image.convert("RGB")


def clip_to_size(box: Sequence[float], size: Size) -> Box:
    """Return `box` rounded and clipped to an image of `size`. Outside it, a side becomes 0."""
    x, y, width, height = map(round, box)
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + width, size[0]), min(y + height, size[1])
    return left, top, max(right - left, 0), max(bottom - top, 0)


def compute_square_region(
    box: Box, image_width: int, image_height: int
) -> tuple[int, int, int, int]:
    """Return the challenge's square around `box` as (left, top, right, bottom).

    The square is shrunk and shifted as needed to fit inside the image.
    """
    x, y, width, height = box
    max_half_side = min(image_width, image_height) // 2 - 1
    half_side = max(1, min(max(width, height) // 2 + CROP_MARGIN, max_half_side))
    side = 2 * half_side
    left = max(0, min(x + width // 2 - half_side, image_width - 1 - side))
    top = max(0, min(y + height // 2 - half_side, image_height - 1 - side))
    return left, top, left + side, top + side


def crop_image(
    image: Image.Image, box: Box | None, crop_size: int, rule: CropRule = "square"
) -> Image.Image:
    """Return the crop of `box`, or of the whole image if it is None, at `crop_size`."""
    if rule == "context":
        return crop_context(image, box, crop_size)
    if box is None:
        return ImageOps.fit(image, (crop_size, crop_size), Image.Resampling.BICUBIC)
    square = image.crop(compute_square_region(box, image.width, image.height))
    return square.resize((crop_size, crop_size), Image.Resampling.BICUBIC)


@contextmanager
def _open_image(frame: Frame) -> Iterator[Image.Image]:
    """Yield the undecoded image, and translate any error in the block to InvalidImageError."""
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF with its width and height swapped.
        with frame.path.open("rb") as file:
            yield Image.open(file)
    except FileNotFoundError:
        raise InvalidImageError(f"{frame} {MISSING_IMAGE_REASON}") from None
    except MemoryError:
        raise InvalidImageError(f"{frame} does not fit in memory when decoded") from None
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise InvalidImageError(f"{frame} cannot be read as an image ({cause})") from None


def _read_orientation(image: Image.Image) -> int:
    # The base method reads only the header. PNG's override decodes the pixels to find later chunks.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def read_size_and_orientation(frame: Frame) -> tuple[Size, int]:
    """Return the displayed size and the EXIF orientation, without decoding the pixels."""
    with _open_image(frame) as image:
        orientation = _read_orientation(image)
        # Pillow has already applied the orientation to the size of a TIFF.
        is_transposed = orientation in AXIS_SWAPPING_ORIENTATIONS and image.format != "TIFF"
        return (image.height, image.width) if is_transposed else image.size, orientation


def decode_frame(frame: Frame) -> Image.Image:
    """Return the frame as RGB, in the orientation that its boxes refer to.

    Raises:
        InvalidImageError: If the file cannot be decoded, or its size differs from `frame.size`.
    """
    with _open_image(frame) as image:
        orientation = _read_orientation(image)
        image.load()
        if orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        image = convert_to_rgb(image, frame.bit_depth)
    if frame.ignores_orientation and orientation in INVERSE_TRANSPOSITIONS:
        image = image.transpose(INVERSE_TRANSPOSITIONS[orientation])
    if frame.size is None or frame.size == image.size:
        return image
    raise InvalidImageError(
        f"{frame} is {image.width}x{image.height}, but its boxes were drawn on "
        f"{frame.size[0]}x{frame.size[1]}"
    )


def raise_image_errors(reasons: Sequence[str]) -> None:
    """Raise one error for all `reasons`, if any, so that the user can fix all images at once."""
    if not reasons:
        return
    summary = "; ".join(reasons)
    if len(reasons) > MAX_INLINE_ERRORS:
        print("\n".join(map(sanitize_text, reasons)), file=sys.stderr)
        summary = f"{reasons[0]}, the first of the {len(reasons)} images listed above"
    remedy = "Replace or remove each image."
    if any(reason.endswith(MISSING_IMAGE_REASON) for reason in reasons):
        remedy += " Images are searched for only inside the dataset directory."
    raise LifelaneError(f"{summary}. {remedy}")


def iter_valid_results[Result](results: Iterable[Result | InvalidImageError]) -> Iterator[Result]:
    """Yield `results` up to the first error, then collect the remaining errors and raise all."""
    reasons = []
    for result in results:
        if isinstance(result, InvalidImageError):
            reasons.append(result.reason)
        elif not reasons:
            yield result
    raise_image_errors(reasons)
