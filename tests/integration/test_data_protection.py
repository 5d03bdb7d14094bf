"""No stage or command deletes, overwrites or commits a user's files."""

import shutil
import sys
from pathlib import Path

import pytest
from dataset_factories import (
    DATASET_ROOT,
    make_frames,
    write_class_directories,
    write_coco,
    write_yolo,
    write_yolo_description,
)
from dvc_support import run_dvc
from support import make_learner, read_directory_files, run_command, train_learner
from typer.testing import CliRunner

from lifelane import LifelaneError
from lifelane.cli import app
from lifelane.common.outputs import STAGE_OUTPUTS, TRAIN_OUTPUT, protect_raw_data
from lifelane.workspace.init import create_project


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def write_user_file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("user data")
    return Path(path)


@pytest.mark.parametrize("command", [("repro",), ("exp", "run")])
def test_demo_stage_keeps_user_images(command):
    create_project(Path())
    image = write_user_file("data/demo/train/cat/1.jpg")
    output = run_dvc(*command, expect_failure=True).output
    assert f"{image} was not written by the demo stage" in output
    assert image.read_text() == "user data"


def test_crop_stage_keeps_raw_data_inside_shards():
    create_project(Path())
    image = write_user_file("data/shards/mine/cat/1.jpg")
    output = run_command(sys.executable, "stages/crop.py", expect_failure=True)
    assert "was not written by the crop" in output
    assert image.read_text() == "user data"


@pytest.mark.parametrize("output", STAGE_OUTPUTS, ids=lambda output: output.stage)
def test_file_added_during_a_stage_is_kept(output):
    with (
        pytest.raises(LifelaneError, match="notes.txt was not written"),
        output.replace_directory(output.default_path),
    ):
        path = write_user_file(output.default_path / "notes.txt")
    assert path.read_text() == "user data"


def test_stage_replaces_its_output_files_and_file_manager_metadata():
    for name in ("experience_0007.safetensors", ".DS_Store"):
        write_user_file(f"snapshots/{name}")
    with TRAIN_OUTPUT.replace_directory(Path("snapshots")) as directory:
        (directory / "run.json").write_text("{}")
    assert read_directory_files("snapshots") == {"run.json": b"{}"}


@pytest.mark.parametrize("command", [("use", "folders"), ("update",)])
@pytest.mark.parametrize("root", ["data/demo", "data/shards/mine", "results/details/mine"])
def test_use_and_update_reject_data_inside_a_stage_output(command, root):
    create_project(Path())
    write_class_directories()
    assert invoke_cli("use", "folders", "--data", DATASET_ROOT)[0] == 0
    params = Path("params.yaml").read_bytes()
    shutil.copytree(DATASET_ROOT, root)
    exit_code, output = invoke_cli(*command, "--data", root)
    assert exit_code == 1
    assert "which the pipeline overwrites" in output
    assert Path("params.yaml").read_bytes() == params


def test_data_root_that_contains_an_output_is_rejected():
    with pytest.raises(LifelaneError, match="overlaps data/demo"):
        protect_raw_data(Path("data"))


@pytest.mark.parametrize("root", ["raw", "data/raw [2027] #1 ", "!new/*"])
def test_raw_data_inside_the_project_is_ignored_by_git(root):
    create_project(Path())
    write_class_directories()
    Path(root).parent.mkdir(exist_ok=True)
    DATASET_ROOT.rename(root)
    write_user_file("!new/notes.txt")
    for _ in range(2):
        protect_raw_data(Path(root))
    run_command("git", "add", "--all")
    staged = run_command("git", "diff", "--cached", "--name-only").splitlines()
    assert staged == ["!new/notes.txt"]


def test_raw_data_stays_ignored_after_a_checkout():
    create_project(Path())
    write_class_directories()
    assert invoke_cli("use", "folders", "--data", DATASET_ROOT)[0] == 0
    run_command("git", "checkout", "--force", "HEAD")
    assert run_command("git", "status", "--porcelain") == ""


@pytest.fixture
def snapshot_path():
    train_learner(make_learner("finetune"), [0, 1] * 5).export("model/experience_0001.safetensors")
    return Path("model/experience_0001.safetensors")


def test_predict_does_not_overwrite_its_inputs(snapshot_path):
    write_coco(make_frames(), "annotations.json", "images")
    image = next((DATASET_ROOT / "images").iterdir())
    Path("link.json").symlink_to(DATASET_ROOT / "annotations.json")
    expected = read_directory_files(".")
    for model, output in [
        ("model", DATASET_ROOT / "annotations.json"),
        ("model", "link.json"),
        ("model", image),
        ("model", snapshot_path),
        (snapshot_path, snapshot_path),
    ]:
        exit_code, message = invoke_cli(
            "predict", "--boxes", DATASET_ROOT, "--model", model, "-o", output
        )
        assert exit_code == 1
        assert "does not contain predictions" in message
    assert read_directory_files(".") == expected


def test_predict_does_not_overwrite_labels_named_by_a_description(snapshot_path):
    write_yolo(make_frames(), "images", "labels")
    write_yolo_description("a.yaml", train="images")
    label_file = next((DATASET_ROOT / "labels").iterdir())
    arguments = ("--boxes", DATASET_ROOT / "a.yaml", "--model", snapshot_path, "-o", label_file)
    assert "does not contain predictions" in invoke_cli("predict", *arguments)[1]


@pytest.mark.parametrize("filename", ["predictions.csv", "predictions.json"])
def test_predict_replaces_its_earlier_output_inside_an_input_directory(snapshot_path, filename):
    write_class_directories()
    arguments = (DATASET_ROOT, "--model", snapshot_path, "-o", DATASET_ROOT / filename)
    for _ in range(2):
        assert invoke_cli("predict", *arguments)[0] == 0
    assert "probability" in (DATASET_ROOT / filename).read_text()


def test_export_does_not_overwrite_its_input(snapshot_path):
    path = snapshot_path.rename("model.onnx")
    assert "is the input of --model" in invoke_cli("export", path, "--model", path)[1]
