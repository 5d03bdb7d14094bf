"""Benchmarks of training steps, evaluation, prediction and the Python API."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import baselines
import numpy as np
import torch
from harness import (
    WARMUP_STEPS,
    BenchmarkConfig,
    Measurement,
    StepTimer,
    StopTraining,
    make_demo_shards,
    make_experience,
    measure_interleaved,
    time_call,
)

from lifelane import Learner
from lifelane.common.config import Params, merge_params
from lifelane.evaluation.dataset import EvaluationSet
from lifelane.evaluation.evaluator import Evaluator
from lifelane.export.inputs import read_inputs
from lifelane.export.outputs import format_predictions_csv
from lifelane.export.predictions import predict_records
from lifelane.learn.learner_state import LearnerState
from lifelane.learn.method import Batch, Method
from lifelane.learn.trainer import Trainer
from lifelane.methods.registry import METHODS
from lifelane.models.classifier import Classifier, run_classifier
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.format import Split
from lifelane.shards.samples import Samples


def make_params(
    backbone: str, crop_size: int, input_size: int, batch_size: int, momentum: float = 0
) -> Params:
    return {
        "data": {"crop_size": crop_size},
        "model": {"backbone": backbone, "weights": "random", "input_size": input_size},
        "train": {"batch_size": batch_size, "lr": 0.001, "momentum": momentum},
    }


RESNET_50 = make_params("resnet50", 64, 224, 10)
RESNET_18 = make_params("resnet18", 64, 64, 10)
RESNET_32 = make_params("resnet32", 32, 32, 128, momentum=0.9)


def _format_model(params: Params, with_batch_size: bool = True) -> str:
    """Return a label such as `ResNet-18, 10 x 64 px`."""
    name = params["model"]["backbone"].replace("resnet", "ResNet-")
    batch_size = f"{params['train']['batch_size']} x " if with_batch_size else ""
    return f"{name}, {batch_size}{params['model']['input_size']} px"


def _make_experiences(params: Params, step_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a short experience and one long enough for `step_count` timed steps."""
    batch_size, crop_size = params["train"]["batch_size"], params["data"]["crop_size"]
    return [
        make_experience(batch_size * 5, crop_size, range(10)),
        make_experience(batch_size * (step_count + 2 * WARMUP_STEPS), crop_size, range(10, 20)),
    ]


def _time_steps(
    trainer: Trainer,
    train_experience: Callable[[np.ndarray, np.ndarray], None],
    params: Params,
    step_count: int,
) -> float:
    """Return the milliseconds per step in the second experience, including the host's work."""
    assert isinstance(trainer.method, Method)
    timer, iter_batches = StepTimer(step_count), trainer.method.batches

    def iter_timed_batches(fresh: Batch) -> Iterator[Batch]:
        for batch in iter_batches(fresh):
            yield batch
            if trainer.experience_count == 2:
                timer.record_step()

    with patch.object(trainer.method, "batches", iter_timed_batches), suppress(StopTraining):
        for images, labels in _make_experiences(params, step_count):
            train_experience(images, labels)
    return timer.ms_per_step


def _time_trainer_step(params: Params, step_count: int) -> float:
    """Return the milliseconds per step through the train stage's code path."""
    trainer = LearnerState.from_params(params, METHODS).trainer

    def train_experience(images: np.ndarray, labels: np.ndarray) -> None:
        samples = Samples.from_pixels(torch.from_numpy(images).to(trainer.device), labels)
        trainer.train_experience(samples, [str(label) for label in range(20)])

    return _time_steps(trainer, train_experience, params, step_count)


def _time_api_step(params: Params, step_count: int) -> float:
    """Return the milliseconds per step through `Learner.observe`, with 10 images per call."""
    learner = Learner(**params)

    def train_experience(images: np.ndarray, labels: np.ndarray) -> None:
        with learner.experience(labels):
            for start in range(0, len(labels), 10):
                learner.observe(images[start : start + 10], labels[start : start + 10])

    return _time_steps(learner._state.trainer, train_experience, params, step_count)


