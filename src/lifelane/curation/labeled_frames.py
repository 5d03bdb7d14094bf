"""Recognizing the frames and boxes of a pool that the project has already labeled."""

from collections.abc import Iterable, Mapping

from lifelane.data.corrections import find_successor
from lifelane.data.records import FrameRecord
from lifelane.export.prelabels import Prelabel
from lifelane.formats.annotations import Annotation
from lifelane.shards.images import Frame


class LabeledFrames:
    """The frames of a pool that have the same pixels as one of `records`.

    Args:
        records: The project's labeled frames.
        digests: The result of `compute_image_digest` for each frame of the pool.
    """

    def __init__(self, records: Iterable[FrameRecord], digests: Mapping[Frame, int]) -> None:
        records_by_digest = {record.digest: record for record in records}
        self._records: dict[Frame, FrameRecord] = {
            frame: records_by_digest[digest]
            for frame, digest in digests.items()
            if digest in records_by_digest
        }

    def is_labeled(self, annotation: Annotation) -> bool:
        """Return whether a labeled box of the same frame covers the object of `annotation`."""
        record = self._records.get(annotation.frame)
        return bool(record and find_successor(annotation, record))

    def list_labels(self, frames: Iterable[Frame]) -> list[Prelabel]:
        """Return the existing labels of `frames`, which an export without them would remove."""
        return [
            Prelabel(frame, annotation.box, annotation.source_label, {})
            for frame in dict.fromkeys(frames)
            if frame in self._records
            for annotation in self._records[frame].annotations
        ]
