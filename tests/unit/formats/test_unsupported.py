"""A preset is suggested only if it gives the right classes."""

import pytest
from dataset_factories import (
    CLASSES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    CroppedDataset,
    make_frames,
    write_class_directories,
    write_coco_image_labels,
    write_csv,
    write_cvat,
    write_file,
    write_labelme,
    write_site_images,
)
from history_support import Project

from lifelane import LifelaneError
from lifelane.formats.registry import detect_export_layout, detect_layout


def write_labeled_sites(source):
    frames = make_frames(range(3), "north/p{}") + make_frames(range(3, 6), "south/p{}")
    if source == "labelme":
        write_labelme(frames, ".", ".")
    elif source == "cvat":
        write_cvat(frames, "annotations.xml", ".")
    elif source == "csv":
        write_csv(frames, "labels.csv", ".")
    else:
        write_coco_image_labels("traps.json")


@pytest.mark.parametrize("source", ["labelme", "cvat", "csv", "coco"])
def test_labels_next_to_site_directories_are_detected_and_suggested(source):
    write_labeled_sites(source)
    for wrong_source in ("voc", "yolo", "folders"):
        with pytest.raises(LifelaneError, match=f"run `lifelane use {source}`"):
            detect_layout(wrong_source, DATASET_ROOT)
    assert detect_export_layout(DATASET_ROOT, "folders", CLASSES)["source"] == source
    cropped = CroppedDataset(source)
    assert cropped.class_counts == SIX_PER_CLASS and cropped.has_expected_colors()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("site0/p0.txt", "Car 0.00 0 -1.58 5 1 9 8 1.6 1.6 3.6 -0.6 1.7 46.7 -1.59\n", "KITTI"),
        ("site0/p0.txt", "gsd:0.1\n1 1 9 1 9 9 1 9 plane 0\n", "DOTA"),
        ("site0/p0.txt", "fern 0.5 0.5 0.2 0.2\n", "unknown format"),
        ("out.json", {"images": [{"file": "site0/p0.png", "detections": []}]}, "detector's output"),
        ("out.json", [{"image_id": 1, "bbox": [1, 1, 4, 4], "score": 1}], "detector's output"),
        ("out.csv", "file,label,score\np0.png,fern,1\np3.png,moss,1", "detector's output"),
        ("list.txt", "site0/p0.png 1\nsite0/p3.png 0", "unknown format"),
        ("labels.xlsx", "", "workbook"),
        ("labels.csv", "file,plant\np0.png,fern\np3.png,moss", "name that column `label`"),
    ],
)
@pytest.mark.parametrize("source", ["coco", "yolo"])
def test_unsupported_annotations_are_named_instead_of_a_preset(name, content, expected, source):
    write_site_images()
    write_file(name, content)
    with pytest.raises(LifelaneError, match=f"{name} .*{expected}") as error:
        detect_export_layout(DATASET_ROOT, source, CLASSES)
    assert "lifelane use" not in str(error.value)


@pytest.mark.parametrize("source", ["labelme", "cvat", "csv", "coco"])
def test_export_in_another_format_is_added_to_a_history(source):
    write_class_directories()
    project = Project()
    project.crop()
    project.create_history()
    write_labeled_sites(source)
    summary = project.update()
    assert (summary.added_samples, summary.new_classes) == (12, [])
    assert project.history.increments[-1].source == source


def test_suggestion_of_folders_names_the_classes():
    write_class_directories()
    with pytest.raises(LifelaneError, match="such as fern, moss are classes, run `lifelane use"):
        detect_layout("coco", DATASET_ROOT)


def test_table_that_repeats_class_directories_does_not_prevent_folders():
    write_class_directories()
    rows = [f"{name}/{index}.png,{name}" for name in CLASSES for index in range(6)]
    write_file("index.csv", "\n".join(["path,label", *rows]))
    assert CroppedDataset("folders").class_counts == SIX_PER_CLASS
    assert detect_export_layout(DATASET_ROOT, "csv", CLASSES)["source"] == "csv"
