"""The reader for CSV files with an image name and a label per row, and optionally a box."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lifelane.common.config import Params
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, normalize_name
from lifelane.common.tables import unescape_formula
from lifelane.formats.annotations import REASON_NO_LABEL, REASON_UNLABELED_BOX, AnnotatedDataset
from lifelane.formats.boxes import (
    OVERFLOW_TOLERANCE,
    parse_coordinate,
    parse_score,
    parse_size,
    scale_to_pixels,
)
from lifelane.formats.csv_columns import LABEL_KEYS, Table, read_csv_table
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.image_index import ImageIndex, detect_split_files, read_split_files
from lifelane.formats.layout import AmbiguousLayoutError
from lifelane.formats.naming import find_split_word, is_unlabeled_name
from lifelane.formats.shapes import Shape, add_image_labels, add_shapes
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

EXPECTED_FILES = "CSV file with image names and labels"
SPLIT_PARAMETERS: tuple[str, ...] = ("annotations", "images")

SUFFIXES = {".csv", ".tsv"}
DETECTOR_SCORE_KEY = "conf|confidence|score"
SCORE_KEY = f"{DETECTOR_SCORE_KEY}|prob|probability"
THOUSANDS_PATTERN = re.compile(r"[1-9]\d?[.,]\d{3}")
STRUCTURED_VALUE_PATTERN = re.compile(r"""\[[{\["']|\{["']""")


class _Columns:
    """The roles of a table's columns, by index."""

    def __init__(self, table: Table, file_column: int) -> None:
        self.table, self.file = table, file_column
        self.split = table.find_split_column()
        self.convention, self.box = table.find_box_columns()
        sides = (table.find_column([f"(image|img){key}", key]) for key in ("width", "height"))
        self.size = [column for column in sides if column is not None and column not in self.box]
        self.label = table.find_column(LABEL_KEYS)
        used = {self.file, self.split, self.label, *self.box, *self.size}
        self.others = [
            column for column, key in enumerate(table.keys) if key and column not in used
        ]
        self.indicators = table.find_indicator_columns(self.others) if self.label is None else []
        self.has_explicit_labels = self.label is not None or bool(self.indicators)
        if self.indicators:
            self.others = []
        elif self.label is None and len(self.others) == 1 and not self.box:
            cells = table.list_cells(self.others[0])
            if 2 * len(set(cells)) <= len(cells):  # classes repeat, unlike dates and captions
                self.label = self.others.pop()

    def validate_labels(self) -> None:
        if self.label is None and not self.indicators:
            raise AmbiguousLayoutError(
                f"{self.table.path} has no label column among {', '.join(self.table.header)}. "
                "Name that column `label`."
            )

    def list_labels(self, cells: list[str]) -> list[str]:
        labels = [self.table.header[i] for i in self.indicators if cells[i].startswith("1")]
        if self.label is not None:
            labels = [normalize_name(unescape_formula(cells[self.label]))]
        return [label for label in labels if label and not is_unlabeled_name(label)]


def _read_columns(path: Path) -> _Columns | None:
    table = read_csv_table(path)
    file_column = table.find_file_column() if table else None
    return _Columns(table, file_column) if table and file_column is not None else None


def _parse_boxes(columns: _Columns) -> list[list[float]]:
    """Return the four numbers of each row, or [] for a row whose box cells are empty."""
    table, boxes = columns.table, []
    texts = {cell for column in columns.box for cell in table.list_cells(column)}
    ambiguous_separators = {
        separator
        for separator in ".,"
        if all(THOUSANDS_PATTERN.fullmatch(text) for text in texts if separator in text)
    }
    for line_number, cells in table.rows:
        box = []
        for column in columns.box if any(cells[column] for column in columns.box) else []:
            location = f"{table.path}, line {line_number}: {table.header[column]}"
            if not ambiguous_separators.isdisjoint(cells[column]):
                raise LifelaneError(
                    f"{location} is {cells[column]!r}, which may have thousands or decimals. "
                    "Save the numbers without a thousands separator."
                )
            box.append(parse_coordinate(cells[column], location))
        boxes.append(box)
    return boxes


def _iter_frames(columns: _Columns, images: ImageIndex, split: str) -> Iterator[tuple[str, Frame]]:
    """Yield the split and the frame of each row."""
    table = columns.table
    frames: dict[tuple[str, str], tuple[str, Frame]] = {}
    for line_number, cells in table.rows:
        name, subset = cells[columns.file], "" if columns.split is None else cells[columns.split]
        if (name, subset) not in frames:
            row_split = find_split_word(subset) if subset else split
            if not (name and row_split):
                cause = f"the split is {subset!r}" if name else "the image name is empty"
                remedy = "Write train, val or test" if name else "Fill it in, or delete the row"
                raise LifelaneError(f"{table.path}, line {line_number}: {cause}. {remedy}.")
            frame = images.find_frame(name, table.path, row_split, subset)
            if columns.box and len(columns.size) == 2:
                frame.size = parse_size(*(cells[column] for column in columns.size))
            frames[name, subset] = row_split, frame
        yield frames[name, subset]


def _set_attributes(columns: _Columns, frames: list[Frame]) -> None:
    """Store each other column as an attribute of the frames whose rows agree on its value."""
    for column in columns.others:
        values = defaultdict(set)
        for frame, cell in zip(frames, columns.table.list_cells(column), strict=True):
            values[frame].add(normalize_name(cell))
        key = casefold_name(columns.table.header[column])
        for frame, (value, *other_values) in values.items():
            if value and not other_values:
                frame.attributes[key] = value


def read_file(
    path: Path, images: ImageIndex, split: str, dataset: AnnotatedDataset, with_labels: bool = True
) -> None:
    """Append the rows of `path` to `dataset`. A split column overrides `split`.

    Unless `with_labels`, every row is read, and its label is "".
    """
    columns = _read_columns(path)
    if columns is None:
        raise LifelaneError(f"{path} has no column of image names. Name that column `file`.")
    table = columns.table
    if with_labels:
        columns.validate_labels()
    boxes = _parse_boxes(columns)
    has_boxes = any(boxes)
    is_normalized = all(value <= 1 + OVERFLOW_TOLERANCE for box in boxes for value in box)
    row_frames = list(_iter_frames(columns, images, split))
    _set_attributes(columns, [frame for _, frame in row_frames])
    shapes = defaultdict(list)
    score_column = table.find_column([DETECTOR_SCORE_KEY])
    for (line_number, cells), box, (row_split, frame) in zip(
        table.rows, boxes, row_frames, strict=True
    ):
        labels = columns.list_labels(cells) if with_labels else [""]
        if labels or (has_boxes and not box):  # a row with only a name is a background frame
            dataset.record_frames(row_split, [frame])
        if not labels:
            dataset.drop_counts[REASON_UNLABELED_BOX if box else REASON_NO_LABEL] += 1
        if box and is_normalized:
            box = scale_to_pixels(box, frame)
        for label in labels:
            if STRUCTURED_VALUE_PATTERN.match(label):
                raise LifelaneError(
                    f"{path}, line {line_number}: the label {label[:60]!r} is a list or JSON. "
                    "Write one class name per row, or export the dataset as COCO."
                )
            shapes[row_split].append(shape := Shape(frame, label, line_number))
            shape.score = None if score_column is None else parse_score(cells[score_column])
            if box:
                shape.set_box(box, columns.convention)
    dataset.class_lists.append([table.header[column] for column in columns.indicators])
    if has_boxes:
        add_shapes(dataset, shapes, columns.convention, path)
    else:
        add_image_labels(dataset, shapes)
    if columns.label is not None:
        dataset.notes.append(f"{path.name}: the label column is {table.header[columns.label]!r}.")


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the CSV file of each split."""
    return read_split_files(directory, params, read_file)


def _read_candidates(directory: DatasetDirectory) -> tuple[list[_Columns], list[LifelaneError]]:
    """Return the tables that list images, and the errors of the files that cannot be parsed."""
    candidates, errors = [], []
    for path in directory.list_files(SUFFIXES):
        try:
            if "submission" not in path.name.lower() and (columns := _read_columns(path)):
                candidates.append(columns)
        except LifelaneError as error:
            errors.append(error)
    return candidates, errors


def inspect_label_tables(directory: DatasetDirectory) -> tuple[bool, bool]:
    """Return whether a CSV file has boxes, and whether one has labels that directories lack.

    A table that only repeats the class directories, or that has a model's predictions or no column
    that is evidently the label, does not make a dataset a CSV dataset.
    """
    has_boxes = has_new_labels = False
    candidates = [
        columns
        for columns in _read_candidates(directory)[0]
        if columns.has_explicit_labels and columns.table.find_column([SCORE_KEY]) is None
    ]
    if not candidates:
        return False, False
    index = ImageIndex(directory, directory.layout_root)
    for columns in candidates:
        labels_by_parent: dict[Path, set[str]] = defaultdict(set)
        for _, cells in columns.table.rows:
            for image in index.list_matches(cells[columns.file])[:1]:
                labels_by_parent[image.parent].update(
                    map(casefold_name, columns.list_labels(cells))
                )
        has_boxes |= bool(columns.box and labels_by_parent)
        has_new_labels |= any(
            len(labels) > 1 and casefold_name(parent.name) not in directory.known_classes
            for parent, labels in labels_by_parent.items()
        )
    return has_boxes, has_new_labels


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the CSV file and image directory of each split. `selected_file` becomes train."""
    candidates, errors = _read_candidates(directory)
    if selected_file and (columns := _read_columns(selected_file)):
        candidates.append(columns)
    labeled = [
        item for item in candidates if item.has_explicit_labels or item.table.path == selected_file
    ]
    if errors and not labeled:
        raise errors[0]
    labeled = labeled or [item for item in candidates if item.label is not None]
    for item in labeled or candidates:
        item.validate_labels()
    references = {item.table.path: item.table.list_cells(item.file) for item in labeled}
    return detect_split_files(directory, references, selected_file, EXPECTED_FILES)
