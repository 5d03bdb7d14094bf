"""`lifelane audit`, `lifelane select` and the train stage's suspects, in a project without DVC."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from dataset_factories import BOXES, DATASET_ROOT, make_frames, write_coco, write_file
from PIL import Image
from support import SHALLOW_MODEL, load_json, make_tiny_params
from typer.testing import CliRunner

from lifelane.cli import app
from lifelane.common.config import merge_params
from lifelane.common.project import RESULTS, SHARDS
from lifelane.curation import features, shift
from lifelane.data.corrections import CORRECTIONS_FILE, CORRECTIONS_HEADER
from lifelane.history.assembly import write_shards
from lifelane.history.creation import create_history
from lifelane.history.manifest import HISTORY_DIRECTORY
from lifelane.models.features import LocalFeatureExtractor
from lifelane.models.params import ModelParams
from lifelane.pipeline.train import train
from lifelane.shards.format import Split
from lifelane.shards.params import cropping
from lifelane.workspace import audit

POOL = (DATASET_ROOT / "pool", "--boxes", DATASET_ROOT / "pool.json")


def invoke_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_error(*arguments):
    return invoke_cli(*arguments, exit_code=1).exception.code


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def create_project(method="feature_replay", is_trained=True, **data):
    """Crop and train on 30 frames. In p8.png, a fern is labeled as moss."""
    document = write_coco(make_frames(range(30)), "train.json", "train")
    document["annotations"][16]["category_id"] = 1
    write_file("train.json", document)
    data |= {"source": "coco", "root": str(DATASET_ROOT), "crop": "context", "val_fraction": 0.2}
    scenario = {"kind": "chunks", "chunks": 1}
    params = make_tiny_params(method, model=SHALLOW_MODEL, data=data, scenario=scenario)
    Path("params.yaml").write_text(yaml.safe_dump(params))
    write_shards(*cropping(params), SHARDS, workers=1)
    if is_trained:
        train(params, SHARDS / "train", RESULTS)
    return params


def read_labels():
    split = Split(SHARDS / "train")
    return {sample.id: split.classes[sample.label] for sample in split.list_all_samples()}


@pytest.mark.parametrize(
    "rename",
    [{}, {"fern": "=fern"}, {"fern": "moss", "moss": "fern"}, {"Fern": "moss", "Moss": "fern"}],
)
def test_pasted_audit_rows_correct_only_the_wrong_label(rename):
    params, old_labels = create_project(rename=rename), read_labels()
    header, *lines = invoke_cli("audit").stdout.splitlines(keepends=True)
    assert header.startswith(CORRECTIONS_HEADER.strip())
    assert lines[0].split(",")[1:7] == ["p8.png", "6", "8", "16", "14", "1"]
    CORRECTIONS_FILE.write_text(CORRECTIONS_HEADER + "".join(lines))
    write_shards(*cropping(params), SHARDS, workers=1)
    assert len(read_labels().items() - old_labels.items()) == 1
    manifest = (SHARDS / "manifest.json").read_text()
    assert "Labels changed by corrections.csv: 1." in manifest and "no export uses" not in manifest
    classes = Split(SHARDS / "train").classes
    assert sorted(read_labels().values()) == sorted(classes * (len(lines) // 2))
    assert all(float(row["margin"]) < 0 for row in parse_csv(invoke_cli("audit").stdout))


def test_suspects_and_audit_agree_and_compute_no_feature_twice(monkeypatch):
    create_project()
    monkeypatch.delattr(LocalFeatureExtractor, "__call__")
    expected = invoke_cli("audit").stdout.splitlines()[:2]
    assert Path("results/snapshots/suspects.csv").read_text().splitlines() == expected


@pytest.mark.parametrize(
    ("method", "is_trained"), [("slda", True), ("replay", True), ("replay", False)]
)
def test_audit_works_with_any_method_and_before_training(method, is_trained):
    create_project(method, is_trained)
    assert parse_csv(invoke_cli("audit").stdout)[0]["frame"] == "p8.png"
    assert not Path("results/snapshots/suspects.csv").exists()


def test_audit_replaces_a_fine_tuned_backbone_with_the_default_one(monkeypatch):
    params, models = create_project("replay"), []
    edited_params = merge_params(params, {"model.weights": "pretrained"})
    Path("params.yaml").write_text(yaml.safe_dump(edited_params))

    def create_tiny_snapshot(model, *arguments):
        models.append(model)
        return features.create_untrained_snapshot(ModelParams(**params["model"]), *arguments)

    monkeypatch.setattr(audit, "create_untrained_snapshot", create_tiny_snapshot)
    invoke_cli("audit")
    assert models == [ModelParams(precision="float32")]


def test_audit_lists_only_the_requested_split():
    create_project(is_trained=False)
    rows = parse_csv(invoke_cli("audit", "--split", "val").stdout)
    assert len(rows) == 60 - len(read_labels()) > 0
    assert "has no samples" in read_error("audit", "--split", "test")


def test_audit_summary_names_the_omitted_classes():
    params = create_project(is_trained=False)
    assert "Omitted" not in invoke_cli("audit").stderr
    CORRECTIONS_FILE.write_text("frame,x,y,width,height,label\np8.png,6,8,16,14,reed\n")
    write_shards(*cropping(params), SHARDS, workers=1)
    summary = invoke_cli("audit").stderr
    assert "Omitted 1, whose class" in summary and "Omitted classes (1): 'reed'." in summary


def test_audit_replaces_only_an_unedited_audit():
    create_project(is_trained=False)
    for _ in range(2):
        invoke_cli("audit", "-o", "audit.csv")
    shutil.copy("audit.csv", CORRECTIONS_FILE)
    Path("audit.csv").write_text("".join(CORRECTIONS_FILE.read_text().splitlines(True)[:3]))
    for path in (
        CORRECTIONS_FILE,
        Path("audit.csv"),
        Path("params.yaml"),
        DATASET_ROOT / "train.json",
    ):
        expected = path.read_bytes()
        assert "Choose another path" in read_error("audit", "-o", path)
        assert path.read_bytes() == expected


@pytest.mark.parametrize("method", ["feature_replay", "replay"])
def test_select_writes_ranked_predictions_of_unlabeled_objects(method):
    create_project(method)
    write_coco(make_frames(range(25, 35)), "pool.json", "pool")  # the first five are labeled
    result = invoke_cli("select", *POOL, "--count", 50)
    rows = parse_csv(result.stdout)
    assert [int(row["rank"]) for row in rows] == list(range(1, 11))
    assert {row["image"] for row in rows} == {f"p{index}.png" for index in range(30, 35)}
    predictions = parse_csv(invoke_cli("predict", *POOL).stdout)
    classes = {(row["image"], row["x"]): row["class"] for row in predictions}
    assert all(row["class"] == classes[row["image"], row["x"]] for row in rows)
    assert "Skipped (already labeled): 10." in result.stderr
    assert "of the pool is far from all training samples" in result.stderr
    assert "predicted in the pool" in result.stderr
    assert "accura" not in result.stderr
    first_rows = parse_csv(invoke_cli("select", *POOL, "--count", 3).stdout)
    assert [(row["image"], row["x"]) for row in first_rows] == [
        (row["image"], row["x"]) for row in rows[:3]
    ]


@pytest.mark.parametrize("has_history", [False, True])
def test_prelabels_of_a_selection_keep_the_existing_labels_of_its_frames(has_history):
    params = create_project()
    if has_history:
        create_history(HISTORY_DIRECTORY, SHARDS, "january", cropping(params)[0])[0].save()
        params["data"] |= {"source": "history", "root": str(HISTORY_DIRECTORY)}
        Path("params.yaml").write_text(yaml.safe_dump(params))
        write_shards(*cropping(params), SHARDS, workers=1)
    document = write_coco(make_frames([0]), "pool.json", "pool")
    document["annotations"] = [{"image_id": 0, "bbox": box} for box in ([7, 8, 16, 14], [30] * 4)]
    write_file("pool.json", document)
    output = json.loads(invoke_cli("select", *POOL, "--count", 5, "--format", "coco").stdout)
    selected, *existing = output["annotations"]
    assert (selected["rank"], selected["bbox"]) == (1, [30, 30, 30, 20])
    names = {category["id"]: category["name"] for category in output["categories"]}
    assert [(names[item["category_id"]], tuple(item["bbox"])) for item in existing] == BOXES


def test_select_prefers_boxes_with_high_detector_scores():
    create_project()
    document = write_coco(make_frames(range(40, 45)), "pool.json", "pool")
    for index, entry in enumerate(document["annotations"]):
        entry["score"] = 0.9 if index == 7 else 0
    write_file("pool.json", document)
    (row,) = parse_csv(invoke_cli("select", *POOL, "--count", 1).stdout)
    assert (row["image"], row["x"], row["score"]) == ("p43.png", "50", "0.9")


def test_select_without_model_or_labels_covers_the_pool():
    Path("params.yaml").write_text(yaml.safe_dump(make_tiny_params(model=SHALLOW_MODEL)))
    write_coco(make_frames(), "pool.json", "pool")
    for _ in range(2):
        result = invoke_cli("select", *POOL, "--count", 2, "-o", "selection.json")
    records = load_json("selection.json")
    assert {(record["x"], record["class"]) for record in records} == {(6, None), (50, None)}
    assert "no trained model" in result.stderr
    assert "shift is not measured" in result.stderr
    invoke_cli("select", *POOL, "--count", 2, "--format", "yolo", "-o", "batch")
    assert Path("batch/classes.txt").read_text() == "unlabeled\n"
    invoke_cli("select", *POOL, "--count", 2, "--model", "missing", exit_code=1)
    invoke_cli("select", *POOL, "--count", 0, exit_code=2)


def test_select_reports_the_group_count_if_it_is_too_low_to_measure_shift(monkeypatch):
    create_project(is_trained=False)
    monkeypatch.setattr(shift, "MIN_GROUP_COUNT", 100)
    write_coco(make_frames(range(40, 42)), "pool.json", "pool")
    group_count = len({sample.group for sample in Split(SHARDS / "train").list_all_samples()})
    summary = invoke_cli("select", *POOL, "--count", 1).stderr
    assert "requires 100 groups" in summary and f"but found {group_count}." in summary


def test_select_without_model_decodes_at_the_bit_depth_of_the_shards():
    generator = np.random.default_rng(0)
    for name, max_value in (("dark", 900), ("bright", 3600)):
        (DATASET_ROOT / name).mkdir(parents=True)
        for index in range(6):
            values = generator.integers(max_value, size=(16, 16), dtype=np.uint16)
            Image.fromarray(values).save(DATASET_ROOT / name / f"{name}{index}.png")
    data = {"source": "folders", "root": str(DATASET_ROOT)}
    params = make_tiny_params(model=SHALLOW_MODEL, data=data, scenario={"kind": "increments"})
    Path("params.yaml").write_text(yaml.safe_dump(params))
    write_shards(*cropping(params), SHARDS, workers=1)
    result = invoke_cli("select", DATASET_ROOT, "--count", 2)
    assert "Skipped (already labeled): 12." in result.stderr


def test_select_outside_a_project_leaves_no_file(monkeypatch, tmp_path):
    create_project()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    images, model_path = tmp_path / DATASET_ROOT / "train", tmp_path / "results/snapshots"
    result = invoke_cli("select", images, "--model", model_path, "--count", 4)
    assert len(parse_csv(result.stdout)) == 4
    assert not list(Path().iterdir())
