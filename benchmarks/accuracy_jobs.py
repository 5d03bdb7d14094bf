"""Benchmark of the time to reach a given accuracy on road-stream, against Avalanche.

Both timings cover training on crops in memory, and exclude loading and scoring.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import baselines
import numpy as np
import torch
from harness import BenchmarkConfig, Measurement, time_call
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor, nn

from lifelane import Learner
from lifelane.data.crop import crop
from lifelane.formats.registry import detect_layout
from lifelane.learn.feature_method import FeatureMethod
from lifelane.learn.method import Method
from lifelane.models.architecture import Preprocessing
from lifelane.models.backbone_summary import create_summarized_backbone
from lifelane.models.params import ResolvedModelConfig
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams, ScenarioParams
from lifelane.shards.samples import Samples

CROP_SIZE = 64
CLASS_COUNT = 6
LIFELANE_INPUT_SIZES = (28, 42, 56, 84, 112)  # 112 is the default
REPLAY = "replay on ResNet-18"
BALANCED_REPLAY = "class-balanced replay on ResNet-18"
STREAMING_LDA = "streaming LDA on DINOv2-S"
AVALANCHE_RUNS = ((REPLAY, 64), (BALANCED_REPLAY, 64), (STREAMING_LDA, 56), (STREAMING_LDA, 112))
type LabeledPixels = tuple[Tensor, Tensor]


class RunResult(NamedTuple):
    name: str
    amca: float
    seconds: float


class PlainBackbone(nn.Module):
    """lifelane's preprocessing, backbone and pooling for `config`, as plain float32 modules."""

    def __init__(self, config: ResolvedModelConfig, input_size: int, device: torch.device) -> None:
        super().__init__()
        config = config.model_copy(update={"input_size": input_size})
        backbone, summary = create_summarized_backbone(config, CROP_SIZE, 0, True, "square")
        self.backbone, self.architecture = backbone.to(device), summary.architecture
        self.preprocess, self.width = Preprocessing(summary.architecture, device), summary.width

    def forward(self, pixels: Tensor) -> Tensor:
        return self.architecture.pool_features(self.backbone(self.preprocess(pixels).contiguous()))


def _load_shards(directory: Path) -> tuple[list[LabeledPixels], LabeledPixels]:
    """Return the training experiences and the validation set."""

    def load_experience(split: Split, number: int) -> LabeledPixels:
        samples = Samples.load(split.list_samples(number), CROP_SIZE, torch.device("cpu"), 2048)
        return samples.pixels(), torch.from_numpy(samples.labels)

    train_split = Split(directory / "train")
    experiences = [load_experience(train_split, number) for number in train_split.experiences]
    return experiences, load_experience(Split(directory / "val"), 0)


def _run_stream(
    name: str, stream: Iterable[Any], train: Callable, predict: Callable[[], Any], labels: Tensor
) -> RunResult:
    """Time `train` on each experience of `stream`, and then score `predict` against `labels`."""
    seconds, scores = 0.0, []
    for experience in stream:
        seconds += time_call(train, experience)
        scores.append(100 * balanced_accuracy_score(labels, predict()))
    return RunResult(name, round(fmean(scores), 1), seconds)


def _run_lifelane(input_size: int, shard_directory: Path) -> RunResult:
    stream, (val_pixels, val_labels) = _load_shards(shard_directory)
    learner = Learner("feature_replay", model={"input_size": input_size, "resize": "bicubic"})
    trainer = learner._state.trainer
    val_features: list[Tensor] = []  # extracted once, because the backbone is frozen

    def train_experience(experience: LabeledPixels) -> None:
        pixels, labels = experience
        learner.observe(pixels, labels.tolist())
        trainer.create_snapshot()  # fits the head

    def predict_labels() -> np.ndarray:
        classifier = trainer.engine.create_classifier(trainer.create_snapshot())
        if not val_features:
            for batch in val_pixels.split(32):
                val_features.append(classifier.encode(batch.to(trainer.device)))
        indices = classifier.compute_logits(torch.cat(val_features)).argmax(1).cpu()
        return np.array(trainer.classes, int)[indices]

    name = f"feature_replay at {input_size} px"
    return _run_stream(name, stream, train_experience, predict_labels, val_labels)


def _run_avalanche(
    name: str, input_size: int, shard_directory: Path, device: torch.device
) -> RunResult:
    warnings.simplefilter("ignore")
    from avalanche import training
    from avalanche.benchmarks.scenarios.deprecated.generators import tensors_benchmark
    from avalanche.training import plugins, storage_policy

    experiences, (val_pixels, val_labels) = _load_shards(shard_directory)
    benchmark = tensors_benchmark(experiences, experiences, task_labels=[0] * len(experiences))
    evaluator = plugins.EvaluationPlugin(loggers=[])
    options = {"criterion": nn.CrossEntropyLoss(), "device": device, "evaluator": evaluator}
    torch.manual_seed(0)

    @torch.no_grad()
    def compute_val_outputs(network: nn.Module) -> Tensor:
        return torch.cat([network.eval()(batch.to(device)) for batch in val_pixels.split(64)])

    if name == STREAMING_LDA:
        backbone = PlainBackbone(FeatureMethod.default_model, input_size, device)
        strategy = training.StreamingLDA(
            slda_model=backbone.requires_grad_(False),
            input_size=backbone.width,
            num_classes=CLASS_COUNT,
            train_mb_size=512,  # it inverts the covariance for every batch, so small ones are slow
            **options,
        )
        val_features = compute_val_outputs(backbone)
    else:
        backbone = PlainBackbone(Method.default_model, input_size, device)
        network = nn.Sequential(backbone, nn.Linear(backbone.width, CLASS_COUNT)).to(device)
        options |= {"optimizer": torch.optim.SGD(network.parameters(), 0.01), "train_mb_size": 10}
        if name == REPLAY:
            strategy = training.Replay(model=network, **options)
        else:
            policy = storage_policy.ClassBalancedBuffer(1000, adaptive_size=True)
            replay = plugins.ReplayPlugin(1000, storage_policy=policy)
            strategy = training.Naive(model=network, plugins=[replay], **options)

    def predict_labels() -> Tensor:
        if name == STREAMING_LDA:
            return strategy.predict(val_features).argmax(1).cpu()
        return compute_val_outputs(network).argmax(1).cpu()

    return _run_stream(name, benchmark.train_stream, strategy.train, predict_labels, val_labels)


def benchmark_time_to_accuracy(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Compare each Avalanche run with the fastest lifelane run that reaches its AMCA."""
    if not (config.data_directory and find_spec("avalanche")):
        return
    shard_directory = Path("shards").absolute()
    layout = detect_layout("soda10m", config.data_directory / "road-stream")
    crop(DataParams(**layout), ScenarioParams(), shard_directory)
    results = []
    for input_size in LIFELANE_INPUT_SIZES:
        result = _run_lifelane(input_size, shard_directory)
        results.append(result)
        yield Measurement(f"{result.name}, AMCA {result.amca}", "s", result.seconds)
    for name, size in AVALANCHE_RUNS:
        baseline = baselines.run_isolated(
            _run_avalanche, name, size, shard_directory, config.device
        )
        description = f"Avalanche's {name} at {size} px, AMCA {baseline.amca}"
        if candidates := [result for result in results if result.amca >= baseline.amca]:
            fastest = min(candidates, key=lambda result: result.seconds)
            description += f"; {fastest.name}"
            yield Measurement(description, "s", fastest.seconds, avalanche=baseline.seconds)
        else:
            description += " (not reached by lifelane; the time is Avalanche's)"
            yield Measurement(description, "s", baseline.seconds)
