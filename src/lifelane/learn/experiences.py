"""Training on the experiences of a sharded split, for the train stage and for sweep trials."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name
from lifelane.common.progress import ProgressCallback, ignore_progress, scale_progress
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.feature_engine import ADAPTATION_PROGRESS_FRACTION
from lifelane.learn.initial_backbone import InitialBackboneFactory, create_initial_backbone
from lifelane.learn.learner_state import LearnerState
from lifelane.learn.monitor import TrainingMonitor
from lifelane.learn.params import MAX_REPEATED_FRACTION
from lifelane.learn.trainer import training_context
from lifelane.shards.format import Split, compute_crop_hashes
from lifelane.shards.samples import Samples


def create_learner_state(
    config: ResolvedConfig,
    split: Split,
    rename: Mapping[str, str],
    backbone_factory: InitialBackboneFactory = create_initial_backbone,
) -> LearnerState:
    """Return the state that training on `split` starts from.

    Args:
        config: The run's configuration. Its `train.continue_from` may name a saved learner.
        split: The training split.
        rename: The value of `data.rename`.
        backbone_factory: Creates the backbone of a new learner.

    Raises:
        LifelaneError: If the saved learner has a class that `rename` renames, or has been
            trained on more than `MAX_REPEATED_FRACTION` of `split`.
    """
    if config.crop != split.crop:
        raise LifelaneError(
            f"parameter data.crop is {config.crop}, but {split.directory} has {split.crop} crops. "
            "Run `dvc repro`."
        )
    state = LearnerState.create(config, split.crop_size, backbone_factory)
    state.set_bit_depth(split.bit_depth)
    if config.train.continue_from:
        _validate_rename(rename, state.trainer.classes)
        is_repeated = np.isin(compute_split_hashes(split), state.trained_hashes)
        if is_repeated.mean() > MAX_REPEATED_FRACTION:
            raise LifelaneError(
                f"{config.train.continue_from} has already been trained on {is_repeated.sum()} of "
                f"these {len(is_repeated)} samples, and cannot replace them. Pass only new "
                "data, or clear train.continue_from and evaluate.kept."
            )
    return state


def train_experiences(
    state: LearnerState,
    split: Split,
    experiences: Sequence[int],
    resident_mb: int,
    monitor: TrainingMonitor,
    on_progress: ProgressCallback = ignore_progress,
) -> Iterator[int]:
    """Train on `experiences` in order, and yield the number of each one when it is complete.

    Args:
        state: The learner to update.
        split: The training split.
        experiences: Numbers from `split.experiences`.
        resident_mb: The maximum size of an experience that is decoded into device memory at once.
        monitor: Receives the result of every batch.
        on_progress: Receives the completed fraction of all `experiences`.

    Raises:
        LifelaneError: Before training, if the method cannot hold all classes or a shard is corrupt.
    """
    trainer = state.trainer
    labels = {label for number in experiences for label in np.unique(split.get_labels(number))}
    trainer.validate_class_capacity(split.classes[label] for label in labels)
    for number in experiences:
        split.validate_shards(number)
    boundaries = _estimate_progress_boundaries(state, split, experiences)
    for number, (start, end) in zip(experiences, pairwise(boundaries), strict=True):
        monitor.on_progress = scale_progress(on_progress, start, end)
        references = split.list_samples(number)
        with training_context():
            samples = Samples.load(
                references, trainer.crop_size, trainer.device, resident_mb, split.crop
            )
        class_names = trainer.normalize_class_names(split.classes, declared=split.classes)
        trainer.train_experience(samples, class_names, monitor)
        del samples  # frees device memory before the caller evaluates and the next ones are loaded
        state.record_hashes(compute_crop_hashes(references))
        yield number


def _estimate_progress_boundaries(
    state: LearnerState, split: Split, experiences: Sequence[int]
) -> list[float]:
    """Return the fraction of the work that precedes each of `experiences`, followed by 1."""
    train = state.config.train
    first_epochs = {split.experiences[0]: train.first_epochs}
    costs = [
        len(split.get_labels(number)) * (first_epochs.get(number) or train.epochs)
        for number in experiences
    ]
    if costs and state.trainer.engine.is_adaptation_pending:
        costs[0] = round(costs[0] / (1 - ADAPTATION_PROGRESS_FRACTION))
    return [cost / max(sum(costs), 1) for cost in accumulate(costs, initial=0)]


def compute_split_hashes(split: Split) -> np.ndarray:
    """Return the crop hash of every sample of `split`, in stream order."""
    return np.concatenate(
        [compute_crop_hashes(split.list_samples(number)) for number in split.experiences]
    )


def _validate_rename(rename: Mapping[str, str], saved_classes: list[str]) -> None:
    """Reject renaming a saved class: the learner would keep both names, as two classes."""
    old_names = set(map(casefold_name, rename)) - set(map(casefold_name, rename.values()))
    for name in saved_classes:
        if casefold_name(name) in old_names:
            raise LifelaneError(
                f"parameter data.rename: cannot rename {name!r}, which is a class of the saved "
                f"learner. Rename the new data's class to {name!r} instead."
            )
