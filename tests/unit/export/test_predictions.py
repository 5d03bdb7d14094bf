"""The output of `lifelane predict`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from dataset_factories import DATASET_ROOT, HEIGHT, WIDTH, make_frames, write_coco, write_file
from support import TINY_PARAMS, load_json, make_shards, make_tiny_params, train_and_evaluate
from typer.testing import CliRunner

from lifelane.cli import app
from lifelane.common.files import compute_file_digest, copy_file
from lifelane.common.project import RESULTS, SHARDS
from lifelane.history.assembly import write_shards
from lifelane.history.creation import create_history
from lifelane.history.manifest import HISTORY_DIRECTORY
from lifelane.pipeline.train import train
from lifelane.shards.format import Split
from lifelane.shards.params import cropping
from lifelane.workspace.evaluation_results import find_current_snapshot
from lifelane.workspace.release import add_release


def run_predict(*arguments):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def is_box_warning_printed(*arguments):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return "was trained on boxes" in result.stderr


def train_project(source="coco"):
    data, scenario = {"source": source, "root": str(DATASET_ROOT)}, {"kind": "increments"}
    params = make_tiny_params("slda", data=data, scenario=scenario)
    Path("params.yaml").write_text(yaml.safe_dump(params))
    write_shards(*cropping(params), SHARDS, workers=1)
    train(params, SHARDS / "train", RESULTS)
    return params


def test_whole_frames_cause_a_warning_if_the_shards_of_the_run_have_boxes():
    write_coco(make_frames(range(8)), "train.json", "train")
    data, scenario = cropping(train_project())
    frames = DATASET_ROOT / "train"
    assert is_box_warning_printed(frames)
    assert not is_box_warning_printed(frames, "--boxes", DATASET_ROOT / "train.json")
    shutil.copytree(RESULTS / "snapshots", "copy")
    assert not is_box_warning_printed(frames, "--model", "copy")
    write_shards(data.model_copy(update={"crop_size": 24}), scenario, SHARDS, workers=1)
    assert not is_box_warning_printed(frames)
    shutil.rmtree(SHARDS)
    assert not is_box_warning_printed(frames)


@pytest.mark.parametrize("is_current", [True, False])
def test_released_model_causes_the_box_warning_only_if_it_is_the_current_one(is_current):
    write_coco(make_frames(range(8)), "train.json", "train")
    params, snapshot_path = train_project(), find_current_snapshot()
    history, _ = create_history(HISTORY_DIRECTORY, SHARDS, "january", cropping(params)[0])
    digest = compute_file_digest(snapshot_path) if is_current else "0" * 64
    history = add_release(history, digest, "model-0")
    history.save()
    copy_file(snapshot_path, history.current_release.model_path)
    params["data"] |= {"source": "history", "root": str(HISTORY_DIRECTORY)}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    assert is_box_warning_printed(DATASET_ROOT / "train", "--released") == is_current


@pytest.mark.parametrize("box", [None, [0, 0, WIDTH, HEIGHT]])
def test_model_of_whole_images_causes_no_box_warning(box):
    document = write_coco(make_frames(range(8)), "train.json", "train")
    document["annotations"] = [
        {
            "image_id": image["id"],
            "category_id": document["categories"][index % 2]["id"],
            "bbox": box,
        }
        for index, image in enumerate(document["images"])
    ]
    write_file("train.json", document)
    train_project()
    assert not is_box_warning_printed(DATASET_ROOT / "train")


def test_predict_matches_evaluate_on_crops_and_on_boxes(demo_dataset):
    data_params = TINY_PARAMS["data"] | {"root": demo_dataset, "rename": {"Car": "=1+1"}}
    shards = make_shards("shards", data_params)
    params = make_tiny_params("adjusted_replay", evaluate={"split": "test"})
    expected_accuracy = train_and_evaluate(params, shards)["final_accuracy"]
    split = Split(shards / "test")
    labels = [split.classes[sample.label] for sample in split.list_samples()]
    Path("crops").mkdir()
    for index, sample in enumerate(split.list_samples()):
        Path(f"crops/{index}.png").write_bytes(sample.read_image_bytes())

    run_predict("crops", "-o", "out.JSON")
    records = load_json("out.JSON")
    predictions = [record["class"] for record in records]
    correct_count = sum(map(str.__eq__, predictions, labels, strict=True))
    assert round(100 * correct_count / len(labels), 2) == expected_accuracy
    assert sum(records[0]["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    assert json.loads(run_predict("crops/0.png", "--format", "JSON"))[0]["class"] == predictions[0]

    boxes_path = demo_dataset / "annotations/instance_test.json"
    csv_text = run_predict(demo_dataset / "test", "--boxes", boxes_path)
    rows = list(csv.DictReader(csv_text.splitlines()))
    # The apostrophe prevents a spreadsheet from evaluating the class name as a formula.
    assert [row["class"] for row in rows] == [name.replace("=", "'=") for name in predictions]
    expected_probabilities = [record["probabilities"]["=1+1"] for record in records]
    assert [float(row["p(=1+1)"]) for row in rows] == expected_probabilities
