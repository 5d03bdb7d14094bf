"""Benchmarks of each dataset format. The frames are tiny, so parsing annotations dominates."""

import io
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import BenchmarkConfig, Measurement, run_lifelane, run_python, time_call, write_coco
from PIL import Image

from lifelane.common.files import write_file, write_json
from lifelane.workspace.init import create_project

CLASSES = ("fern", "moss", "reed")
FRAME_SIZE = 32
BOX = (4, 4, 16, 16)
type Frames = list[tuple[str, int, bytes]]  # file stem, label, JPEG


def make_noise_frames(count: int, seed: int = 0) -> Frames:
    rng, frames = np.random.default_rng(seed), []
    for index in range(count):
        pixels = rng.integers(256, size=(FRAME_SIZE, FRAME_SIZE, 3), dtype=np.uint8)
        jpeg = io.BytesIO()
        Image.fromarray(pixels).save(jpeg, "JPEG")
        frames.append((f"f{index}", index % len(CLASSES), jpeg.getvalue()))
    return frames


def write_coco_dataset(root: Path, frames: Frames) -> None:
    for stem, _, jpeg in frames:
        write_file(root / f"train/{stem}.jpg", jpeg)
    annotations = {f"{stem}.jpg": [(label, BOX)] for stem, label, _ in frames}
    write_coco(root, annotations, (FRAME_SIZE, FRAME_SIZE))


def write_yolo_dataset(root: Path, frames: Frames) -> None:
    write_file(root / "data.yaml", f"train: images/train\nnames: {json.dumps(CLASSES)}\n")
    for stem, label, jpeg in frames:
        write_file(root / f"images/train/{stem}.jpg", jpeg)
        write_file(root / f"labels/train/{stem}.txt", f"{label} 0.375 0.375 0.5 0.5\n")


def write_voc_dataset(root: Path, frames: Frames) -> None:
    box_xml = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
    for stem, label, jpeg in frames:
        object_xml = f"<object><name>{CLASSES[label]}</name>{box_xml}</object>"
        xml = f"<annotation><filename>{stem}.jpg</filename>{object_xml}</annotation>"
        write_file(root / f"JPEGImages/{stem}.jpg", jpeg)
        write_file(root / f"Annotations/{stem}.xml", xml)


def write_cvat_dataset(root: Path, frames: Frames) -> None:
    images = []
    for stem, label, jpeg in frames:
        write_file(root / f"images/{stem}.jpg", jpeg)
        box_xml = f'<box label="{CLASSES[label]}" xtl="4" ytl="4" xbr="20" ybr="20"/>'
        size = f'width="{FRAME_SIZE}" height="{FRAME_SIZE}"'
        images.append(f'<image name="{stem}.jpg" {size}>{box_xml}</image>')
    write_file(root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")


def write_labelme_dataset(root: Path, frames: Frames) -> None:
    for stem, label, jpeg in frames:
        shape = {"label": CLASSES[label], "shape_type": "rectangle", "points": [[4, 4], [20, 20]]}
        write_file(root / f"{stem}.jpg", jpeg)
        write_json(root / f"{stem}.json", {"shapes": [shape], "imagePath": f"{stem}.jpg"})


def write_csv_dataset(root: Path, frames: Frames) -> None:
    lines = ["file,label,x,y,width,height"]
    for stem, label, jpeg in frames:
        write_file(root / f"images/{stem}.jpg", jpeg)
        lines.append(",".join(map(str, (f"{stem}.jpg", CLASSES[label], *BOX))))
    write_file(root / "labels.csv", "\n".join(lines))


def write_class_directories(root: Path, frames: Frames) -> None:
    for stem, label, jpeg in frames:
        write_file(root / f"train/{CLASSES[label]}/{stem}.jpg", jpeg)


def write_webdataset(root: Path, frames: Frames) -> None:
    root.mkdir()
    with tarfile.open(root / "train-000.tar", "w") as archive:
        for stem, label, jpeg in frames:
            for suffix, content in (("jpg", jpeg), ("cls", str(label).encode())):
                member = tarfile.TarInfo(f"{stem}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


WRITERS = {
    "coco": write_coco_dataset,
    "yolo": write_yolo_dataset,
    "voc": write_voc_dataset,
    "cvat": write_cvat_dataset,
    "labelme": write_labelme_dataset,
    "csv": write_csv_dataset,
    "folders": write_class_directories,
    "webdataset": write_webdataset,
}


def benchmark_formats(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time `lifelane use` and the crop stage for each format, on a small and a large dataset."""
    create_project(Path())
    for frame_count in (1000, 20_000):
        frames = make_noise_frames(frame_count)
        for format_name, write_dataset in WRITERS.items():
            root = Path(f"{format_name}{frame_count}")
            write_dataset(root, frames)
            seconds = time_call(run_lifelane, "use", format_name, "--data", root)
            yield Measurement(f"use {format_name}, {frame_count} frames", "s", seconds)
            seconds = time_call(run_python, "stages/crop.py")
            yield Measurement(f"crop {format_name}, {frame_count} frames", "s", seconds)
