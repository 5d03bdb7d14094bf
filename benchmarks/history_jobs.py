"""A benchmark of a long dataset history."""

from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np
from harness import (
    LIFELANE_ARGUMENTS,
    BenchmarkConfig,
    Measurement,
    load_json,
    measure_python,
    run_dvc,
    run_lifelane,
    write_coco,
    write_tiny_preset,
)
from PIL import Image

from lifelane.common.files import write_file
from lifelane.shards.format import Split, format_id
from lifelane.workspace.init import create_project

INCREMENT_COUNT, FRAME_COUNT, BOXES_PER_FRAME, BOX_SIZE = 12, 2000, 10, 16


def _write_export(number: int) -> Path:
    """Write frames that are rows of noisy squares, whose color is their class; return the root."""
    root, rng = Path(f"../increment{number}").resolve(), np.random.default_rng(number)
    (root / "train").mkdir(parents=True)
    colors = np.random.default_rng(0).integers(60, 195, (BOXES_PER_FRAME, 3))
    frames = {}
    for index in range(FRAME_COUNT):
        labels, name = rng.permutation(BOXES_PER_FRAME), f"{number}-{index}.png"
        noise = rng.integers(-60, 60, (BOX_SIZE, BOXES_PER_FRAME * BOX_SIZE, 3))
        pixels = colors[labels].repeat(BOX_SIZE, 0) + noise
        Image.fromarray(pixels.astype(np.uint8)).save(root / "train" / name)
        frames[name] = [
            (label, (column * BOX_SIZE + 5, 5, BOX_SIZE - 10, BOX_SIZE - 10))
            for column, label in enumerate(labels.tolist())
        ]
    write_coco(root, frames, (BOXES_PER_FRAME * BOX_SIZE, BOX_SIZE))
    return root


def _measure_python(description: str, *arguments: object) -> Measurement:
    seconds, peak_mb = measure_python(*arguments)
    return Measurement(f"{description}, {peak_mb} MB", "s", seconds)


def _measure_repro(description: str) -> Iterator[Measurement]:
    yield _measure_python(f"{description}: dvc repro", "-m", "dvc", "repro")
    yield Measurement(
        f"{description}: train", "s", load_json("results/timing.json")["train_seconds"]
    )


def benchmark_history(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the second and the last increment, a correction and an erasure.

    A tiny backbone exposes the costs that grow with the history.
    """
    create_project(Path("project"))
    with chdir("project"):
        write_tiny_preset(BOX_SIZE)
        run_lifelane("use", "coco", "tiny", "--data", _write_export(1))
        run_dvc("repro")
        for number in range(2, INCREMENT_COUNT + 1):
            arguments = (*LIFELANE_ARGUMENTS, "update", "--data", _write_export(number))
            update = _measure_python(f"increment {number}: update", *arguments)
            if number == INCREMENT_COUNT - 1:
                run_dvc("repro")
            elif number in (2, INCREMENT_COUNT):
                yield update
                yield from _measure_repro(f"increment {number}")
        sample = Split(Path("data/shards/train")).list_samples(1)[0]
        write_file(Path("corrections.csv"), f"id,label\n{format_id(sample.id)},other\n")
        yield from _measure_repro("a correction in increment 1")
        arguments = (*LIFELANE_ARGUMENTS, "erase", f"{INCREMENT_COUNT}-0.png")
        yield _measure_python("erase a frame of the last increment", *arguments)
        yield from _measure_repro("after the erasure")
