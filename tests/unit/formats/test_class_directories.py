"""The class directory reader: which directories are classes, splits or neither."""

import pytest
from dataset_factories import (
    CLASSES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    TWO_CHUNKS,
    CroppedDataset,
    write_class_directories,
    write_file,
)

from lifelane import LifelaneError
from lifelane.formats.registry import detect_layout

BY_SUBDIRECTORY = {"kind": "attribute", "by": ["folder"]}


def write_tree(*path_templates, classes=CLASSES):
    """Write three distinct images per class for each of `path_templates`."""
    for index, path_template in enumerate(path_templates):
        write_class_directories(path_template, range(3 * index, 3 * index + 3), classes)


@pytest.mark.parametrize(
    ("path_templates", "expected_level"),
    [
        (["{}/track_01", "{}/track_02"], 1),
        (["export/{}/2023", "export/{}/2024"], 1),
        (["{}", "{}/thumbnails"], 1),
        (["train/{}/day", "train/{}/night", "val/{}"], 1),
        (["2024-01/{}/track1", "2024-02/{}/track2"], 2),
        (["train/plants/{}/track1", "train/plants/{}/track2"], 2),
        (["train/2024-01/{}", "train/2024-02/{}"], 0),
        (["batch1/{}", "batch2/{}"], 0),
        (["train/north/{}", "train/south/{}", "val/{}"], 0),
        (["{}", "2024-02/{}"], 0),
    ],
)
def test_class_level_is_detected_from_layout(path_templates, expected_level):
    write_tree(*path_templates)
    cropped = CroppedDataset("folders")
    assert cropped.params.class_level == expected_level
    assert cropped.class_counts == dict.fromkeys(CLASSES, 3 * len(path_templates))
    assert cropped.has_expected_colors()


@pytest.mark.parametrize("dates", [("2024-01", "2024-02"), ("day2", "day10")])
@pytest.mark.parametrize("classes", [["a", "b", "c"], ["0", "1", "2"], ["n01", "n02", "n03"]])
def test_dated_directories_may_contain_different_classes(dates, classes):
    write_tree(f"train/{dates[0]}/{{}}", classes=classes[:2])
    write_tree(f"train/{dates[1]}/{{}}", classes=classes[2:])
    cropped = CroppedDataset("folders", BY_SUBDIRECTORY, val_fraction=0)
    assert cropped.class_counts == dict.fromkeys(classes, 3)


def test_ambiguous_level_is_reported_and_resolved_by_class_level():
    write_tree("train/{}/day", "train/{}/night")
    with pytest.raises(LifelaneError, match=r"fern, moss \(level 1\) or day, night \(level 2\)"):
        detect_layout("folders", DATASET_ROOT)
    outer_layout = detect_layout("folders", DATASET_ROOT, class_level=1)
    outer = CroppedDataset(scenario=BY_SUBDIRECTORY, detect=False, **outer_layout)
    assert outer.class_counts == SIX_PER_CLASS
    assert [experience["name"] for experience in outer.manifest["experiences"]] == ["day", "night"]
    inner = CroppedDataset(detect=False, **detect_layout("folders", DATASET_ROOT, class_level=2))
    assert inner.class_counts == {"day": 6, "night": 6}


def test_month_names_do_not_determine_class_level():
    write_tree("january/{}", "february/{}")
    with pytest.raises(LifelaneError, match=r"january \(level 1\) or fern, moss \(level 2\)"):
        detect_layout("folders", DATASET_ROOT)
    cropped = CroppedDataset(detect=False, **detect_layout("folders", DATASET_ROOT, class_level=2))
    assert cropped.class_counts == SIX_PER_CLASS


def test_numbered_classes_above_month_names_are_ambiguous():
    write_tree("{}1/january", "{}1/February")
    with pytest.raises(LifelaneError, match=r"fern1, moss1 \(level 1\) or February, january"):
        detect_layout("folders", DATASET_ROOT)


def test_default_level_is_parent_directory_and_adds_note():
    write_tree("{}/day", "{}/night")
    cropped = CroppedDataset("folders", detect=False)
    assert cropped.class_counts == {"day": 6, "night": 6}
    assert "data.class_level" in cropped.manifest["notes"][0]


@pytest.mark.parametrize("name", ["train", "bullet train"])
@pytest.mark.parametrize("path_templates", [["{}/2024"], ["{}", "{}/rejected"]])
def test_class_name_with_split_word_is_not_a_split(name, path_templates):
    classes = [name, "bus", "car", "test track"]
    write_tree(*path_templates, classes=classes)
    assert CroppedDataset("folders").class_counts == dict.fromkeys(classes, 3 * len(path_templates))


@pytest.mark.parametrize(
    ("train", "val"),
    [("train", "eval"), ("train", "dev"), ("seg_train", "seg_val"), ("a_train/images", "a_val")],
)
def test_split_aliases_are_detected_and_unused_directories_reported_once(train, val, capsys):
    write_tree(f"{train}/{{}}", f"{val}/{{}}", "spare/{}")
    detect_layout("folders", DATASET_ROOT)
    assert capsys.readouterr().err == "Not used: set/spare.\n"
    assert CroppedDataset("folders").split_sizes == [6, 6, 0]
    assert capsys.readouterr().err == "Not used: set/spare.\n"


def test_layout_names_next_to_ordinary_class_are_classes():
    classes = ["photos", "labels", "receipts"]
    write_tree("train/{}", "val/{}", classes=classes)
    assert CroppedDataset("folders").class_counts == dict.fromkeys(classes, 6)


def test_skipped_directories_are_listed_in_notes():
    write_tree("{}/images", "{}/masks")
    cropped = CroppedDataset("folders")
    assert cropped.class_counts == {"fern": 3, "moss": 3}
    assert "fern/masks, moss/masks" in cropped.manifest["notes"][0]


def test_train_is_a_class_but_reserved_names_are_not():
    write_class_directories(classes=["bus", "car", "train", "van"])
    write_class_directories("{}", range(6, 8), ["test", "annotations/car", "car/masks"])
    cropped = CroppedDataset("folders")
    assert cropped.class_counts == {"bus": 6, "car": 6, "train": 6, "van": 6}
    assert cropped.dropped == {"image outside the class directories": 6}


def test_split_directories_may_be_nested_in_class_directories():
    write_class_directories("{}/train", range(4))
    write_class_directories("{}/val", range(4, 6))
    cropped = CroppedDataset("folders")
    assert cropped.split_sizes == [8, 4, 0]
    assert cropped.has_expected_colors()


def test_val_directory_nested_in_train_is_read_once():
    write_class_directories()
    write_class_directories("held/{}", [6])
    cropped = CroppedDataset("folders", images={"train": ".", "val": "held"})
    assert cropped.split_sizes == [12, 2, 0]
    assert not cropped.dropped


def test_valid_directory_is_val_and_non_image_files_are_counted():
    write_class_directories("train/{}", range(2), ["cat"])
    write_class_directories("valid/{}", range(2, 4), ["cat"])
    write_file("train/cat/notes.txt", "x")
    cropped = CroppedDataset("folders", TWO_CHUNKS, detect=False, val_fraction=0)
    assert cropped.manifest["val"]["size"] == 2
    assert cropped.dropped == {"file that is not an image": 1}
