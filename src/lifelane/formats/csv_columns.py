"""Parsing a spreadsheet's CSV file, and identifying its file, label, box and split columns."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lifelane.common.documents import read_spreadsheet_lines
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, normalize_name
from lifelane.formats.boxes import BoxConvention
from lifelane.formats.naming import IMAGE_SUFFIXES, find_split_word

DELIMITERS = ",;\t|"
MAX_PREAMBLE_ROWS = 40
END_MARKER = "\0"
# Column names without case and punctuation, each in order of priority.
FILE_KEYS = (
    *("filepath", "filepaths", "imagepath", "imgpath", "path", "filename", "filenames", "file"),
    *(
        "imagename",
        "imagefile",
        "imgname",
        "fname",
        "image",
        "img",
        "imageid",
        "imgid",
        "frame",
        "id",
    ),
)
LABEL_KEYS = (
    *("labelname", "classname", "categoryname", "label", "labels", "class", "category", "species"),
    *("choice", "tag", "target", "labelid", "classid", "categoryid"),
)
SPLIT_KEYS = ("split", "subset", "set", "dataset", "partition", "usage")
BOX_KEYS = (
    (BoxConvention.CORNERS, ("xmin|minx|x1|xtl|left", "ymin|miny|y1|ytl|top")),
    (BoxConvention.CENTER, ("xcenter|centerx|xcentre|cx|xc", "ycenter|centery|ycentre|cy|yc")),
    (BoxConvention.ORIGIN, ("x|xmin|minx|x1|left", "y|ymin|miny|y1|top")),
)
FAR_CORNER_KEYS = ("xmax|maxx|x2|xbr|right", "ymax|maxy|y2|ybr|bottom")
SIDE_KEYS = ("w|width", "h|height")
BOX_PREFIX = "bbox|box|roi"
# The columns of a file without a header: a list of labeled images, or keras-retinanet's format.
IMPLICIT_HEADERS = {2: ["file", "label"], 6: ["file", "xmin", "ymin", "xmax", "ymax", "label"]}

Row = tuple[int, list[str]]  # the line number and the cells


def has_image_suffix(cell: str) -> bool:
    return f".{cell.partition('?')[0].rpartition('.')[2].lower()}" in IMAGE_SUFFIXES and "." in cell


def _make_key(name: str) -> str:
    return re.sub(r"[\W_]", "", casefold_name(name))


@dataclass
class Table:
    """The rows of a CSV file, padded to the length of `header`. Columns are given by index."""

    path: Path
    header: list[str]
    rows: list[Row]
    keys: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.keys = list(map(_make_key, self.header))

    def list_cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    def find_column(self, patterns: Iterable[str]) -> int | None:
        """Return the column whose key matches the earliest of `patterns`."""
        for pattern in patterns:
            for column, key in enumerate(self.keys):
                if re.fullmatch(pattern, key):
                    return column
        return None

    def find_file_column(self) -> int | None:
        """Return the column of image names. Without suffixes, only its name identifies it."""
        sample = [cells for _, cells in self.rows[:MAX_PREAMBLE_ROWS]]
        columns = [
            column
            for column in range(len(self.header))
            if any(has_image_suffix(cells[column]) for cells in sample)
        ]
        named_columns = (
            column for key in FILE_KEYS for column in columns if self.keys[column] == key
        )
        return next(named_columns, columns[0]) if columns else self.find_column(FILE_KEYS)

    def find_split_column(self) -> int | None:
        columns = (self.keys.index(key) for key in SPLIT_KEYS if key in self.keys)
        return next(
            (
                column
                for column in columns
                if any(map(find_split_word, set(self.list_cells(column))))
            ),
            None,
        )

    def find_box_columns(self) -> tuple[BoxConvention, list[int]]:
        """Return the convention and the four columns of the boxes, or [] if there are no boxes."""
        for convention, origin_keys in BOX_KEYS:
            other_keys = FAR_CORNER_KEYS if convention is BoxConvention.CORNERS else SIDE_KEYS
            matches = (
                self.find_column([f"({BOX_PREFIX})({key})", key])
                for key in origin_keys + other_keys
            )
            if len(columns := [column for column in matches if column is not None]) == 4:
                return convention, columns
        column = self.find_column([f"(({BOX_PREFIX})?[xy](min|max|1|2)|b?box(es)?|boundingbox)"])
        if column is not None:
            raise LifelaneError(
                f"{self.path}: the column {self.header[column]!r} is not one of four box columns. "
                "Write boxes as the columns xmin, ymin, xmax, ymax or x, y, width, height."
            )
        return BoxConvention.CORNERS, []

    def find_indicator_columns(self, columns: list[int]) -> list[int]:
        """Return `columns` if each is a class with the values 0 and 1, and otherwise []."""
        cells = {cell for column in columns for cell in self.list_cells(column)}
        return columns if len(columns) > 1 and cells <= {"", "0", "1", "0.0", "1.0"} else []


def _iter_rows(path: Path, lines: list[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows that have content, without their trailing empty cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise LifelaneError(f"{path}, line {line_number}: {error}. Check its quotes.") from None


def _find_header(rows: list[Row]) -> int | None:
    """Return the index of the header among the first `rows`, or -1 if the first one is data."""
    for index, (_, cells) in enumerate(rows):
        keys = set(map(_make_key, cells))
        if (
            len(cells) > 1
            and not keys.isdisjoint(FILE_KEYS)
            and not any(map(has_image_suffix, cells))
        ):
            return index
        if len(cells) > 1 and any(map(has_image_suffix, cells)):
            return index - 1
    return None


def read_csv_table(path: Path) -> Table | None:
    """Parse `path`, skipping any title above the header. Return None if it lists no images."""
    lines = read_spreadsheet_lines(path)[0]
    candidates = []
    for delimiter in DELIMITERS:
        rows = list(_iter_rows(path, lines[:MAX_PREAMBLE_ROWS], delimiter))
        if (index := _find_header(rows)) is not None:
            candidates.append((len(rows[max(index, 0)][1]), delimiter, index))
    if not candidates:
        return None
    _, delimiter, index = max(candidates)
    *rows, (last_line_number, last_cells) = _iter_rows(path, [*lines, END_MARKER], delimiter)
    if last_cells != [END_MARKER]:  # it became part of a quoted cell
        raise LifelaneError(f"{path}, line {last_line_number}: a quote is never closed. Close it.")
    if index >= 0:
        header = list(map(normalize_name, rows[index][1]))
    elif not (
        has_image_suffix(rows[0][1][0]) and (header := IMPLICIT_HEADERS.get(len(rows[0][1]), []))
    ):
        raise LifelaneError(f"{path} has no header. Add one that names the columns file and label.")
    rows = [row for row in rows[index + 1 :] if row[1] != header]  # concatenated files repeat it
    for line_number, cells in rows:
        if len(cells) > len(header):
            raise LifelaneError(
                f"{path}, line {line_number} has {len(cells)} cells for {len(header)} columns. "
                f"Name every column, and quote each cell that contains {delimiter!r}."
            )
        cells += [""] * (len(header) - len(cells))
    return Table(path, header, rows)
