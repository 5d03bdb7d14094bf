"""The shared loss terms."""

import math

import numpy as np
import pytest
import torch
from numeric_support import compute_distillation

from lifelane.learn.losses import distillation


def test_distillation_is_cross_entropy_over_teacher_classes():
    # The softened predictions are (1/2, 1/2), and (3/4, 1/4) for the teacher.
    logits, teacher_logits = torch.tensor([[1.0, 1, 9]]), torch.tensor([[2 * math.log(3), 0]])
    assert distillation(logits, teacher_logits).item() == pytest.approx(math.log(2))


def test_grouped_distillation_sums_group_losses():
    logits, teacher_logits = np.random.default_rng(0).normal(size=(2, 6, 5))
    groups = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]).bool()
    expected = compute_distillation(logits[:, :3], teacher_logits[:, :3])
    expected += compute_distillation(logits[:, 3:], teacher_logits[:, 3:])
    actual = distillation(torch.tensor(logits), torch.tensor(teacher_logits), groups)
    assert actual.item() == pytest.approx(expected)
