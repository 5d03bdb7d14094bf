"""Class selection, hold-out and scenarios on datasets other than SODA10M."""

import pytest
from dataset_factories import (
    CLASSES,
    DATASET_ROOT,
    CocoDataset,
    CroppedDataset,
    make_gray_image,
    read_experience_sizes,
    save_image,
    write_class_directories,
)
from support import load_json, make_shards, make_tiny_params, train_and_evaluate

from lifelane import LifelaneError
from lifelane.shards.format import Split

BY_TIME = {"kind": "time", "by": ["taken"]}


def write_jpeg_directories(*directories, image_count=2):
    """Write distinct JPEG files to `directories`, and return the `data` parameters."""
    for directory in directories:
        for index in range(image_count):
            save_image(make_gray_image([index, *directory.encode()]), f"{directory}/{index}.JPG")
    return {"source": "folders", "root": DATASET_ROOT, "val_fraction": 0, "crop_size": 8}


def read_frame_names(split_directory, experience):
    samples = Split(split_directory).list_samples(experience)
    return [sample.read_metadata()["frame"] for sample in samples]


def test_classes_can_be_merged_renamed_and_selected():
    rename = {"Bus": "vehicle", "car": "Vehicle"}
    shards = CocoDataset().make_shards(rename=rename, classes=["vehicle"])
    manifest = load_json(shards / "manifest.json")
    assert manifest["val"]["per_class"] == {"vehicle": 6}
    assert manifest["dropped"] == {"sample not in data.classes": 15}
    with pytest.raises(LifelaneError, match="data.classes.*'cra'.*'car'"):
        CocoDataset().make_shards(classes=["cra"])


def test_parameters_may_name_declared_class_without_annotations():
    dataset = CocoDataset()
    dataset.train["categories"].append({"id": 9, "name": "tram"})
    shards = dataset.make_shards(rename={"tram": "train"}, classes=["train", "car"])
    assert Split(shards / "train").classes == ["car"]


def test_disjoint_classes_are_dropped_in_test_and_rejected_in_val():
    write_class_directories("train/{}")
    write_class_directories("test/{}", classes=["unknown"])
    cropped = CroppedDataset("folders")
    assert cropped.manifest["classes"] == CLASSES
    assert sum(cropped.dropped.values()) == 6
    write_class_directories("val/{}", classes=["1", "2"])
    with pytest.raises(LifelaneError, match="train and val share no class"):
        CroppedDataset("folders")


def test_validation_set_is_held_out_by_frame():
    dataset = CocoDataset()
    del dataset.documents["val"]
    shards = dataset.make_shards({"kind": "chunks", "chunks": 1}, val_fraction=0.4)
    train_frames = read_frame_names(shards / "train", experience=1)
    val_frames = read_frame_names(shards / "val", experience=0)
    assert val_frames
    assert len(train_frames + val_frames) == 36
    assert set(train_frames).isdisjoint(val_frames)


def test_attribute_scenario_follows_order_and_ignores_case():
    dataset = CocoDataset()
    dataset.train["images"][0]["light"] = "Day "
    shards = dataset.make_shards({"kind": "attribute", "by": ["Light"], "order": ["NIGHT", "day"]})
    assert list(read_experience_sizes(shards).items()) == [("night", 15), ("Day", 21)]


def test_attribute_scenario_trains_on_real_data(real_data):
    data = {"source": "coco", "root": real_data / "road-frames"} | make_tiny_params()["data"]
    shards = make_shards("by light", data, {"kind": "attribute", "by": ["timeofday"]})
    sizes = read_experience_sizes(shards)
    assert {"daytime", "night"} <= sizes.keys()
    metrics = train_and_evaluate(make_tiny_params("finetune", train={"batch_size": 64}), shards)
    assert len(metrics["experiences"]) == len(sizes)


@pytest.mark.parametrize(
    "timestamp",
    [
        "2024-11-05 09:01:00",
        "2024/11/5 9:01",
        "2024:11:05 09:01:00",
        "2024-11-05T10:01:00+01:00",
        1730797260,
        1730797260000,
    ],
)
def test_time_scenario_parses_timestamp_formats(timestamp):
    dataset = CocoDataset()
    dataset.train["images"][0]["taken"] = timestamp
    shards = dataset.make_shards(BY_TIME)
    expected_sizes = [("2024-10", 12), ("2024-11", 12), ("2024-12", 12)]
    assert list(read_experience_sizes(shards).items()) == expected_sizes
    assert read_frame_names(shards / "train", experience=2)[0].endswith(" 1.png")


def test_time_scenario_rejects_ambiguous_date():
    dataset = CocoDataset()
    dataset.train["images"][0]["taken"] = "01/02/2024"
    with pytest.raises(LifelaneError, match="train 1.png.*01/02/2024.*year first"):
        dataset.make_shards(BY_TIME)


def test_subdirectory_scenario_with_jpeg_crops_and_no_evaluation_split():
    data = write_jpeg_directories("day10/cat", "day2/cat", "day2/dog", ".git/x")
    scenario = {"kind": "attribute", "by": ["folder"]}
    shards = make_shards("shards", data | {"image_format": "jpg"}, scenario)
    assert list(read_experience_sizes(shards).items()) == [("day2", 4), ("day10", 2)]
    assert Split(shards / "train").list_samples(1)[0].read_image_bytes().startswith(b"\xff\xd8")
    with pytest.raises(LifelaneError, match="has no samples to evaluate"):
        train_and_evaluate(make_tiny_params("finetune"), shards)


def test_class_scenario_uses_published_class_order_unless_one_is_given():
    directories = [f"{split}/{label:02d}" for split in ("train", "test") for label in range(100)]
    data = write_jpeg_directories(*directories, image_count=1)
    shards = make_shards("a", data, {"kind": "classes", "first": 5, "steps": [1, 47]})
    groups = Split(shards / "test").class_groups
    assert groups[0] == sorted(["68", "56", "78", "08", "23"])
    assert list(map(len, groups)) == [5, 1, 47, 47]
    shards = make_shards("b", data, {"kind": "classes", "first": 1, "order": ["42", "07", "13"]})
    assert Split(shards / "test").class_groups == [["42"], ["07", "13"]]
    assert load_json(shards / "manifest.json")["test"]["size"] == 3


def test_crop_prints_scenario_and_unscored_classes(capsys):
    write_class_directories("train/{}")
    write_class_directories("val/{}", [6], ["moss"])
    cropped = CroppedDataset("folders", {"kind": "chunks", "chunks": 2, "by": ["timeofday"]})
    output = capsys.readouterr().out
    assert cropped.manifest["unscored"] == ["fern"]
    assert "Not scored (no samples in val): fern." in output
    assert "of the training data (scenario.kind: chunks, scenario.chunks: 2)" in output
    assert "scenario.by is not used by scenario.kind chunks, only by attribute or time" in output
