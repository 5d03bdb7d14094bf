"""Benchmarks of the update workflow, and of scaling with buffer size and class count."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import chdir
from itertools import product
from pathlib import Path

import numpy as np
import torch
from export_jobs import measure_onnx_files
from format_jobs import make_noise_frames, write_coco_dataset
from harness import (
    BenchmarkConfig,
    Measurement,
    load_json,
    measure_stage,
    read_clock,
    run_dvc,
    run_lifelane,
    run_python,
    time_call,
    update_params,
    write_tiny_preset,
)
from PIL import Image

from lifelane.learn.batch import Batch
from lifelane.learn.memory import BalancingReservoir
from lifelane.learn.persistence import get_persistent_state
from lifelane.models.serialization import read_header, write_tree
from lifelane.workspace.init import create_project

INCREMENT_COUNT = 3


def _split_into_increments(
    dataset_root: Path, output_directory: Path, renames: dict[str, str]
) -> list[Path]:
    """Distribute a COCO dataset's frames over increments, round-robin, and return their roots.

    `renames` is applied to the training classes of every increment but the first.
    """
    roots = []
    for index in range(INCREMENT_COUNT):
        root = output_directory.absolute() / f"increment{index + 1}"
        roots.append(root)
        for split in ("train", "val"):
            document = load_json(dataset_root / f"{split}.json")
            document["images"] = document["images"][index::INCREMENT_COUNT]
            image_ids = {image["id"] for image in document["images"]}
            document["annotations"] = [
                entry for entry in document["annotations"] if entry["image_id"] in image_ids
            ]
            if index and split == "train":
                for category in document["categories"]:
                    category["name"] = renames.get(category["name"], category["name"])
            (root / split).mkdir(parents=True)
            (root / f"{split}.json").write_text(json.dumps(document))
            for image in document["images"]:
                relative_path = Path(split, image["file_name"])
                shutil.copyfile(dataset_root / relative_path, root / relative_path)
    return roots


def _measure_check() -> Measurement:
    start_time = read_clock()
    try:
        run_lifelane("check")
        result = "passes"
    except subprocess.CalledProcessError as error:
        result = "fails" if error.returncode == 1 else "cannot judge"
    seconds = read_clock() - start_time
    metrics = load_json("results/metrics.json")
    change = f"{metrics['previous']['accuracy']} to {metrics['final_accuracy']}"
    return Measurement(f"check {result}, accuracy {change}", "s", seconds)


def _measure_workflow(name: str, roots: list[Path], *presets: str) -> Iterator[Measurement]:
    """Time `use` on the first dataset in `roots`, and `update` and `check` on the others."""
    seconds = time_call(run_lifelane, "use", "coco", *presets, "--data", roots[0])
    yield Measurement(f"{name}: use", "s", seconds)
    yield Measurement(f"{name}: dvc repro, {roots[0].name}", "s", time_call(run_dvc, "repro"))
    for root in roots[1:]:
        yield Measurement(f"{name}: update", "s", time_call(run_lifelane, "update", "--data", root))
        yield Measurement(f"{name}: dvc repro, {root.name}", "s", time_call(run_dvc, "repro"))
        yield _measure_check()


def _measure_deployment(root: Path, split: str) -> Iterator[Measurement]:
    """Time the report, the ONNX export, and prediction on a split of the COCO dataset `root`."""
    yield Measurement("report", "s", time_call(run_python, "stages/report.py"))
    yield from measure_onnx_files(root, split, "float32")


def benchmark_increments(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the workflow on road-frames, with correct labels and with two classes swapped."""
    if not config.data_directory:
        return
    dataset_root = config.data_directory / "road-frames"
    for name, renames in {"true": {}, "swapped": {"car": "truck", "truck": "car"}}.items():
        roots = _split_into_increments(dataset_root, Path(f"{name} data"), renames)
        create_project(Path(name))
        with chdir(name):
            yield from _measure_workflow(f"{name} labels", roots)
            if not renames:
                yield from _measure_deployment(dataset_root, "val")


def benchmark_large_increments(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time two increments of 20,000 frames. A tiny backbone exposes the workflow's overhead."""
    roots = [Path(f"increment{number}").absolute() for number in (1, 2)]
    for seed, root in enumerate(roots):
        write_coco_dataset(root, make_noise_frames(20_000, seed))
    create_project(Path("project"))
    with chdir("project"):
        write_tiny_preset(16)
        yield from _measure_workflow("20,000 frames", roots, "tiny")
        yield from _measure_deployment(roots[-1], "train")


def benchmark_buffer_scaling(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Measure a replay buffer's time per step and saved header size, for growing capacities."""
    rng, step_count = np.random.default_rng(0), 2000

    def simulate_steps(memory: BalancingReservoir, pixels: torch.Tensor) -> None:
        for _ in range(step_count):
            fresh = Batch(pixels[:5], rng.integers(10, size=5))
            fresh.joined(memory.draw(5))
            memory.offer(fresh)

    for capacity in (1000, 20_000, 200_000, 2_000_000):
        memory = BalancingReservoir(capacity, rng)
        pixels = torch.zeros(capacity, 4, 4, 3, dtype=torch.uint8)
        memory.offer(Batch(pixels, rng.integers(10, size=capacity)))
        seconds = time_call(simulate_steps, memory, pixels, repeats=3)
        write_tree(Path("memory"), "learner", {"memory": get_persistent_state(memory)})
        header_size = len(json.dumps(read_header(Path("memory"), "learner")))
        description = f"draw and offer, capacity {capacity} (saved header: {header_size} bytes)"
        yield Measurement(description, "ms", 1000 * seconds / step_count)


def benchmark_class_scaling(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time all stages on 50 experiences, with one 8 px noise image per class and split."""
    create_project(Path())
    rng = np.random.default_rng(0)
    for class_count in (1000, 10_000):
        root, classes_per_experience = f"dataset{class_count}", class_count // 50
        for split, label in product(("train", "val"), range(class_count)):
            path = Path(root, split, f"species{label}", "0.png")
            path.parent.mkdir(parents=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
        update_params(
            method="slda",
            data={"source": "folders", "root": root, "crop_size": 8},
            scenario={
                "kind": "classes",
                "first": classes_per_experience,
                "steps": [classes_per_experience],
            },
            model={"backbone": "test_resnet", "weights": "random", "input_size": 8},
        )
        for stage in ("crop", "train", "evaluate", "report"):
            seconds, peak_mb = measure_stage(stage)
            yield Measurement(f"{stage}, {class_count} classes, peak {peak_mb} MB", "s", seconds)
        seconds = time_call(run_lifelane, "export", f"{class_count}.onnx", "--force")
        yield Measurement(f"export, {class_count} classes", "s", seconds)
        size_mb = Path("results/details/details.json").stat().st_size / 1e6
        yield Measurement(f"details.json, {class_count} classes", "MB", size_mb)
