"""The exponential moving average of a network's weights."""

import pytest
import torch
from support import get_trainer, make_learner

from lifelane.learn.ema import ModelEma


def test_ema_approaches_source_at_decay_rate():
    source = get_trainer(make_learner("finetune")).network
    ema = ModelEma(source, 0.99)
    source.add_classes(["car"])
    ema.add_classes(["car"])
    ema.steps = 10_000  # past the warmup
    with torch.no_grad():
        source.bias.fill_(1)
        ema.network.bias.zero_()
    for _ in range(100):
        ema.update_weights()
    assert ema.network.bias.item() == pytest.approx(1 - 0.99**100, rel=1e-4)
