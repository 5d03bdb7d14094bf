"""A subclass of FeatureMethod that overrides every hook that its engine calls."""

import torch
from torch.nn import functional as F

from lifelane.common.config import Section
from lifelane.learn.feature_method import FeatureMethod, Head

from .recording import record_calls


class NearestMeanParams(Section):
    scale: float = 10.0
    epsilon: float = 1e-6


class NearestMean(FeatureMethod[NearestMeanParams]):
    Params = NearestMeanParams
    persistent = ("sums",)
    refitted = ("scale",)
    default_model = FeatureMethod.default_model.model_copy(update={"backbone": "resnet32"})

    @classmethod
    @record_calls
    def variant(cls, train):
        return super().variant(train)

    @classmethod
    @record_calls
    def model_params(cls, model):
        return super().model_params(model)

    @record_calls
    def setup(self):
        self.sums = torch.zeros(0, self.network.width, device=self.network.device)

    @property
    @record_calls
    def is_balanced(self):
        return True

    @record_calls
    def check(self, classes):
        super().check(classes)

    @record_calls
    def classes_added(self, names):
        self.sums = F.pad(self.sums, (0, 0, 0, len(names)))

    @record_calls
    def begin(self, classes):
        super().begin(classes)

    @record_calls
    def observe(self, features, labels):
        self.sums.index_add_(0, torch.as_tensor(labels), features.float())

    @record_calls
    def fit(self):
        weight = self.params.scale * F.normalize(self.sums, eps=self.params.epsilon)
        bias = weight.new_zeros(self.class_count)
        return Head(weight=weight, bias=bias, projection=None, familiarity=None)

    @record_calls
    def end(self):
        super().end()

    @record_calls
    def samples_held(self):
        return super().samples_held()

    @record_calls
    def weights_held(self):
        return self.sums.numel()
