"""`lifelane check-method`: test on the CPU that a method can run in a CUDA graph and resume."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.graph_rules import GraphRuleChecker
from lifelane.accel.graphs import list_tensors
from lifelane.common.config import Params, merge_params
from lifelane.common.errors import LifelaneError
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.gradient_engine import GradientEngine
from lifelane.learn.learner_state import LearnerState
from lifelane.methods.registry import load_methods
from lifelane.models.classifier import run_classifier
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

CAPTURED_HOOKS = ("training_logits", "loss", "edit_gradients")
EXPERIENCE_LABELS = ([0, 1, 2], [3, 4], [1, 4])  # initial, new and recurring classes
CLASS_NAMES = ("0", "1", "2", "3", "4")
CROP_SIZE = 16
BATCH_SIZE = 10
SAMPLES_PER_EXPERIENCE = 6 * BATCH_SIZE


def check_method(params: Params) -> str:
    """Train the method in `params` on random images, and return a summary of the passed checks.

    Raises:
        LifelaneError: If a hook violates a CUDA graph rule, or if saving and loading the learner
            between experiences changes its predictions.
    """
    config = _make_test_config(ResolvedConfig.from_params(params, load_methods(Path())))
    traced_state = LearnerState.create(config, CROP_SIZE)
    resumed_state = LearnerState.create(config, CROP_SIZE)
    summary = "takes no gradient steps"
    if isinstance(traced_state.trainer.engine, GradientEngine):
        _trace_captured_hooks(traced_state.trainer.engine)
        summary = "follows the CUDA graph rules"

    with TemporaryDirectory() as directory:
        checkpoint_path = Path(directory, "learner")
        for pixels, labels in _generate_experiences():
            for trainer in (traced_state.trainer, resumed_state.trainer):
                trainer.validate_class_capacity(CLASS_NAMES[label] for label in labels)
                trainer.train_experience(Samples.from_pixels(pixels, labels), CLASS_NAMES)
            resumed_state.save(checkpoint_path)
            resumed_state = LearnerState.load(checkpoint_path, config.registry, {"device": "cpu"})

    expected = _predict_probabilities(traced_state, pixels)
    if not torch.equal(_predict_probabilities(resumed_state, pixels), expected):
        raise LifelaneError(
            f"method {config.method} predicts differently after it is saved and loaded between "
            "experiences. List all of its state in `persistent`, and draw every random number "
            "from self.rng."
        )
    return f"{config.method} {summary} and resumes to the same result."


def _make_test_config(config: ResolvedConfig) -> ResolvedConfig:
    """Return `config` with random weights, the CPU as device, and at most two epochs."""
    overrides = {
        "device": "cpu",
        "model.weights": "random",
        "train.batch_size": BATCH_SIZE,
        "train.epochs": min(config.train.epochs, 2),
        "train.first_epochs": min(config.train.first_epochs, 2),
        "train.continue_from": "",
    }
    return ResolvedConfig.from_params(merge_params(config.to_params(), overrides), config.registry)


def _generate_experiences() -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yield the uint8 pixels and the labels of each experience."""
    rng = np.random.default_rng(0)
    for unique_labels in EXPERIENCE_LABELS:
        labels = rng.permutation(np.resize(unique_labels, SAMPLES_PER_EXPERIENCE))
        pixels = rng.integers(256, size=(len(labels), CROP_SIZE, CROP_SIZE, 3), dtype=np.uint8)
        yield torch.from_numpy(pixels), labels


def _predict_probabilities(state: LearnerState, pixels: Tensor) -> Tensor:
    classifier = state.trainer.get_classifier()
    return run_classifier(
        classifier, Crops.from_pixels(pixels).split(classifier.batch_size)
    ).probabilities


def _trace_captured_hooks(engine: GradientEngine) -> None:
    """Wrap the method hooks that a CUDA graph captures, so that every call is checked."""
    checker = GraphRuleChecker()

    def wrap_hook(name: str, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call_hook(argument: Any) -> Any:
            with checker.trace_step((engine.step_runner, name), list_tensors(argument)):
                return hook(argument)

        return call_hook

    for name in CAPTURED_HOOKS:
        setattr(engine.method, name, wrap_hook(name, getattr(engine.method, name)))
