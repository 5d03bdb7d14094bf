"""The train stage: train on the experiences that no earlier run with these parameters has seen."""

import shutil
import time
from pathlib import Path
from statistics import fmean

from lifelane.accel.cpu.threads import set_thread_count
from lifelane.common.config import Params, RuntimeParams, section
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file, write_json
from lifelane.common.names import format_count
from lifelane.common.previous_run import replace_previous_run
from lifelane.common.progress import print_status, show_progress
from lifelane.common.project import (
    CONSTRAINTS_FILE,
    TIMING_FILENAME,
    VERSION_FILE,
    format_constraints,
)
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.experiences import create_learner_state, train_experiences
from lifelane.learn.learner_state import LearnerState
from lifelane.learn.monitor import CurvePoint, TrainingMonitor
from lifelane.learn.trainer import Trainer
from lifelane.methods.registry import load_methods
from lifelane.models.extractors import open_extractor_factory
from lifelane.pipeline.backbone_cache import defer_initial_backbone
from lifelane.pipeline.checkpoint import Checkpoint, open_checkpoint
from lifelane.pipeline.run_key import compute_experience_keys, get_local_environment
from lifelane.pipeline.train_outputs import back_up_learner, publish_results, save_previous_model
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams

BYTES_PER_WEIGHT = 4


def train(params: Params, shards: Path, out: Path) -> None:
    """Train on every experience, and write the snapshots and the final learner.

    The result depends only on the parameters and the shards. An interrupted run, or a finished one
    on a prefix of the experiences, is continued. `out` is modified only when training has ended.

    Args:
        params: The content of params.yaml.
        shards: The directory of the training split's shards.
        out: The results directory.
    """
    start_time = time.perf_counter()
    with replace_previous_run(out) as previous_run:
        config, split = ResolvedConfig.from_params(params, load_methods(Path())), Split(shards)
        data, runtime = (
            section(params, "data", DataParams),
            section(params, "runtime", RuntimeParams),
        )
        set_thread_count(config.train.threads)
        environment = get_local_environment(config)
        rename = data.rename if config.train.continue_from else {}  # validated against its classes
        keys = compute_experience_keys(config, environment, split, runtime.ray_address, rename)
        with open_checkpoint(keys, previous_run) as checkpoint:
            state = _load_state(checkpoint, config)
            state = state or create_learner_state(
                config, split, data.rename, defer_initial_backbone
            )
            _train_remaining_experiences(state, split, checkpoint, runtime)
            is_history = data.source == "history"
            save_previous_model(state, split, checkpoint.snapshot_directory, is_history)
            back_up_learner(previous_run, out, state.trained_hashes, is_history)
            publish_results(state, split, checkpoint, out)
        if VERSION_FILE.is_file():
            write_file(CONSTRAINTS_FILE, format_constraints())
        seconds = round(time.perf_counter() - start_time, 1)
        write_json(out / TIMING_FILENAME, {"train_seconds": seconds})


def _load_state(checkpoint: Checkpoint, config: ResolvedConfig) -> LearnerState | None:
    """Return the learner of an interrupted run, or else that of the previous run if it applies."""
    if checkpoint.finished_count:
        state = LearnerState.resume(checkpoint.learner_path, config)
        print_status(f"Resuming after experience {state.trainer.experience_count}.")
        return state
    if saved_state := checkpoint.adopt_previous_run(config):
        number = saved_state.trainer.experience_count
        print_status(f"Continuing from the saved learner, after experience {number}.")
    return saved_state


def _print_environment(state: LearnerState) -> None:
    """Print the device and the precision, which a saved learner or Ray workers may determine."""
    environment = state.describe_environment()
    print_status(f"Device: {environment['device']}. Precision: {environment['precision']}.")


def _train_remaining_experiences(
    state: LearnerState, split: Split, checkpoint: Checkpoint, runtime: RuntimeParams
) -> None:
    remaining, monitor = split.experiences[checkpoint.finished_count :], TrainingMonitor()
    _validate_disk_space(state.trainer, len(remaining), checkpoint.snapshot_directory.parent)
    with (
        open_extractor_factory(runtime, state.config.device) as extractor_factory,
        show_progress("train") as on_progress,
    ):
        state.trainer.engine.set_extractor_factory(extractor_factory)
        _print_environment(state)
        for _ in train_experiences(
            state, split, remaining, runtime.resident_mb, monitor, on_progress
        ):
            checkpoint.add_experience(state, monitor.points, monitor.sample_count)
            print_status(_describe_experience(state.trainer, monitor.points))


def _describe_experience(trainer: Trainer, points: list[CurvePoint]) -> str:
    line = f"Finished experience {trainer.experience_count}"
    if trainer.rules.steps:
        line += f" after {format_count(trainer.rules.steps, 'step')}"
    if points:
        loss = fmean(point["loss"] for point in points)
        accuracy = fmean(point["accuracy"] for point in points)
        line += f": loss {loss:.3f}, prequential accuracy {accuracy:.1f}%"
    return f"{line}."


def _validate_disk_space(trainer: Trainer, experience_count: int, directory: Path) -> None:
    """Raise unless the snapshots fit on the disk twice: in results/ and in DVC's cache."""
    backbone_count = 1 if trainer.engine.has_frozen_backbone else experience_count
    required_bytes = 2 * backbone_count * BYTES_PER_WEIGHT * trainer.network.count_parameters()
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise LifelaneError(
            f"{experience_count} snapshots need {required_bytes / 1e9:.1f} GB, but the disk has "
            f"{free_bytes / 1e9:.1f} GB free. Free disk space, or set `scenario` to fewer "
            "experiences."
        )
