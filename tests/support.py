"""Factories and helpers that several test modules use."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

from lifelane import Learner
from lifelane.cli import app
from lifelane.common.config import merge_params, parse_params
from lifelane.data.crop import crop
from lifelane.learn.method import Batch
from lifelane.pipeline.evaluate import evaluate
from lifelane.pipeline.train import train
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams, ScenarioParams

REPOSITORY = Path(__file__).parents[1]
CROP_SIZE = 8
TINY_PARAMS = {
    "device": "cpu",
    "data": {"crop_size": CROP_SIZE},
    "model": {
        "backbone": "resnet32",
        "weights": "random",
        "input_size": CROP_SIZE,
        "precision": "float32",
    },
}
SHALLOW_MODEL = {"backbone": "test_resnet"}  # faster, for tests that run every method
TINY_METHOD_OPTIONS = {
    "ranpac": {"width": 96},
    "ewc": {"fisher_samples": 4},
    "mir": {"candidates": 8},
}
FEATURE_METHODS = ("feature_replay", "slda", "ranpac")
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
}


def make_tiny_params(method="cwr_replay", options=None, **overrides):
    """Return the parameters of a model that trains in under a second on a CPU."""
    options = TINY_METHOD_OPTIONS.get(method, {}) | (options or {})
    return merge_params(TINY_PARAMS, {"method": method, "methods": {method: options}, **overrides})


def make_learner(method, options=None, **overrides):
    return Learner(**make_tiny_params(method, options, **overrides))


def get_state(learner):
    return learner._state


def get_trainer(learner):
    return get_state(learner).trainer


def make_shards(output_directory, data, scenario=None, workers=1):
    """Run the crop stage with the sections `data` and `scenario`, and return its directory."""
    data_params = parse_params(DataParams, data, "data")
    scenario_params = parse_params(ScenarioParams, scenario or {})
    crop(data_params, scenario_params, Path(output_directory), workers)
    return Path(output_directory)


def train_and_evaluate(params, shards, output_directory="results"):
    """Run the train and evaluate stages in this process, and return the metrics."""
    train(params, shards / "train", Path(output_directory))
    evaluate(params, shards, Path(output_directory))
    return load_json(Path(output_directory, "metrics.json"))


def load_json(path):
    return json.loads(Path(path).read_bytes())


def read_comparison_table(results_directory):
    """Return the rows of the compare stage's table by variant name."""
    lines = Path(results_directory, "compare/table.csv").read_text().splitlines()
    return {row["row"]: row for row in csv.DictReader(lines)}


def read_directory_files(directory):
    """Return the content of every file under `directory` by relative path."""
    paths = (path for path in sorted(Path(directory).rglob("*")) if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_stream(shards, split="train"):
    """Return (pixels, class names) for each experience of `split`."""
    reader = Split(shards / split)
    stream = []
    for samples in map(reader.list_samples, reader.experiences):
        pixels = np.stack([sample.read_pixels() for sample in samples])
        stream.append((pixels, [reader.classes[sample.label] for sample in samples]))
    return stream


def make_images(labels, seed=0, size=CROP_SIZE):
    """Return noisy images whose mean color depends on the label, so that they can be learned."""
    colors = np.random.default_rng(99).integers(40, 215, (200, 1, 1, 3))
    noise = np.random.default_rng(seed).integers(-40, 40, (len(labels), size, size, 3))
    return (colors[np.asarray(labels, int)] + noise).astype(np.uint8)


def train_learner(learner, *experiences):
    """Train `learner` on generated images, one experience per list of labels, and return it."""
    trainer = get_trainer(learner)
    for seed, labels in enumerate(experiences, trainer.experience_count):
        with learner.experience(labels):
            learner.observe(make_images(labels, seed, trainer.crop_size), labels)
    return learner


def make_indexed_batch(labels, start=0):
    """Return a batch whose `pixels` are the sample indices, counted from `start`."""
    return Batch(torch.arange(start, start + len(labels)), np.array(labels, int))


def export_to_bytes(learner):
    learner.export("exported.safetensors")
    return Path("exported.safetensors").read_bytes()


def predict_inputs(path, boxes_path=None):
    """Return the records that `lifelane predict` writes with the model in results/snapshots."""
    arguments = ["predict", path, "--device", "cpu", "--output", "predictions.json"]
    arguments += ["--boxes", boxes_path] if boxes_path else []
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return load_json("predictions.json")


def run_command(*command, cwd=".", expect_failure=False):
    """Return the output of `command`, asserting its exit status and that it has no traceback."""
    process = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True
    )
    output = process.stdout + process.stderr
    assert bool(process.returncode) == expect_failure, output
    assert "Traceback" not in output, output
    return output
