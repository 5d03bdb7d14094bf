"""Benchmarks of complete commands, each in a separate process."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import baselines
from data_jobs import BOXES_PER_FRAME, write_full_size_dataset
from harness import (
    SEARCH_PATHS,
    BenchmarkConfig,
    Measurement,
    add_validation_frame,
    load_json,
    measure_stage,
    run_dvc,
    run_lifelane,
    run_python,
    time_call,
    update_params,
)
from model_jobs import RESNET_50

from lifelane.workspace.init import create_project
from lifelane.workspace.use import apply_presets


def benchmark_startup(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time `lifelane --help`, and the imports of a train stage that builds its backbone."""
    seconds = time_call(run_lifelane, "--help", repeats=5)
    lower_bound = time_call(run_python, "-c", "", repeats=5)
    yield Measurement(
        "lifelane --help (lower bound: Python)", "s", seconds, lower_bound=lower_bound
    )

    def time_import(module_names: str, *options: str) -> float:
        return time_call(run_python, *options, "-c", f"import {module_names}", repeats=3)

    yield Measurement(
        "start of training (lower bound: importing timm)",
        "s",
        time_import("lifelane.pipeline.train, lifelane.models.backbones"),
        lower_bound=time_import("timm"),
        avalanche=time_import("avalanche.training", "-Wignore") if find_spec("avalanche") else None,
    )


def _run_concurrently(arguments: list[str], directories: list[str]) -> None:
    environment = os.environ | SEARCH_PATHS
    environment.pop("GOMP_SPINCOUNT", None)  # set by this process's import of lifelane
    command = [sys.executable, *arguments]
    for directory in directories:  # otherwise the stage continues from the finished run
        shutil.rmtree(Path(directory, "results"), ignore_errors=True)
    processes = [
        subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
        for directory in directories
    ]
    assert {process.wait() for process in processes} == {0}


def benchmark_concurrent_training(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time two projects that train on the demo at once, on the same cores."""
    directories = ["first", "second"]
    for directory in directories:
        create_project(Path(directory))
        with chdir(directory):
            run_dvc("repro", "crop")
    torch_first = "import runpy, torch; runpy.run_path('stages/train.py', run_name='__main__')"
    variants = {"": ["stages/train.py"], ", torch imported first": ["-c", torch_first]}
    for suffix, arguments in variants.items():
        lower_bound = time_call(_run_concurrently, arguments, directories[:1])
        seconds = time_call(_run_concurrently, arguments, directories)
        description = f"two concurrent train stages{suffix} (lower bound: one stage)"
        yield Measurement(description, "s", seconds, lower_bound=lower_bound)


def benchmark_repro(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time `dvc repro` in a new project, and again when it is up to date."""
    create_project(Path())
    yield Measurement("dvc repro, demo", "s", time_call(run_dvc, "repro"))
    yield Measurement("dvc repro, up to date", "s", time_call(run_dvc, "repro", repeats=5))


def benchmark_road_stream(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the SSLAD 2021 report's configuration. The first run fills Triton's kernel cache."""
    if not config.data_directory:
        return
    create_project(Path())
    apply_presets(["soda10m"], config.data_directory / "road-stream")
    if config.weights_path:
        update_params(model={"weights": shutil.copy(config.weights_path, "data/inputs/")})
    run_repro = partial(run_dvc, "repro", TRITON_CACHE_DIR=str(Path(".triton").absolute()))
    conditions = {
        "cwr_replay": "all stages, cold cache",
        "adjusted_replay": "train and later stages, warm cache",
    }
    for method, condition in conditions.items():
        update_params(method=method)
        description = f"dvc repro, road-stream, {method}, {condition}"
        yield Measurement(description, "s", time_call(run_repro))

        metrics, timing = load_json("results/metrics.json"), load_json("results/timing.json")
        arguments = (RESNET_50, config.device, 100)
        runs = baselines.list_plain_runs(config.device, baselines.time_plain_step, *arguments)
        plain = [run() * metrics["rules"]["steps"] / 1000 for run in runs]
        description = f"train stage without imports (plain: steps only), AMCA {metrics['amca']}"
        yield Measurement(description, "s", timing["train_seconds"], *plain)


def benchmark_dataset_scaling(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time one experience, streamed from disk, at 1 and 10 times SODA10M's labeled size."""
    create_project(Path())
    for box_count in (37_000, 370_000):
        root = f"frames{box_count}"
        write_full_size_dataset(config, box_count // BOXES_PER_FRAME, Path(root))
        add_validation_frame(Path(root))
        update_params(
            method="replay",
            data={"source": "coco", "root": root, "val_fraction": 0},
            scenario={"kind": "chunks", "chunks": 1},
            model={"backbone": "test_resnet", "weights": "random", "input_size": 8},
            train={"batch_size": 128},
            runtime={"resident_mb": 128},
        )
        pixels_mb = box_count * 64 * 64 * 3 // 2**20
        for stage in ("crop", "train"):
            seconds, peak_mb = measure_stage(stage)
            description = f"{stage}, {box_count} boxes ({pixels_mb} MB of pixels)"
            yield Measurement(f"{description}, peak {peak_mb} MB", "s", seconds)
