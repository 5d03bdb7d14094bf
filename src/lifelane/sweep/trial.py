"""One trial of a sweep: a variant with one seed, trained and evaluated in memory."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from lifelane.accel.device import (
    get_cuda_stream,
    select_device,
    synchronize_current_stream,
    use_stream,
)
from lifelane.common.config import Params
from lifelane.common.errors import LifelaneError, format_error
from lifelane.common.progress import ProgressCallback, ignore_progress
from lifelane.common.project import CUSTOM_METHODS_DIRECTORY
from lifelane.evaluation.dataset import EvaluationSet
from lifelane.evaluation.evaluator import Evaluator
from lifelane.evaluation.metrics import AnytimeAccuracy
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.experiences import (
    compute_split_hashes,
    create_learner_state,
    train_experiences,
)
from lifelane.learn.learner_state import LearnerState
from lifelane.learn.monitor import TrainingMonitor
from lifelane.learn.previous_model import select_previous_model
from lifelane.learn.trainer import Trainer
from lifelane.methods.registry import load_methods
from lifelane.models.feature_cache import CachedFeatureExtractor
from lifelane.models.features import LocalFeatureExtractor
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_deferred_snapshot
from lifelane.shards.format import Split

type TrialResult = dict[str, Any]
type TrialRuns = list[tuple[Trial, TrialResult]]


@dataclass(frozen=True)
class Trial:
    """A picklable description of one trial.

    Attributes:
        variant_name: The name of the row in the sweep definition.
        order_seed: The seed of the class order, if `compare.orders` applies to the variant.
        params: The result of `ResolvedConfig.to_params`. The configuration itself cannot be
            pickled, because it may refer to the class of a custom method.
        rename: The variant's `data.rename`.
        resident_mb: The value of `runtime.resident_mb`.
        evaluation_interval: The number of training samples between anytime evaluations, or 0.
        is_history: Whether the variant's data is a history.
        baseline_path: The released model, if the project has one.
        input_files: The weights, saved learner and custom methods that a remote worker needs.
        key: A hash of everything that the result depends on.
        split_fingerprints: The fingerprints of the training, evaluation and retained splits, in
            this order, by absolute directory.
        feature_cache_directory: The directory for the features of frozen backbones.
        thread_count: The number of CPU threads. Results depend on it, so all workers use the same.
    """

    variant_name: str
    order_seed: int | None
    params: Params
    rename: dict[str, str]
    resident_mb: int
    evaluation_interval: int
    is_history: bool
    baseline_path: Path | None
    input_files: list[Path]
    key: str
    split_fingerprints: dict[Path, str]
    feature_cache_directory: Path
    thread_count: int

    def __str__(self) -> str:
        order = "" if self.order_seed is None else f", order {self.order_seed}"
        return f"{self.variant_name!r}, seed {self.params['seed']}{order}"


class EvaluationCallback:
    """Evaluates a model during training, and measures the training time without the evaluations.

    Args:
        trainer: The trainer whose snapshots are scored.
        evaluator: Scores the snapshots, and records those taken at the end of an experience.
        interval: The number of training samples between anytime evaluations; 0 disables them.
    """

    def __init__(self, trainer: Trainer, evaluator: Evaluator, interval: int) -> None:
        self._trainer, self._evaluator, self._interval = trainer, evaluator, interval
        self.anytime = AnytimeAccuracy()
        self._sample_count, self._start_time = 0, time.perf_counter()

    @property
    def training_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def handle_batch_end(self, batch_size: int) -> None:
        """Score the model if this batch reached or passed a multiple of the interval."""
        self._sample_count += batch_size
        if self._interval and self._sample_count % self._interval < batch_size:
            with self.stop_timer():
                if scores := self._evaluator.score_snapshot(self._trainer.create_snapshot()):
                    self.anytime.add_point(self._sample_count, scores)

    def handle_experience_end(self) -> Snapshot:
        """Record the model's scores for the finished experience, and return its snapshot."""
        snapshot = self._trainer.create_snapshot()  # timed, because it may fit a head
        with self.stop_timer():
            if scores := self._evaluator.add_experience(self._trainer.experience_count, snapshot):
                self.anytime.boundary_scores = scores
        return snapshot

    @contextmanager
    def stop_timer(self) -> Iterator[None]:
        synchronize_current_stream(self._trainer.device)
        stop_time = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - stop_time


