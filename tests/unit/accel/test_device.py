"""Translation of torch's errors, and training on platforms without CUDA."""

import numpy as np
import pytest
import torch
from support import get_trainer, make_learner, train_learner

from lifelane import LifelaneError
from lifelane.learn.step_runner import StepRunner


@pytest.mark.parametrize(
    ("failing_call", "message"),
    [
        (lambda: torch.empty(2**58, dtype=torch.uint8), "ran out of memory"),
        (lambda: np.empty(2**58, np.uint8), "ran out of memory"),
        (lambda: torch.ones(2).put_(torch.tensor([0]), torch.ones(1)), "put_.*no deterministic"),
    ],
)
def test_torch_error_in_a_step_becomes_lifelane_error(failing_call, message, monkeypatch, request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.setattr(StepRunner, "run_step", lambda *_: failing_call())
    with pytest.raises(LifelaneError, match=message):
        train_learner(make_learner("finetune"), [0, 1] * 5)


def test_cpu_training_avoids_cuda_stream_call_that_fails_on_macos(monkeypatch):
    def raise_macos_error(stream):
        raise AttributeError("module 'torch.mps' has no attribute 'current_device'")

    monkeypatch.setattr(torch.cuda, "stream", raise_macos_error)
    learner = train_learner(make_learner("lwf"), [0, 1] * 5, [2] * 10)
    assert get_trainer(learner).rules.steps == 2
