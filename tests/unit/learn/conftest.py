import pytest
import torch

from lifelane.learn.step_runner import StepRunner


@pytest.fixture
def step_batches(monkeypatch):
    """The batch of every optimizer step. The steps themselves are skipped."""
    batches = []

    def record_batch(self, batch, lr):
        batches.append(batch)
        return torch.zeros(len(batch.labels), 1)

    monkeypatch.setattr(StepRunner, "run_step", record_batch)
    return batches
