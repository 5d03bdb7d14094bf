"""Cumulative training, the upper bound for continual learning methods."""

from collections.abc import Iterator

from torch import Tensor

from lifelane.common.config import Section
from lifelane.learn.exemplars import concatenate_classes, make_key_table
from lifelane.learn.method import Method, Phase
from lifelane.shards.samples import Samples


class Joint(Method[Section]):
    """Store every sample, and train on all of them, shuffled, in every experience."""

    persistent = ("kept", "exemplar_keys")
    streams = False

    def setup(self) -> None:
        self.kept: list[Tensor] = []  # pixels, per class
        self.exemplar_keys: list[Tensor] = []

    def phases(self, data: Samples) -> Iterator[Phase]:
        samples = data + concatenate_classes(self.kept, self.exemplar_keys) if self.kept else data
        classes = list(map(samples.select_class, range(self.class_count)))
        self.kept = [members.pixels() for members in classes]
        self.exemplar_keys = list(map(make_key_table, classes))
        yield Phase(samples, self.epochs)

    def samples_held(self) -> int:
        return sum(map(len, self.kept))
