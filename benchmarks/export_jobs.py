"""Benchmarks of the ONNX files: size, speed, accuracy and agreement with `lifelane predict`."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime
from harness import BenchmarkConfig, Measurement, load_json, run_dvc, run_lifelane, time_call
from PIL import Image

from lifelane.workspace.init import create_project


def _predict_with_onnx(model_path: Path, image_directory: Path, records: list[dict]) -> tuple:
    """Return the classes and OOD scores of the boxes in `records`, and the CPU seconds taken."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, options)
    class_names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    indices_by_image = defaultdict(list)
    for index, record in enumerate(records):
        indices_by_image[record["image"]].append(index)
    boxes = np.float32([[row[key] for key in ("x", "y", "width", "height")] for row in records])
    labels, ood_scores, seconds = np.zeros(len(records), int), np.zeros(len(records)), 0.0
    for name, indices in indices_by_image.items():
        frame = np.asarray(Image.open(image_directory / name))
        start_time = time.process_time()
        outputs = session.run(None, {"frame": frame, "boxes": boxes[indices]})
        seconds += time.process_time() - start_time
        labels[indices], ood_scores[indices] = outputs[0].argmax(1), outputs[1]
    return class_names[labels], ood_scores, seconds


def measure_onnx_files(root: Path, split: str, *precisions: str) -> Iterator[Measurement]:
    """Export the project's model, and compare it with `predict` on a split of a COCO dataset."""
    image_directory, annotation_file = root / split, root / f"{split}.json"
    arguments = ("predict", image_directory, "--boxes", annotation_file, "-o", "predicted.json")
    seconds = time_call(run_lifelane, *arguments)
    records, document = load_json("predicted.json"), load_json(annotation_file)
    names = {category["id"]: category["name"] for category in document["categories"]}
    labels_by_id = {entry["id"]: names[entry["category_id"]] for entry in document["annotations"]}
    labels = np.array([labels_by_id[record["id"]] for record in records])
    expected = np.array([record["class"] for record in records])
    ood_fraction = np.mean([record["unfamiliarity"] > 1 for record in records])
    quality = f"accuracy {np.mean(expected == labels):.1%}, OOD {ood_fraction:.1%}"
    yield Measurement(f"predict, {len(records)} boxes, {quality}", "s", seconds)

    for precision in precisions:
        path, flags = Path(f"{precision}.onnx"), ["--int8"] if precision == "int8" else []
        seconds = time_call(run_lifelane, "export", path, "--force", *flags)
        yield Measurement(f"export, {precision}, {path.stat().st_size / 1e6:.1f} MB", "s", seconds)
        classes, ood_scores, seconds = _predict_with_onnx(path, image_directory, records)
        description = (
            f"ONNX Runtime on one thread, {precision}, accuracy {np.mean(classes == labels):.1%}, "
            f"OOD {np.mean(ood_scores > 1):.1%}, agreement {np.mean(classes == expected):.1%}"
        )
        yield Measurement(description, "ms per box", 1000 * seconds / len(records))


def benchmark_export(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Measure both ONNX files of the default model on road-frames' validation boxes."""
    if not config.data_directory:
        return
    root = config.data_directory / "road-frames"
    create_project(Path("project"))
    with chdir("project"):
        run_lifelane("use", "coco", "--data", root)
        run_dvc("repro", "evaluate")
        yield from measure_onnx_files(root, "val", "float32", "int8")
