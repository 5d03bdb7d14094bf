"""Filtering and normalization that apply to the annotations of every format."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain

from lifelane.common.errors import LifelaneError
from lifelane.common.names import (
    MAX_LISTED_NAMES,
    ClassSpellings,
    casefold_name,
    format_class_list,
    resolve_renames,
)
from lifelane.formats.annotations import (
    REASON_MISSING_TEST_IMAGE,
    REASON_NO_BOX,
    REASON_NO_LABEL,
    REASON_UNLABELED_BOX,
    AnnotatedDataset,
    Annotation,
)
from lifelane.formats.boxes import is_empty_box
from lifelane.formats.naming import UNREADABLE_IMAGE_SUFFIXES, get_suffix, is_unlabeled_name
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

REASON_CROWD = "crowd box"
REASON_EMPTY_BOX = "empty or out-of-frame box"
REASON_SEVERAL_LABELS = "label of an image with several labels"
REASON_UNREADABLE = "image in a format that Pillow cannot read"
REMEDIES = {
    REASON_CROWD: "Set iscrowd to 0 for single objects",
    REASON_EMPTY_BOX: "Correct their coordinates",
    REASON_NO_BOX: "Boxes and image labels cannot be mixed. Draw the missing boxes",
    REASON_SEVERAL_LABELS: "Give each image one label, or each label a box",
    REASON_UNREADABLE: "Convert the images to JPEG or PNG",
}
MAX_REJECTED_FRACTION = 0.25


def clean_dataset(dataset: AnnotatedDataset, params: DataParams) -> None:
    """Drop unusable, filtered and duplicate annotations, and set `dataset.classes`.

    Raises:
        LifelaneError: If a whole class, or a large share of the annotations, is unusable.
    """
    if params.source == "soda10m":  # the challenge defines its own filter, and allows no other
        _canonicalize_names(dataset)
        return
    drop_unreadable_images(dataset)
    _drop_unlabeled(dataset)
    reject_mixed_image_labels(dataset)
    dataset.reject_annotations(lambda item: item.is_crowd, REASON_CROWD)
    dataset.reject_annotations(lambda item: is_empty_box(item.box), REASON_EMPTY_BOX)
    _canonicalize_names(dataset)
    _drop_duplicates(dataset)
    selected_classes = _select_classes(dataset, params)
    _reject_multilabel_images(dataset, selected_classes)
    _validate_rejections(dataset, selected_classes, params.root)
    _apply_box_filters(dataset, params)
    labels = {annotation.label for annotation in dataset.iter_annotations()}
    if names := [name for name in dataset.classes if name not in labels]:
        dataset.notes.append(
            f"{format_class_list('Removed', names)} All their samples are dropped."
        )
        dataset.classes = [name for name in dataset.classes if name in labels]
        dataset.declared_classes += names


def drop_unreadable_images(dataset: AnnotatedDataset) -> None:
    """Drop images in formats that Pillow cannot decode, and missing test images.

    Public datasets often list their test images without distributing them.
    """

    @cache
    def is_unreadable(frame: Frame) -> bool:
        return get_suffix(frame.path) in UNREADABLE_IMAGE_SUFFIXES

    dataset.reject_annotations(lambda item: is_unreadable(item.frame), REASON_UNREADABLE)
    dataset.drop_annotations(
        lambda item: not os.path.exists(item.frame.path), REASON_MISSING_TEST_IMAGE, "test"
    )


def _drop_unlabeled(dataset: AnnotatedDataset) -> None:
    """Drop the annotations with a placeholder class, such as that of unreviewed pre-labels."""
    is_unlabeled = cache(is_unlabeled_name)
    dataset.drop_annotations(
        lambda item: not item.box and is_unlabeled(item.label), REASON_NO_LABEL
    )
    dataset.drop_annotations(lambda item: is_unlabeled(item.label), REASON_UNLABELED_BOX)


def reject_mixed_image_labels(dataset: AnnotatedDataset) -> None:
    """Reject one file's whole-image labels if another has boxes, whose crops look different."""
    if any(item.box for item in chain(dataset.splits["train"], dataset.splits["val"])):
        dataset.reject_annotations(lambda item: item.box is None, REASON_NO_BOX)


def _select_classes(dataset: AnnotatedDataset, params: DataParams) -> dict[str, str]:
    """Return the name after `data.rename` of each class that `data.classes` includes."""
    new_names = resolve_renames(params.rename, dataset.classes)
    keys = set(map(casefold_name, params.classes))
    return {old: new for old, new in new_names.items() if not keys or casefold_name(new) in keys}


