"""The YOLO reader: label rows, description files and equivalence with COCO."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_factories import (
    BOXES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    TWO_CHUNKS,
    CocoDataset,
    CroppedDataset,
    compute_yolo_coordinates,
    make_frames,
    make_gray_image,
    read_shard_contents,
    write_file,
    write_yolo,
    write_yolo_description,
)
from support import load_json, make_shards

from lifelane import LifelaneError
from lifelane.shards.format import Split

BOX_ROW = "{n} {cx} {cy} {w} {h}"


def write_train_split(row_template=BOX_ROW, **keys):
    write_yolo(make_frames(), "images/train", "labels/train", row_template)
    write_yolo_description(**{"train": "images/train"} | keys)


def convert_coco_to_yolo(coco_root, yolo_root, row_template=BOX_ROW + "\n", encoding="utf-8"):
    """Write a copy of a COCO dataset in YOLO format, and return its `data` parameters."""
    for split in ("train", "val"):
        document = load_json(coco_root / f"{split}.json")
        category_ids = [category["id"] for category in document["categories"]]
        shutil.copytree(
            coco_root / split, yolo_root / "images" / split, copy_function=shutil.copyfile
        )
        for image in document["images"]:
            text = ""
            for entry in document["annotations"]:
                if entry["image_id"] == image["id"]:
                    values = compute_yolo_coordinates(
                        entry["bbox"], image["width"], image["height"]
                    )
                    columns = {key: f"{value:.6f}" for key, value in values.items()}
                    text += row_template.format(
                        n=category_ids.index(entry["category_id"]), **columns
                    )
            path = (yolo_root / "labels" / split / image["file_name"]).with_suffix(".txt")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode(encoding))
    names = ", ".join(category["name"] for category in document["categories"])
    description = f"train: images/train\nval: images/val\nnames: [{names}]\n"
    (yolo_root / "data.yaml").write_bytes(description.encode(encoding))
    return {"source": "yolo", "root": yolo_root}


@pytest.fixture
def coco_contents():
    """Write a COCO dataset to `DATASET_ROOT`, and return the contents of its shards."""
    return read_shard_contents(CocoDataset().make_shards())


@pytest.mark.parametrize(
    ("row_template", "has_extra_columns"),
    [
        ("{n} {cx} {cy} {w} {h} 0.91", True),
        ("{n} 0.91 {cx} {cy} {w} {h}", True),
        ("{n} {cx} {cy} {w} {h} 17", True),
        ("{n} {cx} {cy} {w} {h} 0.91 1", True),
        ("{n} {cx} {cy} {w} {h} 0.9 0.9 2 0 0 0", True),
        ("{n} {cx} {cy} {w} {h} 0.9 0.9 0.3", True),
        ("{n} {x} {y} {r} {y} {r} {b} {x} {b}", False),
        ("{n} {x} {y} {r} {y} {r} {b} {x} {b} 0.91", True),
        ("{n} {x} {y} {r} {y} {r} {b} {x} {b} {x} {y}", False),
    ],
)
def test_detection_tracking_pose_and_polygon_rows_give_same_boxes(row_template, has_extra_columns):
    write_train_split(row_template)
    cropped = CroppedDataset("yolo")
    assert {(row["label"], tuple(row["box"])) for row in cropped.all_rows} == set(BOXES)
    has_note = any("12 label rows have extra" in note for note in cropped.manifest["notes"])
    assert has_note == has_extra_columns


@pytest.mark.parametrize(
    ("row_template", "message"),
    [
        ("{n} 0.9 0.9 0.7 0.7", "12 of 12 boxes exceed the image bounds"),
        ("7 {cx} {cy} {w} {h}", "p0.txt, line 1: class index 7 has no name"),
        ("{n} {cx} {cy} {w} nan", "p0.txt, line 1: invalid row"),
        ("{n},0.5,0.5,0.1,0.1", "p0.txt, line 1: invalid row"),
        ("{n} 10 20 30 40", "p0.txt, line 1: the coordinate 40 is not normalized"),
    ],
)
def test_invalid_rows_are_rejected(row_template, message):
    write_train_split(row_template)
    with pytest.raises(LifelaneError, match=message):
        CroppedDataset("yolo")


@pytest.mark.parametrize(
    ("keys", "expected_classes"),
    [
        ({"names": "[007, 2.50]"}, ["007", "2.50"]),
        ({"names": "{1: no, 0: null}"}, ["no", "null"]),
        ({"names": None, "nc": 2}, ["class_0", "class_1"]),
        ({"names": "[tree fern, Tree\u00a0fern]"}, ["Tree fern", "tree fern"]),
    ],
)
def test_class_names_are_parsed_as_strings(keys, expected_classes):
    write_train_split(**keys)
    assert CroppedDataset("yolo").manifest["classes"] == expected_classes


def test_description_may_list_images_and_missing_splits():
    images = [f"images/train/{frame.name}" for frame in make_frames()]
    write_train_split(train=images, val="../valid/images", test="../test/images")
    cropped = CroppedDataset("yolo")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.rows["val"]
    assert not cropped.dropped


def test_path_field_has_priority_over_dataset_root():
    write_yolo(make_frames(range(2)), "images/train", "labels/train")
    write_yolo(make_frames(), "new/b/images/train", "new/b/labels/train")
    write_yolo_description(path="new/b", train="images/train")
    assert CroppedDataset("yolo").class_counts == SIX_PER_CLASS
    write_yolo_description(path="new/c", train="images/train")
    with pytest.raises(LifelaneError, match="new/c does not exist"):
        CroppedDataset("yolo")


def test_missing_images_are_dropped_in_test_and_rejected_in_val():
    write_file("held.txt", "images/held/a.jpg\nimages/held/b.jpg\n")
    write_train_split(test="held.txt")
    cropped = CroppedDataset("yolo")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {"test sample whose image is missing": 2}
    write_train_split(val="held.txt")
    with pytest.raises(LifelaneError, match="a.jpg .* does not exist; .*b.jpg") as error:
        CroppedDataset("yolo")
    assert "disk" not in str(error.value)


@pytest.mark.parametrize(
    ("row_template", "encoding"),
    [
        ("{n} {cx} {cy} {w} {h}\n", "utf-8"),
        (" {n}.0\t{cx}  {cy} {w} {h} \r\n\r\n", "utf-8-sig"),
        ("{n} {x} {y} {r} {cy} {cx} {b}\n", "utf-8"),
    ],
)
def test_yolo_and_coco_give_identical_shards(coco_contents, row_template, encoding):
    data = convert_coco_to_yolo(DATASET_ROOT, Path("yolo"), row_template, encoding)
    for name in (".DS_Store", "._train 1.png", "Thumbs.db"):
        Path("yolo/images/train/jour é", name).write_bytes(b"\0")
    make_gray_image(0).save("yolo/images/train/background.PNG")
    assert read_shard_contents(make_shards("shards", data, TWO_CHUNKS)) == coco_contents


def test_yolo_and_coco_boxes_differ_by_at_most_one_pixel_on_real_data(real_data):
    root = real_data / "road-frames"
    coco_shards = make_shards("a", {"source": "coco", "root": root}, TWO_CHUNKS)
    yolo_shards = make_shards("b", convert_coco_to_yolo(root, Path("yolo")), TWO_CHUNKS)
    coco_classes, coco_samples = read_shard_contents(coco_shards)
    yolo_classes, yolo_samples = read_shard_contents(yolo_shards)
    _, coco_labels, coco_boxes, _ = zip(*coco_samples, strict=True)
    _, yolo_labels, yolo_boxes, _ = zip(*yolo_samples, strict=True)
    assert (coco_classes, coco_labels) == (yolo_classes, yolo_labels)
    assert np.abs(np.subtract(coco_boxes, yolo_boxes)).max() <= 1


@pytest.mark.parametrize(
    "fields",
    [
        "train: ../ds/images/train\nval: ../ds/images/val\ntest: ../test/images",
        "path: ds\ntrain: images/train\nval: images/val",
        "path: /content/ds\ntrain: /content/ds/images/train\nval: images\\val",
        "train: {root}/ds/images/train\nval: [ds/images/val]\nkpt_shape: [1, 2]",
    ],
)
def test_description_path_variants_give_identical_shards(coco_contents, fields):
    keypoints = " 0.1 0.1" if "kpt_shape" in fields else ""
    convert_coco_to_yolo(DATASET_ROOT, Path("yolo/ds"), f"{BOX_ROW}{keypoints}\n")
    names = f"names: {dict(enumerate(CocoDataset.CLASSES))}\n"
    Path("yolo/data.yaml").write_text(names + fields.format(root=Path("yolo").absolute()))
    shards = make_shards("shards", {"source": "yolo", "root": "yolo"}, TWO_CHUNKS)
    assert read_shard_contents(shards) == coco_contents


@pytest.mark.usefixtures("coco_contents")
def test_frame_name_includes_single_subdirectory():
    shards = make_shards("shards", convert_coco_to_yolo(DATASET_ROOT, Path("yolo")), TWO_CHUNKS)
    metadata = Split(shards / "train").list_samples(1)[0].read_metadata()
    assert (metadata["frame"], metadata["folder"]) == ("jour é/train 1.png", "jour é")


@pytest.mark.usefixtures("coco_contents")
def test_val_split_without_label_files_is_rejected():
    data = convert_coco_to_yolo(DATASET_ROOT, Path("yolo"))
    Path("yolo/labels/val").rename("yolo/labels/other")
    with pytest.raises(LifelaneError, match="no val image has a label file"):
        make_shards("shards", data, TWO_CHUNKS)
