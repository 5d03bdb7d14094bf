"""The filters and validation that apply to every format."""

import pytest
from dataset_factories import (
    SIX_PER_CLASS,
    CocoDataset,
    CroppedDataset,
    make_frames,
    write_coco,
    write_file,
    write_yolo,
    write_yolo_description,
)
from support import load_json

from lifelane import LifelaneError


def test_duplicate_boxes_are_dropped_and_counted():
    write_yolo(make_frames(), "images/train", "labels/train", "{n} {cx} {cy} {w} {h}\n" * 2)
    write_yolo_description(train="images/train")
    cropped = CroppedDataset("yolo")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {"repeated box": 12}


@pytest.mark.parametrize("name", ["", " ", None])
def test_empty_coco_class_name_is_rejected(name):
    document = write_coco(make_frames(), "train.json", "train")
    document["categories"][0]["name"] = name
    write_file("train.json", document)
    with pytest.raises(LifelaneError, match="p0.png has an annotation with an empty class name"):
        CroppedDataset("coco")


def test_empty_yolo_class_name_is_rejected():
    write_yolo(make_frames(), "images/train", "labels/train")
    write_yolo_description(train="images/train", names="\n  0:\n  1: moss")
    with pytest.raises(LifelaneError, match="empty class name"):
        CroppedDataset("yolo")


def test_min_area_and_drop_occluded_filter_boxes():
    dataset = CocoDataset()
    dataset.train["annotations"][1]["attributes"] = {"occluded": True}
    manifest = load_json(dataset.make_shards(min_area=400, drop_occluded=True) / "manifest.json")
    assert manifest["dropped"] == {"occluded box": 1, "box smaller than data.min_area": 15}
