"""A decoded frame matches what an image viewer displays, or the file is rejected."""

from unittest.mock import Mock

import numpy as np
import pytest
from dataset_factories import (
    DATASET_ROOT,
    CroppedDataset,
    make_frames,
    make_noise_image,
    save_image,
    write_class_directories,
    write_coco,
    write_file,
    write_yolo,
    write_yolo_description,
)
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from lifelane import LifelaneError
from lifelane.formats.registry import read_dataset
from lifelane.shards.images import (
    Frame,
    compute_square_region,
    decode_frame,
    read_size_and_orientation,
)
from lifelane.shards.params import DataParams

GRAY_RAMP = np.arange(256).reshape(16, 16)


def decode_red_channel(path, annotated_size=None):
    return np.asarray(decode_frame(Frame(path, path.name, annotated_size)))[..., 0]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((100, 200, 40, 60), (85, 195, 155, 265)),
        ((101, 201, 41, 61), (86, 196, 156, 266)),
        ((-7, -3, 90, 50), (0, 0, 100, 100)),
        ((1880, 1040, 40, 40), (1869, 1029, 1919, 1079)),
        ((1850, 500, 81, 33), (1829, 471, 1919, 561)),
        ((300, 10, 1500, 1060), (511, 1, 1589, 1079)),
    ],
)
def test_square_region_matches_the_challenge(box, expected):
    assert compute_square_region(box, 1920, 1080) == expected


def test_square_region_stays_inside_the_image():
    cases = np.random.default_rng(0).integers([4, 4, -20, -20, 1, 1], 300, (2000, 6))
    for width, height, *box in cases:
        left, top, right, bottom = compute_square_region(box, width, height)
        assert 0 <= left < right < width
        assert 0 <= top < bottom < height
        assert right - left == bottom - top


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_high_bit_depth_grayscale_keeps_its_contrast(bit_depth, suffix):
    values = GRAY_RAMP << (bit_depth - 8) | (bit_depth > 8)
    path = save_image(Image.fromarray(values.astype(np.uint16)), f"gray.{suffix}")
    assert np.array_equal(decode_red_channel(path), GRAY_RAMP)


def test_dark_image_scaled_to_16_bits_stays_dark():
    path = save_image(Image.fromarray((GRAY_RAMP // 8 * 257).astype(np.uint16)), "dark.png")
    assert np.array_equal(decode_red_channel(path), GRAY_RAMP // 8)


def test_floating_point_image_is_scaled_unless_negative():
    values = (GRAY_RAMP / 255).astype(np.float32)
    path = save_image(Image.fromarray(values), "a.tif")
    assert np.array_equal(decode_red_channel(path), GRAY_RAMP)
    with pytest.raises(LifelaneError, match="b.tif cannot be read.*values range from -1"):
        decode_red_channel(save_image(Image.fromarray(values - 1), "b.tif"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("foreground", "expected_background"), [(0, 255), (255, 0)])
def test_transparent_image_gets_a_contrasting_background(mode, foreground, expected_background):
    color = (foreground,) * 3
    image = Image.new("RGBA", (9, 9), (*color, 0))
    image.putpixel((4, 4), (*color, 255))
    pixels = decode_red_channel(save_image(image.convert(mode), "drawing.png"))
    assert (pixels[4, 4], pixels[0, 0]) == (foreground, expected_background)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.tif", {}), ("b.tif", {"compression": "tiff_lzw"})]
)
def test_exif_orientation_is_applied_once(orientation, name, options):
    stored = make_noise_image(0, (12, 7)).convert("L")
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    displayed = ImageOps.exif_transpose(stored)
    path = save_image(stored, name, exif=stored.getexif(), **options)
    assert read_size_and_orientation(Frame(path, name)) == (displayed.size, orientation)
    assert np.array_equal(decode_red_channel(path, displayed.size), displayed)
    frame = Frame(path, name, stored.size, ignores_orientation=True)
    assert np.array_equal(np.asarray(decode_frame(frame))[..., 0], stored)


def test_tall_transparent_image_is_composited_completely():
    image = make_noise_image(0, (5, 600))
    image.putalpha(make_noise_image(1, image.size).convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert np.array_equal(decode_red_channel(save_image(image, "a.png")), expected.getchannel("R"))


def test_image_that_exceeds_memory_is_named(monkeypatch):
    path = save_image(make_noise_image(0), "a.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", Mock(side_effect=MemoryError))
    with pytest.raises(LifelaneError, match="a.png does not fit in memory"):
        decode_red_channel(path)


def test_reading_yolo_annotations_decodes_no_image(monkeypatch):
    write_yolo(make_frames(), "images", "labels")
    write_yolo_description(train="images")
    decoded = []
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda image: decoded.append(image))
    dataset = read_dataset(DataParams(source="yolo", root=DATASET_ROOT), DATASET_ROOT / "unused")
    assert dataset.splits["train"][0].box == (6, 8, 16, 14)
    assert not decoded


def test_uncommon_image_formats_are_read_or_counted_as_dropped():
    write_class_directories()
    for seed, suffix in enumerate(("jp2", "mpo", "tiff", "webp")):
        save_image(make_noise_image(seed), f"fern/rare.{suffix}")
    write_file("fern/phone.HEIC", "")
    dataset = CroppedDataset("folders")
    assert dataset.class_counts["fern"] == 10
    assert dataset.dropped == {"image in a format that Pillow cannot read": 1}


def test_error_names_all_invalid_images():
    write_coco(make_frames(), "train.json", "train")
    write_file("train/p0.png", "")
    write_file("train/p2.png", (DATASET_ROOT / "train/p2.png").read_bytes()[:900])
    (DATASET_ROOT / "train/p5.png").unlink()
    with pytest.raises(LifelaneError) as error:
        CroppedDataset("coco")
    assert [index for index in range(6) if f"p{index}.png" in str(error.value)] == [0, 2, 5]


def test_many_invalid_images_are_listed_on_stderr(capsys):
    write_class_directories()
    for index in range(30):
        write_file(f"fern/invalid{index}.jpg", str(index))
    with pytest.raises(LifelaneError, match="30 images listed above"):
        CroppedDataset("folders")
    assert capsys.readouterr().err.count("cannot be read") == 30