def _reject_multilabel_images(dataset: AnnotatedDataset, selected_classes: dict[str, str]) -> None:
    labels = defaultdict(set)
    for item in dataset.iter_annotations():
        if item.box is None and item.label in selected_classes:
            labels[item.frame].add(selected_classes[item.label])
    if frames := {frame: None for frame, names in labels.items() if len(names) > 1}:
        dataset.reject_annotations(lambda item: item.frame in frames, REASON_SEVERAL_LABELS)
        names = [frame.name for frame in frames][:MAX_LISTED_NAMES]
        dataset.notes.append(f"Images with several labels ({len(frames):,}): {', '.join(names)}.")


def _validate_rejections(
    dataset: AnnotatedDataset, selected_classes: dict[str, str], root: str
) -> None:
    """Raise if the rejected annotations are a whole class, or a large share of train and val."""
    usable = dataset.splits["train"] + dataset.splits["val"]
    usable_counts = Counter(selected_classes.get(item.label) for item in usable)
    rejected = [pair for pair in dataset.rejected if pair[1].label in selected_classes]
    total_count = len(rejected) + usable_counts.total() - usable_counts[None]
    lost = [pair for pair in rejected if not usable_counts[selected_classes[pair[1].label]]]
    if lost:
        names = sorted({annotation.label for _, annotation in lost})[:MAX_LISTED_NAMES]
        subject = f"every annotation of {', '.join(map(repr, names))} is"
        alternative = "list the other classes in data.classes"
    elif len(rejected) > MAX_REJECTED_FRACTION * total_count:
        subject = f"{len(rejected):,} of {total_count:,} annotations are"
        alternative = "remove those annotations"
    else:
        return
    reason, count = Counter(reason for reason, _ in lost or rejected).most_common(1)[0]
    example = next(annotation for cause, annotation in lost or rejected if cause == reason)
    raise LifelaneError(
        f"{root}: {subject} unusable ({reason}: {count:,}, first in {example.frame.name}). "
        f"{REMEDIES[reason]}, or {alternative}."
    )


def _apply_box_filters(dataset: AnnotatedDataset, params: DataParams) -> None:
    def is_too_small(item: Annotation) -> bool:
        return item.box is not None and item.box[2] * item.box[3] < params.min_area

    dataset.drop_annotations(lambda item: item.is_occluded and params.drop_occluded, "occluded box")
    dataset.drop_annotations(is_too_small, "box smaller than data.min_area")


def _describe_case_variants(labels: dict[str, str]) -> list[str]:
    """Return notes on the `labels`, classes by spelling, that differ only in case."""
    notes = []
    if merged := [f"{old!r} as {new!r}" for old, new in labels.items() if old != new]:
        notes.append(f"Read {', '.join(merged[:MAX_LISTED_NAMES])}, which differ only in case.")
    classes = sorted(set(labels.values()))
    key_counts = Counter(map(casefold_name, classes))
    if names := [name for name in classes if key_counts[casefold_name(name)] > 1]:
        notes.append(f"{format_class_list('Case-sensitive', names)} data.rename can merge them.")
    return notes


def _canonicalize_names(dataset: AnnotatedDataset) -> None:
    """Merge labels, and attribute values, that differ only in case. The first spelling is kept."""
    resolve_name = cache(ClassSpellings(dataset.classes, *dataset.class_lists).resolve_name)
    labels = {}
    for annotation in dataset.iter_annotations():
        if not annotation.label:
            raise LifelaneError(
                f"{annotation.frame} has an annotation with an empty class name. Name the class."
            )
        labels[annotation.label] = annotation.label = resolve_name(annotation.label)
    for _, annotation in dataset.rejected:
        if annotation.label:
            labels[annotation.label] = annotation.label = resolve_name(annotation.label)
    classes = dict.fromkeys([*dataset.classes, *labels.values()])
    dataset.classes = list(classes) if dataset.classes else sorted(classes)
    declared_classes = map(resolve_name, chain.from_iterable(dataset.class_lists))
    dataset.declared_classes = list(dict.fromkeys(declared_classes))
    dataset.notes += _describe_case_variants(labels)
    canonicalize_attributes(dict.fromkeys(item.frame for item in dataset.iter_annotations()))


def canonicalize_attributes(frames: Iterable[Frame]) -> None:
    """Replace each attribute value by its first spelling among those that differ only in case."""
    values: dict[tuple[str, str], str] = {}
    for frame in frames:
        for key, value in frame.attributes.items():
            frame.attributes[key] = values.setdefault((key, value.casefold()), value)


def _drop_duplicates(dataset: AnnotatedDataset) -> None:
    seen_keys = set()

    def is_duplicate(annotation: Annotation) -> bool:
        key = (annotation.frame, annotation.label, annotation.box)
        was_seen = key in seen_keys
        seen_keys.add(key)
        return was_seen

    dataset.drop_annotations(is_duplicate, "repeated box")
