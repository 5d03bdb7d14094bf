"""No training image leaks into val or test."""

import shutil
from pathlib import Path

import pytest
from dataset_factories import (
    DATASET_ROOT,
    CroppedDataset,
    make_frames,
    save_image,
    write_class_directories,
    write_coco,
    write_file,
    write_yolo,
    write_yolo_description,
)
from PIL import Image

from lifelane.data.splits import LEAKAGE_REASON


def write_augmented_copies(split, original_indices):
    """Write three distinct images per original, named as Roboflow names augmented copies."""
    for copy_index in range(3):
        frames = make_frames(original_indices, f"p{{}}_jpg.rf.{split}{copy_index}")
        frames = [frame._replace(index=3 * frame.index + copy_index) for frame in frames]
        write_yolo(frames, f"{split}/images", f"{split}/labels")


def get_original_names(dataset, split):
    return {name.partition("_")[0] for name in dataset.get_frame_names(split)}


def test_augmented_copies_stay_in_one_split_as_the_dataset_grows():
    write_yolo_description(train="../train/images")
    write_augmented_copies("train", range(15))
    initial = CroppedDataset("yolo")
    write_augmented_copies("train", range(15, 25))
    extended = CroppedDataset("yolo")
    assert sum(extended.split_sizes) == 150
    assert initial.get_frame_names("val")
    assert get_original_names(extended, "train").isdisjoint(get_original_names(extended, "val"))
    for split in ("train", "val"):
        assert initial.get_frame_names(split) <= extended.get_frame_names(split)


def test_frames_without_a_suffix_are_held_out_as_those_with_one():
    document = write_coco(make_frames(range(40)), "train.json", "train")
    options = {"detect": False, "val_fraction": 0.2}
    expected = {
        Path(name).stem for name in CroppedDataset("coco", **options).get_frame_names("val")
    }
    for entry in document["images"]:
        path = DATASET_ROOT / "train" / entry["file_name"]
        entry["file_name"] = path.rename(path.with_suffix("")).name
    write_file("train.json", document)
    assert CroppedDataset("coco", **options).get_frame_names("val") == expected


def test_augmented_copy_of_training_image_is_dropped_from_val():
    write_yolo_description(train="../train/images", val="../valid/images")
    write_augmented_copies("train", range(2))
    frames = make_frames([50], "p1_jpg.rf.ff") + make_frames([51])
    write_yolo(frames, "valid/images", "valid/labels")
    dataset = CroppedDataset("yolo")
    assert dataset.get_frame_names("val") == {"p51.png"}
    assert dataset.dropped == {LEAKAGE_REASON: 2}


def test_val_equal_to_train_is_replaced_by_a_hold_out():
    write_yolo(make_frames(), "images", "labels")
    write_yolo_description(train="images", val="images")
    dataset = CroppedDataset("yolo")
    assert dataset.get_frame_names("val")
    assert dataset.get_frame_names("val").isdisjoint(dataset.get_frame_names("train"))
    assert sum(dataset.split_sizes) == 12
    assert dataset.dropped == {LEAKAGE_REASON: 12}


def test_hold_out_keeps_identical_files_in_one_split():
    write_class_directories(indices=range(20))
    for path in list(DATASET_ROOT.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    dataset = CroppedDataset("folders", val_fraction=0.5)
    train_crops, val_crops = (
        {row["pixels"].tobytes() for row in dataset.rows[split]} for split in ("train", "val")
    )
    assert val_crops
    assert train_crops.isdisjoint(val_crops)
    assert sum(dataset.split_sizes) == 80


@pytest.mark.parametrize("suffix", ["png", "bmp"])
@pytest.mark.parametrize("published_splits", [False, True])
def test_renamed_training_image_is_dropped_unless_splits_are_published(suffix, published_splits):
    write_class_directories("train/{}")
    for index, split in enumerate(("val", "test"), 6):
        write_class_directories(split + "/{}", [index])
        save_image(Image.open(DATASET_ROOT / "train/fern/0.png"), f"{split}/fern/other.{suffix}")
    dataset = CroppedDataset("folders", published_splits=published_splits)
    assert dataset.split_sizes == ([12, 3, 3] if published_splits else [12, 2, 2])
    assert dataset.dropped == ({} if published_splits else {LEAKAGE_REASON: 2})
    assert dataset.manifest["val"]["size"] == dataset.split_sizes[1]


def test_val_of_only_converted_training_images_is_replaced_by_a_hold_out():
    write_class_directories("train/{}")
    save_image(Image.open(DATASET_ROOT / "train/fern/0.png"), "val/fern/other.bmp")
    dataset = CroppedDataset("folders")
    assert dataset.dropped == {LEAKAGE_REASON: 1}
    assert dataset.get_frame_names("val")
    assert sum(dataset.split_sizes) == 12
