"""The interface between the trainer and the two types of method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np
from torch import Tensor

from lifelane.common.config import Section
from lifelane.learn.algorithm import Algorithm, Progress, ProgressTracker
from lifelane.learn.monitor import PrequentialResult, TrainingMonitor
from lifelane.learn.params import TrainParams
from lifelane.learn.rules import RuleCount
from lifelane.models.classifier import Classifier
from lifelane.models.features import FeatureExtractorFactory
from lifelane.models.network import Network
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

OptimizerState = dict[str, dict[str, Tensor]]  # by parameter index, then by name


class Engine[MethodType: Algorithm[Section]](ABC):
    """Owns a method, and calls its hooks on behalf of the trainer.

    Attributes:
        is_online: Whether it trains batch by batch, rather than on a whole experience.
        needs_boundaries: Whether every sample must belong to an experience.
        needs_full_batches: Whether the samples of an incomplete batch must wait for more.
        has_frozen_backbone: Whether the backbone is constant after the first experience.
        has_expensive_fit: Whether predictions may use a head that lacks the latest samples.
        extractor_environment: The environment of the extractor from `set_extractor_factory`.
    """

    is_online = True
    needs_boundaries = False
    needs_full_batches = False
    has_frozen_backbone = True
    has_expensive_fit = False
    extractor_environment: dict[str, str] | None = None

    def __init__(
        self, method_class: type[MethodType], options: Section, train: TrainParams, network: Network
    ) -> None:
        self.train = train
        self.network = network
        self.rules = RuleCount()
        self.rng = np.random.default_rng(network.seed)
        self._tracker = ProgressTracker()
        self.method: Final = method_class(options, train, network, self.rng, self._tracker)

    @property
    def progress(self) -> Progress:
        return self._tracker.progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._tracker.progress = progress

    @property
    def epoch_count(self) -> int:
        """The number of passes over the current experience."""
        return 1

    @property
    def is_adaptation_pending(self) -> bool:
        """Whether `adapt_backbone` should receive the next experience before it is trained on."""
        return False

    def adapt_backbone(self, samples: Samples, monitor: TrainingMonitor) -> None:
        """Adapt the backbone to `samples`. Called only if `is_adaptation_pending` is True."""
        raise NotImplementedError

    def begin_experience(self) -> None:
        """Advance `progress` and reseed `rng`, before the experience's classes are added."""
        experience = self.progress.experience + 1
        self.progress = Progress(experience, earlier_classes=len(self.network.classes))
        self.method.scalar_log.clear_totals()
        # Reseeded in place, because the method and its replay buffer share the generator.
        seeded_rng = np.random.default_rng([self.network.seed, experience])
        self.rng.bit_generator.state = seeded_rng.bit_generator.state

    def handle_new_classes(self, names: list[str]) -> None:
        """Notify the method that `names` were added to the head."""
        self.method.classes_added(names)

    def end_experience(self) -> None:
        """Call the method's `end` hook, and release the teacher."""
        self.method.end()
        self.rules.update_maxima(samples_held=self.method.samples_held())
        self.progress = replace(self.progress, teacher=None)

    def record_parameter_count(self) -> None:
        """Record the total size of the network, the teacher and the method's weights in `rules`."""
        network_count = 2 if self.progress.teacher else 1
        total_size = network_count * self.network.count_parameters() + self.method.weights_held()
        self.rules.update_maxima(parameters=total_size)

    def select_samples(self, samples: Samples) -> np.ndarray:
        """Return the rows of an experience that affect the method's state at its end."""
        return np.arange(len(samples))

    @abstractmethod
    def get_batch_size(self) -> int:
        """Return the number of stream samples that `train_batch` expects."""

    @abstractmethod
    def train_batch(
        self, crops: Crops, labels: np.ndarray, keys: np.ndarray
    ) -> PrequentialResult | None:
        """Train on one batch, and return its predictions from before the update, if available."""

    def train_offline(self, samples: Samples, monitor: TrainingMonitor) -> None:
        """Train on a whole experience. Called only if `is_online` is False."""
        raise NotImplementedError

    @abstractmethod
    def create_snapshot(self) -> Snapshot:
        """Return the method's current model, without the class prior."""

    def create_classifier(self, snapshot: Snapshot) -> Classifier:
        """Return a classifier that runs `snapshot`."""
        return Classifier(snapshot)

    def set_extractor_factory(self, factory: FeatureExtractorFactory) -> None:  # noqa: B027
        """Compute a frozen backbone's features with an extractor from `factory` from now on."""

    def prepare_prequential_evaluation(  # noqa: B027
        self, create_snapshot: Callable[[], Snapshot]
    ) -> None:
        """Fix the model that scores the next experience, if training yields no predictions."""

    def release_step_runner(self) -> None:  # noqa: B027
        """Discard the optimizer and CUDA graphs, before the experience or the head changes."""

    def validate_weights(self) -> None:  # noqa: B027
        """Raise LifelaneError if a weight is NaN or infinite."""

    def get_optimizer_state(self) -> OptimizerState:
        """Return the optimizer's state, which is empty between experiences."""
        return {}

    def restore_optimizer_state(self, state: OptimizerState) -> None:  # noqa: B027
        """Restore the result of `get_optimizer_state`."""
