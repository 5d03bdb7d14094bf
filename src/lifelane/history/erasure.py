"""Removing frames, with all their versions and exact copies, from a history."""

from dataclasses import dataclass

from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name
from lifelane.data.corrections import (
    CORRECTIONS_FILE,
    Correction,
    read_corrections,
)
from lifelane.data.frame_names import (
    FrameIndex,
    describe_frames,
    is_augmented_copy,
    normalize_query,
)
from lifelane.data.records import FrameRecord, has_crop
from lifelane.history.manifest import History
from lifelane.history.storage import (
    open_scratch_directory,
    read_current_frames,
    read_increment,
    write_increment,
)
from lifelane.history.tombstones import make_tombstone
from lifelane.shards.format import SampleReference, derive_id, format_id


@dataclass
class Erasure:
    """A prepared erasure.

    Attributes:
        history: The history without the frames. Its directories exist, but it is not saved.
        frame_names: The paths of the erased frames in their exports.
        samples: Their crops in all versions, readable until the obsolete directories are deleted.
        corrections: The rows of corrections.csv that refer to them.
    """

    history: History
    frame_names: list[str]
    samples: list[SampleReference]
    corrections: list[Correction]


def _resolve_increment(history: History, text: str) -> int:
    """Return the number of the increment with the number or name `text`, or 0 for ""."""
    if not text:
        return 0
    increments = history.increments
    numbers = [item.number for item in increments if str(item.number) == text.lstrip("0")]
    numbers = numbers or [
        item.number for item in increments if casefold_name(item.name) == casefold_name(text)
    ]
    if len(numbers) != 1:
        options = ", ".join(f"{item.number} ({item.name})" for item in increments)
        raise LifelaneError(f"{text!r} does not identify one increment. Choose from {options}.")
    return numbers[0]


def _find_frames(index: FrameIndex, query: str, increment: int) -> list[FrameRecord]:
    if match := index.find_sample(query):
        return [match[0]]
    records = index.find_frames(query, increment)
    # Exact copies are one image, and so are the augmented copies of one original.
    identities = {
        item.group if is_augmented_copy(item.frame.name) else item.digest or item.key
        for item in records
    }
    if len(identities) > 1:
        raise LifelaneError(
            f"{query!r} is ambiguous: it matches {describe_frames(records)}. "
            "Pass its full path, its increment or a sample id."
        )
    return records


def _rewrite_increments(history: History, erased_keys: set[int]) -> History:
    increments = []
    with open_scratch_directory(history) as scratch_directory:
        for increment in history.increments:
            records = read_increment(history, increment)
            retained = [record for record in records if record.key not in erased_keys]
            if len(retained) < len(records):
                increment = write_increment(history, increment, retained, scratch_directory)
            increments.append(increment)
    return history.replace_increments(increments)


def prepare_erasure(history: History, queries: list[str], increment: str = "") -> Erasure:
    """Write the increments without the frames that `queries` name, under new directory names.

    Args:
        history: The saved history.
        queries: Frame names, as paths or their ends in any case, or sample ids.
        increment: The number or name of the increment that added the frames, if names repeat.

    Raises:
        LifelaneError: If a query is ambiguous, or matches no frame and was not erased earlier.
    """
    number, records = _resolve_increment(history, increment), read_current_frames(history)
    index = FrameIndex(records)
    erased_ids = {format_id(value) for item in history.tombstones for value in item.sample_ids}
    selected, requests = [], list(history.erasure_requests)
    for query in queries:
        # Repeating a request must not erase the next best match, unless increments were added.
        hashes = [
            derive_id(normalize_query(query), number, count)
            for count in range(len(history.increments) + 1)
        ]
        if hashes[-1] in requests or query.lower() in erased_ids:
            continue
        frames = _find_frames(index, query, number)
        if not frames and set(hashes).isdisjoint(requests):
            raise LifelaneError(
                f"{history.directory} has no frame or sample {query!r}. "
                "Pass a value from the frame or id column of predictions.csv, or a file name."
            )
        selected += frames
        requests += hashes[-1:] if frames else []

    keys = {record.key for record in selected}
    digests = {version.digest for record in selected for version in record.iter_versions()} - {0}
    erased = [
        record
        for record in records
        if record.key in keys or any(item.digest in digests for item in record.iter_versions())
    ]
    keys = {record.key for record in erased}
    versions = [version for record in erased for version in record.iter_versions()]
    corrections = [
        correction
        for correction in read_corrections(CORRECTIONS_FILE)
        if any(record.key in keys for record, _, _ in correction.find_matches(index))
    ]
    tombstones = history.tombstones + [make_tombstone(item, history.crop) for item in versions]
    history = history.model_copy(update={"tombstones": tombstones, "erasure_requests": requests})
    return Erasure(
        _rewrite_increments(history, keys) if keys else history,
        [record.location for record in erased],
        [item.sample for version in versions for item in version.annotations if has_crop(item)],
        corrections,
    )
