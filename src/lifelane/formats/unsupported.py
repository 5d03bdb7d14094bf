"""Recognizing annotation files that no reader supports, so that no wrong preset is suggested."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lifelane.common.documents import read_spreadsheet_lines, read_text_prefix
from lifelane.common.names import casefold_name
from lifelane.formats import csv_labels
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.layout import sample_evenly
from lifelane.formats.naming import get_suffix

TEXT_SUFFIXES = {".json", ".jsonl", ".ndjson", ".manifest", ".xml", ".txt"} | csv_labels.SUFFIXES
WORKBOOK_SUFFIXES = {".xlsx", ".xls", ".ods"}
SCANNED_BYTES = 2**16
_NUMBER = r"-?\d+(\.\d+)?"
SIGNATURES = {
    "a KITTI label file": rf"\A[A-Za-z_]+( {_NUMBER}){{14,15}}\s*$",
    "a DOTA label file": rf"^({_NUMBER} ){{8}}[A-Za-z]",
    "a VisDrone label file": r"\A(\d+,){7}\d+",
    "a detector's output": r'"detections"\s*:|"score"\s*:|\A.*[,;\t]"?(conf(idence)?|score)\b',
    "an export in CVAT for video": r"<track id=",
    "Label Studio's JSON": r'"from_name"\s*:',
    "a VIA export": r"shape_attributes",
    "a Create ML export": r'"coordinates"\s*:\s*\{',
    "a Supervisely export": r'"classTitle"\s*:',
}


def identify_format(header: str) -> str | None:
    """Return the description of the unsupported format of a file that starts with `header`."""
    matches = (name for name, pattern in SIGNATURES.items() if re.search(pattern, header, re.M))
    return next(matches, None)


def _collect_image_names(directory: DatasetDirectory) -> set[str]:
    images = directory.list_images()
    return {casefold_name(name) for image in images for name in (image.name, image.stem)}


def list_sidecar_files(directory: DatasetDirectory, suffixes: Collection[str]) -> list[Path]:
    """Return the files with one of `suffixes` that are named after an image."""
    paths = directory.list_files(suffixes)
    names = _collect_image_names(directory) if paths else set()
    return [path for path in paths if casefold_name(path.stem) in names]


def _iter_candidates(directory: DatasetDirectory) -> Iterator[tuple[Path, str | None]]:
    """Yield the files that appear to annotate the images, each with its format if known."""
    sidecars = list_sidecar_files(directory, TEXT_SUFFIXES)
    yield from ((path, identify_format(read_text_prefix(path))) for path in sample_evenly(sidecars))
    names = {name for name in _collect_image_names(directory) if not name.isdecimal()}
    for path in sample_evenly(sorted(set(directory.list_files(TEXT_SUFFIXES)) - set(sidecars))):
        text = read_text_prefix(path, SCANNED_BYTES)
        description = identify_format(text)
        # A name with spaces is compared as a whole cell, and one in a list file as a word.
        words = re.split(r"""[/\\"'<>,;\t\r\n]""", text) + re.split(r"[/\\\s]", text)
        is_readme = "readme" in path.name.lower()
        if description or not (is_readme or names.isdisjoint(map(casefold_name, words))):
            yield path, description
    yield from ((path, "a workbook") for path in directory.list_files(WORKBOOK_SUFFIXES))


def describe_unsupported_annotations(directory: DatasetDirectory) -> str:
    """Return a sentence that names an unsupported annotation file, or "" if there is none."""
    path, description = next(_iter_candidates(directory), (None, None))
    if path is None:
        return ""
    if get_suffix(path) in csv_labels.SUFFIXES and not description:
        read_spreadsheet_lines(path)  # raises if the encoding is why it was not recognized
        return f"{path} lists images. If it has their labels, name that column `label`."
    return (
        f"{path} appears to be {description or 'an annotation file of an unknown format'}, which "
        "is unsupported. Convert the labels to COCO or CSV."
    )
