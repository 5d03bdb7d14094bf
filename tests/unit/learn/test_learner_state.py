"""Creating, saving and loading learners."""

import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import (
    get_state,
    get_trainer,
    make_images,
    make_learner,
    make_tiny_params,
    train_learner,
)

from lifelane import Learner, LifelaneError
from lifelane.methods.registry import METHODS
from lifelane.models.serialization import FORMAT_VERSIONS
from lifelane.models.snapshot_directory import load_snapshot

CPU = torch.device("cpu")


@pytest.mark.parametrize("method", METHODS)
def test_loaded_learner_can_add_class(method):
    train_learner(make_learner(method), [5, 3] * 5).save("state")
    train_learner(Learner.load("state"), [4, 5] * 5).save("state")
    *initial_classes, added_class = get_trainer(Learner.load("state")).classes
    assert (sorted(initial_classes), added_class) == (["3", "5"], "4")


def test_load_accepts_new_learning_rate_but_not_new_method_model_or_options():
    train_learner(make_learner("replay"), [0, 1] * 5).save("state")
    assert get_state(Learner.load("state", train={"lr": 0.5})).config.train.lr == 0.5
    for overrides in (
        {"method": "icarl"},
        {"model": {"input_size": 16}},
        {"methods": {"replay": {"memory": 3}}},
    ):
        with pytest.raises(LifelaneError, match="was trained with"):
            Learner.load("state", **overrides)


def test_optimizer_can_change_after_mid_stream_save():
    labels = [0, 1] * 5
    learner = make_learner("finetune", train={"momentum": 0.9})
    learner.observe(make_images(labels), labels)
    learner.save("state")
    params = make_tiny_params("finetune", train={"optimizer": "adam", "continue_from": "state"})
    Path("params.yaml").write_text(json.dumps(params))
    learner = Learner.from_params()
    learner.observe(make_images(labels), labels)
    assert get_trainer(learner).rules.steps == 2


def test_paths_in_params_file_are_relative_to_its_directory():
    Path("project").mkdir()
    train_learner(make_learner("finetune"), [0, 1] * 5).save("project/state")
    make_learner("finetune").save("state")
    params = make_tiny_params("finetune", train={"continue_from": "state"})
    Path("project/params.yaml").write_text(json.dumps(params))
    assert get_trainer(Learner.from_params("project/params.yaml")).classes == ["0", "1"]


def test_missing_params_file_raises_lifelane_error():
    with pytest.raises(LifelaneError, match=r"params\.yaml: No such file"):
        Learner.from_params()


def test_load_rejects_corrupt_foreign_and_newer_files(monkeypatch):
    learner = train_learner(make_learner("replay"), [0, 1] * 5)
    learner.save("state")
    with safe_open("state", "pt") as file:
        assert json.loads(file.metadata()["lifelane"])["format"] == 3

    valid_bytes = Path("state").read_bytes()
    save_file({"x": torch.ones(1)}, "foreign")
    foreign_bytes = Path("foreign").read_bytes()
    for content in (b"", valid_bytes[:-1], valid_bytes[:-9] + b"123456789", foreign_bytes):
        Path("invalid").write_bytes(content)
        with pytest.raises(LifelaneError, match="invalid is corrupt"):
            Learner.load("invalid")
    with pytest.raises(LifelaneError, match="contains a learner"):
        load_snapshot(Path("state"), CPU)

    with monkeypatch.context() as patch:
        patch.setitem(FORMAT_VERSIONS, "learner", 4)
        learner.save("newer")
    with pytest.raises(LifelaneError, match="format.* 4.*Upgrade lifelane"):
        Learner.load("newer")


def test_local_weights_load_only_into_matching_backbone():
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, "weights.safetensors")
    model = {"backbone": "test_resnet", "weights": "weights.safetensors"}
    backbone = get_trainer(make_learner("finetune", model=model)).network.backbone
    assert backbone.conv1[0].weight.equal(weights["conv1.0.weight"])
    with pytest.raises(LifelaneError, match="cannot load the weights of resnet10t"):
        make_learner("finetune", model=model | {"backbone": "resnet10t"})


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "mobilenetv3_small_050"])
def test_non_resnet_backbone_trains_and_loads(backbone):
    learner = make_learner("icarl", model={"backbone": backbone, "input_size": 32})
    train_learner(learner, [0, 1] * 5).export("snapshot")
    assert load_snapshot(Path("snapshot"), CPU).classes == ["0", "1"]


@pytest.mark.parametrize(
    ("train", "expected_form"), [({}, "one pass"), ({"epochs": 2}, "several epochs")]
)
def test_run_metadata_reports_resolved_form_and_resize_mode(train, expected_form):
    learner = make_learner("adjusted_replay", train=train, model={"resize": "nearest"})
    metadata = get_state(learner).get_run_metadata()
    assert metadata["form"] == expected_form
    assert metadata["params"]["model"]["resize"] == "bilinear"
