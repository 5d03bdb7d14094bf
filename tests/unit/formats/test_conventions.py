"""Nonstandard conventions for boxes, labels and splits."""

import json

import pytest
from dataset_factories import (
    BOXES,
    CLASSES,
    DATASET_ROOT,
    HEIGHT,
    WIDTH,
    CroppedDataset,
    encode_png,
    make_frames,
    make_noise_image,
    make_tar_members,
    write_coco,
    write_file,
    write_tar,
    write_voc,
    write_yolo,
    write_yolo_description,
)

from lifelane import LifelaneError
from lifelane.formats.registry import detect_layout

CLASS_LIST = "\n".join(CLASSES)
EXPECTED_CLASS_COUNTS = {"fern": 6, "moss": 6}


def write_modified_coco(make_overrides):
    """Write a COCO dataset, updating each annotation with `make_overrides(x, y, w, h)`."""
    document = write_coco(make_frames(), "train.json", "train")
    for annotation in document["annotations"]:
        annotation.update(make_overrides(*annotation["bbox"]))
    write_file("train.json", document)


def collect_boxes(dataset):
    return {tuple(row["box"]) for row in dataset.all_rows}


@pytest.mark.parametrize(
    ("convert_box", "message"),
    [
        (
            lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT],
            "12 of 12 .* normalized",
        ),
        (lambda x, y, w, h: [x, y, x + w, y + h], "6 of 12 .* right, bottom"),
    ],
    ids=["normalized", "corners"],
)
def test_coco_rejects_other_box_formats(convert_box, message):
    write_modified_coco(lambda *box: {"bbox": convert_box(*box)})
    with pytest.raises(LifelaneError, match=f"train.json: {message}"):
        CroppedDataset("coco")


def test_coco_accepts_slightly_out_of_bounds_boxes_without_area():
    write_modified_coco(
        lambda x, y, w, h: {"bbox": [x, y, WIDTH - x + 3, h], "area": [], "iscrowd": ""}
    )
    assert collect_boxes(CroppedDataset("coco")) == {(6, 8, 74, 14), (50, 24, 30, 18)}


@pytest.mark.parametrize(
    ("degrees", "expected_box"),
    [(90, (35, 10, 10, 30)), (330.0, (25, 13, 31, 24)), (0, (25, 20, 30, 10))],
)
def test_coco_converts_rotated_box_to_axis_aligned_box(degrees, expected_box):
    write_modified_coco(lambda *_: {"bbox": [25, 20, 30, 10], "attributes": {"rotation": degrees}})
    assert collect_boxes(CroppedDataset("coco")) == {expected_box}


def test_coco_resolves_label_studio_local_file_urls():
    url_template = "http://example.invalid/local-files/?d=my%20images/{}"
    write_coco(make_frames(), "result.json", "images", url_template)
    assert CroppedDataset("coco").class_counts == EXPECTED_CLASS_COUNTS


def test_coco_detects_camel_case_and_test_dev_splits():
    for name, indices in {"Train": range(4), "Val": [4, 5], "_test-dev": [6]}.items():
        write_coco(make_frames(indices), f"instances{name}.json", "images")
    assert CroppedDataset("coco").split_sizes == [8, 4, 2]


@pytest.mark.parametrize("train_path", ["../train/images", "images"])
def test_yolo_train_split_excludes_other_splits(train_path):
    for split, indices in {"train": range(4), "val": [4, 5], "test": [6]}.items():
        write_yolo(make_frames(indices), f"images/{split}", f"labels/{split}")
    write_yolo_description(train=train_path, val="../valid/images")
    assert CroppedDataset("yolo").split_sizes == [8, 4, 2]


def test_yolo_reads_imgs_directory_and_split_lists_without_yaml():
    write_yolo(make_frames(), "imgs", "labels")
    write_file("classes.txt", CLASS_LIST)
    write_file("train.txt", "".join(f"imgs/p{index}.png\n" for index in range(3)))
    write_file("val.txt", "".join(f"imgs/p{index}.png\n" for index in range(3, 6)))
    expected = {"imgs/p3.png", "imgs/p4.png", "imgs/p5.png"}
    assert CroppedDataset("yolo").get_frame_names("val") == expected


