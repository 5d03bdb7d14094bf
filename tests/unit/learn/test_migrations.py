"""Files written by lifelane 0.1.0 must load in every later version. Never regenerate them."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    REPOSITORY,
    get_trainer,
    load_json,
    make_images,
    make_learner,
    make_tiny_params,
    train_and_evaluate,
    train_learner,
)

from lifelane import Learner, LifelaneError, Predictor
from lifelane.learn.migrations import migrate_saved_params
from lifelane.methods.params import AdjustedParams
from lifelane.models.serialization import FORMAT_VERSIONS, read_tree

FORMAT_1_CASES = [
    *("finetune", "replay", "joint", "cwr", "cwr_replay", "lwf"),
    *("icarl", "eeil", "bic", "lucir", "adjusted_replay", "adjusted_replay in epochs"),
]
PROBE_IMAGES = make_images([0, 1, 2, 3], seed=77)


def extract_fixture(name, output_directory):
    with tarfile.open(REPOSITORY / "tests/fixtures" / name) as archive:
        archive.extractall(output_directory, filter="data")


@pytest.fixture(scope="module")
def format_1_directory(tmp_path_factory):
    """Each case's learner and snapshot, and 0.1.0's predictions before and after more training."""
    directory = tmp_path_factory.mktemp("format 1")
    extract_fixture("format-1-predictions.tar.xz", directory)
    return directory


def test_format_1_shards_and_snapshot_load():
    extract_fixture("format-1.tar.xz", Path())
    metrics = train_and_evaluate(make_tiny_params("finetune"), Path("shards"))
    assert metrics["rules"]["steps"] == 1
    assert Predictor.load(Path("snapshot").absolute()).classes == list("012")


@pytest.mark.parametrize("case", FORMAT_1_CASES)
def test_format_1_files_predict_and_continue_as_recorded(case, format_1_directory):
    expected = load_json(format_1_directory / "predictions.json")[case]
    original_path = format_1_directory / f"{case}.learner"
    Learner.load(original_path, device="cpu", train={"lr": 1e-5}).save("migrated")
    learner = Learner.load("migrated", device="cpu")
    for model in (Predictor.load(format_1_directory / f"{case}.snapshot", "cpu"), learner):
        actual = model.predict(PROBE_IMAGES).probabilities
        assert actual == pytest.approx(np.array(expected["before"]), abs=1e-4)

    actual = train_learner(learner, [0, 3] * 3).predict(PROBE_IMAGES).probabilities
    assert get_trainer(learner).method.samples_held() == expected["held"]
    if case not in ("adjusted_replay", "eeil"):  # their random draws differ from 0.1.0's
        assert actual == pytest.approx(np.array(expected["after"]), abs=2e-3)


@pytest.mark.parametrize("name", ["weight", "state.method.memory.store.fields.pixels"])
@pytest.mark.parametrize("version", [2, 3])
def test_header_with_another_dtype_is_rejected(name, version, monkeypatch):
    learner = train_learner(make_learner("replay"), [0, 1] * 5)
    is_snapshot = name == "weight"
    with monkeypatch.context() as patch:
        patch.setitem(FORMAT_VERSIONS, "snapshot" if is_snapshot else "learner", version)
        (learner.export if is_snapshot else learner.save)("file")
    load_file = Predictor.load if is_snapshot else Learner.load
    load_file("file")
    prefix = f'"{name}":{{"dtype":"'.encode()
    start, end = Path("file").read_bytes().split(prefix)
    Path("file").write_bytes(start + prefix + b"I" + end[1:])  # F32 to I32, or U8 to I8
    with pytest.raises(LifelaneError, match="file is corrupt"):
        load_file("file")


def test_migrated_reservoir_keeps_each_image_with_its_label(format_1_directory):
    learner = Learner.load(format_1_directory / "adjusted_replay.learner", device="cpu")
    memory = get_trainer(learner).method.memory
    images = np.concatenate([make_images([0, 1] * 4, seed=0), make_images([1, 2] * 4, seed=1)])
    labels = np.array([0, 1] * 4 + [1, 2] * 4)
    for label, slots in enumerate(memory.slots):
        fields, _ = memory.store.read_samples(slots)
        assert np.array_equal(fields["pixels"], images[labels == label])


def test_retired_option_is_dropped_from_saved_learner_but_rejected_in_params(format_1_directory):
    path = format_1_directory / "adjusted_replay.learner"
    assert "turnover" in read_tree(path, "learner")["params"]["methods"]["adjusted_replay"]
    Learner.load(path).save("migrated")
    assert "turnover" not in str(read_tree(Path("migrated"), "learner")["params"])
    with pytest.raises(LifelaneError, match="'turnover' is not a parameter"):
        Learner.load(path, methods={"adjusted_replay": {"turnover": 4}})


def test_custom_method_keeps_retired_option_only_if_its_schema_defines_it():
    class CustomParams(AdjustedParams):
        turnover: int = 1

    saved_params = {"method": "custom", "methods": {"custom": {"turnover": 4}}}
    for schema, expected_options in ((CustomParams, {"turnover": 4}), (AdjustedParams, {})):
        params = migrate_saved_params(saved_params, schema, torch.device("cpu"))
        assert params["methods"]["custom"] == expected_options


def test_prior_requires_stored_class_counts(format_1_directory):
    def load_bias(case, prior):
        learner = Learner.load(format_1_directory / f"{case}.learner", train={"prior": prior})
        return get_trainer(learner).create_snapshot().bias

    with pytest.raises(LifelaneError, match="Set train.prior to 0"):
        load_bias("icarl", prior=0.5)
    log_counts = load_bias("adjusted_replay", prior=1) - load_bias("adjusted_replay", prior=0)
    assert log_counts.exp().tolist() == pytest.approx([4, 8, 4], rel=1e-4)
