"""The output of `predict` and `select`: its format, and the files that it may replace."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lifelane.common import tables
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file
from lifelane.export.inputs import AnnotationsByFrame
from lifelane.export.prelabels import Prelabel, assign_yolo_paths, format_coco, write_yolo_dataset
from lifelane.formats.annotations import Annotation
from lifelane.formats.directory import get_frame_name

Record = dict[str, Any]

RECORD_KEY_PATTERN = re.compile(
    r"rank|image|id|x|y|width|height|score|class|probability|probabilities|unfamiliarity|unfamiliar"
    r"|p\(.*\)"
)
COCO_RECORD_KEYS = ("rank", "score", "probability", "unfamiliarity")
PLACEHOLDER_CLASS = "unlabeled"  # the pre-label if there is no model


class PredictionOutput:
    """A validated destination for predictions.

    Args:
        path: The file, or the directory for `yolo`. None is standard output.
        output_format: csv, json, coco or yolo. The default is json for a .json path, else csv.
        input_paths: The command's inputs, which are never replaced.

    Raises:
        LifelaneError: If writing to `path` could destroy an input or a user's labels.
    """

    def __init__(
        self, path: Path | None, output_format: str | None, input_paths: Iterable[Path | None]
    ) -> None:
        is_json = path is not None and path.suffix.lower() == ".json"
        self._path, self._format = path, output_format or ("json" if is_json else "csv")
        if path is None and self._format == "yolo":
            raise LifelaneError("--format yolo writes a directory. Name it with --output.")
        if path is not None and path.exists():
            if any(item and item.exists() and path.samefile(item) for item in input_paths):
                raise LifelaneError(f"--output {path} is also an input. Choose another path.")
            self._validate_existing_path(path)

    def _validate_existing_path(self, path: Path) -> None:
        if self._format == "yolo":
            if path.is_dir() and not any(path.iterdir()):
                return
            cause = "is not an empty directory"
        elif not path.is_file():
            cause = "is not a regular file"
        elif _is_replaceable(path):
            return
        else:
            cause = "does not contain predictions in CSV or JSON, or they have been edited"
        raise LifelaneError(
            f"--output {path} exists and {cause}. Choose another path, or delete it."
        )

    def prepare_inputs(self, inputs: AnnotationsByFrame, image_paths: Sequence[Path]) -> None:
        """Check that the format can hold `inputs`, and name whole images as a tool expects.

        Args:
            inputs: The result of `read_inputs`.
            image_paths: The files and directories of whole images, or none with `--boxes`.
        """
        if self._format == "yolo":
            if any(item.box is None for items in inputs.values() for item in items):
                raise LifelaneError(
                    "--format yolo requires boxes. Pass them with --boxes, or use --format coco."
                )
            assign_yolo_paths(inputs)
        elif self._format == "coco" and image_paths:
            directories = (path if path.is_dir() else path.parent for path in image_paths)
            base = Path(os.path.commonpath(list(map(os.path.abspath, directories))))
            for frame in inputs:
                frame.name = get_frame_name(Path(os.path.abspath(frame.path)), base)

    def write_records(
        self,
        annotations: Sequence[Annotation],
        records: list[Record],
        classes: Sequence[str],
        existing_labels: Sequence[Prelabel] = (),
    ) -> None:
        """Write the record of each of `annotations`. Only pre-labels include `existing_labels`."""
        if self._format in ("csv", "json"):
            is_json = self._format == "json"
            text = format_json(records) if is_json else format_predictions_csv(records)
        else:
            prelabels = [*map(_make_prelabel, annotations, records, strict=True), *existing_labels]
            if self._format == "yolo" and self._path:
                write_yolo_dataset(prelabels, classes, self._path)
                return
            text = format_coco(prelabels, classes)
        write_text(text, self._path)


def write_text(text: str, path: Path | None) -> None:
    """Write `text` to `path`, or to standard output if that is None."""
    if path:
        write_file(path, text)
    else:
        sys.stdout.write(text)


def format_json(records: list[Record]) -> str:
    """Return a JSON array with one record per line."""
    return "[" + ",\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "]\n"


def format_predictions_csv(records: list[Record]) -> str:
    """Return a CSV table whose last columns, `p(<class>)`, hold the class probabilities."""
    rows = [
        {key: value for key, value in record.items() if key != "probabilities"}
        | {f"p({name})": value for name, value in record["probabilities"].items()}
        for record in records
    ]
    header = list(rows[0]) if rows else ["image", "class", "probability"]
    return tables.format_csv([header, *(list(row.values()) for row in rows)])


def _make_prelabel(annotation: Annotation, record: Record) -> Prelabel:
    fields = {key: record[key] for key in COCO_RECORD_KEYS if record.get(key) is not None}
    return Prelabel(annotation.frame, annotation.box, record["class"] or PLACEHOLDER_CLASS, fields)


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is empty, or has CSV or JSON records whose classes are unedited."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            prefix = file.read(64)
            file.seek(0)
            if prefix.startswith(('[{"image": ', '[{"rank": ', "[]\n")):
                return all(map(_is_unedited, json.load(file)))
            if prefix.startswith(("image,", "rank,image,")):
                reader = csv.DictReader(file)
                return "probability" in (reader.fieldnames or ()) and all(map(_is_unedited, reader))
    except ValueError, TypeError, KeyError, csv.Error:
        return False
    return not prefix


def _is_unedited(record: Record) -> bool:
    """Return whether `record` has no added key, and its class has its `probability`."""
    if not all(map(RECORD_KEY_PATTERN.fullmatch, record)):
        return False
    if not (name := record["class"]):
        return not record["probability"]
    if "probabilities" in record:
        return bool(record["probabilities"][name] == record["probability"])
    name = name if f"p({name})" in record else tables.unescape_formula(name)
    return bool(record[f"p({name})"] == record["probability"])
