"""Every method under the trainer: growing classes, forgetting, and the contract of the hooks."""

import inspect
from dataclasses import FrozenInstanceError
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import get_trainer, make_images, make_learner, train_learner

from lifelane.methods.registry import METHODS
from lifelane.methods.replay import Replay

METHODS_WITH_MEMORY = [name for name in METHODS if name not in ("finetune", "cwr", "lwf", "ewc")]


@pytest.mark.parametrize("method", METHODS)
def test_method_handles_uneven_class_increments_and_recurring_class(method):
    options = {"memory": 27} if "memory" in METHODS[method].Params.model_fields else {}
    experiences = ([0, 1, 2, 3, 4] * 4, [5] * 11, [6, 7, 8] * 4, [0] * 9)
    learner = train_learner(make_learner(method, options), *experiences)
    prediction = learner.predict(make_images([0, 8]))
    assert prediction.classes == list("012345678")
    assert prediction.probabilities.sum(1) == pytest.approx(1, abs=1e-5)

    algorithm = get_trainer(learner).method
    if options:
        assert algorithm.samples_held() <= 27
    assert all(len(exemplars) <= 3 for exemplars in getattr(algorithm, "exemplars", []))


def test_initial_class_weights_depend_on_name_but_not_on_when_it_is_added():
    joint = get_trainer(make_learner("finetune")).network
    joint.add_classes(["a", "b"])
    incremental = get_trainer(make_learner("finetune")).network
    incremental.add_classes(["c"])
    incremental.add_classes(["b"])
    assert joint.weight[1].equal(incremental.weight[1])
    assert not joint.weight[0].equal(incremental.weight[0])


@cache
def measure_old_class_recall(method):
    learner = make_learner(method, model={"backbone": "test_resnet", "input_size": 16})
    train_learner(learner, [0, 1] * 150, [2, 3] * 150)
    labels = [0, 1] * 20
    predictions = learner.predict(make_images(labels, seed=9)).labels
    return np.mean(np.array(predictions, int) == labels)


@pytest.mark.parametrize("method", METHODS_WITH_MEMORY)
def test_method_with_memory_forgets_less_than_finetune(method):
    assert measure_old_class_recall(method) > measure_old_class_recall("finetune") + 0.4


def test_trainer_never_assigns_method_attributes(monkeypatch):
    learner = make_learner("eeil")
    method = get_trainer(learner).method
    assigning_files = set()

    def record_assignment(self, name, value):
        assigning_files.add(Path(inspect.stack(0)[1].filename).name)
        vars(self)[name] = value

    monkeypatch.setattr(type(method), "__setattr__", record_assignment)
    train_learner(learner, [0, 1] * 5, [2, 3] * 5)
    assert assigning_files == {"eeil.py", "exemplars.py"}
    with pytest.raises(FrozenInstanceError):
        method.progress.experience = 9


def test_logits_stored_in_after_step_reach_loss_as_extras(monkeypatch):
    fresh_logits, replayed_logits = set(), []

    class LogitReplay(Replay):
        def after_batch(self, fresh):
            pass

        def after_step(self, fresh, logits):
            self.memory.offer(fresh._replace(extras={"logits": logits[: len(fresh.labels)]}))

        def loss(self, step):
            logits = self.training_logits(step.features).detach()
            fresh_logits.update(map(tuple, logits[:5].tolist()))
            if "logits" in step.extras:
                replayed_logits.extend(map(tuple, step.extras["logits"][5:].tolist()))
            return super().loss(step)

    monkeypatch.setattr("lifelane.methods.replay.Replay", LogitReplay)
    train_learner(make_learner("replay"), [0, 1] * 10)
    assert len(replayed_logits) == 15
    assert set(replayed_logits) <= fresh_logits
