"""Benchmarks of the report's build time and size on large evaluation sets."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import (
    BenchmarkConfig,
    Measurement,
    measure_stage,
    read_child_cpu_seconds,
    run_python,
    update_params,
)

from lifelane.common.files import write_json
from lifelane.shards.format import format_id
from lifelane.workspace.init import create_project

WORKLOADS = ((6, 10_000), (1000, 10_000), (1000, 100_000), (1000, 500_000))  # classes, samples
ERROR_RATE = 0.3
INDEX_PATH = Path("data/shards/val/index.json")
DETAILS_PATH = Path("results/details/details.json")
RECORDS_PATH = Path("results/details/predictions.json")


def expand_results(originals: dict[Path, str], class_count: int, sample_count: int) -> None:
    """Repeat the evaluation samples of `originals` under new ids, with random predictions."""
    index, details, records = (json.loads(text) for text in originals.values())
    rng, names = np.random.default_rng(0), [f"class {label}" for label in range(class_count)]
    (shard,) = index["shards"]
    rows, shard["samples"], new_records = shard["samples"], [], []
    for number in range(1, sample_count + 1):
        label, other = rng.integers(class_count, size=2)
        row, record = rows[number % len(rows)], records[number % len(rows)]
        shard["samples"].append([*row[:5], number, number, 1])
        prediction = names[other if rng.random() < ERROR_RATE else label]
        fields = {"id": format_id(number), "label": names[label], "prediction": prediction}
        new_records.append(record | fields | {"probability": round(rng.random(), 4)})
    details["check"]["classes"] = names
    for path, document in zip(originals, (index, details, new_records), strict=True):
        write_json(path, document, indent=None)


def benchmark_report(_config: BenchmarkConfig) -> Iterator[Measurement]:
    """Measure the report stage on the demo's 112 px crops, repeated up to each workload's size."""
    create_project(Path())
    model = {"backbone": "test_resnet", "weights": "random", "input_size": 16}
    update_params(method="slda", model=model, data={"crop_size": 112}, demo={"scale": 0.3})
    for stage in ("demo", "crop", "train", "evaluate"):
        run_python(f"stages/{stage}.py")
    originals = {path: path.read_text() for path in (INDEX_PATH, DETAILS_PATH, RECORDS_PATH)}
    for class_count, sample_count in WORKLOADS:
        expand_results(originals, class_count, sample_count)
        title = f"report, {class_count} classes, {sample_count} samples"
        start_seconds = read_child_cpu_seconds()
        _, peak_mb = measure_stage("report")
        yield Measurement(title, "CPU s", read_child_cpu_seconds() - start_seconds)
        yield Measurement(f"{title}: peak memory", "MB", peak_mb)
        yield Measurement(f"{title}: page", "MB", Path("results/report.html").stat().st_size / 1e6)
