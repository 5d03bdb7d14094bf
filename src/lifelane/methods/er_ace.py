"""ER-ACE (Caccia et al. 2022): experience replay with an asymmetric cross-entropy."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.losses import cosines, mean_where
from lifelane.learn.method import Batch, Step
from lifelane.methods.params import ReplayParams
from lifelane.methods.replay import Replay
from lifelane.models.snapshot import Snapshot

COSINE_SCALE = 10
ABSENT_CLASS_LOGIT = -1e9


class ErAce(Replay[ReplayParams]):
    """Replay in which the fresh samples' softmax covers only the classes among those samples."""

    def setup(self) -> None:
        super().setup()
        self.network.new_rows_are_zero = False  # the cosine of a zero vector is undefined

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        is_present = np.bincount(fresh.labels, minlength=self.class_count) > 0
        for batch in super().batches(fresh.marked("is_fresh", True)):
            yield batch._replace(per_class=is_present)

    def training_logits(self, features: Tensor) -> Tensor:
        return COSINE_SCALE * cosines(features, self.network.weight)

    def loss(self, step: Step) -> Tensor:
        is_fresh, is_absent = step.extras["is_fresh"], step.per_class == 0
        logits = self.training_logits(step.features)
        logits = logits.masked_fill(is_fresh[:, None] & is_absent, ABSENT_CLASS_LOGIT)
        sample_losses = F.cross_entropy(logits, step.labels, reduction="none")
        return mean_where(sample_losses, is_fresh) + mean_where(sample_losses, ~is_fresh)

    def snapshot(self) -> Snapshot:
        return super().snapshot().with_cosine_head(COSINE_SCALE)
