"""`check_method` detects, on a CPU, code that a CUDA graph would execute incorrectly."""

from pathlib import Path

import pytest

from lifelane import LifelaneError
from lifelane.accel import graph_rules as rules
from lifelane.common.files import write_file
from lifelane.learn.method import Method
from lifelane.methods.registry import METHODS
from lifelane.workspace.check_method import check_method

MODEL = {"backbone": "test_resnet", "input_size": 8, "precision": "float32"}
PASS_MESSAGE = "follows the CUDA graph rules"
METHOD_TEMPLATE = """\
import torch
from torch.nn import functional as F
from lifelane.learn.method import Method

class Custom(Method):
    persistent, static = ("static",), None
    def batches(self, fresh):
        self.count = getattr(self, "count", 0) + 1
        self.reallocated = torch.ones(1)
        self.static = torch.ones(1) if self.static is None else self.static.mul_(0.9)
        yield fresh

    def loss(self, step):
        loss, labels = super().loss(step), step.labels
        {line}
        return loss
"""
REPLAY_METHOD_SOURCE = """\
from lifelane.learn.method import Method

class Custom(Method):
    persistent = ("recent",)

    def setup(self):
        self.recent = []

    def fresh_per_batch(self):
        return self.train.batch_size // 2

    def batches(self, fresh):
        indices = self.rng.permutation(len(self.recent))[: self.fresh_per_batch()]
        yield fresh.joined([self.recent[index] for index in indices])
        self.recent += zip(fresh.pixels.clone(), fresh.labels.tolist())
"""


def check_custom_method(source):
    Path("params.yaml").touch()
    write_file(Path("methods/custom.py"), source)
    return check_method({"method": "custom", "model": MODEL})


@pytest.mark.parametrize(
    ("line", "violation"),
    [
        ("loss = loss / loss.item()", "HOST_READ"),
        ("if labels.max() > 1: loss = 2 * loss", "HOST_READ"),
        ("print(loss)", "HOST_READ"),
        ("labels.tolist()", "HOST_READ"),
        ("labels.cpu()", "HOST_READ"),
        ("labels.to('cpu')", "HOST_READ"),
        ("__import__('numpy').unique(labels)", "HOST_READ"),
        ("F.one_hot(labels)", "CLASS_COUNT_READ"),
        ("F.one_hot(labels, num_classes=-1)", "CLASS_COUNT_READ"),
        ("torch.linalg.inv(loss.view(1, 1) + 1)", "ERROR_CODE_READ"),
        ("loss = loss + step.features[labels > 0].sum()", "DYNAMIC_SHAPE"),
        ("labels.unique()", "DYNAMIC_SHAPE"),
        ("labels.clone()[labels > 0] = labels.sum()", "DYNAMIC_SHAPE"),
        ("step.features[[0, 1]]", "HOST_TO_DEVICE_COPY"),
        ("loss.new_tensor(2.0)", "HOST_TO_DEVICE_COPY"),
        ("torch.tensor(2.0).to(loss.device)", "HOST_TO_DEVICE_COPY"),
        ("step.features.clone()[labels] = 0", "HOST_TO_DEVICE_COPY"),
        ("labels == torch.arange(len(labels))", "CPU_ALLOCATION"),
        ("torch.arange(3, device='cpu')", "CPU_ALLOCATION"),
        ("torch.tril_indices(3, 3)", "CPU_ALLOCATION"),
        (
            "F.scaled_dot_product_attention(*[step.features[None, None]] * 3, None, 0.1)",
            "TORCH_RANDOM",
        ),
        ("F.dropout(step.features)", "TORCH_RANDOM"),
        ("loss = loss / self.count", "VARYING_STEP"),
        ("loss = loss * self.rng.random()", "VARYING_STEP"),
        ("loss = loss * self.reallocated.sum()", "VARYING_STEP"),
        ("self.total = getattr(self, 'total', 0) + loss.detach()", "VARYING_STEP"),
        ("if self.count % 2: loss = 2 * loss", "VARYING_STEP"),
    ],
)
def test_violation_is_reported_with_its_source_line(line, violation):
    with pytest.raises(LifelaneError) as raised:
        check_custom_method(METHOD_TEMPLATE.format(line=line))
    assert str(raised.value) == f"methods/custom.py, line 15: `{line}` {getattr(rules, violation)}."


@pytest.mark.parametrize(
    "line",
    [
        "loss = loss * self.static.sum() * self.progress.experience",
        "F.one_hot(labels, self.class_count)[torch.arange(2, device=loss.device)]",
        "labels.clone()[labels > 0] = 0",
        "F.scaled_dot_product_attention(*[step.features[None, None]] * 3)",
        "torch.linalg.inv_ex(loss.view(1, 1) + 1)",
    ],
)
def test_capturable_code_passes(line):
    assert PASS_MESSAGE in check_custom_method(METHOD_TEMPLATE.format(line=line))


@pytest.mark.parametrize(
    ("method", "epochs"),
    [(name, 1) for name in METHODS if issubclass(METHODS[name], Method)] + [("adjusted_replay", 2)],
)
def test_builtin_methods_pass(method, epochs):
    params = {"method": method, "model": MODEL, "train": {"epochs": epochs}}
    assert PASS_MESSAGE in check_method(params)


def test_graph_rules_are_not_checked_for_feature_methods():
    summary = check_method({"method": "slda", "model": MODEL})
    assert summary == "slda takes no gradient steps and resumes to the same result."


def test_method_with_persistent_state_passes_resume_check():
    assert PASS_MESSAGE in check_custom_method(REPLAY_METHOD_SOURCE)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('persistent = ("recent",)', "", "List all of its state"),
        ('("recent",)', '("recents",)', "lists 'recents', which is not an attribute"),
        ("self.rng.permutation", "__import__('numpy').random.permutation", "every random number"),
    ],
)
def test_method_with_unsaved_state_fails_resume_check(original, replacement, message):
    with pytest.raises(LifelaneError, match=message):
        check_custom_method(REPLAY_METHOD_SOURCE.replace(original, replacement))
