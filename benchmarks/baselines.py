"""Baseline timings in eager PyTorch and in Avalanche.

Call each `time_*` function through `run_isolated`. A plain loop computes in float32, or with
`autocast` in bfloat16 and the channels-last layout.
"""

import copy
import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from harness import StepTimer, StopTraining, time_call
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.precision import has_bfloat16
from lifelane.common.config import Params
from lifelane.models.backbones import create_backbone
from lifelane.models.params import ResolvedModelConfig

TORCH_DEFAULT_SPIN_COUNT = "300000"
MEMORY_SIZE = 1000
# Avalanche's MIR is omitted: it replays no class of an experience's last batch, here all of them.
AVALANCHE_METHODS = (
    "finetune",
    "replay",
    "joint",
    "cwr",
    "cwr_replay",
    "lwf",
    "icarl",
    "bic",
    "der",
    "er_ace",
    "ewc",
)


def run_isolated[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a new process, without lifelane's thread, malloc and determinism settings.

    In a reused process, the speed of a plain loop would depend on malloc's earlier allocations.
    """
    context = multiprocessing.get_context("spawn")
    with (
        patch.dict(os.environ, GOMP_SPINCOUNT=TORCH_DEFAULT_SPIN_COUNT),
        ProcessPoolExecutor(1, context, initializer=os.chdir, initargs=(os.sep,)) as executor,
    ):
        return executor.submit(function, *arguments).result()


def list_plain_runs(
    device: torch.device, function: Callable[..., float], *arguments: object
) -> list[Callable[[], float]]:
    """Return isolated calls of `function`: in float32, and in bfloat16 if `device` has it."""
    variants = (False, True) if has_bfloat16(device) else (False,)
    calls = (partial(function, *arguments, autocast=autocast) for autocast in variants)
    return [partial(run_isolated, call) for call in calls]


def run_network(network: nn.Module, images: Tensor, autocast: bool) -> Tensor:
    """Return the float32 output of a network that `set_layout` has prepared."""
    with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
        return network(set_layout(images, autocast)).float()


def set_layout[Value: (nn.Module, Tensor)](value: Value, autocast: bool) -> Value:
    return value.to(memory_format=torch.channels_last) if autocast else value


def _build_network(backbone_name: str, class_count: int, device: torch.device) -> nn.Sequential:
    backbone = create_backbone(
        ResolvedModelConfig(backbone=backbone_name, weights="random"), 0, True
    )
    return nn.Sequential(backbone, nn.Linear(backbone.num_features, class_count)).to(device)


def _preprocess_pixels(pixels: Tensor, input_size: int) -> Tensor:
    images = pixels.permute(0, 3, 1, 2).contiguous() / 255
    return F.interpolate((images - 0.45) / 0.225, input_size)


def time_plain_step(
    params: Params,
    device: torch.device,
    step_count: int,
    distills: bool = False,
    autocast: bool = False,
) -> float:
    """Return the milliseconds per step of a plain loop whose data is already on `device`."""
    model, train, crop_size = params["model"], params["train"], params["data"]["crop_size"]
    network = set_layout(_build_network(model["backbone"], 20, device), autocast)
    teacher = copy.deepcopy(network).eval()
    optimizer = torch.optim.SGD(network.parameters(), train["lr"], train["momentum"])
    pixels = torch.randint(256, (1000, crop_size, crop_size, 3), dtype=torch.uint8, device=device)
    labels = torch.randint(20, (1000,), device=device)
    timer = StepTimer(step_count)
    with suppress(StopTraining):
        for step in itertools.count():
            indices = torch.randint(1000, (train["batch_size"],), device=device)
            batch = pixels[indices].flip(2) if step % 2 else pixels[indices]
            images = _preprocess_pixels(batch, model["input_size"])
            logits = run_network(network, images, autocast)
            loss = F.cross_entropy(logits, labels[indices])
            if distills:
                with torch.no_grad():
                    targets = (run_network(teacher, images, autocast)[:, :10] / 2).softmax(1)
                loss = loss + F.cross_entropy(logits[:, :10] / 2, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            timer.record_step()
    return timer.ms_per_step


def has_avalanche_strategy(method: str) -> bool:
    """Return whether Avalanche is installed and has a baseline for `method`."""
    return method in AVALANCHE_METHODS and bool(find_spec("avalanche"))


def _build_avalanche_strategy(method: str, network: nn.Sequential, **options: Any) -> Any:
    from avalanche import training
    from avalanche.training import plugins

    if method == "icarl":
        return training.ICaRL(
            *network, memory_size=MEMORY_SIZE, buffer_transform=None, fixed_memory=True, **options
        )
    half_batch = options["train_mb_size"] // 2
    if method in ("der", "er_ace"):
        strategy_class = training.DER if method == "der" else training.ER_ACE
        replay_size = 2 * (options["train_mb_size"] // 3) if method == "der" else half_batch
        options["train_mb_size"] -= replay_size
        return strategy_class(
            model=network, mem_size=MEMORY_SIZE, batch_size_mem=replay_size, **options
        )
    batch_sizes = {"batch_size": half_batch, "batch_size_mem": half_batch}
    replay = plugins.ReplayPlugin(MEMORY_SIZE, **batch_sizes)
    cwr = plugins.CWRStarPlugin(network, cwr_layer_name="1", freeze_remaining_model=False)
    # The default val_percentage would hold out more samples than the first experience has.
    bic = plugins.BiCPlugin(MEMORY_SIZE, val_percentage=0.02, **batch_sizes)
    bic.bias_correction_step = lambda *_, **__: None  # it is not timed, and fails on torch 2.14
    options["plugins"] += {
        "replay": [replay],
        "cwr": [cwr],
        "cwr_replay": [cwr, replay],
        "lwf": [plugins.LwFPlugin(alpha=3, temperature=2)],
        "bic": [bic],
        "ewc": [plugins.EWCPlugin(ewc_lambda=1)],
    }.get(method, [])
    strategy_class = training.Cumulative if method == "joint" else training.Naive
    return strategy_class(model=network, criterion=nn.CrossEntropyLoss(), **options)


def time_avalanche_step(
    params: Params,
    device: torch.device,
    step_count: int,
    experiences: list[tuple[np.ndarray, np.ndarray]],
) -> float:
    """Return Avalanche's milliseconds per step in the second of `experiences`."""
    warnings.simplefilter("ignore")
    from avalanche.benchmarks import nc_benchmark
    from avalanche.core import SupervisedPlugin
    from avalanche.training.plugins import EvaluationPlugin

    model, train, timer = params["model"], params["train"], StepTimer(step_count)

    class TimerPlugin(SupervisedPlugin):
        def after_training_iteration(self, strategy: Any, **_: Any) -> None:
            if strategy.clock.train_exp_counter:
                timer.record_step()

    pixels = torch.from_numpy(np.concatenate([images for images, _ in experiences]))
    labels = torch.from_numpy(np.concatenate([labels for _, labels in experiences]))
    images = _preprocess_pixels(pixels, model["input_size"])
    dataset: Any = torch.utils.data.TensorDataset(images, labels)
    dataset.targets = labels.tolist()  # required by Avalanche
    network = _build_network(model["backbone"], 20, device)
    strategy = _build_avalanche_strategy(
        params["method"],
        network,
        optimizer=torch.optim.SGD(network.parameters(), train["lr"], train["momentum"]),
        train_mb_size=train["batch_size"],
        eval_mb_size=64,
        device=device,
        plugins=[TimerPlugin()],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    benchmark = nc_benchmark(dataset, dataset, 2, task_labels=False, shuffle=False)
    with suppress(StopTraining):
        strategy.train(benchmark.train_stream)
    return timer.ms_per_step


@torch.no_grad()
def _time_inference(
    network: nn.Module, pixels: Tensor, input_size: int, batch_size: int, autocast: bool
) -> float:
    def run_batches(batches: tuple[Tensor, ...]) -> list[Tensor]:
        return [
            run_network(network, _preprocess_pixels(batch, input_size), autocast)
            for batch in batches
        ]

    set_layout(network.eval(), autocast)
    batches = pixels.split(batch_size)
    run_batches(batches[:1])  # warmup
    return time_call(run_batches, batches, repeats=3)


def time_plain_evaluation(model: Params, pixels: Tensor, batch_size: int, autocast: bool) -> float:
    """Return the seconds that a plain network takes to compute the probabilities of `pixels`."""
    network = _build_network(model["backbone"], 6, pixels.device).append(nn.Softmax(1))
    return _time_inference(network, pixels, model["input_size"], batch_size, autocast)


def time_plain_extraction(backbone_name: str, pixels: Tensor, autocast: bool) -> float:
    """Return the seconds that a plain backbone takes to compute the features of `pixels`."""
    input_size = pixels.shape[1]
    config = ResolvedModelConfig(backbone=backbone_name, weights="random", input_size=input_size)
    backbone = create_backbone(config, 0, True).to(pixels.device)
    return _time_inference(backbone, pixels, input_size, 128 if pixels.is_cuda else 32, autocast)
