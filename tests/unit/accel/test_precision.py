"""Selection of bfloat16, and training with it on a CPU."""

import numpy as np
import pytest
import torch
from support import (
    export_to_bytes,
    get_trainer,
    make_images,
    make_learner,
    make_tiny_params,
    train_learner,
)

from lifelane import Learner, Predictor
from lifelane.accel import folding, precision
from lifelane.accel.precision import select_precision
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import METHODS
from lifelane.pipeline.run_key import compute_run_key, get_local_environment

CPU = torch.device("cpu")


def mock_bfloat16_support(monkeypatch, is_supported=True):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: is_supported)


@pytest.mark.parametrize(
    ("has_instructions", "onednn_allows", "expected"),
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_bfloat16_requires_cpu_and_onednn(has_instructions, onednn_allows, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn_allows)
    assert select_precision("auto", CPU).compute_dtype == expected


@pytest.mark.parametrize(("is_supported", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_only_auto_precision_selects_bfloat16(is_supported, expected, monkeypatch):
    mock_bfloat16_support(monkeypatch, is_supported)
    assert str(select_precision("auto", CPU)) == expected
    assert str(select_precision("float32", CPU)) == "float32"


def test_run_key_depends_on_bfloat16_support(monkeypatch):
    config = ResolvedConfig.from_params(make_tiny_params(model={"precision": "auto"}), METHODS)
    keys = set()
    for is_supported in (True, False):
        mock_bfloat16_support(monkeypatch, is_supported)
        keys.add(compute_run_key("train", config, get_local_environment(config)))
    assert len(keys) == 2


@pytest.mark.parametrize("model", [{}, {"backbone": "test_vit", "input_size": 16}])
def test_bfloat16_training_is_deterministic_and_close_to_float32(model, monkeypatch):
    if not precision.has_bfloat16(CPU):  # oneDNN cannot emulate packed bfloat16 layers on every CPU
        monkeypatch.setattr(folding, "pack_transformer", lambda _: None)
    mock_bfloat16_support(monkeypatch)
    reference, first, second = (
        train_learner(make_learner("lwf", model=model | {"precision": name}), [0, 1] * 10, [2] * 10)
        for name in ("float32", "auto", "auto")
    )
    assert {weight.dtype for weight in get_trainer(first).network.parameters()} == {torch.float32}
    assert export_to_bytes(first) == export_to_bytes(second)
    images = make_images([0, 1, 2])
    actual = Predictor.load("exported.safetensors").predict(images).probabilities
    assert 0 < np.abs(actual - reference.predict(images).probabilities).max() < 0.1


def test_momentum_is_restored_after_saving_in_bfloat16(monkeypatch):
    mock_bfloat16_support(monkeypatch)
    labels = [0, 1] * 5
    original = make_learner("finetune", model={"precision": "auto"}, train={"momentum": 0.9})
    original.observe(make_images(labels), labels)
    original.save("state")
    loaded = Learner.load("state", device="cpu")
    for learner in (original, loaded):
        learner.observe(make_images(labels, seed=1), labels)
    assert export_to_bytes(loaded) == export_to_bytes(original)
