"""The result files of the evaluate stage."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from history_support import Project, make_photos
from sklearn.metrics import accuracy_score
from support import (
    TINY_PARAMS,
    load_json,
    make_shards,
    make_tiny_params,
    read_stream,
    train_and_evaluate,
)

from lifelane import Learner, LifelaneError, Predictor
from lifelane.pipeline.evaluate import evaluate
from lifelane.shards.format import Split


def load_experience_details():
    return load_json("results/details/details.json")["experiences"]


def make_renamed_shards(dataset_root, rename):
    return make_shards("shards", TINY_PARAMS["data"] | {"root": dataset_root, "rename": rename})


@pytest.mark.parametrize("split", ["val", "test"])
def test_metrics_match_predictions_of_saved_learner(shards, split):
    metrics = train_and_evaluate(make_tiny_params("replay", evaluate={"split": split}), shards)
    ((pixels, labels),) = read_stream(shards, split)
    predicted = Learner.load("results/learner.safetensors").predict(pixels).labels
    assert metrics["final_accuracy"] == round(100 * accuracy_score(labels, predicted), 2)
    assert (metrics["method"], metrics["split"]) == ("replay", split)
    assert metrics["synthetic_data"] is True
    assert load_experience_details()["6"]["by"]["period"]["Night"]["size"] == 13
    assert len(load_json("results/details/confusion.json")) == len(labels)


def test_class_incremental_run_scores_only_groups_trained_so_far(class_incremental_shards):
    train_and_evaluate(make_tiny_params("icarl"), class_incremental_shards)
    experiences = list(load_experience_details().values())
    assert [len(experience["recall"]) for experience in experiences] == [2, 3, 6]
    groups = [list(experience["group_accuracy"]) for experience in experiences]
    assert groups == [["1"], ["1", "2"], ["1", "2", "3"]]
    second = experiences[1]
    assert second["old_classes_accuracy"] == second["group_accuracy"]["1"]
    assert second["new_classes_accuracy"] == second["group_accuracy"]["2"]


def test_predictions_csv_has_frame_and_box_of_every_sample(demo_dataset):
    shards = make_renamed_shards(demo_dataset, {"Car": "=1+1"})
    metrics = train_and_evaluate(make_tiny_params("slda"), shards)
    rows = list(csv.DictReader(Path("results/details/predictions.csv").read_text().splitlines()))
    samples = Split(shards / "val").list_samples()
    for row, sample in zip(rows, samples, strict=True):
        metadata = sample.read_metadata()
        assert (row["frame"], row["period"]) == (metadata["frame"], metadata["period"])
        assert [int(row[key]) for key in ("x", "y", "width", "height")] == metadata["box"]
    is_correct = [row["label"] == row["prediction"] for row in rows]
    assert round(100 * np.mean(is_correct), 2) == metrics["final_accuracy"]
    assert "'=1+1" in {row["label"] for row in rows}
    by_box_size = load_experience_details()["6"]["by"]["box size"]
    assert list(by_box_size) == ["medium"]
    assert by_box_size["medium"]["size"] == len(samples)


def test_class_name_cannot_close_script_element_in_dvc_plots(demo_dataset):
    name = "</script><!--"
    train_and_evaluate(make_tiny_params("slda"), make_renamed_shards(demo_dataset, {"Car": name}))
    text = Path("results/details/confusion.json").read_text()
    assert "</" not in text and "<!" not in text
    assert name in text.replace("\N{WORD JOINER}", "")


@pytest.mark.parametrize(
    ("copy_stem", "message"),
    [
        (None, "experience_0006.safetensors is missing"),
        ("experience_0004 (copy)", r"\(copy\)"),
        ("experience_0007", "another run"),
    ],
)
def test_missing_or_extra_snapshot_is_rejected(shards, copy_stem, message):
    train_and_evaluate(make_tiny_params("slda"), shards)
    last_snapshot = Path("results/snapshots/experience_0006.safetensors")
    if copy_stem:
        shutil.copy(last_snapshot, last_snapshot.with_stem(copy_stem))
    else:
        last_snapshot.unlink()
    with pytest.raises(LifelaneError, match=message):
        evaluate(make_tiny_params(), shards, Path("results"))
    with pytest.raises(LifelaneError, match=message):
        Predictor.load()


def test_imbalanced_evaluation_samples_of_an_earlier_increment_all_count():
    project = Project(crop_size=8)
    january = make_photos(range(30), labels=("car", "car"), split="val")
    january += make_photos(range(30, 33), labels=("bus", "bus"), split="val")
    project.start(january + make_photos(range(40, 44)))
    project.update(make_photos(range(50, 54)) + make_photos([60], split="val"))
    project.crop()
    params = make_tiny_params("slda", data={"source": "history", "root": "data/history"})
    metrics = train_and_evaluate(params, Path("shards"))
    records = load_json("results/details/predictions.json")
    labels = Counter(record["label"] for record in records if "increment 1" in record["set"])
    assert labels == {"car": 60, "bus": 6}
    accuracy = np.mean([record["label"] == record["prediction"] for record in records])
    assert metrics["final_accuracy"] == round(100 * accuracy, 2)
