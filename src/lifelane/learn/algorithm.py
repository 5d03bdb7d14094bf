"""The common base class of gradient methods and feature methods."""

from dataclasses import dataclass
from typing import ClassVar, Final

import numpy as np
from torch import Tensor

from lifelane.common.config import Section
from lifelane.learn.params import TrainParams
from lifelane.learn.scalar_log import ScalarLog
from lifelane.models.classifier import Classifier
from lifelane.models.network import Network
from lifelane.models.params import ResolvedModelConfig


@dataclass(frozen=True)
class Progress:
    """The current position in training, which is read-only for a method.

    Attributes:
        experience: The experience's number, from 1. It stays 0 in a stream without boundaries.
        epoch: The epoch within the phase, from 0.
        earlier_classes: The number of classes before this experience. They have the lowest labels.
        teacher: The frozen model to distill from, if there is one.
    """

    experience: int = 0
    epoch: int = 0
    earlier_classes: int = 0
    teacher: Classifier | None = None


@dataclass
class ProgressTracker:
    """A mutable reference to the current `Progress`, shared by an engine and its method.

    A reference from the method to the engine would form a cycle, which would defer the
    destruction of CUDA graphs to the garbage collector.
    """

    progress: Progress = Progress()


class Algorithm[Options: Section]:
    """The hooks common to all methods. Subclass `Method` or `FeatureMethod`, not this class.

    Attributes:
        Params: The schema of the method's block under `methods` in params.yaml.
        persistent: The names of the attributes that a saved learner stores.
        refitted: The options that no saved state depends on, which may change on loading.
        default_model: The values for the `model` parameters that are `auto`.
        last_relu: Whether the backbone keeps its final ReLU.
        form: A name that distinguishes the classes that `variant` returns.
        params: The method's validated options, an instance of `Params`.
        train: The `train` section of params.yaml.
        network: The backbone and the linear head.
        rng: The generator for every random draw. Its state is saved.
        scalar_log: The values from `log_scalar`, which the training monitor collects.
    """

    Params: ClassVar[type[Section]] = Section
    persistent: tuple[str, ...] = ()
    refitted: tuple[str, ...] = ()
    default_model: ClassVar[ResolvedModelConfig]
    last_relu: ClassVar[bool] = True
    form: ClassVar[str] = ""

    def __init__(
        self,
        params: Options,
        train: TrainParams,
        network: Network,
        rng: np.random.Generator,
        tracker: ProgressTracker,
    ) -> None:
        self.params: Final = params  # Final makes the class covariant in Options
        self.train = train
        self.network = network
        self.rng = rng
        self.scalar_log = ScalarLog(network.device)
        self._tracker = tracker
        self.setup()

    def setup(self) -> None:
        """Initialize the method's state, including every attribute listed in `persistent`."""

    @classmethod
    def variant(cls, train: TrainParams) -> type[Algorithm[Section]]:
        """Select the implementation of the method.

        Args:
            train: The `train` section of params.yaml.

        Returns:
            The class to instantiate, by default this one.
        """
        return cls

    @classmethod
    def model_params(cls, model: ResolvedModelConfig) -> ResolvedModelConfig:
        """Override model settings that the method does not support.

        Args:
            model: The requested settings, with `default_model` applied.

        Returns:
            The settings to use, by default `model`.
        """
        return model

    @property
    def progress(self) -> Progress:
        """The current experience, epoch and teacher."""
        return self._tracker.progress

    @property
    def class_count(self) -> int:
        """The current number of classes."""
        return len(self.network.classes)

    @property
    def is_balanced(self) -> bool:
        """Whether the logits are unbiased by class frequency. `train.prior` applies only if so."""
        return False

    def log_scalar(self, name: str, value: Tensor | float) -> None:
        """Add a value to the training curves. Any hook may call this, also in a CUDA graph.

        Args:
            name: The key in training.json. Each point has the mean of the values in its window.
            value: A number, or a tensor with one element, which is not read on the host.

        Raises:
            LifelaneError: If `name` is reserved or no identifier, or `value` is not a scalar.
        """
        self.scalar_log.add_value(name, value)

    def check(self, classes: int) -> None:
        """Validate a number of classes before the method is trained on them.

        Args:
            classes: The total number of classes, including the existing ones.

        Raises:
            LifelaneError: If the method cannot hold that many classes.
        """

    def classes_added(self, names: list[str]) -> None:
        """Extend per-class state after the head has grown.

        Args:
            names: The new classes, which have the last `len(names)` labels.
        """

    def begin(self, classes: list[int]) -> None:
        """Prepare for an experience.

        Args:
            classes: The experience's sorted labels. It is empty unless the method, with the
                current `train` parameters, needs experience boundaries.
        """

    def end(self) -> None:
        """Update the method's state after the last batch of an experience."""

    def samples_held(self) -> int:
        """Return the number of stored images or feature vectors, for the challenge's rules."""
        return 0

    def weights_held(self) -> int:
        """Return the number of weights that the method adds to the network and the teacher."""
        return 0
