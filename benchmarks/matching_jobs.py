"""How many re-exported frames the history recognizes, and how many new ones it mistakes for old."""

import random
import shutil
from collections.abc import Iterator
from pathlib import Path

from harness import BenchmarkConfig, Measurement, load_json, write_coco
from PIL import Image

from lifelane.history.assembly import write_shards
from lifelane.history.creation import create_history
from lifelane.history.ingestion import add_export
from lifelane.shards.images import Box, clip_to_size
from lifelane.shards.params import DataParams, ScenarioParams

FRAME_COUNT = 30
NEAREST, BICUBIC = Image.Resampling.NEAREST, Image.Resampling.BICUBIC
# Description -> scale, resampling filter, and whether one object per frame is replaced.
VARIANTS = {
    "bicubic, x0.5": (0.5, BICUBIC, False),
    "nearest, x0.25": (0.25, NEAREST, False),
    "nearest, x0.8": (0.8, NEAREST, False),
    "nearest, x1.3": (1.3, NEAREST, False),
    "fixed camera": (1, BICUBIC, True),
    "fixed camera, nearest, x0.5": (0.5, NEAREST, True),
}

type Frames = list[tuple[Image.Image, list[Box]]]


def _read_frames(root: Path) -> Frames:
    document, frames = load_json(root / "train.json"), []
    for entry in document["images"]:
        image = Image.open(root / "train" / entry["file_name"])
        items = (item for item in document["annotations"] if item["image_id"] == entry["id"])
        if boxes := [clip_to_size(item["bbox"], image.size) for item in items]:
            frames.append((image, boxes))
    return frames[:FRAME_COUNT]


def _replace_one_object(frames: Frames, index: int) -> Image.Image:
    """Return a frame that differs in one box only, the hardest case of a fixed camera."""
    generator, image = random.Random(index), frames[index][0].copy()
    x, y, width, height = generator.choice(frames[index][1])
    source, source_boxes = frames[index - 1]
    left, top, source_width, source_height = generator.choice(source_boxes)
    patch = source.crop((left, top, left + source_width, top + source_height))
    image.paste(patch.resize((width, height)), (x, y))
    return image


def _write_export(frames: Frames, scale: float, resampling: int, is_new: bool) -> None:
    root, annotations = Path("export"), {}
    shutil.rmtree(root, ignore_errors=True)
    (root / "train").mkdir(parents=True)
    size = tuple(round(side * scale) for side in frames[0][0].size)
    for index, (image, boxes) in enumerate(frames):
        image = _replace_one_object(frames, index) if is_new else image
        image.resize(size, resampling).save(root / f"train/{index}.jpg", quality=85)
        annotations[f"{index}.jpg"] = [(0, [value * scale for value in box]) for box in boxes]
    write_coco(root, annotations, size)


def benchmark_matching(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Add variants of the same frames, under the same names, to a history."""
    if not config.data_directory:
        return
    frames = _read_frames(config.data_directory / "road-frames")
    for rule in ("square", "context"):
        data = DataParams(source="coco", root="export", crop=rule)
        _write_export(frames, 1, BICUBIC, is_new=False)
        write_shards(data, ScenarioParams(kind="increments"), Path(f"shards-{rule}"), workers=1)
        history, _ = create_history(Path(rule), Path(f"shards-{rule}"), "first", data)
        for description, variant in VARIANTS.items():
            _write_export(frames, *variant)
            _, summary = add_export(history, data, "later", workers=1)
            count = summary.replaced_frames + summary.unchanged_frames
            yield Measurement(f"{rule}: {description}, matched of {len(frames)}", "frames", count)
