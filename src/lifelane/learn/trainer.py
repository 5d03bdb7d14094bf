"""The training loop: it assigns labels to classes, batches the stream and drives an engine."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import translate_torch_errors
from lifelane.common.config import Section
from lifelane.common.errors import LifelaneError
from lifelane.common.names import ClassSpellings
from lifelane.learn.algorithm import Algorithm, Progress
from lifelane.learn.engine import Engine
from lifelane.learn.monitor import PrequentialResult, TrainingMonitor
from lifelane.learn.persistence import get_persistent_state, restore_persistent_state
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples, make_unknown_keys

# If fitting a head is expensive, the cached classifier is reused until it misses more than one of
# these fractions of the samples. The limit per class is higher, because among many small classes
# one has always just grown.
MAX_STALE_STREAM_FRACTION = 0.05
MAX_STALE_CLASS_FRACTION = 1 / 3
MIN_SAMPLES_FOR_STALE_HEAD = 2000  # in a shorter stream, any new sample causes a refit


@contextmanager
def training_context() -> Iterator[None]:
    """Disable inference mode, and translate torch's errors to LifelaneError.

    Tensors created in a caller's inference mode could never be trained.
    """
    with torch.inference_mode(False), translate_torch_errors():
        yield


class Trainer:
    """Trains the method of `engine` on whole experiences, or on a stream of batches.

    Call `train_experience` for a whole experience. With an online engine, call `observe` instead,
    between `begin_experience` and `end_experience` if the engine needs boundaries.
    """

    def __init__(self, engine: Engine[Algorithm[Section]]) -> None:
        self.engine = engine
        self.method = engine.method
        self.network = engine.network
        self.rules = engine.rules
        self._label_by_class: dict[str, int] = {}
        self._pending_samples: list[tuple[Tensor, str]] = []  # too few for a full batch
        # The stream's samples per class, or None if a learner of format 1 did not count them.
        self._class_counts: Counter[str] | None = Counter()
        self._classifier: Classifier | None = None
        self._counts_since_classifier: Counter[str] = Counter()

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def crop_size(self) -> int:
        return self.network.architecture.crop_size

    @property
    def classes(self) -> list[str]:
        """The class names, indexed by label."""
        return list(self.network.classes)

    @property
    def experience_count(self) -> int:
        """The number of experiences that have begun."""
        return self.engine.progress.experience

    @property
    def can_predict(self) -> bool:
        return self.rules.has_trained

    def normalize_class_names(
        self, names: Iterable[object], declared: Iterable[str] = ()
    ) -> list[str]:
        """Return `names`, each in the spelling of the first class that matches it, ignoring case.

        For example, `car` in a later increment becomes the existing class `Car`. `declared` lists
        further distinct classes to match, which may have no samples yet.
        """
        pending_names = (name for _, name in self._pending_samples)
        spellings = ClassSpellings((*self._label_by_class, *pending_names), declared)
        return list(map(spellings.resolve_name, names))

    def validate_class_capacity(self, class_names: Iterable[str]) -> None:
        """Raise LifelaneError if the method cannot hold `class_names` and its current classes."""
        names = list(class_names)
        self.method.check(len({*self.normalize_class_names(names, names), *self.classes}))

    @training_context()
    def train_experience(
        self, samples: Samples, class_names: Sequence[str], monitor: TrainingMonitor | None = None
    ) -> None:
        """Train on a whole experience. The labels of `samples` are indices into `class_names`."""
        engine = self.engine
        if monitor:
            engine.prepare_prequential_evaluation(self.create_snapshot)
        else:
            monitor = TrainingMonitor()
        if engine.is_adaptation_pending:
            samples = samples.assign_missing_ids()
            engine.adapt_backbone(samples, monitor)
        self.begin_experience(class_names[index] for index in np.unique(samples.labels))
        samples = samples.assign_experience(self.experience_count)
        if not (engine.needs_full_batches or monitor.has_batch_callback):
            samples = self._drop_unneeded_samples(samples, class_names)
        with monitor.track_experience(
            self.experience_count, len(samples), engine.epoch_count, self.method.scalar_log
        ):
            if engine.is_online:
                batch_size = engine.get_batch_size()
                monitor.add_expected_batches(math.ceil(len(samples) / batch_size))
                for crops, indices, keys in samples.iter_keyed_batches(batch_size):
                    names = [class_names[index] for index in indices]
                    labels, result = self._train_batch(crops, names, keys)
                    monitor.record_batch(labels, result)
            else:
                self._count_samples(class_names[index] for index in samples.labels)
                engine.train_offline(self._map_labels(samples, class_names), monitor)
            self.rules.update_maxima(reads_per_sample=samples.read_counter.max_count)
            self.end_experience()  # the method's `end` hook may log scalars

    def begin_experience(self, class_names: Iterable[str]) -> None:
        """Begin an experience that contains only `class_names`."""
        self._flush_pending_samples()
        self._classifier = None
        # If the method needs no boundaries, a class is added only when its first sample arrives.
        declared_names = sorted(set(class_names)) if self.engine.needs_boundaries else []
        self.engine.begin_experience()
        self._register_classes(declared_names)
        self.method.begin(sorted(self._label_by_class[name] for name in declared_names))

    def observe(self, crops: Crops, class_names: Sequence[str]) -> None:
        """Train an online engine on `crops` with one class name per sample.

        The samples are regrouped into the engine's batches. If it needs full batches, the
        remainder stays pending until the next call or the end of the experience.
        """
        if not self.engine.needs_full_batches:
            samples = Samples.from_pixels(crops.pixels, np.arange(len(crops)))
            samples = replace(samples, geometry=crops.geometry)
            rows = self._drop_unneeded_samples(samples, class_names).labels.tolist()
            self._train_unkeyed_samples(crops[rows], [class_names[row] for row in rows])
            return
        self._pending_samples += zip(crops.pixels, class_names, strict=True)
        pending_count = len(self._pending_samples)
        self._train_pending_samples(pending_count - pending_count % self.engine.get_batch_size())

    def end_experience(self) -> None:
        """Train on the pending samples, and end the experience."""
        self._flush_pending_samples()
        self._classifier = None
        self.engine.end_experience()

    @training_context()
    def create_snapshot(self) -> Snapshot:
        """Return the current model, with `train.prior` times the log class counts in its bias.

        The snapshot shares tensors with the network, so it is valid only until training continues.

        Raises:
            LifelaneError: If no batch has been trained on, or a weight is not finite.
        """
        if not self.can_predict:
            raise LifelaneError(
                "the learner has not been trained yet. Call observe with at least one full batch, "
                "and exit the `experience` block if the method trains when it ends."
            )
        snapshot = self.engine.create_snapshot()
        if not self._uses_prior():
            return snapshot
        assert self._class_counts is not None  # validated by `load_state_dict`
        counts = [max(self._class_counts[name], 1) for name in snapshot.classes]
        log_counts = snapshot.bias.new_tensor(counts).log()
        return replace(snapshot, bias=snapshot.bias + self.engine.train.prior * log_counts)

    @training_context()
    def get_classifier(self) -> Classifier:
        """Return the cached classifier, after rebuilding it from a new snapshot if it is stale."""
        if self._classifier is None or self._is_classifier_stale():
            self._classifier = self.engine.create_classifier(self.create_snapshot())
            self._counts_since_classifier.clear()
        return self._classifier

    def state_dict(self, with_backbone: bool = True) -> dict[str, Any]:
        """Return the state that a saved learner stores. The keys are part of the file format."""
        counts = self._class_counts
        return {
            "classes": self.network.classes,
            "counts": None if counts is None else [counts[name] for name in self._label_by_class],
            "network": self.network.state_dict()
            if with_backbone
            else self.network.get_head_state(),
            "method": get_persistent_state(self.method),
            "rules": get_persistent_state(self.rules),
            "experience": self.experience_count,
            "rng": self.engine.rng.bit_generator.state,
            "waiting": [(pixels.clone(), name) for pixels, name in self._pending_samples],
            "optimizer": self.engine.get_optimizer_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict` into a new trainer."""
        classes, counts = state["classes"], state["counts"]
        if counts is not None:
            self._class_counts = Counter(dict(zip(classes, counts, strict=True)))
        elif self._uses_prior():
            raise LifelaneError(
                f"parameter train.prior is {self.engine.train.prior}: it requires class counts, "
                "which this learner from lifelane 0.1.0 did not store. Set train.prior to 0."
            )
        else:
            self._class_counts = None
        self._add_classes(classes)
        self.network.load_state_dict(state["network"])
        restore_persistent_state(self.method, state["method"])
        restore_persistent_state(self.rules, state["rules"])
        self.engine.progress = Progress(state["experience"])
        self.engine.rng.bit_generator.state = state["rng"]
        self._pending_samples = [(pixels, name) for pixels, name in state["waiting"]]
        self.engine.restore_optimizer_state(state["optimizer"])

    def _drop_unneeded_samples(self, samples: Samples, class_names: Sequence[str]) -> Samples:
        """Return the samples that the engine selects. The others count for the class prior."""
        self._register_classes(class_names[index] for index in samples.labels)
        rows = self.engine.select_samples(self._map_labels(samples, class_names))
        self._count_samples(class_names[index] for index in np.delete(samples.labels, rows))
        return samples if len(rows) == len(samples) else samples[rows]

    def _map_labels(self, samples: Samples, class_names: Sequence[str]) -> Samples:
        """Return `samples`, whose labels index `class_names`, with the network's labels."""
        labels = np.array([self._label_by_class.get(name, -1) for name in class_names])
        return samples.replace_labels(labels[samples.labels])

    def _uses_prior(self) -> bool:
        return self.engine.train.prior > 0 and self.method.is_balanced

    def _is_classifier_stale(self) -> bool:
        new_counts = self._counts_since_classifier
        counts = self._class_counts or Counter()
        if not self.engine.has_expensive_fit or counts.total() < MIN_SAMPLES_FOR_STALE_HEAD:
            return bool(new_counts)
        return new_counts.total() > MAX_STALE_STREAM_FRACTION * counts.total() or any(
            count > MAX_STALE_CLASS_FRACTION * counts[name] for name, count in new_counts.items()
        )

    def _register_classes(self, names: Iterable[str]) -> None:
        """Assign a label to each of `names` that has none."""
        new_names = [name for name in dict.fromkeys(names) if name not in self._label_by_class]
        if new_names:
            self.method.check(len(self._label_by_class) + len(new_names))
            # Without full batches, the caller determines the batch boundaries. Only the order
            # of arrival is independent of those.
            self._add_classes(sorted(new_names) if self.engine.needs_full_batches else new_names)

    def _add_classes(self, names: list[str]) -> None:
        if names:
            self.engine.release_step_runner()
            self.network.add_classes(names)
            self._label_by_class = {name: label for label, name in enumerate(self.network.classes)}
            self.engine.handle_new_classes(names)

    def _count_samples(self, names: Iterable[str]) -> None:
        names = list(names)
        self._counts_since_classifier.update(names)
        if self._class_counts is not None:
            self._class_counts.update(names)

    def _flush_pending_samples(self) -> None:
        self._train_pending_samples(len(self._pending_samples))
        self.engine.release_step_runner()

    def _train_pending_samples(self, sample_count: int) -> None:
        samples = self._pending_samples[:sample_count]
        del self._pending_samples[:sample_count]
        if samples:
            pixels, names = zip(*samples, strict=True)
            self._train_unkeyed_samples(Crops.from_pixels(torch.stack(pixels)), names)

    def _train_unkeyed_samples(self, crops: Crops, names: Sequence[str]) -> None:
        batch_size, keys = self.engine.get_batch_size(), make_unknown_keys(len(names))
        keys["experience"] = self.experience_count
        for start in range(0, len(names), batch_size):
            rows = slice(start, start + batch_size)
            self._train_batch(crops[rows], names[rows], keys[rows])

    def _train_batch(
        self, crops: Crops, names: Sequence[str], keys: np.ndarray
    ) -> tuple[np.ndarray, PrequentialResult | None]:
        """Train on one batch, and return its labels and its predictions from before the update."""
        self._register_classes(names)
        self._count_samples(names)
        self.rules.update_maxima(reads_per_sample=1)
        labels = np.array([self._label_by_class[name] for name in names])
        return labels, self.engine.train_batch(crops, labels, keys)
