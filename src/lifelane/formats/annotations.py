"""The format-independent annotations that every reader returns."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from lifelane.common.names import make_natural_sort_key
from lifelane.shards.format import SPLITS, SampleReference
from lifelane.shards.images import Box, Frame

# Drop reasons are keys in manifest.json. Each names what it counts.
REASON_NO_BOX = "annotation without a box"
REASON_NO_LABEL = "image without a label"
REASON_UNLABELED_BOX = "box without a label"
REASON_NO_LABEL_FILE = "frame without a label file"
REASON_MISSING_TEST_IMAGE = "test sample whose image is missing"


@dataclass(slots=True, eq=False)
class Annotation:
    """A labeled box, or a labeled whole image."""

    frame: Frame
    label: str
    box: Box | None = None  # None for the whole image
    id: object = None  # the COCO annotation id, or the 1-based index of the box in its file
    is_crowd: bool = False
    is_occluded: bool = False
    score: float | None = None  # a detector's confidence
    source_label: str = ""  # the label in the dataset; set by cropping
    sample: SampleReference = field(init=False, repr=False)  # the crop; set by cropping


@dataclass
class AnnotatedDataset:
    """The annotations of each split, and a record of what was dropped.

    Attributes:
        splits: The annotations, by split name.
        classes: The class names in label order. Set by cleaning, unless the format fixes them.
        declared_classes: The listed classes, even without annotations. Set by cleaning.
        class_lists: The class names in each file or directory that lists them.
        listed_frames: The frames of train and val whose annotations were read, even if empty.
        drop_counts: The number of dropped items, by reason.
        rejected: The annotations of train and val that are unusable, each with the reason.
        notes: Messages for the user about how the dataset was interpreted.
        is_synthetic: Whether this is the generated demo dataset.
        declared_split: The split that the annotation file gave to the only subset, which is now
            train. It is "" for several subsets, and for formats without such a file.
        bit_depth: The scale of its images with more than 8 bits, or 0 if it has none.
    """

    splits: dict[str, list[Annotation]] = field(
        default_factory=lambda: {split: [] for split in SPLITS}
    )
    classes: list[str] = field(default_factory=list)
    declared_classes: list[str] = field(default_factory=list)
    class_lists: list[list[str]] = field(default_factory=list)
    listed_frames: list[Frame] = field(default_factory=list)
    drop_counts: Counter[str] = field(default_factory=Counter)
    rejected: list[tuple[str, Annotation]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_synthetic: bool = False
    bit_depth: int = 0
    declared_split: str = ""

    def iter_annotations(self) -> Iterator[Annotation]:
        return chain.from_iterable(self.splits.values())

    def record_frames(self, split: str, frames: Iterable[Frame]) -> None:
        """Add to `listed_frames`. Test frames are skipped, as their labels are often withheld."""
        if split != "test":
            self.listed_frames += frames

    def sort_by_frame_name(self) -> None:
        frames = {annotation.frame for annotation in self.iter_annotations()}
        keys = {frame: make_natural_sort_key(frame.name) for frame in frames}
        for annotations in self.splits.values():
            annotations.sort(key=lambda annotation: keys[annotation.frame])

    def reject_annotation(self, split: str, annotation: Annotation, reason: str) -> None:
        """Count an unusable `annotation`, which is not in `splits`, and record it for cleaning."""
        self.drop_counts[reason] += 1
        if split != "test":
            self.rejected.append((reason, annotation))

    def reject_annotations(self, is_unusable: Callable[[Annotation], bool], reason: str) -> None:
        """Remove the matching annotations from all splits, through `reject_annotation`."""
        for split, annotations in self.splits.items():
            self.splits[split] = []
            for annotation in annotations:
                if is_unusable(annotation):
                    self.reject_annotation(split, annotation, reason)
                else:
                    self.splits[split].append(annotation)

    def filter_annotations(
        self, annotations: list[Annotation], should_keep: Callable[[Annotation], bool], reason: str
    ) -> list[Annotation]:
        """Return the `annotations` that satisfy `should_keep`; count the rest under `reason`."""
        retained = list(filter(should_keep, annotations))
        self.drop_counts[reason] += len(annotations) - len(retained)
        return retained

    def drop_annotations(
        self, should_drop: Callable[[Annotation], bool], reason: str, *splits: str
    ) -> None:
        """Remove matching annotations from `splits` (default: all); count them under `reason`."""
        for split in splits or SPLITS:
            self.splits[split] = self.filter_annotations(
                self.splits[split], lambda annotation: not should_drop(annotation), reason
            )


def hash_file_name(name: str, seed: object) -> float:
    """Return a pseudorandom number in [0, 1) from `seed` and `name`, ignoring case and suffix.

    Unlike a draw from a generator, it does not change when other files are added to the dataset.
    """
    stem = posixpath.splitext(name)[0].strip().casefold()
    return int.from_bytes(hashlib.sha256(f"{seed}/{stem}".encode()).digest()[:6]) / 2**48
