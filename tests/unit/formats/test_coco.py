"""The COCO reader."""

import json
import unicodedata

import numpy as np
import pytest
from dataset_factories import (
    SIX_PER_CLASS,
    CocoDataset,
    CroppedDataset,
    make_frames,
    make_gray_image,
    read_shard_contents,
    write_coco,
    write_file,
)
from PIL import Image

from lifelane import LifelaneError


def make_rotation_exif():
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90 degrees clockwise for display
    return exif


def rotate_with_exif(dataset):
    rotated = make_gray_image(1).transpose(Image.Transpose.ROTATE_90)
    rotated.save(dataset.first_image, exif=make_rotation_exif())


def add_ignored_exif_rotation(dataset):
    make_gray_image(1).save(dataset.first_image, exif=make_rotation_exif())


def add_subpixel_offsets(dataset):
    dataset.update_entries(
        "annotations", lambda entry: {"bbox": [value + 0.3 for value in entry["bbox"]]}
    )


def extend_boxes_beyond_frame(dataset):
    dataset.train["annotations"][0]["bbox"] = [-6, 4, 26, 16]
    dataset.train["annotations"][2]["bbox"] = [44, 28, 30, 25]


def add_box_outside_frame(dataset):
    entries = dataset.train["annotations"]
    entries.append(entries[0] | {"bbox": [70, 0, 9, 9]})


def add_crowd_box(dataset):
    entries = dataset.train["annotations"]
    entries.append(entries[0] | {"iscrowd": 1})


def use_zero_based_ids(dataset):
    dataset.update_entries("images", lambda entry: {"id": entry["id"] - 1})
    dataset.update_entries("categories", lambda entry: {"id": entry["id"] - 1})
    dataset.update_entries(
        "annotations", lambda entry: {key: entry[key] - 1 for key in ("image_id", "category_id")}
    )


def use_string_ids(dataset):
    dataset.update_entries(
        "annotations", lambda entry: {key: str(entry[key]) for key in ("image_id", "category_id")}
    )


def remove_areas(dataset):
    for entry in dataset.train["annotations"]:
        del entry["area"]


def remove_image_sizes(dataset):
    for entry in dataset.train["images"]:
        del entry["width"], entry["height"]


def add_occlusion_flags(dataset):
    dataset.update_entries("annotations", lambda entry: {"occluded": entry["id"] % 2})


def add_frame_without_boxes(dataset):
    dataset.train["images"].append({"id": 99, "file_name": "none.png"})


def add_unused_category(dataset):
    dataset.train["categories"].insert(0, {"id": 0, "name": "all"})


def remap_val_category_ids(dataset):
    for entry in dataset.documents["val"]["annotations"]:
        entry["category_id"] = 40 - entry["category_id"]
    for entry in dataset.documents["val"]["categories"]:
        entry["id"] = 40 - entry["id"]


def capitalize_val_category(dataset):
    dataset.documents["val"]["categories"][0]["name"] = " Bus"


def reverse_image_order(dataset):
    dataset.train["images"].reverse()


def use_windows_separators(dataset):
    dataset.update_entries(
        "images", lambda entry: {"file_name": entry["file_name"].replace("/", "\\")}
    )


def use_bom_and_crlf(dataset):
    def encode_document(document):
        text = json.dumps(document, indent=1, ensure_ascii=False)
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    dataset.encode_document = encode_document


def use_utf16(dataset):
    dataset.encode_document = lambda document: json.dumps(document).encode("utf-16")


def use_uppercase_suffix(dataset):
    dataset.first_image.rename(dataset.first_image.with_suffix(".PNG"))


def use_decomposed_unicode(dataset):
    directory = dataset.first_image.parent
    directory.rename(unicodedata.normalize("NFD", str(directory)))


def save_as_grayscale(dataset):
    make_gray_image(1).save(dataset.first_image)


def save_as_16_bit(dataset):
    Image.fromarray(np.asarray(make_gray_image(1), np.uint16) * 256).save(dataset.first_image)


def save_with_palette(dataset):
    make_gray_image(1).convert("P").save(dataset.first_image)


def save_with_alpha(dataset):
    make_gray_image(1).convert("RGBA").save(dataset.first_image)


def save_as_cmyk(dataset):
    make_gray_image(1).convert("RGB").convert("CMYK").save(dataset.first_image, "TIFF")


def add_system_file(dataset):
    (dataset.root / "train/.DS_Store").write_bytes(b"\0")


@pytest.mark.parametrize(
    "modify_dataset",
    [
        add_subpixel_offsets,
        extend_boxes_beyond_frame,
        add_box_outside_frame,
        use_zero_based_ids,
        use_string_ids,
        remove_areas,
        remove_image_sizes,
        add_crowd_box,
        add_occlusion_flags,
        add_frame_without_boxes,
        add_unused_category,
        remap_val_category_ids,
        capitalize_val_category,
        reverse_image_order,
        use_windows_separators,
        use_bom_and_crlf,
        use_utf16,
        use_uppercase_suffix,
        use_decomposed_unicode,
        save_as_grayscale,
        save_as_16_bit,
        save_with_palette,
        save_with_alpha,
        save_as_cmyk,
        rotate_with_exif,
        add_ignored_exif_rotation,
        add_system_file,
    ],
)
def test_equivalent_dataset_gives_identical_shards(modify_dataset):
    modified = CocoDataset("modified")
    modify_dataset(modified)
    expected = read_shard_contents(CocoDataset().make_shards())
    assert read_shard_contents(modified.make_shards()) == expected


@pytest.mark.parametrize(
    ("key", "changes", "message"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, "annotations.0.bbox"),
        ("annotations", {"image_id": 77}, "image_id '77'"),
        ("annotations", {"category_id": 77}, "category_id '77'"),
        ("images", {"id": 2}, r'duplicate id 2 in "images" \(.*train 1.png, .*train 2.png\)'),
        ("categories", {"id": 2}, r'duplicate id 2 in "categories" \(bus, car\)'),
        ("images", {"width": 128}, "is 64x48, but its boxes were drawn on 128x48"),
    ],
)
def test_invalid_entry_is_reported(key, changes, message):
    dataset = CocoDataset()
    dataset.train[key][0].update(changes)
    with pytest.raises(LifelaneError, match=message):
        dataset.make_shards()


def test_entries_without_box_are_dropped_and_counted():
    document = write_coco(make_frames(), "train.json", "train")
    entry = {"image_id": 0, "category_id": 1}
    document["annotations"] += [entry, entry | {"bbox": []}, entry | {"bbox": None}]
    write_file("train.json", document)
    cropped = CroppedDataset("coco")
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.dropped == {"annotation without a box": 3}