def run_trial(trial: Trial, on_progress: ProgressCallback = ignore_progress) -> TrialResult:
    """Return the trial's result, or its `error` and `traceback` so that others can continue."""
    torch.set_num_threads(trial.thread_count)
    try:
        config = ResolvedConfig.from_params(trial.params, load_methods(Path()))
        is_cuda = select_device(config.device).type == "cuda"
        with use_stream(get_cuda_stream("trial") if is_cuda else None):
            return _train_and_evaluate(trial, config, on_progress)
    except Exception as error:
        return {"error": _describe_failure(error), "traceback": traceback.format_exc()}


def _describe_failure(error: Exception) -> str:
    """Return one line. For a bug, it names the type and the last line of a custom method."""
    if isinstance(error, LifelaneError):
        return format_error(error)
    frames = traceback.extract_tb(error.__traceback__)
    directory = CUSTOM_METHODS_DIRECTORY.absolute()
    custom_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(directory)]
    frame = (custom_frames or frames)[-1]
    location = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"{location}: {type(error).__name__}: {format_error(error)}"


def _train_and_evaluate(
    trial: Trial, config: ResolvedConfig, on_progress: ProgressCallback
) -> TrialResult:
    def create_extractor(snapshot: Snapshot) -> CachedFeatureExtractor:
        extractor = LocalFeatureExtractor(snapshot)
        return CachedFeatureExtractor(extractor, snapshot, trial.feature_cache_directory)

    split, evaluation_split, *retained_splits = _open_splits(trial.split_fingerprints)
    resident_mb, state = trial.resident_mb, create_learner_state(config, split, trial.rename)
    trainer, trained_hashes = state.trainer, None
    if config.train.continue_from:
        trained_hashes = np.append(state.trained_hashes, compute_split_hashes(split))
    evaluation_set = EvaluationSet(evaluation_split, retained_splits, trained_hashes)
    evaluator = Evaluator(evaluation_set, trainer.device, resident_mb, create_extractor)
    previous: int | Snapshot | None
    if trial.baseline_path:
        previous = load_deferred_snapshot(trial.baseline_path, trainer.device)
    else:
        previous = select_previous_model(config, split, trial.is_history)
    if isinstance(previous, Snapshot):
        evaluator.set_previous_model(previous, trial.rename)

    callback = EvaluationCallback(trainer, evaluator, trial.evaluation_interval)
    monitor = TrainingMonitor(callback.handle_batch_end if trial.evaluation_interval else None)
    state.trainer.engine.set_extractor_factory(create_extractor)
    experiences = train_experiences(
        state, split, split.experiences, resident_mb, monitor, on_progress
    )
    for index, _ in enumerate(experiences):
        snapshot = callback.handle_experience_end()
        if index == previous:
            with callback.stop_timer():
                evaluator.set_previous_model(snapshot, trial.rename)
    costs = {
        "seconds": round(callback.training_seconds, 1),
        "state_bytes": _measure_state_bytes(state),
        "backbone_samples": trainer.network.processed_image_count,
    }
    summary = evaluator.summarize_run(state.get_run_metadata())
    details = summary.to_details()
    anytime_metrics = {
        key: value for key, value in callback.anytime.compute_metrics().items() if value is not None
    }
    return {
        "metrics": summary.compute_metrics() | anytime_metrics | costs,
        "anytime": [[count, round(accuracy, 2)] for count, accuracy in callback.anytime.curve],
        "recall": details["average_recall"],
        "by_half": details["by"]["half"],
        "device": summary.run_metadata["environment"]["device"],
    }


def _open_splits(fingerprints: dict[Path, str]) -> Iterator[Split]:
    for directory, fingerprint in fingerprints.items():
        split = Split(directory) if directory.is_dir() else None
        if split is None or split.fingerprint != fingerprint:
            raise LifelaneError(
                f"{directory}: the shards are missing or different on this worker. "
                "Copy them to the same path, or use a shared file system."
            )
        yield split


def _measure_state_bytes(state: LearnerState) -> int:
    with TemporaryDirectory() as directory:
        path = Path(directory, "learner")
        state.save(path)
        return path.stat().st_size
