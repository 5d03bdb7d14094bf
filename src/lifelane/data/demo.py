"""A small synthetic dataset in SODA10M's layout, so that the default run needs no download."""

import math
import random
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance
from pydantic import Field

from lifelane.common.config import Params, Section, Seed, section
from lifelane.common.files import write_file, write_json
from lifelane.common.outputs import DEMO_OUTPUT
from lifelane.shards.params import DataParams

CLASSES = ("Pedestrian", "Cyclist", "Car", "Truck", "Tram", "Tricycle")
# A frame is a grid with at most one object per cell.
CELL_SIZE, COLUMN_COUNT, ROW_COUNT = 96, 4, 2

Recording = tuple[str, str, tuple[int, ...]]  # date, period, object count per class
# The class distribution is long-tailed, and some classes are absent at night.
STREAM_RECORDINGS = (
    ("20191111", "Daytime", (44, 30, 100, 40, 26, 20)),
    ("20191111", "Night", (0, 0, 80, 14, 6, 0)),
    ("20191117", "Daytime", (24, 12, 80, 20, 10, 4)),
    ("20191117", "Night", (0, 0, 90, 10, 0, 0)),
    ("20191120", "Daytime", (16, 4, 80, 16, 4, 0)),
    ("20191121", "Night", (8, 2, 80, 8, 2, 0)),
)
EVALUATION_RECORDINGS = (
    ("20191123", "Daytime", (30, 24, 60, 30, 24, 20)),
    ("20191123", "Night", (16, 12, 40, 16, 12, 8)),
)
RECORDINGS_BY_SPLIT: dict[str, Sequence[Recording]] = {
    "val": STREAM_RECORDINGS + EVALUATION_RECORDINGS,
    "train": [("20181015", "Daytime", (0, 0, 4, 0, 0, 4))],
    "test": EVALUATION_RECORDINGS,
}

# ImageDraw method, color name, then left, top, right and bottom in percent of the object's box.
Shape = tuple[str, str, int, int, int, int]
RIDER: list[Shape] = [("ellipse", "skin", 42, 2, 58, 20), ("rectangle", "body", 38, 20, 62, 56)]
WHEELS: list[Shape] = [("ellipse", "tire", 8, 70, 32, 96), ("ellipse", "tire", 68, 70, 92, 96)]
CLASS_SHAPES: tuple[list[Shape], ...] = (
    [*RIDER, ("rectangle", "tire", 38, 56, 47, 98), ("rectangle", "tire", 53, 56, 62, 98)],
    [*RIDER, ("rectangle", "trim", 20, 58, 80, 66), *WHEELS],
    [("rectangle", "body", 2, 52, 98, 82), ("rectangle", "glass", 24, 30, 76, 52), *WHEELS],
    [("rectangle", "trim", 2, 12, 66, 80), ("rectangle", "body", 68, 40, 98, 80), *WHEELS],
    [("rectangle", "body", 2, 14, 98, 84), ("rectangle", "glass", 8, 24, 92, 46), *WHEELS],
    [*RIDER, ("rectangle", "trim", 2, 44, 40, 76), ("ellipse", "tire", 38, 70, 62, 96), *WHEELS],
)


class DemoParams(Section):
    seed: Seed = 0
    scale: float = Field(1.0, ge=0.05, le=100)


def _sample_color(rng: random.Random, low: int = 30, high: int = 230) -> tuple[int, ...]:
    return tuple(rng.randint(low, high) for _ in range(3))


