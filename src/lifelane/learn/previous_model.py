"""Selection of the model that a run is compared with, unless its history has a released model."""

from pathlib import Path

from lifelane.learn.config import ResolvedConfig
from lifelane.learn.learner_state import LearnerState
from lifelane.models.snapshot import Snapshot
from lifelane.shards.format import Split


def select_previous_model(
    config: ResolvedConfig, split: Split, is_history: bool
) -> int | Snapshot | None:
    """Return the previous model of a run on `split`, or None if it trains a first model.

    For a history, it is the run's own snapshot before the last experience, which is returned as
    an index into `split.experiences`. Otherwise it is the model in `train.continue_from`.
    """
    if is_history and len(split.experiences) > 1:
        return len(split.experiences) - 2
    return _load_previous_snapshot(config)


def _load_previous_snapshot(config: ResolvedConfig) -> Snapshot | None:
    """Return the model of `train.continue_from`, or None if that is unset or untrained.

    The model is built with its saved parameters, which may differ from those of `config`.
    """
    if not config.train.continue_from:
        return None
    path = Path(config.train.continue_from)
    trainer = LearnerState.load(path, config.registry, {"device": config.device}).trainer
    return trainer.create_snapshot() if trainer.can_predict else None
