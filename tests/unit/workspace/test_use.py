"""`lifelane use` and the built-in presets."""

import re
import shutil
from pathlib import Path

import pytest
import torchvision
from dataset_factories import (
    DATASET_ROOT,
    make_frames,
    make_tar_members,
    write_class_directories,
    write_coco,
    write_csv,
    write_cvat,
    write_labelme,
    write_tar,
    write_voc,
    write_yolo,
    write_yolo_description,
)
from PIL import Image
from support import REPOSITORY, make_shards, read_directory_files
from typer.testing import CliRunner

from lifelane import LifelaneError
from lifelane.cli import app
from lifelane.common.config import merge_params, read_params, section
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import METHODS
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams, ScenarioParams
from lifelane.sweep.params import CompareParams
from lifelane.workspace.params_file import get_default_params
from lifelane.workspace.use import apply_presets, find_presets

PARAMS_FILE = Path("params.yaml")


def run_use(*arguments):
    result = CliRunner().invoke(app, ["use", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_dataset(preset):
    """Write a dataset that `preset` accepts to DATASET_ROOT."""
    match preset:
        case "coco":
            write_coco(make_frames(), "annotations/instances_default.json", "images")
        case "yolo":
            write_yolo(make_frames(), "images", "labels")
            write_yolo_description("a.yaml", train="images")
        case "voc":
            write_voc(make_frames(), "Annotations", "JPEGImages")
        case "cvat":
            write_cvat(make_frames(), "annotations.xml", "images")
        case "labelme":
            write_labelme(make_frames(), ".", ".")
        case "csv":
            write_csv(make_frames(), "labels.csv", "images")
        case "folders":
            write_class_directories()
        case "webdataset":
            write_tar("0.tar", make_tar_members())
        case _:
            (DATASET_ROOT / "SSLAD-2D/labeled/annotations").mkdir(parents=True)


@pytest.fixture(autouse=True)
def default_params_text():
    """Write params.yaml with the default values, and return its text."""
    shutil.copy(REPOSITORY / "params.yaml", PARAMS_FILE)
    run_use("demo")
    return PARAMS_FILE.read_text()


@pytest.mark.parametrize("preset", find_presets())
def test_preset_is_valid_preserves_comments_and_is_reversible(preset, default_params_text):
    write_dataset(preset)
    run_use("demo", preset, "--data", DATASET_ROOT)
    params = read_params(PARAMS_FILE)
    data = section(params, "data", DataParams)
    expected_root = DATASET_ROOT / "SSLAD-2D/labeled" if data.source == "soda10m" else DATASET_ROOT
    assert Path(data.root) == expected_root.absolute()
    assert data.published_splits == preset.startswith(("cifar", "imagenet"))
    assert section(params, "scenario", ScenarioParams)
    assert PARAMS_FILE.read_text().count("#") == default_params_text.count("#")
    for variants in section(params, "compare", CompareParams).grids.values():
        for overrides in variants.values():
            assert ResolvedConfig.from_params(merge_params(params, overrides), METHODS)
    run_use("demo")
    assert read_params(PARAMS_FILE).items() >= get_default_params().items()


def test_cifar_preset_downloads_dataset_with_torchvision(monkeypatch):
    class FakeCifar100(list):
        classes = ["apple", "bear"]

        def __init__(self, root, train, download):
            labels = [1, 0, 1] if train else [1, 0]
            super().__init__((Image.new("RGB", (32, 32)), label) for label in labels)

    monkeypatch.setattr(torchvision.datasets, "CIFAR100", FakeCifar100)
    run_use("cifar100-10x10")
    files = read_directory_files(read_params(PARAMS_FILE)["data"]["root"])
    directories = [name.rpartition("/")[0] for name in files]
    assert directories == ["test/apple", "test/bear", "train/apple", "train/bear", "train/bear"]


def test_dataset_preset_requires_data_option():
    with pytest.raises(LifelaneError, match="Add --data"):
        apply_presets(["soda10m"])


def test_project_preset_without_data_section_needs_no_data_option():
    Path("presets").mkdir()
    Path("presets/fast.yaml").write_text("train: {lr: 0.1}")
    run_use("fast")
    assert read_params(PARAMS_FILE)["train"]["lr"] == 0.1


def test_detected_layout_is_printed_and_written_to_params(default_params_text):
    write_dataset("coco")
    keys_added_in_0_2_0 = r"  (description|published_splits):.*\n"
    PARAMS_FILE.write_text(re.sub(keys_added_in_0_2_0, "", default_params_text))
    output = run_use("coco", "--data", DATASET_ROOT)
    assert "data.annotations.train: annotations/instances_default.json" in output
    assert "data.images.train: images" in output
    assert "val" not in output.partition(":")[2]
    params = read_params(PARAMS_FILE)
    assert params["data"]["images"]["train"] == "images"
    shards = make_shards("shards", params["data"], params["scenario"])
    assert Split(shards / "val").list_samples()


def test_rejected_dataset_leaves_params_unchanged(default_params_text):
    write_dataset("voc")
    with pytest.raises(LifelaneError, match="lifelane use voc"):
        apply_presets(["yolo"], DATASET_ROOT)
    assert PARAMS_FILE.read_text() == default_params_text


def test_model_preset_combines_with_dataset_preset(demo_dataset):
    run_use("soda10m", "tuned-vit", "--data", demo_dataset)
    params = read_params(PARAMS_FILE)
    assert params["data"]["root"] == str(demo_dataset)
    assert params["train"]["trained_blocks"] == 6

    run_use("soda10m", "frozen-vit", "--data", demo_dataset)
    params = read_params(PARAMS_FILE)
    assert "dinov2" in ResolvedConfig.from_params(params, METHODS).model.backbone
    params["method"] = "finetune"
    assert "resnet18" in ResolvedConfig.from_params(params, METHODS).model.backbone

    with pytest.raises(LifelaneError, match="has no `data` section"):
        apply_presets(["frozen-vit"], demo_dataset)


def test_only_edited_values_are_reported_as_reset(default_params_text):
    text = default_params_text.replace("lr: 0.01", "lr: 0.5")
    PARAMS_FILE.write_text(text.replace("continue_from: ''", "continue_from: data/inputs/a"))
    output = run_use("demo")
    assert "train.lr was 0.5" in output
    assert "lifelane update" in output
    assert "momentum" not in output
    assert "Reset" not in run_use("demo")


def test_cifar100_download_does_not_replace_a_file(monkeypatch):
    monkeypatch.setattr("lifelane.workspace.use.download_cifar100", pytest.fail)
    Path("cifar.tar.gz").write_text("archive")
    with pytest.raises(LifelaneError, match="cifar.tar.gz"):
        apply_presets(["cifar100-10x10"], Path("cifar.tar.gz"))
    assert Path("cifar.tar.gz").read_text() == "archive"
