"""Exports that parse without error, but would give wrong classes, boxes or splits."""

import math
from collections import Counter
from pathlib import Path

import pytest
from dataset_factories import (
    BOXES,
    CLASS_LIST,
    CLASSES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    CroppedDataset,
    FrameSpec,
    make_frames,
    make_noise_image,
    make_tar_members,
    save_image,
    write_class_directories,
    write_coco,
    write_csv,
    write_file,
    write_tar,
    write_voc,
    write_yolo,
    write_yolo_description,
)
from history_support import SHARDS, Project
from support import make_tiny_params, train_and_evaluate

from lifelane import LifelaneError, Predictor


def write_modified_coco(modify_entry, frames=None, **fields):
    """Write a COCO dataset after calling `modify_entry(entry, *box)` for each annotation."""
    document = write_coco(frames or make_frames(), "train.json", "train")
    for entry in document["annotations"]:
        modify_entry(entry, *entry["bbox"])
    write_file("train.json", document | fields)


def write_voc_objects(make_geometry):
    """Write a VOC dataset whose objects have the XML `make_geometry(frame index, *box)`."""
    for frame in make_frames():
        frame.save(".")
        objects = "".join(
            f"<object><name>{label}</name>{make_geometry(frame.index, *box)}</object>"
            for label, box in frame.boxes
        )
        write_file(f"{frame.stem}.xml", f"<annotation>{objects}</annotation>")


def format_element(tag, **children):
    return f"<{tag}>{''.join(f'<{key}>{value}</{key}>' for key, value in children.items())}</{tag}>"


def format_bndbox(xmin, ymin, xmax, ymax):
    return format_element("bndbox", xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)


def assert_expected_boxes(source):
    cropped = CroppedDataset(source)
    assert cropped.get_labeled_boxes() == set(BOXES) and cropped.class_counts == SIX_PER_CLASS


@pytest.mark.parametrize("names", [["K", "k"], ["CO", "Co"]])
def test_listed_classes_that_differ_in_case_stay_apart(names):
    write_yolo(make_frames(), "images", "labels")
    write_yolo_description(train="images", names=names)
    assert CroppedDataset("yolo").class_counts == dict.fromkeys(names, 6)
    assert CroppedDataset("yolo", rename={names[1]: names[0]}).class_counts == {names[0]: 12}


def test_case_variants_stay_apart_in_history_training_and_evaluation():
    write_class_directories(classes=["Co", "fern"])
    project = Project()
    project.crop()
    project.create_history()
    write_class_directories(indices=range(6, 12), classes=["CO", "Co"])
    assert project.update().new_classes == ["CO"]
    assert Counter(row["label"] for row in project.crop()) == {"Co": 12, "CO": 6, "fern": 6}
    train_and_evaluate(make_tiny_params("slda", data={"crop_size": 16}), SHARDS)
    assert sorted(Predictor.load("results/snapshots").classes) == ["CO", "Co", "fern"]


def test_sibling_directories_that_differ_in_case_stay_apart():
    write_class_directories(classes=["CO", "Co"])
    assert CroppedDataset("folders").class_counts == {"CO": 6, "Co": 6}


def test_typed_labels_that_differ_in_case_are_merged_with_a_note():
    path = write_csv(make_frames(), "labels.csv", "images")
    path.write_text(path.read_text().replace("p5.png,fern", "p5.png,Fern"))
    cropped = CroppedDataset("csv")
    assert cropped.class_counts == SIX_PER_CLASS
    assert "Read 'Fern' as 'fern', which differ only in case." in cropped.manifest["notes"]


@pytest.mark.parametrize("source", ["coco", "yolo", "webdataset"])
def test_used_class_ids_with_one_name_are_rejected(source):
    write_file("classes.txt", "crane\ncrane")
    if source == "coco":
        categories = [{"id": index, "name": "crane"} for index in range(2)]
        write_modified_coco(lambda *_: None, categories=categories)
    elif source == "yolo":
        write_yolo(make_frames(), "images", "labels")
    else:
        write_tar("0.tar", make_tar_members())
    with pytest.raises(LifelaneError, match="class ids 0 and 1 are both named 'crane'"):
        CroppedDataset(source)


