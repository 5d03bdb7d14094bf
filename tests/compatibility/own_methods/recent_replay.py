"""The example method of the manual of 0.2.0."""

from pydantic import Field
from torch.nn import functional as F

from lifelane.common.config import Section
from lifelane.learn.method import Method


class RecentParams(Section):
    memory: int = Field(200, ge=1)
    smoothing: float = Field(0.1, ge=0, le=1)


class RecentReplay(Method):
    Params = RecentParams
    persistent = ("recent",)  # saved, so that a run can resume

    def setup(self):
        self.recent = []

    def fresh_per_batch(self):
        return self.train.batch_size // 2

    def batches(self, fresh):
        rows = self.rng.permutation(len(self.recent))[: self.fresh_per_batch()]
        yield fresh.joined([self.recent[row] for row in rows])
        self.recent += zip(fresh.pixels.clone(), fresh.labels.tolist(), strict=True)
        del self.recent[: -self.params.memory]

    def loss(self, step):
        logits = self.training_logits(step.features)
        return F.cross_entropy(logits, step.labels, label_smoothing=self.params.smoothing)

    def samples_held(self):
        return len(self.recent)
