"""The `context` crop and its geometry, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import roi_align

from lifelane import LifelaneError
from lifelane.shards.context import (
    FILL_COLOR,
    compute_box_geometry,
    compute_context_window,
    crop_context,
)
from lifelane.shards.crops import convert_to_crops

RED, BLUE = (255, 0, 0), (0, 0, 255)


def make_frame(box, size=(400, 300)):
    x, y, width, height = box
    frame = Image.new("RGB", size, BLUE)
    frame.paste(RED, (x, y, x + width, y + height))
    return frame


def test_window_and_geometry_of_a_tall_box():
    # The sides are 1.15 * sqrt(25 * 100) + 28 = 85.5 and 1.15 * 100 + 28 = 143.
    box = (100, 50, 25, 100)
    assert compute_context_window(box) == pytest.approx((69.75, 28.5, 155.25, 171.5))
    # The box has 1/16 of the frame's side, which is twice the reference size.
    expected = (25 / 85.5, 100 / 143, math.log(1 / 4), math.log(2))
    assert compute_box_geometry(box, (1000, 640)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_geometry_locates_the_box_in_the_crop(seed):
    rng = np.random.default_rng(seed)
    box = (*rng.integers(0, 150, 2).tolist(), *rng.integers(8, 150, 2).tolist())
    is_red = np.asarray(crop_context(make_frame(box), box, 100))[..., 0] > 160
    geometry = compute_box_geometry(box, (400, 300))
    for mask, fraction in ((is_red[50], geometry[0]), (is_red[:, 50], geometry[1])):
        first, last = np.flatnonzero(mask)[[0, -1]]
        assert (first, last + 1) == pytest.approx((50 - 50 * fraction, 50 + 50 * fraction), abs=2)


def test_crop_matches_roi_align_at_fractional_coordinates():
    pixels = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)
    box = (30, 31, 11, 20)
    window = torch.tensor([compute_context_window(box)])
    frame = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    expected = roi_align(frame, [window], 64, sampling_ratio=1, aligned=True)[0].permute(1, 2, 0)
    actual = np.asarray(crop_context(Image.fromarray(pixels), box, 64))
    np.testing.assert_allclose(actual, expected, atol=1.1)


def test_window_is_filled_instead_of_shifted_at_the_border():
    box = (0, 0, 20, 20)
    crop = crop_context(make_frame(box), box, 51)  # the window's side, so the box starts at 15.5
    colors = [crop.getpixel((index, index)) for index in (14, 16, 34, 36)]
    assert colors == [FILL_COLOR, RED, RED, BLUE]


def test_whole_image_keeps_its_edges():
    image = make_frame((0, 0, 40, 100), size=(400, 100))
    crop = crop_context(image, None, 40)  # sqrt(100 / 400) of its height is covered
    assert [crop.getpixel((1, y)) for y in (9, 10, 29, 30)] == [FILL_COLOR, RED, RED, FILL_COLOR]
    assert compute_box_geometry(None, image.size) == pytest.approx((1, 0.5, math.log(4), 0))


def test_box_that_covers_frame_is_whole_image():
    image, box = make_frame((0, 0, 40, 100), size=(400, 100)), (0, 0, 400, 100)
    assert crop_context(image, box, 40) == crop_context(image, None, 40)
    assert compute_box_geometry(box, image.size) == compute_box_geometry(None, image.size)


def test_shape_does_not_depend_on_the_resolution():
    small = compute_box_geometry((5, 5, 30, 10), (320, 200))
    assert compute_box_geometry((15, 15, 90, 30), (960, 600))[2:] == pytest.approx(small[2:])


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_boxes_are_rounded_and_clipped(convert):
    frame = make_frame((0, 10, 30, 40))
    actual = convert_to_crops(frame, convert([[-5.0, 9.8, 35.2, 40.0]]), 16, "context")
    expected = convert_to_crops(np.asarray(frame), [(0, 10, 30, 40)], 16, "context")
    assert actual.compute_content_hashes() == expected.compute_content_hashes()
    assert not len(convert_to_crops(frame, convert([]), 16, "context"))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([1, 2, 3, 4], "shape"),
        ([[1, 2, 3]], "shape"),
        ([[1, 2, 3, math.nan]], "finite"),
        ([[500, 2, 3, 4]], "no whole pixel of the 400x300 frame"),
        ([[0.1, 0.2, 0.3, 0.4]], "in pixels"),
    ],
)
def test_invalid_boxes_are_rejected(boxes, message):
    with pytest.raises(LifelaneError, match=message):
        convert_to_crops(make_frame((0, 0, 1, 1)), boxes, 16, "context")
