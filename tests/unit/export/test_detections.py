"""`--boxes` reads a detector's results with their scores."""

from pathlib import Path

import pytest
from dataset_factories import DATASET_ROOT, make_frames, write_coco, write_file, write_yolo

from lifelane import LifelaneError
from lifelane.export.inputs import read_inputs

BOX = (6, 8, 16, 14)


def read_detections(boxes_name, *other_names):
    paths = [DATASET_ROOT / name for name in ("images", *other_names)]
    inputs = read_inputs(paths, DATASET_ROOT / boxes_name, Path())
    return [(item.frame.name, item.box, item.score) for items in inputs.values() for item in items]


def write_results(image_id, **fields):
    detection = {"image_id": image_id, "category_id": 3, "bbox": [6.2, 7.9, 16, 14], "score": 0.75}
    write_file("results.json", [detection | fields])


@pytest.mark.parametrize(
    ("stem", "image_id", "fields"),
    [
        ("p{}", "p2", {}),
        ("p{}", "P2.PNG", {}),
        ("p{}", 7, {"file_name": "p2.png"}),
        ("{}", 2, {}),
        ("{:012d}", 2, {}),
    ],
)
def test_results_list_names_images_by_stem_name_or_number(stem, image_id, fields):
    for frame in make_frames(stem=stem):
        frame.save("images")
    write_results(image_id, **fields)
    assert read_detections("results.json") == [(f"{stem.format(2)}.png", BOX, 0.75)]


@pytest.mark.parametrize("coco_name", ["val.json", "annotations/val.json", "images/_coco.json"])
def test_results_list_takes_ids_from_a_nearby_coco_file(coco_name):
    write_coco(make_frames(), coco_name, "images")
    write_file("other.json", {"unrelated": 1})
    write_results(2)
    assert read_detections("results.json") == [("p2.png", BOX, 0.75)]


def test_ambiguous_ids_require_the_coco_file():
    document = write_coco(make_frames(stem="{}"), "val.json", "images")
    for image in document["images"]:
        image["id"] += 1
    write_file("val.json", {"images": document["images"]})
    write_results(2)
    with pytest.raises(LifelaneError, match=r"mean different images .* Pass the COCO file"):
        read_detections("results.json")
    assert read_detections("results.json", "val.json") == [("1.png", BOX, 0.75)]


@pytest.mark.parametrize(
    ("image_id", "fields", "expected_message"),
    [(9, {}, "image_id '9' names no image"), ("p2", {"bbox": [1]}, "not a valid COCO results")],
)
def test_invalid_results_list_is_rejected(image_id, fields, expected_message):
    make_frames()[2].save("images")
    write_results(image_id, **fields)
    with pytest.raises(LifelaneError, match=expected_message):
        read_detections("results.json")


def test_empty_results_list_has_no_boxes():
    make_frames()[0].save("images")
    write_file("results.json", "[]")
    assert read_detections("results.json") == []


@pytest.mark.parametrize(
    ("row_template", "expected_score"),
    [
        ("{n} {cx} {cy} {w} {h} 0.75", 0.75),
        ("{n} 0.99 {cx} {cy} {w} {h}", 0.99),
        ("{n} {cx} {cy} {w} {h} 0.75 12", 0.75),
        ("{n} {x} {y} {r} {y} {r} {b} {x} {b} 0.75", 0.75),
        ("{n} {cx} {cy} {w} {h} 12", None),
        ("{n} {cx} {cy} {w} {h}", None),
    ],
)
def test_yolo_confidence_is_passed_on(row_template, expected_score):
    write_yolo(make_frames([0]), "images", "labels", row_template)
    assert read_detections("labels")[0] == ("p0.png", BOX, expected_score)


def test_csv_confidence_is_passed_on():
    make_frames()[0].save("images")
    write_file("boxes.csv", "file;x;y;w;h;Confidence\np0.png;6;8;16;14;0,75\n")
    assert read_detections("boxes.csv") == [("p0.png", BOX, 0.75)]
