"""Maximally Interfered Retrieval (Aljundi et al. 2019)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.learn.method import Batch
from lifelane.methods.params import MirParams
from lifelane.methods.replay import Replay


class Mir(Replay[MirParams]):
    """Replay of the candidates whose loss a virtual SGD step on the fresh samples raises most."""

    Params = MirParams

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        replay_count = self.train.batch_size // 2
        replayed = self.memory.draw(max(self.params.candidates, replay_count))
        if len(replayed.labels) > replay_count:
            increases = self._compute_loss_increases(fresh, replayed)
            indices = np.argsort(-increases, kind="stable")[:replay_count]
            self.log_scalar("interference", increases[indices].mean())
            pixels = replayed.pixels[copy_to_device(indices, self.network.device)]
            replayed = Batch(pixels, replayed.labels[indices])
        yield fresh.joined(replayed)

    @torch.no_grad()
    def _compute_loss_increases(self, fresh: Batch, candidates: Batch) -> np.ndarray:
        """Return each candidate's loss after the virtual step minus its loss before it."""
        weights = self.get_trainable_weights()
        training = any(name.startswith("backbone.") for name in weights)  # else it is frozen
        gradients = self.compute_gradients(fresh, training=training)
        lr_by_weight = {
            weight: self.train.lr * group.lr_factor
            for group in self.weight_groups()
            for weight in group.weights
        }
        virtual_weights = {
            name: weight.sub(gradients[name], alpha=lr_by_weight[weight])
            for name, weight in weights.items()
        }
        labels = copy_to_device(candidates.labels, self.network.device)
        before, after = (
            F.cross_entropy(
                self.network(candidates.pixels, overrides, training), labels, reduction="none"
            )
            for overrides in (None, virtual_weights)
        )
        return (after - before).cpu().numpy()
