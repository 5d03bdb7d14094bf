"""`Learner` under interrupts, concurrent calls, inference mode and classes without samples."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support import export_to_bytes, get_trainer, make_images, make_learner, train_learner

from lifelane import Learner, LifelaneError


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ([Image.new("RGB", (0, 0))], ["a"], "an element is 0x0"),
        ([np.zeros((0, 4, 3), np.uint8)], ["a"], "an element is 4x0"),
        (None, ["a"], "images is None"),
        ([None], ["a"], "an element has dtype object"),
        ([Image.new("RGB", (4, 4))], None, "labels is a single NoneType"),
        ([Image.new("RGB", (4, 4))], {"a"}, "labels is a set"),
        ([Image.new("RGB", (4, 4))], {"a": 0}, "labels is a dict"),
    ],
)
def test_invalid_batch_is_rejected_and_adds_no_class(images, labels, message):
    learner = make_learner("adjusted_replay")
    with pytest.raises(LifelaneError, match=message):
        learner.observe(images, labels)
    assert not get_trainer(learner).classes


def test_declared_class_without_samples_is_never_predicted():
    original = make_learner("adjusted_replay", train={"freeze_backbone": True})
    with original.experience([0, 1, 2]):
        original.observe(make_images([0, 1] * 25), [0, 1] * 25)
    original.save("state")
    for learner in (original, Learner.load("state")):
        assert "2" not in learner.predict(make_images([0, 1])).labels
        assert export_to_bytes(learner)


@pytest.mark.parametrize("method", ["adjusted_replay", "feature_replay", "slda", "ranpac"])
def test_learner_stays_usable_after_interrupt_in_batch_with_new_class(method, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original = make_learner(method)
    original.observe(make_images([0, 1] * 5), [0, 1] * 5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(get_trainer(original).engine, "train_batch", raise_interrupt)
        original.observe(make_images([2] * 5), [2] * 5)
    original.save("state")
    for learner in (original, Learner.load("state")):
        assert learner.predict(make_images([0])).probabilities.sum() == pytest.approx(1)
        assert export_to_bytes(learner)


def test_constructor_loads_continue_from_file():
    original = train_learner(make_learner("replay"), [0, 1] * 5)
    original.save("state")
    train_params = {"continue_from": "state"}
    for learner in (make_learner("replay", train=train_params), Learner(train=train_params)):
        assert export_to_bytes(learner) == export_to_bytes(original)


def test_predict_sees_only_complete_updates_while_another_thread_observes():
    labels, test_images = list(np.arange(150) // 25), make_images([0, 1])
    batches = [(make_images(labels[i : i + 5], i), labels[i : i + 5]) for i in range(0, 150, 5)]
    reference, learner = make_learner("replay"), make_learner("replay")

    def predict_bytes(model):
        return model.predict(test_images).probabilities.tobytes()

    def observe_remaining_batches():
        for batch in batches[1:]:
            learner.observe(*batch)

    valid_predictions = set()
    for batch in batches:
        reference.observe(*batch)
        valid_predictions.add(predict_bytes(reference))

    learner.observe(*batches[0])
    training_thread = threading.Thread(target=observe_remaining_batches)
    training_thread.start()
    concurrent_predictions = set()
    while training_thread.is_alive():
        concurrent_predictions.add(predict_bytes(learner))
    assert concurrent_predictions <= valid_predictions
    assert predict_bytes(learner) == predict_bytes(reference)


@pytest.mark.parametrize("method", ["adjusted_replay", "icarl", "feature_replay"])
def test_inference_mode_of_caller_does_not_affect_training(method):
    with torch.inference_mode():
        learner = train_learner(make_learner(method), [0, 1] * 5)
        learner.predict(torch.tensor(make_images([0])))
    reference = train_learner(make_learner(method), [0, 1] * 5, [2] * 10)
    assert export_to_bytes(train_learner(learner, [2] * 10)) == export_to_bytes(reference)
