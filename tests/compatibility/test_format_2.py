"""Snapshots, learners and a project written by lifelane 0.2.0 must work in every later version.

generate_fixtures.py made the archives; never regenerate them. These tests use only the documented
interface and no shared test helper, so a refactoring must not need to edit them.
"""

import json
import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lifelane import Learner, Predictor

CASES = [
    *("finetune", "replay", "replay-mid-stream", "joint", "cwr", "cwr_replay", "lwf", "icarl"),
    *("eeil", "bic", "lucir", "der", "er_ace", "adjusted_replay", "adjusted_replay-epochs"),
    *("feature_replay", "slda", "ranpac"),
]
# Absolute, on probabilities. They allow for the rounding of another CPU or torch version.
INFERENCE_TOLERANCE = 1e-3
TRAINING_TOLERANCE = 3e-3


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "dvc-site-cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def learner_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2-learners")
    extract_archive("format-2-learners.tar.xz", directory)
    return directory


@pytest.fixture(scope="module")
def inputs(learner_directory):
    with np.load(learner_directory / "inputs.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def expected(learner_directory, case):
    return read_json(learner_directory / "expected.json")[case]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Enter a project that has learned bus and car, then tram and van. Its raw data is deleted.

    Beside it are `march/` (tram, van and bicycle), `probe/` and the recorded `predictions.json`.
    """
    extract_archive("format-2-project.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path / "project")


def extract_archive(name, directory):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(directory, filter="data")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def create_git_repository():
    run_command("git", "init")
    run_command("git", "config", "user.name", "test")
    run_command("git", "config", "user.email", "test@example.com")
    run_command("git", "add", "--all")
    run_command("git", "commit", "--no-gpg-sign", "--message", "Add two increments")


def assert_prediction_matches(prediction, expected, tolerance):
    assert list(prediction.classes) == expected["classes"]
    np.testing.assert_allclose(prediction.probabilities, expected["probabilities"], atol=tolerance)
    if expected["unfamiliarity"] is not None:
        np.testing.assert_allclose(prediction.unfamiliarity, expected["unfamiliarity"], rtol=0.01)


@pytest.mark.parametrize("case", CASES)
def test_snapshot_predicts_recorded_values(case, learner_directory, inputs, expected):
    predictor = Predictor.load(learner_directory / f"{case}.snapshot.safetensors", device="cpu")
    prediction = predictor.predict(inputs["probe_images"])
    assert_prediction_matches(prediction, expected["before"], INFERENCE_TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_learner_predicts_and_continues_as_recorded(case, learner_directory, inputs, expected):
    original = Learner.load(learner_directory / f"{case}.learner.safetensors", device="cpu")
    original.save("migrated.safetensors")
    images, labels = inputs["next_images"], inputs["next_labels"].tolist()
    for learner in (original, Learner.load("migrated.safetensors", device="cpu")):
        prediction = learner.predict(inputs["probe_images"])
        assert_prediction_matches(prediction, expected["before"], INFERENCE_TOLERANCE)

        if case == "replay-mid-stream":  # a new experience would reset the optimizer and the RNG
            learner.observe(images, labels)
        else:
            with learner.experience(labels):
                learner.observe(images, labels)
        prediction = learner.predict(inputs["probe_images"])
        if case == "ranpac":
            # A hash of the new features selects the samples that fit the ridge and the logit
            # scale, so the probabilities change with the CPU's rounding.
            assert prediction.labels[:4] == expected["after"]["classes"]
        else:
            assert_prediction_matches(prediction, expected["after"], TRAINING_TOLERANCE)


def test_upgraded_project_predicts_recorded_values_and_learns_third_increment(project):
    create_git_repository()
    recorded_metrics = read_json("results/metrics.json")
    run_command("lifelane", "upgrade")

    run_command("lifelane", "predict", "../probe", "-o", "../actual.json")
    rows = zip(read_json("../actual.json"), read_json("../predictions.json"), strict=True)
    for actual_row, expected_row in rows:
        assert actual_row.keys() >= expected_row.keys()
        assert actual_row["image"] == expected_row["image"]
        assert actual_row["class"] == expected_row["class"]
        assert actual_row["probabilities"] == pytest.approx(
            expected_row["probabilities"], abs=INFERENCE_TOLERANCE
        )
        assert actual_row["unfamiliarity"] == pytest.approx(expected_row["unfamiliarity"], rel=0.01)

    run_command("lifelane", "update", "--data", "../march")
    run_command("dvc", "repro")
    run_command("lifelane", "check")

    metrics = read_json("results/metrics.json")
    assert metrics.keys() >= recorded_metrics.keys()
    assert metrics["final_accuracy"] >= recorded_metrics["final_accuracy"] - 5
    images = [np.asarray(Image.open(f"../probe/{index:02d}.png")) for index in range(5)]
    prediction = Predictor.load("results/snapshots", device="cpu").predict(images)
    assert prediction.labels == ["bus", "car", "tram", "van", "bicycle"]


@pytest.mark.parametrize("stage", ["demo", "crop", "train", "evaluate", "report", "compare"])
def test_stage_script_reports_version_pin_mismatch(stage, project, capfd):
    """Every import of the script must still resolve, or the user gets an ImportError instead."""
    Path("lifelane-version.txt").write_text("0.1.0\n")  # older than any installed version
    with pytest.raises(SystemExit) as exit_info:  # in this process, to import torch only once
        runpy.run_path(f"stages/{stage}.py", run_name="__main__")

    exit_code = exit_info.value.code
    assert exit_code
    message = exit_code if isinstance(exit_code, str) else capfd.readouterr().err
    assert len(message.strip().splitlines()) == 1
    assert "0.1.0" in message
    assert "lifelane upgrade" in message
