"""The train stage's checkpoints and output files."""

import shutil
from pathlib import Path

import pytest
from support import (
    SHALLOW_MODEL,
    load_json,
    make_images,
    make_tiny_params,
    read_directory_files,
    train_and_evaluate,
)

from lifelane import LifelaneError, Predictor
from lifelane.learn.trainer import Trainer
from lifelane.methods.registry import METHODS
from lifelane.pipeline.train import train
from lifelane.shards.format import Split

MULTI_EPOCH_PARAMS = {"epochs": 2, "schedule": "cosine", "momentum": 0.9, "batch_size": 32}


def run_interrupted_training(params, shards, output_directory, monkeypatch):
    """Run the train stage, and raise KeyboardInterrupt after its second experience."""
    train_experience = Trainer.train_experience

    def train_or_interrupt(self, *args):
        if self.experience_count == 2:
            raise KeyboardInterrupt
        train_experience(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_experience", train_or_interrupt)
        train(params, shards / "train", output_directory)
    assert not output_directory.exists()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("shards_fixture", "train_params"),
    [("shards", {}), ("class_incremental_shards", MULTI_EPOCH_PARAMS)],
    ids=["challenge", "class_incremental"],
)
def test_resumed_run_produces_identical_bytes(
    method, shards_fixture, train_params, request, monkeypatch, capsys
):
    shards = request.getfixturevalue(shards_fixture)
    params = make_tiny_params(method, train=train_params, model=SHALLOW_MODEL)
    expected, actual = Path("uninterrupted"), Path("resumed")
    metrics = train_and_evaluate(params, shards, expected)
    assert len(metrics["experiences"]) == len(Split(shards / "train").experiences)

    params |= {"runtime": {"resident_mb": 0}}  # streaming from disk must not change the result
    run_interrupted_training(params, shards, actual, monkeypatch)
    train(params, shards / "train", actual)
    assert "Resuming after experience 2" in capsys.readouterr().out
    assert read_directory_files(actual / "snapshots") == read_directory_files(
        expected / "snapshots"
    )
    expected_learner = (expected / "learner.safetensors").read_bytes()
    assert (actual / "learner.safetensors").read_bytes() == expected_learner
    assert {path.name for path in Path(".checkpoints").iterdir() if path.is_dir()} <= {"features"}


def test_checkpoint_is_ignored_when_parameters_differ(shards, monkeypatch, capsys):
    params = make_tiny_params("finetune")
    run_interrupted_training(params, shards, Path("results"), monkeypatch)
    train(params | {"seed": 1}, shards / "train", Path("results"))
    assert "Resuming" not in capsys.readouterr().out


def test_nan_loss_stops_training_without_writing_output(shards):
    with pytest.raises(LifelaneError, match="NaN.*train.lr"):
        train_and_evaluate(make_tiny_params(train={"lr": 1e30}), shards)
    assert not Path("results").exists()


def test_run_metadata_contains_weights_checksum_and_library_versions(shards):
    train(make_tiny_params("finetune"), shards / "train", Path("results"))
    metadata = load_json("results/snapshots/run.json")
    assert len(metadata["weights_sha256"]) == 64
    assert {"torch", "timm"} < metadata["environment"].keys()


def test_frozen_backbone_is_stored_only_in_last_snapshot(shards):
    params = make_tiny_params("finetune", train={"freeze_backbone": True})
    train(params, shards / "train", Path("results"))
    *earlier_paths, last_path = sorted(Path("results/snapshots").glob("experience_*"))
    assert all(path.stat().st_size < last_path.stat().st_size / 100 for path in earlier_paths)
    prediction = Predictor.load(earlier_paths[0]).predict(make_images([0]))
    assert prediction.probabilities.shape == (1, 6)
    with pytest.raises(LifelaneError, match="frozen backbone"):
        Predictor.load(shutil.copy(earlier_paths[0], "standalone.safetensors"))
    assert Predictor.load(shutil.copy(last_path, "standalone.safetensors")).classes
