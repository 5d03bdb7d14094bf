"""The method of Graffieti, Borghi, Maltoni and Ferrara's report on SSLAD 2021 Track 3A."""

from lifelane.learn.method import Batch
from lifelane.learn.staged_memory import StagedMemory
from lifelane.methods.cwr import Cwr
from lifelane.methods.params import CwrReplayParams


class CwrReplay(Cwr[CwrReplayParams]):
    """`Cwr` with the report's replay buffer (section 6)."""

    Params = CwrReplayParams
    persistent = (*Cwr.persistent, "memory")

    def setup(self) -> None:
        super().setup()
        is_fifo = self.params.sampling == "fifo"
        self.memory = StagedMemory(self.params.per_class, self.params.balanced, is_fifo, self.rng)

    def begin(self, classes: list[int]) -> None:
        super().begin(classes)
        self.memory.begin(self.progress.experience, self.class_count)

    def fresh_per_batch(self) -> int:
        uses_replay = self.params.replay and self.progress.experience > 1
        return self.train.batch_size - (self.train.batch_size // 2 if uses_replay else 0)

    def with_replay(self, fresh: Batch) -> Batch:
        if self.params.replay and self.progress.epoch == 0:
            self.memory.offer(fresh)
        return fresh.joined(self.memory.draw(self.train.batch_size - self.fresh_per_batch()))

    def end(self) -> None:
        super().end()
        self.memory.merge()

    def samples_held(self) -> int:
        return len(self.memory)
