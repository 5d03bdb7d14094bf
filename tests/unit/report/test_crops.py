"""The box that the report draws, compared with the object's pixels in the embedded crop."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from dataset_factories import DATASET_ROOT, save_image, write_file
from PIL import Image
from support import make_shards

from lifelane.report.crops import encode_crop
from lifelane.shards.format import Split

FRAME_SIZE = (320, 200)
# In the middle, and in two corners, where the square rule shifts the crop.
BOXES = [(150, 60, 20, 70), (0, 0, 90, 30), (296, 120, 24, 80)]


def find_object(crop):
    """Return the red pixels' bounding box in `crop`, as fractions of its size."""
    image = Image.open(io.BytesIO(base64.b64decode(crop["uri"].partition(",")[2])))
    red, green, _ = np.moveaxis(np.asarray(image, int), 2, 0)
    left, top, right, bottom = Image.fromarray(red - green > 128).getbbox()
    return [value / image.width for value in (left, top, right - left, bottom - top)]


def encode_training_crops(**data):
    data |= {"root": DATASET_ROOT, "crop_size": 112, "val_fraction": 0}
    split = Split(make_shards(Path("shards"), data, {"kind": "increments"}) / "train")
    return [(sample, encode_crop(sample, split.crop)) for sample in split.list_samples(1)]


@pytest.mark.parametrize("rule", ["square", "context"])
def test_box_outlines_the_object_in_its_original_aspect_ratio(rule):
    images, annotations = [], []
    for index, (x, y, width, height) in enumerate(BOXES):
        frame = Image.new("RGB", FRAME_SIZE)
        frame.paste("red", (x, y, x + width, y + height))
        save_image(frame, f"train/{index}.png")
        images.append({"id": index, "file_name": f"{index}.png"})
        annotations.append({"image_id": index, "category_id": index, "bbox": BOXES[index]})
    categories = [{"id": index, "name": f"class {index}"} for index in range(len(BOXES))]
    write_file(
        "train.json", {"images": images, "annotations": annotations, "categories": categories}
    )

    crops = encode_training_crops(source="coco", crop=rule)
    assert len(crops) == len(BOXES)
    for sample, crop in crops:
        assert crop["box"] == pytest.approx(find_object(crop), abs=0.02)
        *_, width, height = sample.read_metadata()["box"]
        displayed_ratio = crop["aspect_ratio"] * crop["box"][2] / crop["box"][3]
        assert displayed_ratio == pytest.approx(width / height, rel=0.01)


def test_whole_image_has_no_box_and_its_original_aspect_ratio():
    for name, size in {"wide": (120, 30), "tall": (40, 90)}.items():
        save_image(Image.new("RGB", size, "red"), f"train/{name}/{name}.png")
    ratios = []
    for _, crop in encode_training_crops(source="folders", crop="context"):
        assert crop["box"] is None
        *_, width, height = find_object(crop)
        ratios.append(crop["aspect_ratio"] * width / height)
    assert sorted(ratios) == pytest.approx([40 / 90, 120 / 30], rel=0.04)
