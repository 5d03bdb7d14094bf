"""Fused kernels, CUDA graphs and streams on a real GPU."""

import copy
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    FEATURE_METHODS,
    export_to_bytes,
    get_trainer,
    make_images,
    make_tiny_params,
    read_comparison_table,
    read_directory_files,
    run_command,
    train_and_evaluate,
    train_learner,
)

from lifelane import Learner, LifelaneError
from lifelane.accel import graphs
from lifelane.accel.capabilities import log_fallback
from lifelane.accel.device import select_device
from lifelane.accel.folding import build_inference_backbone
from lifelane.accel.fused import FusedResNet
from lifelane.accel.precision import select_precision
from lifelane.common.config import merge_params
from lifelane.learn import step_runner
from lifelane.learn.monitor import TrainingMonitor
from lifelane.methods.registry import METHODS
from lifelane.models.backbones import create_backbone
from lifelane.models.extractors import MultiDeviceFeatureExtractor
from lifelane.models.features import LocalFeatureExtractor
from lifelane.models.params import ResolvedModelConfig
from lifelane.pipeline.grid import compare
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

pytestmark = pytest.mark.gpu
EXPERIENCES = ([0, 1, 2] * 21, [2, 3, 4] * 14)


def make_gpu_params(method="cwr_replay", **overrides):
    params = make_tiny_params(method, device="cuda", model={"precision": "auto"})
    return merge_params(params, overrides)


def make_gpu_learner(method, **overrides):
    return Learner(**make_gpu_params(method, **overrides))


def train_and_export(method, experiences=EXPERIENCES, **overrides):
    return export_to_bytes(train_learner(make_gpu_learner(method, **overrides), *experiences))


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def move_to_gpu(tensor_or_module):
    return tensor_or_module.to(select_device("cuda"), memory_format=torch.channels_last)


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("name", ["resnet32", "resnet18", "resnet50"])
def test_fused_and_folded_resnets_are_as_accurate_as_autocast(name):
    config = ResolvedModelConfig(backbone=name, weights="random")
    reference = move_to_gpu(create_backbone(config, seed=0, last_relu=True))
    images = move_to_gpu(torch.randn(16, 3, 64, 64))
    for module in reference.modules():  # timm initializes each block's last BatchNorm scale to 0
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.clamp_(min=0.2)
    fused_backbone, autocast_backbone = copy.deepcopy(reference), copy.deepcopy(reference)
    fused_resnet = FusedResNet(fused_backbone)

    with torch.autocast("cuda", torch.bfloat16):
        autocast_output = autocast_backbone(images).float()
    expected_output, fused_output = reference(images), fused_resnet(images)
    autocast_error = compute_relative_error(autocast_output, expected_output)
    assert compute_relative_error(fused_output, expected_output) < 1.3 * autocast_error

    grad_output = torch.randn_like(expected_output)
    for output in (expected_output, autocast_output, fused_output):
        (output * grad_output).sum().backward()
    fused_resnet.collect_weight_gradients()
    expected_gradient = flatten_gradients(reference)
    autocast_error = compute_relative_error(flatten_gradients(autocast_backbone), expected_gradient)
    fused_error = compute_relative_error(flatten_gradients(fused_backbone), expected_gradient)
    assert fused_error < 1.3 * autocast_error

    folded = build_inference_backbone(reference, select_precision("auto", images.device))
    assert compute_relative_error(folded(images), reference.eval()(images)) < 0.01


@pytest.mark.parametrize("method", METHODS)
def test_captured_and_eager_steps_give_identical_weights(method, monkeypatch):
    expected = train_and_export(method, train={"momentum": 0.9})
    monkeypatch.setattr(graphs, "WARMUP_STEPS", math.inf)
    assert train_and_export(method, train={"momentum": 0.9}) == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"train": {"optimizer": "adam", "lr": 0.001}},
        {"train": {"freeze_backbone": True}},
        {"train": {"epochs": 2, "schedule": "cosine"}},
        {"model": {"backbone": "test_efficientnet", "input_size": 64}},
        {"model": {"precision": "float32"}},
        {
            "model": {
                "backbone": "test_vit",
                "input_size": 32,
                "resize": "bicubic",
                "features": "normalized",
            },
            "train": {
                "optimizer": "adam",
                "lr": 1e-3,
                "backbone_lr": 2e-5,
                "trained_blocks": 3,
                "warm_up": 5,
            },
        },
        {"methods": {"cwr_replay": {"loss_weights": "inverse_frequency"}}},
    ],
)
def test_captured_and_eager_steps_agree_with_non_default_params(overrides, monkeypatch):
    expected = train_and_export("cwr_replay", **overrides)
    monkeypatch.setattr(graphs, "WARMUP_STEPS", math.inf)
    assert train_and_export("cwr_replay", **overrides) == expected


