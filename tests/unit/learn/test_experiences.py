"""Training on the experiences of a sharded split."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import (
    FEATURE_METHODS,
    export_to_bytes,
    get_trainer,
    make_shards,
    make_tiny_params,
    read_stream,
    train_and_evaluate,
)

from lifelane import Learner, LifelaneError
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.experiences import create_learner_state, train_experiences
from lifelane.learn.monitor import TrainingMonitor
from lifelane.methods.registry import METHODS
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.pipeline.train import train
from lifelane.shards.format import Split

LAST_SNAPSHOT = "snapshots/experience_0006.safetensors"


@pytest.mark.parametrize("method", ["cwr_replay", "icarl", "adjusted_replay", *FEATURE_METHODS])
def test_train_stage_api_and_continued_run_produce_identical_snapshots(
    method, demo_dataset, shards
):
    params = make_tiny_params(method)
    train(params, shards / "train", Path("full"))
    expected = Path("full", LAST_SNAPSHOT).read_bytes()

    learner = Learner(**params)
    for images, names in read_stream(shards):
        with learner.experience(names):
            for start in range(0, len(names), 7):
                learner.observe(images[start : start + 7], names[start : start + 7])
                if get_trainer(learner).can_predict:
                    learner.predict(images[:2])  # must not affect training
    load_snapshot(Path("full", LAST_SNAPSHOT), torch.device("cpu")).save(Path("with-backbone"))
    assert export_to_bytes(learner) == Path("with-backbone").read_bytes()

    data = params["data"] | {"root": demo_dataset}
    train(params, make_shards("shards", data, {"only": [1, 2, 3]}) / "train", Path("continued"))
    Path("data/inputs").mkdir(parents=True)
    shutil.copy("continued/learner.safetensors", "data/inputs/previous")
    params["train"] = {"continue_from": "data/inputs/previous"}
    later_shards = make_shards("shards", data, {"only": [4, 5, 6]})
    metrics = train_and_evaluate(params, later_shards, "continued")
    assert Path("continued", LAST_SNAPSHOT).read_bytes() == expected
    assert list(metrics["experiences"]) == ["4", "5", "6"]


def test_replay_never_reads_shards_of_earlier_experiences(shards):
    def train_and_export(directory, delete_shards):
        split = Split(shutil.copytree(shards / "train", directory))
        config = ResolvedConfig.from_params(make_tiny_params(), METHODS)
        state = create_learner_state(config, split, rename={})
        for number in train_experiences(state, split, split.experiences, 0, TrainingMonitor()):
            if delete_shards:
                next(directory.glob(f"{number:05d}-*")).unlink()
        state.trainer.create_snapshot().save(directory / "snapshot")
        return (directory / "snapshot").read_bytes()

    expected = train_and_export(Path("retained"), delete_shards=False)
    assert train_and_export(Path("deleted"), delete_shards=True) == expected


def test_insufficient_memory_capacity_fails_before_training(class_incremental_shards, step_batches):
    with pytest.raises(LifelaneError, match="cannot hold .* 6 classes"):
        train_and_evaluate(make_tiny_params("icarl", {"memory": 5}), class_incremental_shards)
    assert not step_batches


def test_insufficient_disk_space_fails_before_training(shards, step_batches, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    with pytest.raises(LifelaneError, match="6 snapshots need"):
        train(make_tiny_params("finetune"), shards / "train", Path("results"))
    assert not step_batches
