"""The training curve."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from support import load_json, make_tiny_params, read_stream, train_and_evaluate

from lifelane import LifelaneError, Predictor
from lifelane.learn.method import Method
from lifelane.learn.monitor import PrequentialResult, TrainingMonitor
from lifelane.learn.scalar_log import STANDARD_CURVE_KEYS, ScalarLog
from lifelane.pipeline.train import train
from lifelane.report.page import report

CURVE_PATH = Path("results/snapshots/training.json")


def test_curve_reports_loss_and_accuracy_from_before_each_step(shards, monkeypatch):
    is_correct, losses = [], []  # one entry per sample

    def record_step(self, fresh, logits):
        log_probabilities = log_softmax(logits.numpy(), 1)
        batch_loss = -log_probabilities[np.arange(len(logits)), fresh.labels].mean()
        is_correct.extend(log_probabilities.argmax(1) == fresh.labels)
        losses.extend([batch_loss] * len(logits))

    monkeypatch.setattr(Method, "after_step", record_step)
    train_and_evaluate(make_tiny_params("finetune"), shards)
    start = 0
    for point in load_json(CURVE_PATH):
        window = slice(start, point["samples"])
        assert point["accuracy"] == pytest.approx(100 * np.mean(is_correct[window]), abs=0.006)
        assert point["loss"] == pytest.approx(np.mean(losses[window]), abs=1e-3)
        start = point["samples"]
    assert start == len(losses)

    report({}, shards, Path("results"))
    assert 'alt="training loss"' in Path("results/report.html").read_text()


def test_feature_method_curve_scores_each_experience_with_previous_snapshot(shards):
    train(make_tiny_params("feature_replay", train={"prior": 1}), shards / "train", Path("results"))
    points = load_json(CURVE_PATH)
    assert {point["experience"] for point in points} == {2, 3, 4, 5, 6}

    (_, first_names), (images, names), *_ = read_stream(shards)
    predictor = Predictor.load("results/snapshots/experience_0001.safetensors", "cpu")
    prediction = predictor.predict(images)
    is_correct = (np.array(prediction.labels) == names)[np.isin(names, predictor.classes)]
    losses = [
        -np.log(probabilities[predictor.classes.index(name)])
        for probabilities, name in zip(prediction.probabilities, names, strict=True)
        if name in predictor.classes
    ]
    expected_point = {
        "experience": 2,
        "samples": len(first_names) + len(names),
        "accuracy": pytest.approx(100 * is_correct.mean(), abs=0.006),
        "loss": pytest.approx(np.mean(losses), abs=1e-3),
    }
    assert [point for point in points if point["experience"] == 2] == [expected_point]


@pytest.mark.parametrize("batch_size", [7, 256, 1000])
def test_curve_points_do_not_depend_on_batch_size(batch_size):
    labels = np.arange(250) % 2
    predictions = torch.tensor(labels * (np.arange(250) < 150))
    losses = torch.arange(250.0)
    monitor = TrainingMonitor()
    with monitor.track_experience(1, 250, 1, ScalarLog(torch.device("cpu"))):
        for indices in torch.arange(250).split(batch_size):
            result = PrequentialResult(predictions[indices], losses[indices])
            monitor.record_batch(labels[indices.numpy()], result)
    actual = [(point["samples"], point["accuracy"], point["loss"]) for point in monitor.points]
    assert actual == [(100, 100, 49.5), (200, 75, 149.5), (250, 50, 224.5)]


def test_progress_is_the_completed_fraction_of_expected_batches():
    fractions = []
    monitor = TrainingMonitor()
    monitor.on_progress = fractions.append
    with monitor.track_experience(1, 2, 1, ScalarLog(torch.device("cpu"))):
        for batch_count in (2, 2):  # two phases
            monitor.add_expected_batches(batch_count)
            for _ in range(batch_count):
                monitor.record_batch(np.zeros(1), None)
    assert fractions == [1 / 2, 1, 3 / 4, 1]


@pytest.mark.parametrize(("sample_count", "last_mean"), [(200, 2.5), (250, 4)])
def test_logged_scalars_are_averaged_per_point(sample_count, last_mean):
    monitor, log = TrainingMonitor(), ScalarLog(torch.device("cpu"))
    log.add_value("initial", 7)
    with monitor.track_experience(1, sample_count, 1, log):
        for index in range(sample_count // 50):
            log.add_value("index", torch.tensor([index]))
            log.add_value("undefined", float("nan"))
            monitor.record_batch(np.zeros(50), PrequentialResult(torch.zeros(50), torch.ones(50)))
        log.add_value("final", 1e-9)
    expected = [{"initial": 7, "index": 0.5}, {"index": 2.5}, {}][: len(monitor.points)]
    expected[-1] |= {"index": last_mean, "final": 1e-9}
    actual = [
        {key: value for key, value in point.items() if key not in STANDARD_CURVE_KEYS}
        for point in monitor.points
    ]
    assert actual == expected


def test_scalars_from_loss_and_host_hooks_reach_the_curve_file(shards, monkeypatch):
    def compute_loss(self, step, original=Method.loss):
        loss = original(self, step)
        self.log_scalar("step_loss", loss)
        return loss

    monkeypatch.setattr(Method, "loss", compute_loss)
    monkeypatch.setattr(Method, "end", lambda self: self.log_scalar("ended", 1))
    train(make_tiny_params("finetune", train={"batch_size": 64}), shards / "train", Path("results"))
    points = load_json(CURVE_PATH)
    assert [point["ended"] for point in points] == [1] * 6
    for point in points:
        assert point["step_loss"] == pytest.approx(point["loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("loss", 1, "reserved"), ("a.b", 1, "identifier"), ("gap", torch.ones(2), r"shape \(2,\)")],
)
def test_invalid_scalar_is_rejected(name, value, message):
    with pytest.raises(LifelaneError, match=message):
        ScalarLog(torch.device("cpu")).add_value(name, value)