def test_forward_passes_between_graph_replays_do_not_change_training(monkeypatch, caplog):
    def run_extra_passes(self, fresh):
        for training in (False, True):
            self.network(fresh.pixels, self.compute_gradients(fresh, training=training), training)
        yield fresh

    expected = train_and_export("finetune")
    log_fallback.cache_clear()
    monkeypatch.setattr(METHODS["finetune"], "batches", run_extra_passes)
    assert train_and_export("finetune") == expected
    assert "without a CUDA graph" not in caplog.text


def test_scalar_logged_in_loss_is_updated_by_graph_replays(monkeypatch):
    logged_calls = []

    def compute_loss(self, step, original=METHODS["finetune"].loss):
        logged_calls.append(self.log_scalar("mean_label", step.labels.float().mean()))
        return original(self, step)

    monkeypatch.setattr(METHODS["finetune"], "loss", compute_loss)
    trainer, monitor = get_trainer(make_gpu_learner("finetune")), TrainingMonitor()
    labels = np.concatenate([[0, 1, 2, 1] * 25, [0] * 100, [1, 2] * 50])
    pixels = torch.tensor(make_images(labels)).to(trainer.device)
    trainer.train_experience(Samples.from_pixels(pixels, labels), ["0", "1", "2"], monitor)
    assert len(logged_calls) == graphs.WARMUP_STEPS + 1  # the other steps are replays
    assert [point["mean_label"] for point in monitor.points] == pytest.approx([1, 0, 1.5])


def test_host_access_detection_changes_no_bits_and_accepts_builtin_methods(monkeypatch, caplog):
    methods = ("cwr_replay", "icarl", "lucir", "adjusted_replay", "ewc", "wa", "mir")
    log_fallback.cache_clear()
    expected = [train_and_export(method) for method in methods]
    assert "without a CUDA graph" not in caplog.text
    runner_class = graphs.CudaGraphRunner
    monkeypatch.setattr(runner_class, "_run_with_detection", runner_class._run_eagerly)
    assert [train_and_export(method) for method in methods] == expected


@pytest.mark.parametrize("backbone_name", ["vit_small_patch16_dinov3", "edgenext_xx_small"])
def test_backbone_with_host_tensors_trains(backbone_name, monkeypatch):
    model = {"backbone": backbone_name, "input_size": 64}
    expected = train_and_export("replay", EXPERIENCES[:1], model=model)
    monkeypatch.setattr(graphs, "WARMUP_STEPS", math.inf)
    assert train_and_export("replay", EXPERIENCES[:1], model=model) == expected


HOST_ACCESSES = {
    "copy": lambda loss: torch.ones(2).to(loss.device),
    "constructor": lambda loss: loss.new_tensor([1.0, 2.0]),
    "item": lambda loss: loss.item(),
    "mask": lambda loss: loss[None][loss[None] > 0],
    "synchronize": lambda loss: torch.cuda.current_stream().synchronize(),  # fails the capture
}


@pytest.mark.parametrize("access", HOST_ACCESSES)
def test_uncapturable_step_falls_back_to_identical_eager_steps(access, monkeypatch, caplog):
    def compute_loss(self, step, original=METHODS["replay"].loss):
        loss = original(self, step)
        HOST_ACCESSES[access](loss)
        return loss

    expected = train_and_export("replay", train={"momentum": 0.9})
    log_fallback.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(METHODS["replay"], "loss", compute_loss)
        assert train_and_export("replay", train={"momentum": 0.9}) == expected
    assert caplog.text.count("without a CUDA graph") == 1
    assert ("the capture failed" in caplog.text) == (access == "synchronize")
    caplog.clear()
    log_fallback.cache_clear()
    assert train_and_export("replay", train={"momentum": 0.9}) == expected
    assert not caplog.text


