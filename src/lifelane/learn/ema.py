"""An exponential moving average (EMA) of a network's weights and BatchNorm statistics."""

import copy

import torch
from torch import Tensor

from lifelane.models.network import Network

UPDATE_INTERVAL = 4  # in steps; gives nearly the same average at a quarter of the cost
EMA_WARMUP_STEPS = 4 * UPDATE_INTERVAL


def _list_float_tensors(network: Network) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


class ModelEma:
    """A copy of a network that tracks its EMA, for prediction.

    Args:
        source: The network that is trained.
        decay: The EMA decay per training step.
    """

    persistent = ("network", "steps")

    def __init__(self, source: Network, decay: float) -> None:
        self.network, self.steps = copy.deepcopy(source), 0
        self._source, self._decay = source, decay
        self._ema_tensors: list[Tensor] = []
        self._source_tensors: list[Tensor] = []

    def add_classes(self, names: list[str]) -> None:
        """Add the classes `names` to the head. Call it after adding them to the source network."""
        self.network.add_classes(names)
        self._ema_tensors = _list_float_tensors(self.network)
        self._source_tensors = _list_float_tensors(self._source)

    def update_weights(self) -> None:
        """Count a training step, and update the average every `UPDATE_INTERVAL` steps."""
        self.steps += 1
        if self.steps % UPDATE_INTERVAL == 1:
            # Early updates get a larger weight, so that the initial values are forgotten quickly.
            warmup_weight = EMA_WARMUP_STEPS / (self.steps - 1 + EMA_WARMUP_STEPS)
            weight = max(1 - self._decay**UPDATE_INTERVAL, warmup_weight)
            torch.foreach.lerp_(self._ema_tensors, self._source_tensors, weight)
