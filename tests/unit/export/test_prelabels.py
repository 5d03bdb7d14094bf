"""`lifelane predict` writes pre-labels that the readers read back, and replaces no labels."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from dataset_factories import (
    DATASET_ROOT,
    make_frames,
    make_noise_image,
    save_image,
    write_coco,
    write_file,
)
from dvc_support import run_lifelane
from PIL import ExifTags, Image
from support import SHALLOW_MODEL, load_json, make_images, make_learner, read_directory_files

from lifelane.export.inputs import iter_crops, read_inputs
from lifelane.formats.registry import detect_export_layout, read_dataset
from lifelane.shards.params import DataParams

CLASS_NAMES = ["=1+1", "no", "a: b, #é", "010"]
INPUTS = (DATASET_ROOT / "images", "--boxes", DATASET_ROOT / "boxes.json")


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    learner, labels = make_learner("feature_replay", model=SHALLOW_MODEL), [0, 1, 2, 3] * 4
    learner.observe(make_images(labels), [CLASS_NAMES[label] for label in labels])
    learner.export(path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return path


@pytest.fixture
def predict(model_path):
    def run_predict(*arguments, expect_failure=False):
        arguments = ("predict", "--model", model_path, *arguments)
        return run_lifelane(*arguments, expect_failure=expect_failure)

    return run_predict


def read_export(path):
    """Return (file name, box, label) of each annotation, as `lifelane update` reads them."""
    layout = detect_export_layout(Path(path), "coco", [])
    annotations = read_dataset(DataParams(**layout), Path()).iter_annotations()
    return sorted((item.frame.path.name, item.box, item.label) for item in annotations)


@pytest.mark.parametrize("output_format", ["coco", "yolo"])
def test_prelabels_are_read_back_with_equal_boxes_and_classes(predict, output_format):
    rng, document = np.random.default_rng(0), {"images": [], "annotations": []}
    for index, name in enumerate(["a b.png", "é.v2.JPG", "val/c.png", "images/d.png"]):
        size = rng.integers(30, 300, 2)
        save_image(make_noise_image(index, size), f"images/{name}")
        document["images"].append({"id": index, "file_name": name})
        for corners in np.sort(rng.integers(size, size=(5, 2, 2)), 1):
            box = [*corners[0].tolist(), *(corners[1] - corners[0] + 1).tolist()]
            document["annotations"].append({"image_id": index, "bbox": box})
    write_file("boxes.json", document)
    predict(*INPUTS, "-o", "records.json")
    keys = ("x", "y", "width", "height")
    expected = sorted(
        (Path(record["image"]).name, tuple(map(record.get, keys)), record["class"])
        for record in load_json("records.json")
    )
    path = DATASET_ROOT / "prelabels.json" if output_format == "coco" else "prelabels"
    predict(*INPUTS, "--format", output_format, "-o", path)
    assert len(expected) == 20
    assert read_export(path) == expected


def test_coco_file_has_standard_keys_scores_and_frame_attributes(predict):
    document = write_coco(make_frames([0]), "boxes.json", "images")
    document["images"][0]["seq_id"], document["annotations"][0]["score"] = "burst 1", 0.25
    write_file("boxes.json", document)
    output = json.loads(predict(*INPUTS, "--format", "COCO"))
    assert output["images"] == [
        {"id": 1, "file_name": "p0.png", "width": 80, "height": 50, "seq_id": "burst 1"}
    ]
    assert [category["id"] for category in output["categories"]] == [1, 2, 3, 4]
    expected = {"id": 1, "image_id": 1, "bbox": [6, 8, 16, 14], "area": 224, "iscrowd": 0}
    assert output["annotations"][0].items() >= (expected | {"score": 0.25}).items()
    assert "score" not in output["annotations"][1]


def test_whole_images_become_image_labels_in_coco_only(predict):
    for frame in make_frames():
        frame.save("photos")
    photos = (DATASET_ROOT / "photos").absolute()
    predict(photos, "--format", "coco", "-o", photos / "labels.json")
    assert load_json(photos / "labels.json")["images"][0]["file_name"] == "p0.png"
    assert [row[:2] for row in read_export(photos)] == [(f"p{i}.png", None) for i in range(6)]
    message = predict(photos, "--format", "yolo", "-o", "out", expect_failure=True)
    assert "requires boxes" in message


@pytest.mark.parametrize("declared_size", [(40, 60), (60, 40)], ids=["displayed", "stored"])
@pytest.mark.parametrize("output_format", ["coco", "yolo"])
def test_prelabels_of_exif_rotated_frame_give_the_same_crop(predict, output_format, declared_size):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(make_noise_image(0, (60, 40)), "images/a.png", exif=exif)
    image = {"id": 1, "file_name": "a.png", "width": declared_size[0], "height": declared_size[1]}
    annotations = [{"image_id": 1, "bbox": [2, 5, 20, 10]}]
    write_file("boxes.json", {"images": [image], "annotations": annotations})
    predict(*INPUTS, "--format", output_format, "-o", path := Path(f"{output_format}.json"))
    original = read_inputs([INPUTS[0]], INPUTS[2], Path())
    copy = read_inputs([INPUTS[0]] if output_format == "coco" else [], path, Path())
    ((expected, _),), ((actual, _),) = (iter_crops(item, 16, "square") for item in (original, copy))
    assert (actual == expected).all()


def test_yolo_rejects_frames_that_share_a_label_file(predict):
    document = write_coco(make_frames([0, 1]), "boxes.json", "images")
    (DATASET_ROOT / "images/p1.png").rename(DATASET_ROOT / "images/p0.jpg")
    document["images"][1]["file_name"] = "p0.jpg"
    write_file("boxes.json", document)
    message = predict(*INPUTS, "--format", "yolo", "-o", "out", expect_failure=True)
    assert "the same label file" in message
    assert "--output" in predict(*INPUTS, "--format", "yolo", expect_failure=True)


def test_prelabels_inputs_and_edited_predictions_are_never_replaced(predict):
    write_coco(make_frames([0]), "boxes.json", "images")
    Path("yolo").mkdir()
    for output_format in ("yolo", "coco", "csv", "csv", "json", "json"):
        predict(*INPUTS, "--format", output_format, "-o", output_format)
    records, rows = load_json("json"), list(csv.reader(Path("csv").read_text().splitlines()))
    records[1]["class"] = min(records[1]["probabilities"], key=records[1]["probabilities"].get)
    Path("json").write_text(json.dumps(records))
    with open("labeled.csv", "w", newline="") as file:
        csv.writer(file).writerows([*row, "label"] for row in rows)
    expected = read_directory_files(".")
    for output_format, path in [
        ("yolo", "yolo"),
        ("yolo", "csv"),
        ("yolo", DATASET_ROOT),
        ("coco", "coco"),
        ("coco", INPUTS[2]),
        ("csv", "coco"),
        ("csv", "yolo"),
        ("csv", "labeled.csv"),
        ("json", "json"),
    ]:
        message = predict(*INPUTS, "--format", output_format, "-o", path, expect_failure=True)
        assert "Choose another path" in message
    assert read_directory_files(".") == expected
    Path("csv").rename("boxes.csv")
    message = predict(INPUTS[0], "--boxes", "boxes.csv", "-o", "boxes.csv", expect_failure=True)
    assert "is also an input" in message