def test_training_falls_back_when_the_c_compiler_fails(tmp_path):
    script = """
import numpy, lifelane
learner = lifelane.Learner("replay", model={"backbone": "resnet32", "weights": "random"})
learner.observe(numpy.zeros((50, 64, 64, 3), numpy.uint8), [0, 1] * 25)
print(learner.predict(numpy.zeros((1, 64, 64, 3), numpy.uint8)).classes)
"""
    variables = ["CC=false", f"TRITON_CACHE_DIR={tmp_path}"]
    output = run_command("env", *variables, sys.executable, "-c", script)
    assert output.count("Triton failed") == 1
    assert "['0', '1']" in output


def test_learner_is_unaffected_by_deletion_of_another_on_the_same_stream():
    def train_around_deletion(other_learner):
        learner, labels = make_gpu_learner("replay"), EXPERIENCES[0]
        if other_learner:
            other_learner.observe(make_images(labels), labels)
        learner.observe(make_images(labels), labels)
        del other_learner
        torch.cuda.empty_cache()
        learner.observe(make_images(labels, seed=1), labels)
        return export_to_bytes(learner)

    assert train_around_deletion(make_gpu_learner("replay")) == train_around_deletion(None)


def test_resnet_trains_without_fused_kernels(monkeypatch):
    monkeypatch.setattr(step_runner, "can_fuse_backbone", lambda *_: False)
    learner = train_learner(make_gpu_learner("replay"), [0, 1, 2] * 150)
    assert learner.predict(make_images([0, 1, 2], seed=7)).labels == ["0", "1", "2"]


def test_resident_and_streamed_samples_give_identical_results(shards):
    params = make_gpu_params(model={"backbone": "resnet50", "input_size": 96})
    expected = train_and_evaluate(params, shards, "resident")
    streamed_params = params | {"runtime": {"resident_mb": 0}}
    assert train_and_evaluate(streamed_params, shards, "streamed") == expected
    assert read_directory_files("streamed/snapshots") == read_directory_files("resident/snapshots")


@pytest.mark.parametrize(
    "method", ["cwr_replay", "eeil", "adjusted_replay", "ewc", "wa", "mir", *FEATURE_METHODS]
)
def test_loaded_learner_resumes_to_identical_bytes(method):
    learner = train_learner(make_gpu_learner(method), EXPERIENCES[0])
    learner.save("state")
    actual = export_to_bytes(train_learner(Learner.load("state"), EXPERIENCES[1]))
    assert actual == export_to_bytes(train_learner(learner, EXPERIENCES[1]))


def test_nan_loss_stops_training():
    with pytest.raises(LifelaneError, match="NaN"):
        train_learner(make_gpu_learner("finetune", train={"lr": 1e30}), *EXPERIENCES)


def test_concurrent_and_sequential_trials_give_identical_tables(shards, monkeypatch):
    methods = ("slda", "feature_replay", "cwr_replay", "icarl", "eeil", "adjusted_replay")
    variants = {method: {"method": method} for method in methods}
    sweep = {"grid": "methods", "grids": {"methods": variants}, "seeds": [0]}
    params = make_gpu_params(compare=sweep)
    for name, trials_per_gpu in (("sequential", 1), ("concurrent", 4)):
        monkeypatch.setenv("DVC_ROOT", name)  # separates the caches of the two sweeps
        compare(params | {"runtime": {"cells_per_gpu": trials_per_gpu}}, shards, Path(name))
    expected, actual = read_comparison_table("sequential"), read_comparison_table("concurrent")
    for method in methods:
        assert actual[method] | {"seconds": 0} == expected[method] | {"seconds": 0}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires two GPUs")
def test_two_gpus_compute_the_same_features_as_one():
    snapshot = get_trainer(train_learner(make_gpu_learner("slda"), [0, 1])).create_snapshot()
    crops = Crops.from_pixels(torch.tensor(make_images([0, 1] * 200)).cuda())
    devices = [torch.device("cuda", index) for index in (0, 1)]
    expected = LocalFeatureExtractor(snapshot)(crops)
    assert MultiDeviceFeatureExtractor(snapshot, devices)(crops).equal(expected)