def benchmark_cwr_replay_step(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time a step in the default precision and in float32, which a CPU without bfloat16 uses."""
    for base_params, cpu_step_count in ((RESNET_18, 60), (RESNET_32, 12), (RESNET_50, 8)):
        step_count = 150 if config.is_gpu else cpu_step_count
        params = base_params | {"method": "cwr_replay"}
        float32_params = merge_params(params, {"model": {"precision": "float32"}})
        arguments = (params, config.device, step_count)
        default_ms, float32_ms, *plain_ms = measure_interleaved(
            partial(_time_trainer_step, params, step_count),
            partial(_time_trainer_step, float32_params, step_count),
            *baselines.list_plain_runs(config.device, baselines.time_plain_step, *arguments),
        )
        description = f"step, cwr_replay, {_format_model(params)}"
        yield Measurement(description, "ms", default_ms, *plain_ms)
        yield Measurement(f"{description}, float32", "ms", float32_ms, *plain_ms)


def benchmark_method_steps(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time a step of each gradient method, against plain PyTorch, and Avalanche if it has one."""
    step_count = 100 if config.is_gpu else 8
    options = {"mir": {"candidates": 320}}  # five per replayed sample
    for name, method_class in METHODS.items():
        if not issubclass(method_class, Method):
            continue
        params = RESNET_32 | {"method": name, "methods": options}
        arguments = (params, config.device, step_count)
        plain_runs = baselines.list_plain_runs(
            config.device, baselines.time_plain_step, *arguments, method_class.distills
        )
        runs = dict(zip(("plain", "autocast"), plain_runs, strict=False))
        if baselines.has_avalanche_strategy(name):
            experiences = _make_experiences(params, step_count)
            runs["avalanche"] = partial(
                baselines.run_isolated, baselines.time_avalanche_step, *arguments, experiences
            )
        milliseconds, *baseline_ms = measure_interleaved(
            partial(_time_trainer_step, params, step_count), *runs.values()
        )
        description = f"step, {name}, {_format_model(params)}"
        columns = dict(zip(runs, baseline_ms, strict=True))
        yield Measurement(description, "ms", milliseconds, **columns)


def benchmark_api(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time a step through `Learner.observe`, against the train stage's step."""
    step_count = 150 if config.is_gpu else 30
    for base_params in [RESNET_18, RESNET_50] if config.is_gpu else [RESNET_18]:
        for name in ("cwr_replay", "adjusted_replay"):
            params = base_params | {"method": name}
            yield Measurement(
                f"observe (lower bound: the stage's step), {name}, {_format_model(params)}",
                "ms",
                _time_api_step(params, step_count),
                lower_bound=_time_trainer_step(params, step_count),
            )


def _train_snapshot(params: Params) -> Snapshot:
    """Return a snapshot with six classes, after one step."""
    trainer = LearnerState.from_params(params | {"method": "finetune"}, METHODS).trainer
    images, labels = make_experience(10, 64, range(6))
    samples = Samples.from_pixels(torch.from_numpy(images).to(trainer.device), labels)
    trainer.train_experience(samples, [str(label) for label in range(6)])
    return trainer.create_snapshot()


def benchmark_evaluation(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the classifier on crops that are already on the device."""
    for params in (RESNET_18, RESNET_50):
        model, classifier = params["model"], Classifier(_train_snapshot(params))
        batch_size = classifier.batch_size
        image_count = batch_size * (8 if config.is_gpu or model["input_size"] < 100 else 2)
        pixels = torch.from_numpy(make_experience(image_count, 64, range(6))[0]).to(config.device)
        batches = Crops.from_pixels(pixels).split(batch_size)
        run_classifier(classifier, batches)  # warmup
        durations = measure_interleaved(
            partial(time_call, run_classifier, classifier, batches, repeats=3),
            *baselines.list_plain_runs(
                config.device, baselines.time_plain_evaluation, model, pixels, batch_size
            ),
        )
        description = f"evaluate, {_format_model(params, with_batch_size=False)}"
        scale = 1000 * 256 / image_count
        yield Measurement(description, "ms / 256", *(scale * seconds for seconds in durations))


def benchmark_prediction(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the predict command's work on image files, against scoring the same crops in shards."""
    params = RESNET_50 if config.is_gpu else RESNET_18
    snapshot_path = Path("snapshot.safetensors")
    _train_snapshot(params).save(snapshot_path)

    def score_split(split: Split) -> None:
        evaluator = Evaluator(EvaluationSet(split), config.device, 2048)
        evaluator.score_snapshot(load_snapshot(snapshot_path, config.device))

    def predict_directory(directory: Path) -> None:
        classifier = Classifier(load_snapshot(snapshot_path, config.device))
        format_predictions_csv(predict_records(read_inputs([directory], None, Path()), classifier))

    for scale in (0.3, 17):
        split, directory = Split(make_demo_shards(scale) / "val"), Path(f"crops{scale}")
        directory.mkdir()
        samples = split.list_samples()
        for index, sample in enumerate(samples):
            (directory / f"{index}.png").write_bytes(sample.read_image_bytes())
        lower_bound = time_call(score_split, split, repeats=3)
        seconds = time_call(predict_directory, directory, repeats=3)
        model_name = _format_model(params, with_batch_size=False)
        description = f"predict (lower bound: evaluate), {len(samples)} files, {model_name}"
        yield Measurement(description, "s", seconds, lower_bound=lower_bound)
