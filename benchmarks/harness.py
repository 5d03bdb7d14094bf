"""Timers, subprocess runners and synthetic inputs that the benchmark jobs share."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from ruamel.yaml import YAML

from lifelane.common.config import dump_yaml, merge_params, read_params
from lifelane.common.dependencies import PACKAGE_DIRECTORY
from lifelane.common.files import write_file, write_json
from lifelane.data.crop import crop
from lifelane.data.demo import DemoParams, draw_demo
from lifelane.shards.params import DataParams, ScenarioParams

SEARCH_PATHS = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": f"{PACKAGE_DIRECTORY.parent}{os.pathsep}{os.environ.get('PYTHONPATH', '')}",
}
# A forked child inherits its parent's peak memory, so a small launcher starts the measured process.
PEAK_MEMORY_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
)
LIFELANE_ARGUMENTS = ("-c", "from lifelane.cli import app; app()")
WARMUP_STEPS = 4


class BenchmarkConfig(NamedTuple):
    device: torch.device
    data_directory: Path | None
    weights_path: Path | None

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"


class Measurement(NamedTuple):
    """One row of the result table: lifelane's `value`, and the baselines in the same `unit`."""

    description: str
    unit: str
    value: float
    plain: float | None = None
    autocast: float | None = None
    avalanche: float | None = None
    lower_bound: float | None = None


def read_clock() -> float:
    """Return the time in seconds, after pending CUDA work has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function: Callable[..., object], *arguments: object, repeats: int = 1) -> float:
    """Return the median duration of `repeats` calls of `function(*arguments)`, in seconds."""
    durations = []
    for _ in range(repeats):
        start_time = read_clock()
        function(*arguments)
        durations.append(read_clock() - start_time)
    return median(durations)


def measure_interleaved(*functions: Callable[[], float], rounds: int = 3) -> list[float]:
    """Return each function's median result. Interleaving exposes all to the same machine load."""
    results = [[function() for function in functions] for _ in range(rounds)]
    return [median(values) for values in zip(*results, strict=True)]


class StopTraining(Exception):
    """Raised by `StepTimer` to end training when enough steps have been timed."""


class StepTimer:
    """Measures `ms_per_step` over the `step_count` steps that follow `WARMUP_STEPS`."""

    def __init__(self, step_count: int) -> None:
        self._step_count, self._completed_count = step_count, 0

    def record_step(self) -> None:
        """Count a completed step, and raise `StopTraining` after the last timed one."""
        self._completed_count += 1
        if self._completed_count == WARMUP_STEPS:
            self._start_time = read_clock()
        elif self._completed_count == WARMUP_STEPS + self._step_count:
            self.ms_per_step = 1000 * (read_clock() - self._start_time) / self._step_count
            raise StopTraining


def run_python(*arguments: object, **variables: str) -> str:
    """Run Python with `arguments` and additional environment `variables`; return its stdout."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | SEARCH_PATHS | variables, text=True)


def run_lifelane(*arguments: object) -> str:
    return run_python(*LIFELANE_ARGUMENTS, *arguments)


def run_dvc(*arguments: str, **variables: str) -> str:
    return run_python("-m", "dvc", *arguments, **variables)


def measure_python(*arguments: object) -> tuple[float, int]:
    """Run Python with `arguments`; return its duration in seconds and its peak memory in MB."""
    start_time = time.perf_counter()
    output = run_python("-c", PEAK_MEMORY_LAUNCHER, sys.executable, *arguments)
    return time.perf_counter() - start_time, int(output.split()[-1])


def measure_stage(stage: str) -> tuple[float, int]:
    return measure_python(f"stages/{stage}.py")


def read_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_tiny_preset(size: int) -> None:
    """Write the preset `tiny`: crops of `size` px, and a backbone whose cost is negligible."""
    model = {"backbone": "test_resnet", "weights": "random", "input_size": size}
    write_file(Path("presets/tiny.yaml"), dump_yaml({"data": {"crop_size": size}, "model": model}))


def update_params(**overrides: object) -> None:
    """Merge `overrides` into the working directory's params.yaml."""
    YAML().dump(merge_params(read_params(Path("params.yaml")), overrides), Path("params.yaml"))


def load_json(path: str | Path) -> Any:
    return json.loads(Path(path).read_bytes())


def make_experience(count: int, size: int, labels: range) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` noise images of `size` px and their shuffled, balanced labels."""
    rng = np.random.default_rng(labels.start)
    images = rng.integers(256, size=(count, size, size, 3), dtype=np.uint8)
    return images, rng.permutation(np.resize(labels, count))


def write_coco(
    root: Path,
    frames: Mapping[str, Sequence[tuple[int, Sequence[int]]]],
    size: tuple[int, int],
    split: str = "train",
) -> None:
    """Write `root`/`split`.json for `frames`, which maps file names to (label, box) pairs."""
    annotations = [
        {"image_id": image_id, "category_id": label, "bbox": box}
        for image_id, pairs in enumerate(frames.values())
        for label, box in pairs
    ]
    labels = sorted({label for pairs in frames.values() for label, _ in pairs})
    document = {
        "images": [
            {"id": image_id, "file_name": name, "width": size[0], "height": size[1]}
            for image_id, name in enumerate(frames)
        ],
        "annotations": annotations,
        "categories": [{"id": label, "name": f"class {label}"} for label in labels],
    }
    write_json(root / f"{split}.json", document, indent=None)


def add_validation_frame(root: Path) -> None:
    """Add a validation split of one box to a COCO dataset, as the crop stage requires one."""
    (root / "val").mkdir()
    Image.linear_gradient("L").save(root / "val/gradient.png")
    write_coco(root, {"gradient.png": [(0, (0, 0, 64, 64))]}, (256, 256), "val")


def make_demo_shards(scale: float) -> Path:
    """Generate and crop the demo dataset at `scale`; return the directory of its shards."""
    draw_demo(DemoParams(seed=7, scale=scale), Path("demo"))
    crop(DataParams(root="demo"), ScenarioParams(), Path("shards"))
    return Path("shards")
