"""`lifelane predict` reads boxes and whole images from every dataset format."""

from pathlib import Path

import pytest
from dataset_factories import (
    BOXES,
    CLASS_COLORS,
    DATASET_ROOT,
    make_frames,
    make_tar_members,
    write_class_directories,
    write_coco,
    write_csv,
    write_cvat,
    write_labelme,
    write_tar,
    write_voc,
    write_yolo,
    write_yolo_description,
)

from lifelane.export.inputs import iter_crops, read_inputs


@pytest.mark.parametrize(
    ("format_name", "paths", "boxes_path"),
    [
        ("coco", ["images"], "annotations/instances_default.json"),
        ("coco", [], "."),
        ("yolo", [], "a.yaml"),
        ("yolo", ["images"], "."),
        ("yolo", ["images"], "labels"),
        ("voc", ["."], "."),
        ("voc", ["JPEGImages"], "Annotations"),
        ("cvat", [], "."),
        ("cvat", ["images"], "annotations.xml"),
        ("labelme", [], "."),
        ("labelme", ["images"], "labels"),
        ("csv", [], "."),
        ("csv", ["images"], "boxes.csv"),
        ("csv without labels", ["images"], "boxes.csv"),
    ],
)
def test_boxes_are_read_from_every_annotation_format(format_name, paths, boxes_path, tmp_path):
    frames = make_frames()
    if format_name == "coco":
        write_coco(frames, "annotations/instances_default.json", "images")
    elif format_name == "yolo":
        write_yolo(frames, "images", "labels")
        write_yolo_description("a.yaml", train="images")
    elif format_name == "cvat":
        write_cvat(frames, "annotations.xml", "images")
    elif format_name == "labelme":
        write_labelme(frames, "labels", "images")
    elif format_name == "csv":
        write_csv(frames, "boxes.csv", "images")
    elif format_name == "csv without labels":
        write_csv(frames, "boxes.csv", "images", "file,x,y,w,h", "{name},{x},{y},{w},{h}")
    else:
        write_voc(frames, "Annotations", "JPEGImages")

    paths = [DATASET_ROOT / path for path in paths]
    inputs = read_inputs(paths, DATASET_ROOT / boxes_path, tmp_path)
    assert [Path(frame.name).name for frame in inputs] == [frame.name for frame in frames]
    for annotations in inputs.values():
        assert [annotation.box for annotation in annotations] == [box for _, box in BOXES]
    center_colors = [tuple(crop[8, 8]) for crop, _ in iter_crops(inputs, 16, "square")]
    assert center_colors == list(CLASS_COLORS.values()) * 6


@pytest.mark.parametrize("format_name", ["folders", "webdataset"])
def test_whole_images_are_read_from_classification_dataset(format_name, tmp_path):
    if format_name == "folders":
        write_class_directories()
    else:
        write_tar("0.tar", make_tar_members())

    inputs = read_inputs([], DATASET_ROOT, tmp_path)
    assert len({frame.name for frame in inputs}) == 12
    assert len(list(iter_crops(inputs, 16, "square"))) == 12
