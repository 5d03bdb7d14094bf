"""Class-balanced replay with logit adjustment, augmentation and an EMA of the weights.

The method is specific to lifelane. It combines Chrysakis and Moens 2020 (the replay buffer),
Menon et al. 2021 (the loss) and Polyak and Juditsky 1992 (weight averaging). Its multi-epoch form
uses the exemplars and distillation of Rebuffi et al. 2017.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.ema import ModelEma
from lifelane.learn.exemplars import Rehearsal
from lifelane.learn.losses import distillation
from lifelane.learn.memory import BalancingReservoir
from lifelane.learn.method import Batch, Method, Phase, Step
from lifelane.learn.params import AugmentParams, TrainParams
from lifelane.methods.params import AdjustedParams
from lifelane.methods.replay import Replay
from lifelane.models.params import ResolvedModelConfig
from lifelane.models.snapshot import Snapshot
from lifelane.shards.samples import Samples

FREQUENCY_DECAY = 0.99
FREQUENCY_EPSILON = 1e-4  # keeps the logarithm finite as an absent class's frequency decays to 0


class AdjustedBase(Method[AdjustedParams]):
    """The hooks that the single-pass and multi-epoch forms share."""

    Params = AdjustedParams

    @classmethod
    def model_params(cls, model: ResolvedModelConfig) -> ResolvedModelConfig:
        """Replace nearest-neighbor resizing with bilinear, because zooming needs interpolation."""
        is_nearest = model.resize == "nearest"
        return model.model_copy(update={"resize": "bilinear"}) if is_nearest else model

    @property
    def augment(self) -> AugmentParams:
        return self.params.augment

    @property
    def is_balanced(self) -> bool:
        return self.params.adjustment > 0


class AdjustedReplay(AdjustedBase, Replay[AdjustedParams]):
    """The single-pass form. It needs no boundaries or look-ahead, and predicts after any batch."""

    persistent = ("memory", "frequency", "average")
    form = "one pass"
    memory: BalancingReservoir

    @classmethod
    def variant(cls, train: TrainParams) -> type[Method[AdjustedParams]]:
        return cls if train.single_pass else AdjustedRehearsal

    def setup(self) -> None:
        params = self.params
        self.memory = BalancingReservoir(params.memory, self.rng)
        self.frequency = np.zeros(0)  # per class, an EMA of its fraction of each batch
        self.average = ModelEma(self.network, params.averaging) if params.averaging else None

    def classes_added(self, names: list[str]) -> None:
        self.frequency = np.append(self.frequency, [1 / self.class_count] * len(names))
        if self.average:
            self.average.add_classes(names)

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        for batch in super().batches(fresh):
            fractions = np.bincount(batch.labels, minlength=self.class_count) / len(batch.labels)
            self.frequency = FREQUENCY_DECAY * self.frequency + (1 - FREQUENCY_DECAY) * fractions
            logit_offsets = self.params.adjustment * np.log(self.frequency + FREQUENCY_EPSILON)
            yield batch._replace(per_class=logit_offsets)

    def loss(self, step: Step) -> Tensor:
        """Return the cross-entropy with log-frequency logit offsets, which prediction omits."""
        return F.cross_entropy(self.training_logits(step.features) + step.per_class, step.labels)

    def after_step(self, fresh: Batch, logits: Tensor) -> None:
        if self.average:
            self.average.update_weights()

    def snapshot(self) -> Snapshot:
        network = self.average.network if self.average else self.network
        rarity_offsets = network.bias.new_tensor(self._compute_rarity_offsets())
        bias = network.bias.detach() + self.params.rarity * rarity_offsets
        return replace(Snapshot.from_network(network), bias=bias, mirror=self.params.mirror)

    def _compute_rarity_offsets(self) -> np.ndarray:
        """Return a logit offset per class that grows with the unused part of its buffer quota.

        The network memorizes the few samples of a rare class, so the training loss underestimates
        the error on that class. A class without samples is not considered rare, and gets 0.
        """
        offered_counts = np.zeros(self.class_count, int)
        offered_counts[: len(self.memory.offered)] = self.memory.offered
        quota = self.params.memory / self.class_count
        smoothed_fill_ratio = (np.minimum(offered_counts, quota) / quota + 0.1) / 1.1
        return np.where(offered_counts > 0, -np.log(smoothed_fill_ratio), 0)

    def weights_held(self) -> int:
        if not self.average:
            return 0
        return sum(parameter.numel() for parameter in self.network.parameters())


class AdjustedRehearsal(AdjustedBase, Rehearsal[AdjustedParams]):
    """The multi-epoch form. Class counts are exact, and learning rate decay replaces the EMA."""

    form = "several epochs"

    def phases(self, data: Samples) -> Iterator[Phase]:
        for phase in super().phases(data):
            self.frequency = np.bincount(phase.samples.labels) / len(phase.samples)
            yield phase

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        yield fresh._replace(per_class=self.params.adjustment * np.log(self.frequency))

    def loss(self, step: Step) -> Tensor:
        logits = self.training_logits(step.features)
        loss = F.cross_entropy(logits + step.per_class, step.labels)
        return loss + self.params.distillation * distillation(logits, step.teacher_logits)

    def snapshot(self) -> Snapshot:
        return replace(super().snapshot(), mirror=self.params.mirror)
