"""The export of each annotation tool is read without parameters other than its preset."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
from dataset_factories import (
    CLASS_LIST,
    CLASSES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    SPLIT_INDICES,
    CroppedDataset,
    make_frames,
    make_noise_image,
    make_tar_members,
    save_image,
    write_class_directories,
    write_coco,
    write_coco_image_labels,
    write_csv,
    write_cvat,
    write_file,
    write_labelme,
    write_tar,
    write_voc,
    write_yolo,
    write_yolo_description,
)

from lifelane import LifelaneError

ROBOFLOW_SPLITS = {"train": "train", "val": "valid", "test": "test"}
CVAT_SPLITS = {"train": "Train", "val": "Validation", "test": "Test"}
SPLIT_SIZES = [10, 4, 2]  # the samples in train, val and test, if the export has all three


class ToolExport(NamedTuple):
    tool: str
    source: str
    split_sizes: list[int] | None  # None if the validation set is held out
    write_dataset: Callable[[], None]


EXPORTS = {}


def register_export(tool, source, split_sizes=None):
    def add_export(write_dataset):
        name = write_dataset.__name__.removeprefix("write_")
        EXPORTS[name] = ToolExport(tool, source, split_sizes, write_dataset)
        return write_dataset

    return add_export


def iter_splits(split_names=None, stem="p{}"):
    for split, indices in SPLIT_INDICES.items():
        yield (split_names or {}).get(split, split), make_frames(indices, stem)


def format_image_list(frames, name_template):
    return "".join(f"{name_template.format(frame.name)}\n" for frame in frames)


@register_export("COCO", "coco", SPLIT_SIZES)
def write_coco_2017():
    for split, frames in iter_splits():
        document = write_coco(frames, f"annotations/instances_{split}2017.json", f"{split}2017")
        write_file(f"annotations/person_keypoints_{split}2017.json", document)
        write_file(
            f"annotations/captions_{split}2017.json", document | {"annotations": [{"id": 1}]}
        )


@register_export("LVIS", "coco", SPLIT_SIZES)
def write_lvis():
    for split, frames in iter_splits():
        url = "http://example.invalid/train2017/{}"  # LVIS's val also uses COCO's train images
        write_coco(frames, f"lvis_v1_{split}.json", "train2017", url, name_key="coco_url")


@register_export("Roboflow", "coco", SPLIT_SIZES)
def write_roboflow_coco():
    for split, frames in iter_splits(ROBOFLOW_SPLITS, "p{}_png.rf.0a1b2c3d"):
        write_coco(frames, f"{split}/_annotations.coco.json", split)


@register_export("Roboflow", "yolo", SPLIT_SIZES)
def write_roboflow_yolo():
    for split, frames in iter_splits(ROBOFLOW_SPLITS):
        write_yolo(frames, f"{split}/images", f"{split}/labels")
    write_yolo_description(
        train="../train/images", val="../valid/images", test="../test/images", nc=2
    )


@register_export("Roboflow", "yolo", SPLIT_SIZES)
def write_roboflow_darknet():
    for split, frames in iter_splits(ROBOFLOW_SPLITS):
        write_yolo(frames, split, split)
        write_file(f"{split}/_darknet.labels", CLASS_LIST)


@register_export("Roboflow", "voc", SPLIT_SIZES)
def write_roboflow_voc():
    for split, frames in iter_splits(ROBOFLOW_SPLITS):
        write_voc(frames, split, split)


@register_export("Roboflow", "folders", SPLIT_SIZES)
def write_roboflow_class_directories():
    for split, indices in SPLIT_INDICES.items():
        write_class_directories(ROBOFLOW_SPLITS[split] + "/{}", indices)
    write_file("README.roboflow.txt", "exported")


@register_export("CVAT", "coco")
def write_cvat_coco_task():
    write_coco(make_frames(), "annotations/instances_default.json", "images/default")


@register_export("CVAT", "coco", SPLIT_SIZES)
def write_cvat_coco_project():
    for split, frames in iter_splits(CVAT_SPLITS):
        renumbered = [frame._replace(stem=f"frame_{index}") for index, frame in enumerate(frames)]
        write_coco(renumbered, f"annotations/instances_{split}.json", f"images/{split}")


@register_export("CVAT", "yolo", SPLIT_SIZES)
def write_cvat_ultralytics():
    for split, frames in iter_splits(CVAT_SPLITS):
        write_yolo(frames, f"images/{split}", f"labels/{split}")
        write_file(f"{split}.txt", format_image_list(frames, f"data/images/{split}/{{}}"))
    write_yolo_description(
        names=dict(enumerate(CLASSES)),
        path=".",
        **{name: f"{name}.txt" for name in CVAT_SPLITS.values()},
    )


@register_export("CVAT", "yolo")
def write_cvat_darknet():
    write_yolo(make_frames(), "obj_train_data", "obj_train_data")
    write_file("train.txt", format_image_list(make_frames(), "data/obj_train_data/{}"))
    write_file("obj.names", CLASS_LIST)
    write_file(
        "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = b/"
    )


@register_export("CVAT", "voc")
def write_cvat_voc():
    write_voc(make_frames(stem="day/p{}"), "Annotations", "JPEGImages")
    write_file("ImageSets/Main/default.txt", "".join(f"day/p{index}\n" for index in range(6)))


@register_export("Label Studio", "coco")
def write_label_studio_coco():
    write_coco(make_frames(), "result.json", "images", "..\\..\\studio\\media\\upload\\3\\{}")


@register_export("Label Studio", "yolo")
def write_label_studio_yolo():
    write_yolo(make_frames(), "images", "labels")
    write_file("classes.txt", CLASS_LIST)
    write_file("notes.json", {"categories": [{"id": 0, "name": "fern"}]})


@register_export("FiftyOne", "coco")
def write_fiftyone_coco():
    write_coco(make_frames(), "labels.json", "data", f"{DATASET_ROOT.absolute()}/data/{{}}")


@register_export("FiftyOne", "yolo", SPLIT_SIZES)
def write_fiftyone_yolo():
    for split, frames in iter_splits():
        write_yolo(frames, f"images/{split}", f"labels/{split}")
    split_paths = {split: f"./images/{split}/" for split in SPLIT_INDICES}
    write_yolo_description("dataset.yaml", path="/home/somebody/export", **split_paths)


@register_export("FiftyOne", "voc")
def write_fiftyone_voc():
    write_voc(make_frames(), "labels", "data")


@register_export("Ultralytics", "yolo", SPLIT_SIZES)
def write_ultralytics():
    for split, frames in iter_splits():
        write_yolo(frames, f"images/{split}", f"labels/{split}")
    split_paths = {"train": "images/train", "validation": "images/val", "test": ["images/test"]}
    write_yolo_description("plants.yml", path="../datasets/plants", **split_paths)
    write_file("runs/args.yaml", "epochs: 3\nval: true")


@register_export("labelImg", "voc")
def write_labelimg_voc():
    write_voc(make_frames(), "annots", "images", name_template="C:\\Users\\me\\before renaming.jpg")


@register_export("labelImg", "yolo")
def write_labelimg_yolo():
    write_yolo(make_frames(), ".", ".")
    write_file("classes.txt", CLASS_LIST.replace("\n", " \r\n").encode("utf-8-sig"))


@register_export("Pascal VOC", "voc", SPLIT_SIZES)
def write_voc_devkit():
    base = "VOCdevkit/VOC2012"
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    for split, frames in iter_splits():
        write_voc(frames, f"{base}/Annotations", f"{base}/JPEGImages", extra_xml=part)
        write_file(f"{base}/ImageSets/Main/{split}.txt", "\n".join(frame.stem for frame in frames))
        for frame in frames:
            save_image(make_noise_image(0), f"{base}/SegmentationClass/{frame.name}")
    write_file(f"{base}/ImageSets/Main/fern_train.txt", "p0 1")
    write_file(f"{base}/ImageSets/Main/trainval.txt", "p0")


@register_export("CVAT", "cvat")
def write_cvat_for_images():
    write_cvat(make_frames(), "annotations.xml", "images/default", subset="default")


@register_export("CVAT", "folders")
def write_cvat_imagenet():
    write_class_directories(classes=[*CLASSES, "no_label"])


@register_export("labelme", "labelme")
def write_labelme_next_to_images():
    write_labelme(make_frames(), ".", ".")


@register_export("Roboflow", "csv", SPLIT_SIZES)
def write_roboflow_tensorflow_csv():
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    row_template = "{name},80,50,{label},{x},{y},{r},{b}"
    for split, frames in iter_splits(ROBOFLOW_SPLITS):
        write_csv(frames, f"{split}/_annotations.csv", split, header, row_template)


@register_export("VoTT", "csv")
def write_vott_csv():
    header = '"image","xmin","ymin","xmax","ymax","label"'
    write_csv(make_frames(), "a-export.csv", ".", header, '"{name}",{x},{y},{r},{b},"{label}"')


@register_export("COCO Camera Traps", "coco")
def write_camera_traps():
    write_coco_image_labels("traps.json")


@register_export("Tiny ImageNet", "folders")
def write_tiny_imagenet():
    write_class_directories("train/{}/images")
    write_class_directories("val/images", range(6, 9), ["fern"])
    write_file("val/val_annotations.txt", "6.png\tfern")


@register_export("WebDataset", "webdataset", SPLIT_SIZES)
def write_shards_with_class_names():
    for split, indices in SPLIT_INDICES.items():
        write_tar(f"{split}/0.tar", make_tar_members(indices))
    write_file("classnames.txt", CLASS_LIST)


@register_export("WebDataset", "webdataset", SPLIT_SIZES)
def write_gzipped_shards_with_json_labels():
    for split, indices in SPLIT_INDICES.items():
        members = make_tar_members(
            indices, lambda index: ("json", json.dumps({"label": CLASSES[index]}))
        )
        write_tar(
            f"plants-{split}-{{000}}.tar.gz", sorted(members, key=lambda member: member[0][::-1])
        )


def wrap_dataset(name):
    """Move the dataset into the subdirectory `name`, as extracting a macOS archive does."""
    DATASET_ROOT.rename("unzipped")
    DATASET_ROOT.mkdir()
    Path("unzipped").rename(DATASET_ROOT / name)
    write_file("__MACOSX/._x.png", "")


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("name", EXPORTS)
def test_export_is_read_with_detected_layout(name, is_wrapped):
    export = EXPORTS[name]
    export.write_dataset()
    if is_wrapped:
        wrap_dataset("my test export")
    cropped = CroppedDataset(export.source)
    assert cropped.has_expected_colors()
    if export.split_sizes:
        assert cropped.split_sizes == export.split_sizes
    else:
        assert cropped.class_counts == SIX_PER_CLASS
        assert cropped.rows["val"]


@pytest.mark.parametrize("name", ["roboflow_coco", "voc_devkit", "ultralytics", "tiny_imagenet"])
def test_detected_layout_applies_to_export_with_other_wrapper_name(name):
    export = EXPORTS[name]
    export.write_dataset()
    wrap_dataset("january")
    expected_counts = CroppedDataset(export.source).class_counts
    shutil.copytree(DATASET_ROOT / "january", "next/february")
    assert CroppedDataset(export.source, root="next").class_counts == expected_counts
    # A params.yaml written by 0.1.0 has no layout parameters.
    assert CroppedDataset(export.source, detect=False).class_counts == expected_counts


@pytest.mark.parametrize(
    "name",
    [
        "coco_2017",
        "cvat_darknet",
        "voc_devkit",
        "roboflow_class_directories",
        "shards_with_class_names",
    ],
)
@pytest.mark.parametrize("detect", [True, False])
def test_wrong_source_error_suggests_detected_format(name, detect):
    export = EXPORTS[name]
    export.write_dataset()
    for wrong_source in {"coco", "yolo", "voc", "folders", "webdataset"} - {export.source}:
        with pytest.raises(LifelaneError, match=f"`lifelane use {export.source}`"):
            CroppedDataset(wrong_source, detect=detect)
