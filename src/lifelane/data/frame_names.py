"""What the names and attributes of frames reveal, and finding frames by the name a user types."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from lifelane.common.names import casefold_name
from lifelane.data.records import FrameRecord
from lifelane.formats.annotations import Annotation
from lifelane.formats.naming import IMAGE_SUFFIXES, is_layout_name
from lifelane.shards.format import format_id

# Roboflow exports each augmented copy of IMG_7.jpg as IMG_7_jpg.rf.<hash>.jpg.
AUGMENTATION_MARKER = re.compile(r"(_[a-z]{3,4})?\.rf\.[^/]*(?=\.\w+$)", re.IGNORECASE)
_SEQUENCE = r"(?<![a-z])(track(let)?|seq(uence)?|clip|vid(eo)?|burst)"
SEQUENCE_ATTRIBUTE = re.compile(rf"{_SEQUENCE}[\W_]?(id|name)?")
SEQUENCE_DIRECTORY = re.compile(rf"{_SEQUENCE}[\W_]*\d|[._](mp4|mov|avi|mkv)$")
SEQUENCE_STEM = re.compile(
    r"(?P<frame>.*[^\W_])[\W_]*frame[\W_]*\d+"  # clip_frame_012
    rf"|(?P<numbered>.*?{_SEQUENCE}[\W_]*\d+)[\W_]+[a-z]*[\W_]*\d+"  # video3_0012
    r"|(?P<file>.*[._](mp4|mov|avi|mkv))[\W_]+\d+"  # ride_mp4-12
)
MISSING_VALUES = ("-1", "none", "null", "nan", "unknown")

NameKey = tuple[str, ...]


def get_original_name(name: str) -> str:
    """Return a frame's name before augmentation."""
    return AUGMENTATION_MARKER.sub("", name) if ".rf." in name.lower() else name


def is_augmented_copy(name: str) -> bool:
    return get_original_name(name) != name


@cache
def _parse_directory(directory: str) -> NameKey:
    parts = casefold_name(directory).split("/")
    return tuple(part for part in parts if part not in ("", ".") and not is_layout_name(part))


def get_name_key(name: str) -> NameKey:
    """Return the casefolded directories and stem of the original name, without layout names."""
    directory, _, base_name = get_original_name(name).rpartition("/")
    stem, dot, suffix = base_name.casefold().rpartition(".")
    return *_parse_directory(directory), (
        stem if dot + suffix in IMAGE_SUFFIXES else base_name.casefold()
    )


_is_sequence_attribute = cache(SEQUENCE_ATTRIBUTE.fullmatch)
_is_sequence_directory = cache(SEQUENCE_DIRECTORY.search)


def find_sequence_key(record: FrameRecord, name_key: NameKey) -> NameKey | None:
    """Return the key of the frame's track, burst or video. A plain counter identifies none."""
    for attribute, value in record.frame.attributes.items():
        if _is_sequence_attribute(attribute) and value.casefold() not in MISSING_VALUES:
            return attribute, value.casefold()
    *directories, stem = name_key
    for index, directory in enumerate(directories, 1):
        if _is_sequence_directory(directory) and not any(
            item.source_label.casefold() == directory for item in record.annotations
        ):
            return name_key[:index]
    if match := SEQUENCE_STEM.fullmatch(stem):
        return *directories, match["frame"] or match["numbered"] or match["file"]
    return None


def normalize_query(query: str) -> str:
    return posixpath.normpath(casefold_name(query).replace("\\", "/"))


def _rank_match(record: FrameRecord, query: str) -> int:
    """Return how closely `query` names the record, from 4 (its exact path) to 0 (not at all)."""
    location, name = normalize_query(record.location), normalize_query(record.frame.name)
    if query in (location, name):
        return 4
    if query.endswith(f"/{location}") or location.endswith(f"/{query}"):
        return 3
    if not record.digest and query.endswith(f"/{name}"):  # format 1 stored no location
        return 2
    paths = (posixpath.splitext(path)[0] for path in (location, get_original_name(location)))
    queries = (query, posixpath.splitext(query)[0] if ".rf." in location else query)
    return int(any(f"/{path}".endswith(f"/{text}") for path in paths for text in queries))


class FrameIndex:
    """Finds the current version of a frame by the name or a sample id of any of its versions."""

    def __init__(self, records: Iterable[FrameRecord]) -> None:
        self._by_stem: dict[str, list[tuple[FrameRecord, FrameRecord]]] = defaultdict(list)
        self._by_id: dict[str, tuple[FrameRecord, FrameRecord, Annotation]] = {}
        for record in records:
            for version in record.iter_versions():
                self._by_stem[get_name_key(version.frame.name)[-1]].append((record, version))
                for annotation in version.annotations:
                    self._by_id.setdefault(
                        format_id(annotation.sample.id), (record, version, annotation)
                    )

    def find_sample(self, sample_id: str) -> tuple[FrameRecord, FrameRecord, Annotation] | None:
        """Return the current record, and the newest version and annotation with `sample_id`."""
        return self._by_id.get(sample_id.strip().lower())

    def find_frames(self, query: str, increment: float = 0) -> list[FrameRecord]:
        """Return the frames that `query` names most closely, among those that `increment` added.

        `query` is a path or its end, in any case, with or without the file's suffix.
        """
        query = normalize_query(query)
        ranks: dict[FrameRecord, int] = defaultdict(int)
        for record, version in self._by_stem.get(get_name_key(query)[-1], []):
            if increment in (0, record.increment):
                ranks[record] = max(ranks[record], _rank_match(version, query))
        best_rank = max([1, *ranks.values()])
        return [record for record, rank in ranks.items() if rank == best_rank]


def describe_frames(records: list[FrameRecord]) -> str:
    """Return up to three of `records` as text for an error message."""
    names = [f"{record.location} (increment {record.increment})" for record in records[:3]]
    return " and ".join(names) + (f" and {len(records) - 3} more" if len(records) > 3 else "")