def test_cvat_brush_masks_are_not_crowds():
    mask = {"iscrowd": 1, "segmentation": {"counts": [0, 9]}, "attributes": {"occluded": False}}
    write_modified_coco(lambda entry, *_: entry.update(mask))
    assert_expected_boxes("coco")


def test_coco_polygons_without_bbox_give_their_bounds():
    def replace_box(entry, x, y, w, h):
        del entry["bbox"]
        entry["segmentation"] = [[x, y, x + 2, y, x, y + 2], [x + w, y, x + w, y + h, x, y + h]]

    write_modified_coco(replace_box)
    assert_expected_boxes("coco")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"iscrowd": 1}, "crowd box"),
        ({"bbox": []}, "annotation without a box"),
        ({"bbox": [5, 5, 0, 0]}, "empty or out-of-frame box"),
    ],
)
def test_unusable_class_or_large_share_is_an_error(changes, reason):
    write_modified_coco(lambda entry, *_: entry["category_id"] and entry.update(changes))
    with pytest.raises(LifelaneError, match=rf"annotation of 'moss' is unusable \({reason}: 6"):
        CroppedDataset("coco")
    assert CroppedDataset("coco", classes=["fern"]).class_counts == {"fern": 6}
    write_modified_coco(lambda entry, *_: entry["image_id"] < 2 and entry.update(changes))
    with pytest.raises(LifelaneError, match=rf"4 of 12 annotations are unusable \({reason}: 4"):
        CroppedDataset("coco")


def test_split_with_image_labels_is_not_mixed_with_boxes():
    def write_image_labels(split):
        frames = [FrameSpec(index, f"p{index}", BOXES[:1]) for index in range(6, 12)]
        return write_csv(frames, f"{split}.csv", "images", "file,label", "{name},{label}")

    write_csv(make_frames(), "train.csv", "images")
    path = write_image_labels("val")
    with pytest.raises(LifelaneError, match=r"6 of 18 annotations .* cannot be mixed"):
        CroppedDataset("csv")
    path.unlink()
    write_image_labels("test")
    assert CroppedDataset("csv").dropped == {"annotation without a box": 6}


def test_class_that_a_filter_removes_is_named():
    write_coco(make_frames(), "train.json", "train")
    notes = CroppedDataset("coco", min_area=300).manifest["notes"]
    assert "Removed classes (1): 'fern'. All their samples are dropped." in notes


def test_coco_boxes_given_by_center_are_rejected():
    frames = [FrameSpec(index, f"p{index}", [("fern", (50, 20, 28, 20))]) for index in range(6)]
    write_modified_coco(
        lambda entry, x, y, w, h: entry.update(bbox=[x + w / 2, y + h / 2, w, h]), frames
    )
    with pytest.raises(LifelaneError, match=r"6 of 6 boxes fit .* only if read as \[center x"):
        CroppedDataset("coco")


def test_voc_boxes_given_by_size_are_rejected():
    write_voc_objects(lambda _, *box: format_bndbox(*box))
    with pytest.raises(LifelaneError, match=r"6 of 12 boxes fit .* \[left, top, width, height\]"):
        CroppedDataset("voc")


def test_voc_swapped_corners_are_sorted():
    def make_geometry(index, x, y, w, h):
        return format_bndbox(x + w, y + h, x, y) if index else format_bndbox(x, y, x + w, y + h)

    write_voc_objects(make_geometry)
    assert_expected_boxes("voc")


def test_voc_rotated_boxes_give_their_bounds():
    def make_geometry(index, x, y, w, h):
        cx, cy = x + w / 2, y + h / 2
        if index % 2:
            return format_element("robndbox", cx=cx, cy=cy, w=h, h=w, angle=math.pi / 2)
        rotation = format_element("attribute", name="rotation", value="90.0")
        box = format_bndbox(cx - h / 2, cy - w / 2, cx + h / 2, cy + w / 2)
        return f"{box}<attributes>{rotation}</attributes>"

    write_voc_objects(make_geometry)
    assert_expected_boxes("voc")


