"""Benchmarks of cropping and shard loading."""

import os
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import torch
from harness import BenchmarkConfig, Measurement, load_json, make_demo_shards, time_call, write_coco
from PIL import Image

from lifelane.common.parallel import get_cpu_count
from lifelane.data.crop import crop
from lifelane.data.demo import DemoParams, draw_demo
from lifelane.shards.format import Split
from lifelane.shards.images import Box, crop_image
from lifelane.shards.params import DataParams, ScenarioParams
from lifelane.shards.samples import Samples

FRAME_SIZE = (1920, 1080)
FRAME_BYTES = 320_000
BOXES_PER_FRAME = 5
MAX_DISTINCT_FRAMES = 60


def _load_source_dataset(config: BenchmarkConfig) -> tuple[Path, dict]:
    """Return the image directory and the COCO document of road-frames, or else of the demo."""
    if config.data_directory:
        root = config.data_directory / "road-frames"
        return root / "train", load_json(root / "train.json")
    draw_demo(DemoParams(), Path("demo"))
    return Path("demo/val"), load_json("demo/annotations/instance_val.json")


def write_full_size_dataset(
    config: BenchmarkConfig, frame_count: int, root: Path
) -> dict[Path, list[Box]]:
    """Write a COCO dataset with SODA10M's resolution, file size and boxes per frame.

    The frames are hard links to at most `MAX_DISTINCT_FRAMES` files. Return each frame's boxes.
    """
    image_directory, document = _load_source_dataset(config)
    source_boxes = defaultdict(list)
    for annotation in document["annotations"]:
        source_boxes[annotation["image_id"]].append(annotation["bbox"])
    entries = [entry for entry in document["images"] if source_boxes[entry["id"]]]

    (root / "train").mkdir(parents=True)
    distinct_frames = []
    for index, entry in enumerate(entries[: min(frame_count, MAX_DISTINCT_FRAMES)]):
        image, path = Image.open(image_directory / entry["file_name"]), root / f"{index}.jpg"
        resized_image = image.resize(FRAME_SIZE)
        for quality in range(86, 101):
            resized_image.save(path, quality=quality)
            if path.stat().st_size > 0.95 * FRAME_BYTES:
                break
        scales = np.tile(np.divide(FRAME_SIZE, image.size), 2)
        boxes = np.resize(source_boxes[entry["id"]], (BOXES_PER_FRAME, 4)) * scales
        distinct_frames.append((path, boxes.astype(int).tolist()))

    boxes_by_path = {}
    for index in range(frame_count):
        path = root / f"train/{index}.jpg"
        source_path, boxes_by_path[path] = distinct_frames[index % len(distinct_frames)]
        os.link(source_path, path)
    frames = {path.name: list(enumerate(boxes)) for path, boxes in boxes_by_path.items()}
    write_coco(root, frames, FRAME_SIZE)
    return boxes_by_path


def _decode_frame(path: Path) -> None:
    Image.open(path).load()


def _decode_and_crop(path: Path, box: Box) -> None:
    crop_image(Image.open(path), box, 64)


def benchmark_cropping(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the crop stage on full-size frames."""
    for frame_count in (200, 2000):
        root = f"frames{frame_count}"
        boxes_by_path = write_full_size_dataset(config, frame_count, Path(root))
        # Most frames are duplicates, so none can be held out.
        data = DataParams(source="coco", root=root, val_fraction=0)
        seconds = time_call(crop, data, ScenarioParams(kind="chunks"), Path("shards"), repeats=3)
        with Pool(get_cpu_count()) as pool:
            lower_bound = time_call(pool.map, _decode_frame, boxes_by_path, repeats=3)
            # The challenge's loader decodes a frame once per box.
            tasks = [(path, box) for path, boxes in boxes_by_path.items() for box in boxes]
            plain = time_call(pool.starmap, _decode_and_crop, tasks)
        description = f"crop (lower bound: decoding only), {frame_count} full-size frames"
        yield Measurement(description, "s", seconds, plain, lower_bound=lower_bound)


def _load_split(directory: Path, device: torch.device) -> None:
    split = Split(directory)
    for number in split.experiences:
        Samples.load(split.list_samples(number), split.crop_size, device, 2048)


def _load_with_webdataset(directory: Path) -> None:
    import webdataset

    paths = sorted(map(str, directory.glob("*.tar")))
    for _ in webdataset.WebDataset(paths, shardshuffle=False).decode("rgb8"):
        pass


def benchmark_loading(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time reading and decoding all training shards."""
    for scale in (1, 25):
        directory = make_demo_shards(scale) / "train"
        split = Split(directory)
        crop_count = sum(len(split.get_labels(number)) for number in split.experiences)
        microseconds = time_call(_load_split, directory, config.device, repeats=3) * 1e6
        plain = time_call(_load_with_webdataset, directory, repeats=3) * 1e6 / crop_count
        description = f"load shards (plain: webdataset), {crop_count} crops"
        yield Measurement(description, "µs / crop", microseconds / crop_count, plain)
