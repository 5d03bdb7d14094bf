"""Subclasses of Method, Rehearsal and Replay that override every hook."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from lifelane.common.config import Section
from lifelane.learn.exemplars import Rehearsal
from lifelane.learn.losses import mean_where
from lifelane.learn.memory import Reservoir
from lifelane.learn.method import Batch, Method, Phase
from lifelane.learn.staged_memory import StagedMemory
from lifelane.methods.replay import Replay
from lifelane.models.classifier import Classifier
from lifelane.shards.samples import Samples

from .recording import record_calls, record_value


class OwnParams(Section):
    memory: int = 12


class OwnMethod(Method[OwnParams]):
    name = "own_method"
    Params = OwnParams
    persistent = ("memory", "scale")
    default_model = Method.default_model.model_copy(update={"backbone": "resnet32"})
    last_relu = False
    streams = False
    distills = True

    @classmethod
    @record_calls
    def variant(cls, train):
        return super().variant(train)

    @classmethod
    @record_calls
    def model_params(cls, model):
        record_value("backbone", model.backbone)
        return super().model_params(model).model_copy(update={"resize": "bilinear"})

    @record_calls
    def setup(self):
        super().setup()
        self.memory = Reservoir(capacity=self.params.memory, rng=self.rng)
        self.scale = nn.Parameter(torch.ones((), device=self.network.device))

    @property
    @record_calls
    def is_balanced(self):
        return not super().is_balanced

    @property
    @record_calls
    def augment(self):
        return super().augment.model_copy(update={"flip": True})

    @record_calls
    def check(self, classes):
        super().check(classes)

    @record_calls
    def classes_added(self, names):
        super().classes_added(names)
        record_value("new_classes", names)

    @record_calls
    def begin(self, classes):
        super().begin(classes)
        progress = self.progress
        record_value(
            "progress",
            {
                "classes": classes,
                "experience": progress.experience,
                "earlier_classes": progress.earlier_classes,
                "class_count": self.class_count,
                "has_teacher": isinstance(progress.teacher, Classifier),
            },
        )

    @record_calls
    def make_teacher(self):
        return super().make_teacher()

    @record_calls
    def phases(self, data):
        assert isinstance(data, Samples)
        yield from super().phases(data)
        yield Phase(
            samples=data[np.arange(4)],
            epochs=1,
            lr_factor=0.1,
            decay_factor=2.0,
            new_teacher=True,
            afterwards=lambda: self.record_features(data),
        )

    def record_features(self, data):
        features = self.encode(data, Classifier(super().snapshot()))
        assert len(features) == len(data) == len(data.labels) == len(data.pixels())
        record_value("min_feature", features.min().item())

    @property
    @record_calls
    def epochs(self):
        return super().epochs + 1

    @record_calls
    def fresh_per_batch(self):
        return super().fresh_per_batch() // 2

    @record_calls
    def batches(self, fresh):
        record_value("epoch", self.progress.epoch)
        replayed = self.memory.draw(count=self.train.batch_size // 2)
        assert isinstance(replayed, Batch)
        for batch in super().batches(fresh):
            joined = batch.marked(name="is_fresh", value=True).joined(replayed)
            yield Batch(
                pixels=joined.pixels,
                labels=joined.labels,
                per_class=np.full(self.class_count, 0.5),
                extras=joined.extras,
            )

    @record_calls
    def training_logits(self, features):
        return self.scale * super().training_logits(features)

    @record_calls
    def loss(self, step):
        record_value(
            "step",
            {
                "sample_count": len(step.labels),
                "per_class": step.per_class.tolist(),
                "extras": {name: tensor.tolist() for name, tensor in step.extras.items()},
                "teacher_logit_count": step.teacher_logits.numel(),
                "teacher_feature_count": step.teacher_features.numel(),
            },
        )
        logits = F.linear(step.features, self.network.weight, self.network.bias)
        losses = F.cross_entropy(logits, step.labels, reduction="none")
        return super().loss(step) + mean_where(losses, step.extras["is_fresh"])

    @record_calls
    def edit_gradients(self, gradients):
        super().edit_gradients(gradients)
        for gradient in gradients:
            gradient.clamp_(-1, 1)

    @record_calls
    def after_step(self, fresh, logits):
        super().after_step(fresh, logits)
        assert logits.shape[1] == self.class_count

    @record_calls
    def after_batch(self, fresh):
        super().after_batch(fresh)
        self.memory.offer(fresh._replace(extras={"age": torch.ones(len(fresh.labels))}))

    @record_calls
    def parameters(self):
        return [*super().parameters(), self.scale]

    @record_calls
    def weight_groups(self):
        groups = super().weight_groups()
        assert any(weight is self.scale for group in groups for weight in group.weights)
        return [group._replace(lr_factor=group.lr_factor / 2) for group in groups]

    @record_calls
    def snapshot(self):
        snapshot = super().snapshot()
        return replace(
            snapshot, weight=snapshot.weight * self.scale, bias=snapshot.bias * self.scale
        )

    @record_calls
    def end(self):
        super().end()

    @record_calls
    def samples_held(self):
        return super().samples_held() + len(self.memory)

    @record_calls
    def weights_held(self):
        return super().weights_held()


class OwnRehearsalParams(Rehearsal.Params):
    memory: int = 12


class OwnRehearsal(Rehearsal[OwnRehearsalParams]):
    name = "own_rehearsal"
    Params = OwnRehearsalParams
    persistent = (*Rehearsal.persistent, "means")
    least_quota = 3

    @record_calls
    def setup(self):
        super().setup()
        self.means = torch.empty(0)

    @record_calls
    def quota(self, classes):
        return super().quota(classes)

    @record_calls
    def check(self, classes):
        super().check(classes)

    @record_calls
    def phases(self, data):
        yield from super().phases(data)

    @record_calls
    def with_exemplars(self, data):
        return super().with_exemplars(data)

    @record_calls
    def herd(self, data, quota):
        super().herd(data, quota)
        record_value("exemplar_counts", [len(pixels) for pixels in self.exemplars])

    @record_calls
    def unit_features(self, samples):
        return super().unit_features(samples)

    @record_calls
    def encode(self, samples, classifier):
        return super().encode(samples, classifier)

    @record_calls
    def samples_held(self):
        return super().samples_held()


class ClassMeanRehearsal(Rehearsal):
    name = "class_mean_rehearsal"

    def phases(self, data):
        yield from super().phases(data)
        means = self.class_means(self.with_exemplars(data), range(self.class_count))
        record_value("mean_norms", means.norm(dim=1).tolist())


class OwnReplay(Replay):
    name = "own_replay"

    @record_calls
    def setup(self):
        super().setup()

    @record_calls
    def fresh_per_batch(self):
        return super().fresh_per_batch()

    @record_calls
    def batches(self, fresh):
        yield from super().batches(fresh)

    @record_calls
    def after_batch(self, fresh):
        super().after_batch(fresh)
        record_value("memory_size", len(self.memory))

    @record_calls
    def samples_held(self):
        return super().samples_held()

    def snapshot(self):
        return super().snapshot().with_cosine_head(10)


class StagedReplay(Method):
    name = "staged_replay"
    persistent = ("memory",)
    needs_boundaries = True

    def setup(self):
        self.memory = StagedMemory(2, balanced=True, fifo=False, rng=self.rng)

    def begin(self, classes):
        self.memory.begin(self.progress.experience, self.class_count)

    def batches(self, fresh):
        yield fresh.joined(self.memory.draw(2))

    def after_batch(self, fresh):
        self.memory.offer(fresh)

    def end(self):
        self.memory.merge()
        record_value("memory_size", len(self.memory))


class MultiPassForm(Method):
    form = "multi-pass"


class SinglePassForm(Method):
    name = "two_forms"
    form = "single-pass"

    @classmethod
    def variant(cls, train):
        return cls if train.epochs == 1 else MultiPassForm
