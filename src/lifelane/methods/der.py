"""DER++ (Buzzega et al. 2020): replay each sample's stored logits as well as its label."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.common.errors import LifelaneError
from lifelane.learn.losses import mean_where
from lifelane.learn.memory import Reservoir
from lifelane.learn.method import Batch, Method, Step
from lifelane.methods.params import DerParams

FRESH, LOGIT_REPLAY, LABEL_REPLAY = range(3)  # the values of a batch's `part` extra


class Der(Method[DerParams]):
    """Each batch consists of fresh samples and two independent draws from a reservoir."""

    Params = DerParams
    persistent = ("memory",)

    def setup(self) -> None:
        self.draw_size = self.train.batch_size // 3
        if not self.draw_size:
            raise LifelaneError(
                f"parameter train.batch_size is {self.train.batch_size}: method der requires at "
                "least 3. Increase it."
            )
        self.memory = Reservoir(self.params.memory, self.rng)

    def fresh_per_batch(self) -> int:
        return self.train.batch_size - 2 * self.draw_size

    def classes_added(self, names: list[str]) -> None:
        fields = self.memory.store.fields
        if fields:  # NaN marks the logit of a class that was added after the sample was stored
            padded_logits = F.pad(fields["logits"], (0, len(names)), value=torch.nan)
            self.memory.store.fields = fields | {"logits": padded_logits}

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        batch = fresh.marked("part", FRESH)
        for part in (LOGIT_REPLAY, LABEL_REPLAY):
            batch = batch.joined(self.memory.draw(self.draw_size).marked("part", part))
        yield batch

    def loss(self, step: Step) -> Tensor:
        logits, part = self.training_logits(step.features), step.extras["part"]
        sample_losses = F.cross_entropy(logits, step.labels, reduction="none")
        fresh_loss = mean_where(sample_losses, part == FRESH)
        if "logits" not in step.extras:  # the reservoir is still empty
            return fresh_loss
        stored_logits = step.extras["logits"]
        logit_mask = (part == LOGIT_REPLAY)[:, None] & ~stored_logits.isnan()
        logit_loss = mean_where((logits - stored_logits.nan_to_num()).square(), logit_mask)
        label_loss = mean_where(sample_losses, part == LABEL_REPLAY)
        return fresh_loss + self.params.alpha * logit_loss + self.params.beta * label_loss

    def after_step(self, fresh: Batch, logits: Tensor) -> None:
        # As in the authors' code, samples are offered in every epoch: the first epoch's logits
        # alone would be poor targets.
        self.memory.offer(fresh._replace(extras={"logits": logits[: len(fresh.labels)]}))

    def samples_held(self) -> int:
        return len(self.memory)
