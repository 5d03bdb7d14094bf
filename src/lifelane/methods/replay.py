"""Experience replay with reservoir sampling."""

from collections.abc import Iterator

from lifelane.learn.memory import BalancingReservoir, Reservoir
from lifelane.learn.method import Batch, Method
from lifelane.methods.params import ReplayParams


class Replay[Options: ReplayParams](Method[Options]):
    """Fill half of each batch from a replay buffer.

    Attributes:
        memory: The replay buffer. `after_batch` offers it the fresh samples of the first epoch.
    """

    Params = ReplayParams
    persistent: tuple[str, ...] = ("memory",)

    def setup(self) -> None:
        self.memory: Reservoir | BalancingReservoir = Reservoir(self.params.memory, self.rng)

    def fresh_per_batch(self) -> int:
        return self.train.batch_size - self.train.batch_size // 2

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        yield fresh.joined(self.memory.draw(self.train.batch_size // 2))

    def after_batch(self, fresh: Batch) -> None:
        if self.progress.epoch == 0:
            self.memory.offer(fresh)

    def samples_held(self) -> int:
        return len(self.memory)
