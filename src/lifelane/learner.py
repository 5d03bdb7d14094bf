"""The public API for learning from a stream of images."""

import operator
import reprlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lifelane.common.config import merge_params, read_params, validate_top_level_keys
from lifelane.common.errors import LifelaneError, format_error
from lifelane.common.project import PARAMS_FILE
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.feature_memory import FeatureReservoir
from lifelane.learn.learner_state import LearnerState
from lifelane.learn.trainer import training_context
from lifelane.methods.registry import load_methods
from lifelane.predictor import Prediction, Predictor
from lifelane.shards.crops import Boxes, Crops, Images, convert_to_crops
from lifelane.shards.samples import Samples


class Learner:
    """An image classifier that is trained incrementally. Instances are thread-safe.

    Args:
        method: The name of a built-in or custom method. The default is `adjusted_replay`.
        **params: Sections of params.yaml, as in `Learner("replay", seed=1, train={"lr": 0.03})`.
            If `train.continue_from` names a saved learner, training continues from it, and
            omitted parameters keep their saved values.

    Raises:
        LifelaneError: If a parameter is invalid, or the backbone's weights cannot be loaded.
    """

    def __init__(self, method: str | None = None, **params: object) -> None:
        validate_top_level_keys(params, "Learner")
        if method:
            params["method"] = method
        self._set_state(LearnerState.from_params(params, load_methods(Path())))

    def _set_state(self, state: LearnerState) -> None:
        self._state = state
        self._trainer = state.trainer
        self._lock = threading.RLock()
        self._declared_classes: set[str] = set()  # empty outside an `experience` block
        self._buffered_batches: list[tuple[Crops, list[str]]] = []  # for an offline engine
        self._has_begun_experience = False
        self._is_interrupted = False

    @classmethod
    def from_params(cls, path: str | PathLike[str] = PARAMS_FILE) -> Learner:
        """Create the learner that the train stage would start with.

        Args:
            path: A params.yaml file. Its paths and `methods/` are relative to its directory.

        Returns:
            A new learner, or the saved one that `train.continue_from` names.

        Raises:
            LifelaneError: If the file cannot be read, or a parameter is invalid.
        """
        try:
            params, directory = read_params(Path(path)), Path(path).parent
        except OSError as error:
            raise LifelaneError(format_error(error)) from None
        registry = load_methods(directory)
        config = ResolvedConfig.from_params(params, registry)
        input_paths = {key: str(directory / name) for key, name in config.input_filenames.items()}
        # As in the train stage, an omitted parameter has its default, not a saved learner's value.
        params = merge_params(merge_params(params, config.to_params()), input_paths)
        return cls._from_state(LearnerState.from_params(params, registry))

    @classmethod
    def load(cls, path: str | PathLike[str], **changes: object) -> Learner:
        """Load a saved learner to continue training.

        Args:
            path: A file written by `save` or by the train stage.
            **changes: Overrides for `train`, `seed`, `device`, `model.precision`, and the
                options that the method lists in `refitted`.

        Returns:
            The learner in its saved state.

        Raises:
            LifelaneError: If the file is missing or corrupt, or `changes` alters a parameter
                that the saved state depends on.
        """
        validate_top_level_keys(changes, "Learner.load")
        return cls._from_state(LearnerState.load(Path(path), load_methods(Path()), changes))

    @contextmanager
    def experience(self, classes: Iterable[object]) -> Iterator[None]:
        """Return a context manager that marks the boundaries of one experience.

        Methods that need the whole experience train when the block exits, as does a first
        experience with `model.adapt_samples`. If the block raises an exception, the
        experience still ends with the samples observed so far.

        Args:
            classes: The class names or integers that may occur in the block. Duplicates are
                ignored.

        Raises:
            LifelaneError: If `classes` is empty, the method cannot hold that many classes, or
                another experience is open.
        """
        with self._lock:
            self._validate_between_experiences("begin an experience")
            class_names = self._trainer.normalize_class_names(_convert_labels(classes))
            if not class_names:
                raise LifelaneError("experience: `classes` is empty. Pass at least one class.")
            self._trainer.validate_class_capacity(class_names)
            self._declared_classes = set(class_names)
            self._has_begun_experience = False
        try:
            yield
        finally:
            with self._lock, training_context():
                self._declared_classes = set()
                self._is_interrupted = True  # remains set if `_end_experience` raises
                self._end_experience()
                self._is_interrupted = False

    def observe(self, images: Images, labels: Iterable[object], boxes: Boxes | None = None) -> None:
        """Update the model with a batch of labeled images, or with the boxes of one frame.

        The result does not depend on how the stream is divided into calls.

        Args:
            images: PIL images or uint8 RGB arrays, or one array or tensor of shape (N, H, W, 3).
            labels: N class names or integers. An unseen label adds a class.
            boxes: N rows of (x, y, width, height) in pixels. `images` is then their one frame.

        Raises:
            LifelaneError: If the lengths differ, the method requires an `experience()` block,
                or a label is not among the classes of the open experience.
        """
        if isinstance(labels, Set | Mapping):
            raise LifelaneError(
                f"labels is a {type(labels).__name__}. Pass a list in the order of the images."
            )
        trainer = self._trainer
        with self._lock, training_context():
            rule, bit_depth = self._state.config.crop, trainer.network.architecture.bit_depth
            crops = convert_to_crops(images, boxes, trainer.crop_size, rule, bit_depth)
            crops = crops.to(trainer.device)
            names = trainer.normalize_class_names(_convert_labels(labels), self._declared_classes)
            self._validate_batch(len(crops), names)
            if not names:
                return
            self._state.record_unhashed_samples()
            awaits_adaptation = self._declared_classes and trainer.engine.is_adaptation_pending
            if awaits_adaptation or not trainer.engine.is_online:
                self._buffered_batches.append((crops, names))
                return
            # The experience begins with its first sample, so that an empty block has no effect.
            if self._declared_classes and not self._has_begun_experience:
                trainer.begin_experience(self._declared_classes)
                self._has_begun_experience = True
            trainer.observe(crops, names)

    def predict(self, images: Images, boxes: Boxes | None = None) -> Prediction:
        """Classify images with the current model, without affecting training.

        Args:
            images: PIL images or uint8 RGB arrays, or one array or tensor of shape (N, H, W, 3).
            boxes: N rows of (x, y, width, height) in pixels. `images` is then their one frame.

        Returns:
            The predicted labels and the class probabilities.

        Raises:
            LifelaneError: If the learner has not been trained yet, or `images` is invalid.
        """
        with self._lock:
            classifier = self._trainer.get_classifier()
        return Predictor(classifier).predict(images, boxes)

    def save(self, path: str | PathLike[str]) -> None:
        """Save everything needed to continue training: weights, replay buffer and counters.

        Args:
            path: The safetensors file to write. `Learner.load` reads it.

        Raises:
            LifelaneError: If an experience is open or was interrupted, or a weight is not finite.
        """
        with self._lock:
            self._validate_between_experiences("save")
            memory = getattr(self._trainer.method, "memory", None)
            if isinstance(memory, FeatureReservoir):
                memory.sort_slots()  # so that the file does not depend on the caller's batches
            self._state.save(Path(path))

    def export(self, path: str | PathLike[str]) -> None:
        """Save a snapshot of the classifier, for `Predictor.load` and `lifelane predict`.

        Args:
            path: The safetensors file to write.

        Raises:
            LifelaneError: If the learner has not been trained yet, or `path` ends in .onnx or
                contains a saved learner.
        """
        if Path(path).suffix.lower() == ".onnx":
            raise LifelaneError(
                f"{path}: Learner.export writes a snapshot, not ONNX. Export to a .safetensors "
                "file, and convert it with `lifelane export --model`."
            )
        with self._lock:
            self._trainer.create_snapshot().save(Path(path))

    @classmethod
    def _from_state(cls, state: LearnerState) -> Learner:
        learner = cls.__new__(cls)
        learner._set_state(state)
        return learner

    def _end_experience(self) -> None:
        batches, self._buffered_batches = self._buffered_batches, []
        if self._has_begun_experience:
            self._trainer.end_experience()
        elif batches:
            crops = Crops.concatenate([batch_crops for batch_crops, _ in batches])
            names = [name for _, batch_names in batches for name in batch_names]
            class_names, labels = np.unique(names, return_inverse=True)
            samples = replace(Samples.from_pixels(crops.pixels, labels), geometry=crops.geometry)
            self._trainer.train_experience(samples, class_names.tolist())

    def _validate_batch(self, image_count: int, class_names: list[str]) -> None:
        if len(class_names) != image_count:
            raise LifelaneError(
                f"observe: got {image_count} images and {len(class_names)} labels. "
                "Pass one label per image."
            )
        if not self._declared_classes:
            if self._trainer.engine.needs_boundaries:
                raise LifelaneError(
                    f"method {self._state.config.method} requires experience boundaries with these "
                    "parameters. Call observe inside `with learner.experience(classes):`."
                )
        elif undeclared_classes := set(class_names) - self._declared_classes:
            raise LifelaneError(
                f"observe: class {min(undeclared_classes)!r} is not in this experience. "
                "Add it to the `classes` argument of `experience`."
            )

    def _validate_between_experiences(self, action: str) -> None:
        if self._is_interrupted:
            raise LifelaneError(
                f"cannot {action}: training was interrupted, so the learner's state is "
                "inconsistent. Load the last saved learner."
            )
        if self._declared_classes:
            raise LifelaneError(
                f"cannot {action} inside an experience. Exit the open `with` block first."
            )


def _convert_labels(labels: Iterable[Any]) -> list[str]:
    """Return the class name of each label, which is a non-blank string or an integer."""
    if isinstance(labels, str) or not np.iterable(labels):
        raise LifelaneError(
            f"labels is a single {type(labels).__name__}. Pass a list of class names or integers."
        )
    return [_convert_label(label) for label in labels]


def _convert_label(label: Any) -> str:
    if isinstance(label, str) and label.strip():
        return label
    with suppress(TypeError):
        return str(operator.index(label))
    raise LifelaneError(
        f"invalid label {reprlib.repr(label)}. Pass a flat list of class names or integers."
    )