def test_yolo_description_path_may_be_parent_directory():
    write_yolo(make_frames(), "images", "labels")
    write_yolo_description("cfg/plants.yaml", path="..", train="images")
    layout = detect_layout("yolo", DATASET_ROOT / "cfg/plants.yaml")
    assert (layout["root"], layout["description"]) == ("set", "cfg/plants.yaml")
    rows = CroppedDataset("yolo").all_rows
    assert {(row["label"], tuple(row["box"])) for row in rows} == set(BOXES)


def test_yolo_rejects_conflicting_class_lists():
    write_yolo(make_frames(range(4)), "train", "train")
    write_yolo(make_frames([4, 5]), "val", "val")
    write_yolo_description(train="train", val="val")
    write_file("val/classes.txt", CLASS_LIST)
    assert CroppedDataset("yolo").split_sizes == [8, 4, 0]
    write_file("val/classes.txt", "moss\nfern")
    with pytest.raises(LifelaneError, match="val/classes.txt: class 'moss' has index 0"):
        CroppedDataset("yolo")


@pytest.mark.parametrize(
    ("path_template", "line_template"),
    [
        ("ImageSets/{}.txt", "p {0}"),
        ("ImageSets/Main/{}.txt", "p {0} 1"),
        ("{}_list.txt", "JPEGImages/p {0}.png"),
        ("{}.txt", "./JPEGImages/p {0}.png ./Annotations/other.xml"),
    ],
)
def test_voc_reads_splits_from_list_files(path_template, line_template):
    write_voc(make_frames(stem="p {}"), "Annotations", "JPEGImages")
    for split, indices in {"train": range(3), "valid": range(3, 6)}.items():
        write_file(path_template.format(split), "\n".join(map(line_template.format, indices)))
    assert CroppedDataset("voc").get_frame_names("val") == {"p 3.png", "p 4.png", "p 5.png"}


def test_voc_rejects_two_annotation_files_for_one_image():
    write_voc(make_frames(), "Annotations", "JPEGImages")
    write_file("Annotations/copy.xml", (DATASET_ROOT / "Annotations/p1.xml").read_text())
    with pytest.raises(LifelaneError, match="copy.xml and .*p1.xml both annotate .*p1.png"):
        CroppedDataset("voc")


def test_voc_requires_batches_to_share_parent_directories():
    batches = {"ride1": range(3), "ride2": range(3, 6)}
    for batch, indices in batches.items():
        write_voc(make_frames(indices), f"{batch}/xml", f"{batch}/img")
    with pytest.raises(LifelaneError, match="make them subdirectories of one directory"):
        CroppedDataset("voc")
    for directory in ("xml", "img"):
        (DATASET_ROOT / directory).mkdir()
        for batch in batches:
            (DATASET_ROOT / batch / directory).rename(DATASET_ROOT / directory / batch)
    assert CroppedDataset("voc").class_counts == EXPECTED_CLASS_COUNTS


def test_webdataset_reads_eval_shards_and_name_to_index_mapping():
    write_tar("r-train-000.tar", make_tar_members(range(4)))
    write_tar("r-eval-000.tar", make_tar_members([4, 5]))
    write_file("labels.json", {"moss": 1, "fern": 0})
    dataset = CroppedDataset("webdataset")
    assert dataset.split_sizes == [8, 4, 0] and dataset.has_expected_colors()


def test_webdataset_rejects_class_index_that_conflicts_with_class_name():
    def make_json_label(index):
        return "json", json.dumps({"class_name": CLASSES[index]})

    json_members = make_tar_members(make_label=make_json_label)[1::2]
    write_tar("0.tar", make_tar_members() + json_members)
    write_file("classes.txt", CLASS_LIST)
    assert CroppedDataset("webdataset").class_counts == EXPECTED_CLASS_COUNTS
    write_file("classes.txt", "moss\nfern")
    with pytest.raises(LifelaneError, match="class_name 'fern', but its class index 0 is 'moss'"):
        CroppedDataset("webdataset")


def test_webdataset_assigns_label_to_input_image_among_several():
    members = [
        (name.replace(".png", ".input.png").replace(".cls", ".output.cls"), content)
        for name, content in make_tar_members()
    ]
    write_tar("0.tar", members + [("000.depth.png", encode_png(make_noise_image(0)))])
    write_file("classes.txt", CLASS_LIST)
    dataset = CroppedDataset("webdataset")
    assert dataset.class_counts == EXPECTED_CLASS_COUNTS
    assert dataset.dropped == {"image without a label": 1}