def test_voc_splits_are_the_union_of_per_class_lists():
    write_voc(make_frames(), "Annotations", "JPEGImages")
    lists = {"fern_train": [0, 1], "moss_train": [1, 2], "fern_val": [3], "moss_val": [4, 5]}
    for name, indices in lists.items():
        write_file(f"ImageSets/Main/{name}.txt", "".join(f"p{i}.png 1\n" for i in indices))
    cropped = CroppedDataset("voc")
    assert cropped.split_sizes == [6, 6, 0]
    assert cropped.get_frame_names("val") == {"p3.png", "p4.png", "p5.png"}


def test_yolo_rows_may_have_decimal_commas():
    write_yolo(make_frames(), "images", "labels")
    write_file("classes.txt", CLASS_LIST)
    for path in DATASET_ROOT.glob("labels/*.txt"):
        path.write_text(path.read_text().replace(".", ","))
    assert_expected_boxes("yolo")


def write_label_files(source):
    if source == "yolo":
        write_yolo(make_frames(), "images", "labels")
        write_file("classes.txt", CLASS_LIST)
    else:
        write_voc(make_frames(), "labels", "images", name_template="")


@pytest.mark.parametrize("source", ["yolo", "voc"])
def test_label_file_name_may_include_image_suffix(source):
    write_label_files(source)
    for path in list(DATASET_ROOT.glob("labels/*")):
        path.rename(path.with_suffix(f".png{path.suffix}"))
    assert_expected_boxes(source)


@pytest.mark.parametrize("source", ["yolo", "voc"])
def test_label_file_that_fits_two_images_is_rejected(source):
    write_label_files(source)
    save_image(make_noise_image(9), "images/p0.bmp")
    with pytest.raises(LifelaneError, match=r"p0\.\w+ could belong to .*p0.bmp or to .*p0.png"):
        CroppedDataset(source)


def test_frames_of_a_burst_share_a_split():
    document = write_coco(make_frames(range(30)), "traps.json", "images")
    for image in document["images"]:
        image["seq_id"] = f"burst{image['id'] // 3}"
    write_file("traps.json", document)
    rows = CroppedDataset("coco").rows
    train_ids, val_ids = ({row["seq_id"] for row in rows[split]} for split in ("train", "val"))
    assert val_ids and train_ids.isdisjoint(val_ids) and len(train_ids | val_ids) == 10


def test_roboflow_names_that_restart_for_each_class_are_not_copies():
    for split, numbers in {"train": range(4), "valid": [4, 5]}.items():
        frames = [
            FrameSpec(10 * label + n, f"{(n + 2 * label) % 6}_png.rf.{label}{n}", [BOXES[label]])
            for label in range(2)
            for n in numbers
        ]
        write_coco(frames, f"{split}/_annotations.coco.json", split)
    assert CroppedDataset("coco").split_sizes == [8, 4, 0]


def test_directory_of_unlabeled_images_is_not_a_class():
    write_class_directories(classes=[*CLASSES, "no_label"])
    cropped = CroppedDataset("folders")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {"image without a label": 6}


def test_boxes_with_a_placeholder_class_are_skipped():
    write_voc([*make_frames(), FrameSpec(6, "p6", BOXES[:1])], "Annotations", "JPEGImages")
    path = DATASET_ROOT / "Annotations/p6.xml"
    path.write_text(path.read_text().replace("fern", "Unlabeled"))
    cropped = CroppedDataset("voc")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {"box without a label": 1}


def test_classes_named_like_splits_are_read_or_rejected():
    write_class_directories(classes=["dev", "training", "sales"])
    assert CroppedDataset("folders").class_counts == {"dev": 6, "training": 6, "sales": 6}
    (DATASET_ROOT / "dev").rename(DATASET_ROOT / "testing")
    with pytest.raises(LifelaneError, match="only 'sales' is read as a class, and testing, train"):
        CroppedDataset("folders")


@pytest.mark.parametrize("config", ["", "[cache]\ndir = ../moved"], ids=["default", "moved"])
def test_links_into_the_project_dvc_cache_are_read(config):
    write_coco(make_frames(), "train.json", "train")
    cache_directory = Path("moved" if config else ".dvc/cache").absolute()
    cache_directory.mkdir(parents=True)
    Path(".dvc").mkdir(exist_ok=True)
    Path(".dvc/config").write_text(config)
    for index, path in enumerate(list(DATASET_ROOT.rglob("*.*"))):
        path.symlink_to(path.rename(cache_directory / str(index)))
    assert_expected_boxes("coco")
