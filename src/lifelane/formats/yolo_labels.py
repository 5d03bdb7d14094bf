"""The parser for YOLO label files: boxes, polygons and poses in normalized coordinates."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from lifelane.common.documents import MAX_LABEL_FILE_MB, read_lines
from lifelane.common.errors import LifelaneError
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.boxes import (
    OVERFLOW_TOLERANCE,
    BoxConvention,
    compute_bounds,
    scale_to_pixels,
)
from lifelane.formats.class_names import ClassNames, validate_unique_names
from lifelane.formats.layout import make_shared_label_file_error
from lifelane.formats.shapes import Shape, add_shapes
from lifelane.shards.images import Frame


class _LabelRow(NamedTuple):
    frame: Frame
    path: Path
    line_number: int
    class_index: int
    values: Sequence[float]  # the columns after the class index

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"


def _parse_rows(frame: Frame, path: Path) -> Iterator[_LabelRow]:
    for line_number, line in enumerate(read_lines(path, MAX_LABEL_FILE_MB), 1):
        if not line or line.startswith("#"):
            continue
        try:
            values = array("d", map(float, line.replace(",", ".").split()))
        except ValueError:
            values = array("d")
        if len(values) < 5 or not values[0].is_integer() or not math.isfinite(sum(values)):
            raise LifelaneError(
                f"{path}, line {line_number}: invalid row {line[:60]!r}. "
                "Write a class index followed by at least four normalized coordinates."
            )
        yield _LabelRow(frame, path, line_number, int(values[0]), values[1:])


def _has_keypoint_columns(rows: list[_LabelRow]) -> bool:
    """Return whether the rows are boxes followed by equally many (x, y, visibility) triples."""
    lengths = {len(row.values) for row in rows} - {4}
    if len(lengths) != 1 or (length := lengths.pop()) % 3 != 1:
        return False
    if length % 2 == 1:  # a polygon has an even number of values
        return True
    return all(visibility in (0, 1, 2) for row in rows for visibility in row.values[6::3])


def _has_track_id_columns(rows: list[_LabelRow]) -> bool:
    """Return whether all rows of six or more values are a box, a confidence and a track id.

    Only the integer id distinguishes such a row from a triangle.
    """
    long_rows = [row.values for row in rows if len(row.values) > 5]
    return all(len(values) == 6 and values[5].is_integer() for values in long_rows)


def _is_out_of_bounds(box: Sequence[float]) -> bool:
    x, y, width, height = box[:4]
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + OVERFLOW_TOLERANCE


def _detect_box_offset(rows: list[_LabelRow]) -> int:
    """Return the box's offset in rows of five values: 1 if the confidence comes first, else 0."""
    scored_rows = [row.values for row in rows if len(row.values) == 5]
    error_counts = [
        sum(_is_out_of_bounds(values[offset:]) for values in scored_rows) for offset in (0, 1)
    ]
    return 1 if error_counts[1] < error_counts[0] else 0


def _select_coordinates(
    values: Sequence[float], box_offset: int, boxes_only: bool
) -> Sequence[float]:
    """Return the box or polygon in `values`, without confidence, track id or keypoints."""
    if len(values) == 5:
        return values[box_offset : box_offset + 4]
    return values[:4] if boxes_only else values[: len(values) // 2 * 2]


def _select_score(values: Sequence[float], box_offset: int, boxes_only: bool) -> float | None:
    """Return the confidence: next to a box, before a track id, or after a polygon."""
    if len(values) == 5:
        return values[0 if box_offset else 4]
    if boxes_only:
        return values[4] if len(values) == 6 and values[5].is_integer() else None
    return values[-1] if len(values) % 2 else None


def _build_shape(row: _LabelRow, class_names: ClassNames | None) -> Shape:
    if class_names is not None and row.class_index not in class_names:
        raise LifelaneError(
            f"{row.location}: class index {row.class_index} has no name. "
            "Correct the index, or add the class to data.description."
        )
    shape = Shape(row.frame, class_names[row.class_index] if class_names else "", row.line_number)
    values = scale_to_pixels(row.values, row.frame)
    if len(values) == 4:
        shape.set_box(values, BoxConvention.CENTER)
    else:
        shape.box = compute_bounds(values)
    return shape


def read_label_files(
    label_files: Mapping[str, Mapping[Frame, Path]],
    class_names: ClassNames | None,
    has_keypoints: bool,
    dataset: AnnotatedDataset,
    source: Path,
) -> None:
    """Append the annotations in `label_files` to `dataset`.

    The meaning of the columns is inferred from all rows together.

    Args:
        label_files: For each split, the label file of each frame.
        class_names: The class names by index, or None to leave the labels empty.
        has_keypoints: Whether the description file declares pose labels.
        dataset: The dataset to extend.
        source: The description file or the label directory, for error messages.
    """
    images: dict[Path, Path] = {}
    for frame, path in (item for files in label_files.values() for item in files.items()):
        if images.setdefault(path, frame.path) != frame.path:
            raise make_shared_label_file_error(path, images[path], frame.path)
    rows_by_split = {
        split: [row for frame, path in files.items() for row in _parse_rows(frame, path)]
        for split, files in label_files.items()
    }
    all_rows = [row for rows in rows_by_split.values() for row in rows]
    boxes_only = has_keypoints or _has_keypoint_columns(all_rows) or _has_track_id_columns(all_rows)
    box_offset = _detect_box_offset(all_rows)
    if class_names:
        validate_unique_names(class_names, {row.class_index for row in all_rows}, source)
    truncated_count = 0
    shapes: dict[str, list[Shape]] = {split: [] for split in rows_by_split}
    for split, rows in rows_by_split.items():
        for raw_row in rows:
            coordinates = _select_coordinates(raw_row.values, box_offset, boxes_only)
            row = raw_row._replace(values=coordinates)
            if (magnitude := max(map(abs, row.values))) >= 2:
                raise LifelaneError(
                    f"{row.location}: the coordinate {magnitude:g} is not normalized. "
                    "Divide pixel coordinates by the image width and height."
                )
            truncated_count += len(row.values) < len(raw_row.values)
            shapes[split].append(shape := _build_shape(row, class_names))
            score = _select_score(raw_row.values, box_offset, boxes_only)
            shape.score = score if score is not None and score <= 1 else None  # else a track id
    add_shapes(dataset, shapes, BoxConvention.CENTER, source, has_declared_sizes=False)
    if truncated_count:
        dataset.notes.append(
            f"{truncated_count} label rows have extra columns, such as a confidence or keypoints, "
            "which are ignored."
        )
