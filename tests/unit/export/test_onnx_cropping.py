"""The ONNX graph of the `context` crop rule gives the crops of `Predictor.predict`."""

import numpy as np
import pytest
from dataset_factories import make_noise_image, make_photo

from lifelane.accel.cpu.onnx_graph import create_session
from lifelane.export.onnx_cropping import build_cropping_model
from lifelane.shards.crops import convert_to_crops

CROP_SIZE = 48


@pytest.fixture(scope="module")
def session():
    return create_session(build_cropping_model(CROP_SIZE))


def crop_in_graph(session, frame, boxes):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return session.run(None, {"frame": np.asarray(frame), "boxes": boxes})


def measure_pixel_errors(outputs, expected):
    assert outputs[1] == pytest.approx(expected.geometry, abs=1e-5)
    return np.abs(outputs[0].astype(int) - expected.pixels.numpy())


@pytest.mark.parametrize("seed", range(5))
def test_fractional_and_overhanging_boxes_match_pillow(session, seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(20, 150, 2).tolist())
    frame = make_noise_image(seed, size)
    corners = rng.uniform(-10, np.array(size) - 2, (12, 2))
    boxes = np.hstack([corners, rng.uniform(2, 100, (12, 2)) - corners.clip(max=0)])
    boxes = np.vstack([boxes, (0.5, 1.5, 2.5, 3.5), (3, 3, 1, 1)]).astype(np.float32)
    expected = convert_to_crops(frame, boxes, CROP_SIZE, "context")
    errors = measure_pixel_errors(crop_in_graph(session, frame, boxes), expected)
    assert errors.max() <= 1  # a tie may be rounded in either direction
    assert errors.mean() < 0.05


@pytest.mark.parametrize("size", [(48, 48), (160, 90), (90, 40), (31, 200), (1, 1), (250, 3)])
def test_box_that_covers_frame_is_whole_image(session, size):
    frame = make_noise_image(0, size)
    boxes = [(0, 0, *size), (-5, -0.4, 1000, 1000)]
    expected = convert_to_crops([frame, frame], None, CROP_SIZE, "context")
    assert measure_pixel_errors(crop_in_graph(session, frame, boxes), expected).max() <= 1


def test_regions_larger_than_patch_are_close_to_pillow(session):
    frame = make_photo(0, (900, 500))
    boxes = [(0, 0, 900, 500), (100, 50, 600, 300), (700, 0, 200, 500)]
    expected = convert_to_crops(frame, boxes, CROP_SIZE, "context")
    errors = measure_pixel_errors(crop_in_graph(session, frame, boxes), expected)
    assert errors.mean((1, 2, 3)).max() < 0.5


@pytest.mark.parametrize(
    "box",
    [
        (40, 0, 5, 5),
        (-9, 0, 9, 5),
        (0.1, 0.2, 0.3, 0.4),
        (20, 20, -5, 5),
        (np.nan, 0, 5, 5),
        (0, 0, np.inf, 5),
    ],
)
def test_box_that_predict_rejects_is_invalid(session, box):
    boxes = [(1, 2, 3, 4), box]
    _, geometry, validity, _ = crop_in_graph(session, make_noise_image(0, (40, 30)), boxes)
    np.testing.assert_array_equal(validity, [1, np.nan])
    assert np.isfinite(geometry).all()
