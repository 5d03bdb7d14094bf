"""The public `Learner` API."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import export_to_bytes, get_trainer, make_images, make_learner, train_learner

from lifelane import Learner, LifelaneError


def test_learner_exposes_only_documented_members():
    public_members = {name for name in dir(make_learner("finetune")) if not name.startswith("_")}
    assert public_members == {
        *("from_params", "load", "observe", "predict", "experience", "save", "export")
    }


def test_online_learner_can_be_saved_and_loaded_after_any_batch():
    labels = [0, 1] * 13 + [2, 0, 1] * 8
    images = make_images(labels)
    uninterrupted = make_learner("adjusted_replay", train={"momentum": 0.9})
    uninterrupted.observe(images, labels)

    resumed = make_learner("adjusted_replay", train={"momentum": 0.9})
    for start in range(0, len(labels), 7):
        batch = slice(start, start + 7)
        resumed.observe(torch.tensor(images[batch]), torch.tensor(labels[batch]))
        resumed.save("state")
        resumed = Learner.load("state")
        assert len(resumed.predict(images[:3]).labels) == 3
    assert export_to_bytes(resumed) == export_to_bytes(uninterrupted)


def test_learner_accepts_pillow_images_of_any_size_and_mode():
    labels = ["cat", "dog"] * 60
    colors = {"cat": "red", "dog": "blue"}
    images = [Image.new("RGB", (30 + index, 20), colors[name]) for index, name in enumerate(labels)]
    learner = make_learner("adjusted_replay")
    learner.observe(images, labels)
    test_images = [Image.new("RGBA", (9, 99), "blue"), Image.new("RGB", (5, 5), "red")]
    assert learner.predict(test_images).labels == ["dog", "cat"]


def test_caller_can_reuse_image_buffer_between_calls():
    labels = [0, 1, 0]
    buffer = make_images(labels)
    actual, expected = make_learner("replay"), make_learner("replay")
    for seed in range(4):
        buffer[:] = make_images(labels, seed)
        actual.observe(buffer, labels)
        expected.observe(make_images(labels, seed), labels)
    assert export_to_bytes(actual) == export_to_bytes(expected)


def test_cwr_prediction_inside_experience_equals_prediction_after_it():
    learner = train_learner(make_learner("cwr_replay"), [0, 1] * 5)
    images = make_images([0, 1, 2])
    with learner.experience([1, 2]):
        learner.observe(make_images([1, 2] * 5), [1, 2] * 5)
        provisional_probabilities = learner.predict(images).probabilities
        with pytest.raises(LifelaneError, match="inside an experience"):
            learner.save("state")
    assert np.array_equal(learner.predict(images).probabilities, provisional_probabilities)


@pytest.mark.parametrize(
    ("method", "images", "labels", "message"),
    [
        ("cwr", make_images([0]), [0], "requires experience boundaries"),
        ("replay", make_images([0]), [0, 1], "1 images and 2 labels"),
        ("replay", make_images([0]) / 255, [0], "uint8 RGB"),
        ("replay", make_images([0]).transpose(0, 3, 1, 2), [0], "uint8 RGB"),
        ("replay", make_images([0]), [None], "invalid label None.*class names or integers"),
        ("replay", make_images([0]), [" "], "class names or integers"),
        ("replay", make_images([0]), "a", "class names or integers"),
        ("replay", make_images([0]), torch.tensor(0), "class names or integers"),
        ("replay", make_images([0, 1]), torch.eye(2), "class names or integers"),
    ],
)
def test_observe_rejects_invalid_arguments(method, images, labels, message):
    with pytest.raises(LifelaneError, match=message):
        make_learner(method).observe(images, labels)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_learner("replay").predict(make_images([0])), "has not been trained"),
        (lambda: Learner(trian={}), "'trian'.*'train'"),
        (lambda: Learner("der", alpha=0.3), "'alpha' is not a parameter.*under `methods"),
        (lambda: Learner.load("missing"), "does not exist"),
    ],
)
def test_invalid_call_reports_cause(invalid_call, message):
    with pytest.raises(LifelaneError, match=message):
        invalid_call()


def test_class_names_match_regardless_of_case_and_whitespace():
    learner = make_learner("replay")
    for name in ("Car", "car", " CAR", "bus", "bus"):
        learner.observe(make_images([0]), [name])
    assert get_trainer(learner).classes == ["Car", "bus"]


def test_rejected_experience_leaves_learner_unchanged():
    learner = train_learner(make_learner("icarl", {"memory": 3}), [0, 1] * 5)
    expected = export_to_bytes(learner)
    with pytest.raises(LifelaneError, match="cannot hold"):
        train_learner(learner, [2, 3] * 5)
    learner.save("state")
    assert export_to_bytes(Learner.load("state")) == expected


def test_empty_experience_leaves_learner_unchanged():
    learner = make_learner("cwr_replay")
    with learner.experience([0, 1]):
        learner.observe([], [])
    expected = export_to_bytes(train_learner(make_learner("cwr_replay"), [0, 1] * 5))
    assert export_to_bytes(train_learner(learner, [0, 1] * 5)) == expected


def test_export_rejects_saved_learner_path_and_onnx_suffix():
    learner = train_learner(make_learner("finetune"), [0, 1] * 5)
    learner.save("state")
    for path, message in (("state", "contains a learner"), ("model.onnx", "not ONNX")):
        with pytest.raises(LifelaneError, match=message):
            learner.export(path)
    assert get_trainer(Learner.load("state")).rules.steps == 1


def test_predict_fails_when_activations_overflow():
    learner = train_learner(make_learner("finetune"), [0, 1] * 5)
    for parameter in get_trainer(learner).network.parameters():
        parameter.data *= 1e8
    with pytest.raises(LifelaneError, match="NaN"):
        learner.predict(make_images([0]))