def _draw_object(
    canvas: ImageDraw.ImageDraw, label: int, cell_index: int, rng: random.Random
) -> list[int]:
    """Draw an object of class `label` in a grid cell, and return its box."""
    size = rng.randint(40, 76)
    row, column = divmod(cell_index, COLUMN_COUNT)
    x = column * CELL_SIZE + rng.randint(6, CELL_SIZE - size - 6)
    y = row * CELL_SIZE + rng.randint(6, CELL_SIZE - size - 6)
    colors = {
        "body": _sample_color(rng),
        "trim": _sample_color(rng),
        "tire": _sample_color(rng, 5, 40),
        "skin": (214, 168, 136),
        "glass": (160, 200, 226),
    }
    is_mirrored = rng.random() < 0.5
    for method_name, color_name, left, top, right, bottom in CLASS_SHAPES[label]:
        if is_mirrored:
            left, right = 100 - right, 100 - left
        corners = np.array([left, top, right, bottom]) * size / 100 + [x, y, x, y]
        draw_shape = getattr(canvas, method_name)
        draw_shape((corners + rng.uniform(-2, 2)).tolist(), fill=colors[color_name])
    return [x, y, size, size]


def _draw_frame(
    labels: Sequence[int], is_night: bool, rng: random.Random
) -> tuple[Image.Image, list[list[int]]]:
    """Return an image with one object per label, and the objects' boxes."""
    size = (COLUMN_COUNT * CELL_SIZE, ROW_COUNT * CELL_SIZE)
    image = Image.new("RGB", size, _sample_color(rng, 110, 150))
    canvas = ImageDraw.Draw(image)
    for _ in range(50):  # background clutter
        x, y = rng.randrange(image.width), rng.randrange(image.height)
        corners = (x, y, x + rng.randint(4, 40), y + rng.randint(4, 40))
        canvas.rectangle(corners, _sample_color(rng, 90, 170))
    boxes = [_draw_object(canvas, label, index, rng) for index, label in enumerate(labels)]
    pixels = np.asarray(ImageEnhance.Brightness(image).enhance(0.45 if is_night else 1))
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 4, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)), boxes


def _write_split(root: Path, split: str, scale: float, rng: random.Random) -> None:
    (root / split).mkdir()
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for date, period, class_counts in RECORDINGS_BY_SPLIT[split]:
        scaled_counts = [math.ceil(count * scale) for count in class_counts]
        labels = [label for label, count in enumerate(scaled_counts) for _ in range(count)]
        rng.shuffle(labels)
        hour = 21 if period == "Night" else 10
        label_groups = batched(labels, COLUMN_COUNT * ROW_COUNT, strict=False)
        for second, frame_labels in enumerate(label_groups):
            image_id = len(images) + 1
            image, boxes = _draw_frame(frame_labels, period == "Night", rng)
            filename = f"{split}_{image_id:06d}.jpg"
            image.save(root / split / filename, quality=90)
            images.append(
                {"id": image_id, "file_name": filename, "file_name_old": f"{image_id:06d}_0.jpg"}
                | {"width": image.width, "height": image.height, "date": date, "period": period}
                | {"time": f"{hour}{second // 60:02d}{second % 60:02d}", "city": "Synthetic"}
                | {"weather": rng.choice(["Clear", "Overcast"]), "location": "Citystreet"}
            )
            for label, box in zip(frame_labels, boxes, strict=True):
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
                    | {"bbox": box, "area": box[2] * box[3], "occluded": 1}
                )
    content = {
        "info": {"description": "A synthetic drive drawn by lifelane", "synthetic": True},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)],
    }
    write_json(root / "annotations" / f"instance_{split}.json", content, indent=None)


def draw_demo(params: DemoParams, out: Path) -> None:
    """Generate the demo dataset in the directory `out`, replacing an earlier one."""
    rng = random.Random(params.seed)
    with DEMO_OUTPUT.replace_directory(out) as root:
        for split in RECORDINGS_BY_SPLIT:
            _write_split(root, split, params.scale, rng)
    print(f"Wrote the synthetic demo dataset to {out}.")


def prepare_demo(params: Params, out: Path) -> None:
    """Run the demo stage: generate the dataset in `out`, but only if `data.root` is there."""
    if Path(section(params, "data", DataParams).root).resolve().is_relative_to(out.resolve()):
        draw_demo(section(params, "demo", DemoParams), out)
    elif not any(out.glob("*")):
        write_file(out / "unused", "")  # DVC warns about an empty output
