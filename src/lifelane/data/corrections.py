"""corrections.csv: labels that override those of the dataset."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lifelane.common.documents import read_spreadsheet_lines
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file
from lifelane.common.names import ClassSpellings, casefold_name, normalize_name, resolve_renames
from lifelane.common.tables import unescape_formula
from lifelane.data.frame_names import FrameIndex, describe_frames
from lifelane.data.records import FrameRecord
from lifelane.formats.annotations import AnnotatedDataset, Annotation
from lifelane.shards.images import Size

CORRECTIONS_FILE = Path("corrections.csv")
CORRECTIONS_HEADER = "id,frame,x,y,width,height,increment,label\n"
BOX_COLUMNS = ("x", "y", "width", "height")
MIN_TYPED_IOU = 0.8  # for a box as the annotation file has it, before rounding and clipping
MIN_VERSION_IOU = 0.5  # for the same object in two versions of a frame

Rectangle = tuple[float, ...]  # x, y, width, height
Match = tuple[FrameRecord, FrameRecord, Annotation]  # current record, version, its annotation


def _compute_iou(first: Rectangle | None, second: Rectangle | None) -> float:
    if first is None or second is None:
        return float(first == second)
    width, height = (
        max(0, min(first[i] + first[i + 2], second[i] + second[i + 2]) - max(first[i], second[i]))
        for i in (0, 1)
    )
    return width * height / (first[2] * first[3] + second[2] * second[3] - width * height or 1)


def scale_box(box: Rectangle, old_size: Size, new_size: Size) -> Rectangle:
    return tuple(value * new_size[i % 2] / old_size[i % 2] for i, value in enumerate(box))


def find_successor(annotation: Annotation, record: FrameRecord) -> Annotation | None:
    """Return the annotation of `record` that has the object of an older `annotation`."""
    box: Rectangle | None = annotation.box
    if box and annotation.frame.size and record.frame.size:
        box = scale_box(box, annotation.frame.size, record.frame.size)

    def rank_box(item: Annotation) -> tuple[float, bool]:
        return _compute_iou(box, item.box), item.source_label == annotation.source_label

    best = max(record.annotations, key=rank_box, default=None)
    return best if best and rank_box(best)[0] >= MIN_VERSION_IOU else None


@dataclass
class Correction:
    """A row of the file. `lines` are its 0-based lines, since a quoted cell can span several."""

    path: Path
    lines: range
    cells: dict[str, str]

    def make_error(self, message: str) -> LifelaneError:
        return LifelaneError(f"{self.path}, line {self.lines.start + 1}: {message}")

    def _parse_number(self, column: str) -> float:
        text = self.cells.get(column, "")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise self.make_error(f"{column} is {text!r}. Enter a number.") from None

    def find_matches(self, index: FrameIndex) -> list[Match]:
        """Return the samples that the row can refer to. An unknown id falls back to the frame."""
        if match := index.find_sample(self.cells.get("id", "")):
            return [match]
        increment = self._parse_number("increment") if "increment" in self.cells else 0
        has_box = not self.cells.keys().isdisjoint(BOX_COLUMNS)
        box = tuple(map(self._parse_number, BOX_COLUMNS)) if has_box else None
        matches: list[tuple[float, Match]] = []
        for record in index.find_frames(self.cells.get("frame", ""), increment):
            candidates = [
                (_compute_iou(box, item.box) if box else 1, (record, version, item))
                for version in record.iter_versions()
                for item in version.annotations
            ]
            if candidates:  # only one version counts: the newest that has the best box
                _, (_, best_version, _) = max(candidates, key=lambda candidate: candidate[0])
                matches += [item for item in candidates if item[1][1] is best_version]
        min_iou = max([MIN_TYPED_IOU, *(iou for iou, _ in matches)])
        matches = [item for item in matches if item[0] >= min_iou]
        retained = [match for _, match in matches if match[0].split]
        return retained or [match for _, match in matches]

    def resolve_annotation(self, index: FrameIndex) -> Annotation | None:
        """Return the current annotation to correct, or None if a newer export removed its box."""
        matches = self.find_matches(index)
        name = self.cells.get("frame") or self.cells.get("id", "")
        if not matches:
            raise self.make_error(
                f"no sample matches {name!r}. Correct or delete the row. Data that is not in "
                "data.root, such as that of train.continue_from, cannot be corrected."
            )
        if len(matches) > 1:
            frames = describe_frames(list(dict.fromkeys(record for record, _, _ in matches)))
            raise self.make_error(
                f"{name!r} matches {len(matches)} samples, in {frames}. Add the sample's id, or "
                "its full path, box and increment."
            )
        record, version, annotation = matches[0]
        return annotation if version is record else find_successor(annotation, record)


def _parse_name(cell: str) -> str:
    return normalize_name(unescape_formula(cell))


def _detect_delimiter(line: str) -> str:
    return max(",;\t", key=line.count)


def read_corrections(path: Path) -> list[Correction]:
    """Return the rows of `path`, or [] if it does not exist."""
    lines = read_spreadsheet_lines(path)[0] if path.is_file() else []
    header_line = next((line for line in lines if line.strip()), "")
    reader = csv.reader(lines, delimiter=_detect_delimiter(header_line))
    header: list[str] = []
    corrections, start = [], 0
    try:
        for row in reader:
            fields = row
            if len(row) == 1:  # pasted from a file with another delimiter
                fields = next(csv.reader([lines[start]], delimiter=_detect_delimiter(row[0])))
            values = list(map(_parse_name, fields))
            if header and any(values):
                cells = {key: value for key, value in zip(header, values, strict=False) if value}
                corrections.append(Correction(path, range(start, reader.line_num), cells))
            elif any(values):
                header = list(map(casefold_name, values))
            start = reader.line_num
    except csv.Error as error:
        raise LifelaneError(f"{path}, line {start + 1}: {error}. Check its quotes.") from None
    if header and not ("label" in header and {"id", "frame"} & set(header)):
        raise LifelaneError(
            f"{path}, line 1: the header requires the columns label and either id or frame, as in "
            f"`{CORRECTIONS_HEADER.strip()}`."
        )
    for correction in corrections:
        if "label" not in correction.cells:
            raise correction.make_error("the label is empty. Enter the correct class.")
    return corrections


def apply_corrections(
    corrections: Sequence[Correction],
    records: list[FrameRecord],
    dataset: AnnotatedDataset,
    rename: dict[str, str],
) -> None:
    """Relabel the annotations of `records`, and add new classes and notes to `dataset`.

    The notes take into account that `rename`, the value of `data.rename`, is applied afterwards.
    """
    if not corrections:
        return
    index = FrameIndex(records)
    spellings = ClassSpellings(dataset.classes, dataset.declared_classes)
    applied: dict[Annotation, Correction] = {}
    for correction in corrections:
        prefix = f"{correction.path}, line {correction.lines.start + 1}"
        annotation = correction.resolve_annotation(index)
        if annotation is None:
            dataset.notes.append(f"{prefix} is not used: a newer export removed its box.")
            continue
        label = spellings.resolve_name(correction.cells["label"])
        first = applied.setdefault(annotation, correction)
        if first is not correction and annotation.label != label:
            raise correction.make_error(
                f"the label {label!r} conflicts with {annotation.label!r} in line "
                f"{first.lines.start + 1}, for the same sample. Delete one of the rows."
            )
        annotation.label = label
        if label not in dataset.classes:
            dataset.classes.append(label)
            *earlier_names, new_name = resolve_renames(rename, dataset.classes).values()
            if new_name not in earlier_names:
                dataset.notes.append(f"{prefix} has the label {label!r}, which no export uses.")
    new_names = resolve_renames(rename, dataset.classes + [item.source_label for item in applied])
    changed_count = sum(new_names[item.label] != new_names[item.source_label] for item in applied)
    dataset.notes.append(f"Labels changed by {corrections[0].path}: {changed_count}.")


def remove_corrections(path: Path, corrections: list[Correction]) -> None:
    """Delete the lines of `corrections` from `path`, and leave all others as they are."""
    if corrections:
        lines, encoding = read_spreadsheet_lines(path)
        removed = {index for correction in corrections for index in correction.lines}
        text = "".join(line for index, line in enumerate(lines) if index not in removed)
        write_file(path, text.encode(encoding))
