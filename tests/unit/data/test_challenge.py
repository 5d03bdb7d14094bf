"""Cropping SODA10M data: the challenge protocol, the resulting shards, and invalid files."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image
from support import load_json, make_shards, read_directory_files

from lifelane import LifelaneError
from lifelane.data import writer
from lifelane.shards.format import Split
from lifelane.shards.images import compute_square_region


@pytest.fixture
def root(demo_dataset):
    """A writable copy of the demo dataset, with special characters in its path."""
    return Path(shutil.copytree(demo_dataset, "labeled {a} #1 100%"))


@contextmanager
def edit_annotations(root, split="val"):
    path = root / f"annotations/instance_{split}.json"
    content = load_json(path)
    yield content
    path.write_text(json.dumps(content))


def assert_crop_fails(root, message):
    with pytest.raises(LifelaneError, match=message):
        make_shards("out/shards", {"root": root})
    assert not list(Path("out").glob("*shards*/"))


def test_road_stream_matches_the_challenge_loader(real_data):
    shards = make_shards("shards", {"root": real_data / "road-stream/SSLAD-2D/labeled"}, workers=2)
    reference = load_json(real_data / "road-stream/expected.json")
    manifest = load_json(shards / "manifest.json")
    assert manifest["val"] == reference["validation"]
    for actual, expected in zip(manifest["experiences"], reference["experiences"], strict=True):
        labels = Split(shards / "train").get_labels(actual["experience"])
        category_ids = "".join(str(label + 1) for label in labels)
        assert hashlib.md5(category_ids.encode()).hexdigest() == expected["label_order_md5"]
        assert actual["per_class"] == expected["per_class"]


def test_stream_is_sorted_by_time_then_by_file_name_digits_as_strings(root):
    cases = [("145960", "a/1_1"), ("9:05:00", "b7/9_1"), (" 90500", "10_2"), ("090500", "10_10")]
    with edit_annotations(root) as content:
        for image, (time, stem) in zip(content["images"], cases, strict=False):
            image.update(date=" 2019-11-11", period="DAYTIME", time=time)
            image["file_name_old"] = f"{stem}.jpg"
        content["images"][-1]["time"] = "no time"  # outside the stream
    samples = Split(make_shards("shards", {"root": root}) / "train").list_samples(1)
    frame_names = dict.fromkeys(sample.read_metadata()["frame"] for sample in samples)
    assert list(frame_names) == [f"val_00000{number}.jpg" for number in (4, 3, 2, 1)]


def test_manifest_counts_small_and_occluded_boxes_as_dropped(root):
    changes = [{"area": 1023}, {"occluded": 0}, {"area": 1024}]
    with edit_annotations(root) as content:
        for annotation, change in zip(content["annotations"], changes, strict=False):
            annotation.update(change)
    manifest = load_json(make_shards("shards", {"root": root}) / "manifest.json")
    assert (
        manifest["dropped"].items()
        >= {"box with area below 1024": 1, "box whose occluded is 0": 1}.items()
    )
    assert manifest["experiences"][0]["size"] == 27 - 2
    assert manifest["synthetic"]


def test_validation_set_includes_tricycles_and_listed_cyclists_from_train_file(root):
    with edit_annotations(root, "train") as content:
        image = content["images"][0] | {"id": 2, "date": "50181015", "time": "15:20:30"}
        cyclist = content["annotations"][0] | {"category_id": 2, "id": 1}  # val has this id too
        content["images"].append(image)
        content["annotations"] += [cyclist, cyclist | {"image_id": 2}]
    samples = Split(make_shards("shards", {"root": root}) / "val").list_samples()
    labels = [
        sample.label for sample in samples if sample.read_metadata()["frame"].startswith("train")
    ]
    assert labels == [5, 1]


@pytest.mark.parametrize(("shard_size", "workers"), [(5000, 4), (10, 1), (10, 4)])
def test_webdataset_reads_shards_in_stream_order(root, monkeypatch, shard_size, workers):
    (root / "val/val_000001.jpg").rename(root / "val/img.v2_7.jpg")
    with edit_annotations(root) as content:
        content["images"][0]["file_name"] = "img.v2_7.jpg"
    split = Split(make_shards("reference", {"root": root}) / "train")
    expected = [
        (sample.label, sample.read_metadata())
        for experience in split.experiences
        for sample in split.list_samples(experience)
    ]
    monkeypatch.setattr(writer, "SHARD_SIZE", shard_size)
    shards = make_shards("shards", {"root": root}, workers=workers)
    paths = sorted(map(str, shards.glob("train/*.tar")))
    samples = list(webdataset.WebDataset(paths, shardshuffle=False).decode("rgb8"))

    assert [(sample["cls"], sample["json"]) for sample in samples] == expected
    metadata = samples[0]["json"]
    expected_metadata = {"frame": "img.v2_7.jpg", "experience": 1, "period": "Daytime"}
    assert metadata.items() >= expected_metadata.items()
    image = Image.open(root / "val/img.v2_7.jpg")
    square = image.crop(compute_square_region(metadata["box"], *image.size))
    assert np.array_equal(samples[0]["png"], square.resize((64, 64)))
    is_identical = read_directory_files("reference") == read_directory_files("shards")
    assert is_identical == (shard_size == 5000)


def test_stock_annotations_fail_the_challenge_but_support_other_scenarios(root):
    for split in ("train", "val"):
        with edit_annotations(root, split) as content:
            for entry in (*content["images"], *content["annotations"]):
                for key in ("date", "time", "file_name_old", "occluded"):
                    entry.pop(key, None)
    assert_crop_fails(root, "date, time, file_name_old, occluded.*CLAD.*soda10m-stock")
    shards = make_shards("shards", {"root": root}, {"kind": "attribute", "by": ["city", "period"]})
    experiences = load_json(shards / "manifest.json")["experiences"]
    names = [experience["name"] for experience in experiences]
    assert names == ["Synthetic/Daytime", "Synthetic/Night"]


def test_missing_frame_is_rejected(root):
    (root / "val/val_000002.jpg").unlink()
    assert_crop_fails(root, "val_000002.jpg is annotated but does not exist")


@pytest.mark.parametrize("byte_count", [0, 20, 3000])
def test_truncated_frame_is_rejected(root, byte_count):
    path = root / "val/val_000002.jpg"
    path.write_bytes(path.read_bytes()[:byte_count])
    assert_crop_fails(root, "val_000002.jpg cannot be read")


def test_truncated_annotation_file_is_rejected(root):
    path = root / "annotations/instance_val.json"
    path.write_bytes(path.read_bytes()[:999])
    assert_crop_fails(root, "instance_val.json is not valid JSON")


def test_invalid_time_in_the_stream_is_rejected(root):
    with edit_annotations(root) as content:
        content["images"][0]["time"] = "noon"
    assert_crop_fails(root, "val_000001.jpg.*'noon'")


def test_empty_experience_is_rejected(root):
    with edit_annotations(root) as content:
        for image in content["images"]:
            if image["date"] == "20191120":
                image["date"] = "20191123"
    assert_crop_fails(root, r"experience 5 \(20191120 Daytime\) is empty")
