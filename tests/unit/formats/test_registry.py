"""Behavior shared by all readers: equal results, and errors for ambiguous layouts."""

import random

import pytest
from dataset_factories import (
    CLASSES,
    DATASET_ROOT,
    HEIGHT,
    SPLIT_INDICES,
    WIDTH,
    CroppedDataset,
    FrameSpec,
    make_frames,
    remove_dataset,
    write_coco,
    write_csv,
    write_cvat,
    write_labelme,
    write_voc,
    write_yolo,
    write_yolo_description,
)

from lifelane import LifelaneError
from lifelane.formats.registry import detect_layout


def make_random_box(rng):
    x, y = rng.randrange(WIDTH - 2), rng.randrange(HEIGHT - 2)
    return rng.choice(CLASSES), (x, y, rng.randint(1, WIDTH - x), rng.randint(1, HEIGHT - y))


def crop_and_remove_dataset(source):
    rows = CroppedDataset(source).all_rows
    remove_dataset()
    return [(row["frame"], row["label"], row["box"], row["pixels"].tobytes()) for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_same_boxes_give_identical_crops_in_all_formats(seed):
    rng = random.Random(seed)
    frames = []
    for index in range(5):
        stem = rng.choice(["{}", "é {}", "v1.{}", "a/{}"]).format(index)
        frames.append(FrameSpec(index, stem, [make_random_box(rng) for _ in range(3)]))
    write_coco(frames, "all.json", "images")
    coco_crops = crop_and_remove_dataset("coco")
    write_yolo(frames, "images", "labels")
    write_yolo_description(train="images")
    assert crop_and_remove_dataset("yolo") == coco_crops
    write_voc(frames, "Annotations", "JPEGImages")
    assert crop_and_remove_dataset("voc") == coco_crops
    write_cvat(frames, "annotations.xml", "images")
    assert crop_and_remove_dataset("cvat") == coco_crops
    write_labelme(frames, "labels", "images")
    assert crop_and_remove_dataset("labelme") == coco_crops
    write_csv(frames, "labels.csv", "images")
    assert crop_and_remove_dataset("csv") == coco_crops
    expected = [(frame.name, label, list(box)) for frame in frames for label, box in frame.boxes]
    assert sorted(crop[:3] for crop in coco_crops) == sorted(expected)


def test_directories_of_annotated_frames_are_not_read_as_classes():
    for name, indices in zip(("monday", "tuesday", "friday"), SPLIT_INDICES.values(), strict=True):
        write_voc(make_frames(indices), name, name)
    with pytest.raises(LifelaneError, match="`lifelane use voc`"):
        CroppedDataset("folders")


def write_two_coco_files():
    for name in ("first", "second"):
        write_coco(make_frames(), f"{name}.json", "images")


def write_two_image_directories():
    for name in ("first", "second"):
        write_coco(make_frames(), "result.json", name)


def write_two_yaml_files():
    for name in ("first", "second"):
        write_yolo(make_frames(), f"{name}/images", f"{name}/labels")
        write_yolo_description(f"{name}.yaml", train=f"{name}/images")


def write_two_voc_datasets():
    for name in ("first", "second"):
        write_voc(make_frames(), f"{name}/Annotations", f"{name}/JPEGImages")


@pytest.mark.parametrize(
    ("source", "write_dataset"),
    [
        ("coco", write_two_coco_files),
        ("coco", write_two_image_directories),
        ("yolo", write_two_yaml_files),
        ("voc", write_two_voc_datasets),
    ],
)
def test_ambiguous_layout_error_lists_both_candidates(source, write_dataset):
    write_dataset()
    with pytest.raises(LifelaneError, match=r"data\..* is ambiguous: .*first.* and .*second"):
        detect_layout(source, DATASET_ROOT)


def test_passing_a_file_resolves_ambiguity():
    write_two_yaml_files()
    assert detect_layout("yolo", DATASET_ROOT / "second.yaml")["description"] == "second.yaml"
    remove_dataset()
    write_two_coco_files()
    layout = detect_layout("coco", DATASET_ROOT / "second.json")
    assert layout["annotations"]["train"] == "second.json"
