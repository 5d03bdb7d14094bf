"""Scenarios, which partition the training annotations into a sequence of experiences."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import accumulate, chain, pairwise, repeat, takewhile

import numpy as np

from lifelane.common.errors import LifelaneError
from lifelane.common.grouping import group_by_key
from lifelane.common.names import make_natural_sort_key, resolve_names
from lifelane.formats.annotations import AnnotatedDataset, Annotation
from lifelane.shards.images import Frame
from lifelane.shards.params import ScenarioParams

INTERVAL_FORMATS = {
    "hour": "%Y-%m-%d %Hh",
    "day": "%Y-%m-%d",
    "week": "%G-W%V",
    "month": "%Y-%m",
    "year": "%Y",
}
UNLISTED_REASON = "sample not in scenario.order"


@dataclass
class Experience:
    """One segment of the training stream."""

    name: str
    annotations: list[Annotation]
    number: int = 0  # from 1; unless the scenario sets it, the position in the stream


def _is_sorted_by_class(annotations: list[Annotation]) -> bool:
    """Return whether the label changes less than a fifth as often as it would in random order."""
    labels = [annotation.label for annotation in annotations]
    expected_changes = len(labels) - sum(n * n for n in Counter(labels).values()) / len(labels)
    change_count = sum(first != second for first, second in pairwise(labels))
    return change_count < max(expected_changes / 5, len(set(labels)))


def split_by_increment(dataset: AnnotatedDataset, params: ScenarioParams) -> list[Experience]:
    """Return one experience per increment that has training samples, with the increment's number.

    Samples that are sorted by class are shuffled by id, since a single pass would forget classes.
    """
    groups = group_by_key(dataset.splits["train"], lambda item: item.sample.increment)
    for annotations in groups.values():
        if _is_sorted_by_class(annotations):
            annotations.sort(key=lambda annotation: annotation.sample.id)
    return [Experience(f"increment {number}", groups[number], number) for number in sorted(groups)]


def resolve_attribute_keys(dataset: AnnotatedDataset, params: ScenarioParams) -> list[str]:
    """Return `params.by` as the training frames spell it."""
    keys = {key for annotation in dataset.splits["train"] for key in annotation.frame.attributes}
    return resolve_names(params.by, sorted(keys), "scenario.by")


def _select_with_attributes(
    dataset: AnnotatedDataset, params: ScenarioParams
) -> tuple[list[Annotation], list[str]]:
    """Return the training annotations that have all attributes in `params.by`, and their keys."""
    keys = resolve_attribute_keys(dataset, params)
    selected = dataset.filter_annotations(
        dataset.splits["train"],
        lambda annotation: annotation.frame.attributes.keys() >= set(keys),
        f"sample in a frame without {' or '.join(keys)}",
    )
    return selected, keys


def split_by_attribute(dataset: AnnotatedDataset, params: ScenarioParams) -> list[Experience]:
    """Return one experience per combination of values of the attributes in `params.by`."""
    annotations, keys = _select_with_attributes(dataset, params)
    groups = group_by_key(
        annotations, lambda annotation: "/".join(annotation.frame.attributes[key] for key in keys)
    )
    names = resolve_names(params.order, groups, "scenario.order")
    names = names or sorted(groups, key=make_natural_sort_key)
    dataset.drop_counts[UNLISTED_REASON] += sum(len(groups[name]) for name in groups.keys() - names)
    return [Experience(name, groups[name]) for name in names]


def _parse_timestamp(frame: Frame, keys: list[str]) -> datetime:
    """Return the UTC time that the attributes `keys` specify, as Unix time or year first."""
    text = " ".join(frame.attributes[key] for key in keys)
    if re.fullmatch(r"\d{10}(\.\d+)?", text):  # Unix time in seconds
        return datetime.fromtimestamp(float(text), UTC)
    if re.fullmatch(r"\d{13}", text):  # Unix time in milliseconds
        return datetime.fromtimestamp(int(text) / 1000, UTC)
    iso_text = re.sub(
        r"^(\d{4})[-/.:](\d\d?)[-/.:](\d\d?)",
        lambda match: "{}-{:0>2}-{:0>2}".format(*match.groups()),
        text,
    )
    try:
        timestamp = datetime.fromisoformat(re.sub(r" +(\d:)", r" 0\1", iso_text))  # pads the hour
    except ValueError:
        raise LifelaneError(
            f"{frame.name}: the timestamp {text!r} is ambiguous or invalid. "
            "Write it year first, as in 2024-01-31 17:05:00."
        ) from None
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def split_by_time(dataset: AnnotatedDataset, params: ScenarioParams) -> list[Experience]:
    """Return one experience per calendar interval `params.every`, in chronological order."""
    annotations, keys = _select_with_attributes(dataset, params)
    get_timestamp = cache(lambda frame: _parse_timestamp(frame, keys))
    annotations.sort(key=lambda annotation: get_timestamp(annotation.frame))
    name_format = INTERVAL_FORMATS[params.every]
    groups = group_by_key(
        annotations, lambda annotation: get_timestamp(annotation.frame).strftime(name_format)
    )
    return [Experience(name, group) for name, group in groups.items()]


def split_into_chunks(dataset: AnnotatedDataset, params: ScenarioParams) -> list[Experience]:
    """Return `params.chunks` contiguous experiences whose sizes differ by at most one."""
    annotations = dataset.splits["train"]
    if params.chunks > len(annotations):
        raise LifelaneError(
            f"parameter scenario.chunks is {params.chunks}, but there are only "
            f"{len(annotations)} training samples. Reduce it."
        )
    boundaries = [index * len(annotations) // params.chunks for index in range(params.chunks + 1)]
    return [
        Experience(f"chunk {number}", annotations[start:end])
        for number, (start, end) in enumerate(pairwise(boundaries), 1)
    ]


def split_by_class_group(dataset: AnnotatedDataset, params: ScenarioParams) -> list[Experience]:
    """Return class-incremental experiences of `params.first`, then `params.steps` classes."""
    if min(params.steps) < 1:
        raise LifelaneError(
            f"parameter scenario.steps is {params.steps}: each step must add at least 1 class."
        )
    training_labels = {annotation.label for annotation in dataset.splits["train"]}
    classes = [name for name in dataset.classes if name in training_labels]
    class_order = resolve_names(params.order, classes, "scenario.order")
    if not class_order and params.seed != "sorted":
        # The standard class order in the literature is the legacy generator's for the seed 1993.
        permutation = np.random.RandomState(params.seed).permutation(len(classes))
        class_order = [classes[index] for index in permutation]
    class_order = class_order or sorted(classes)

    group_sizes = chain([params.first], params.steps, repeat(params.steps[-1]))
    starts = takewhile(lambda start: start < len(class_order), accumulate(group_sizes, initial=0))
    group_by_class = {
        name: f"classes {start + 1}-{end}"
        for start, end in pairwise([*starts, len(class_order)])
        for name in class_order[start:end]
    }
    annotations = dataset.filter_annotations(
        dataset.splits["train"],
        lambda annotation: annotation.label in group_by_class,
        UNLISTED_REASON,
    )
    groups = group_by_key(annotations, lambda annotation: group_by_class[annotation.label])
    return [Experience(name, groups[name]) for name in dict.fromkeys(group_by_class.values())]


SCENARIOS = {
    "increments": split_by_increment,
    "attribute": split_by_attribute,
    "time": split_by_time,
    "chunks": split_into_chunks,
    "classes": split_by_class_group,
}

# For each value of `scenario.kind`: what its experiences are, and the parameters that it reads.
SCENARIO_DESCRIPTIONS = {
    "challenge": ("the challenge's six recordings", ()),
    "increments": ("one per increment", ()),
    "attribute": ("one per attribute value", ("by", "order")),
    "time": ("one per time interval", ("by", "every")),
    "chunks": ("equal parts of the training data", ("chunks",)),
    "classes": ("groups of classes", ("first", "steps", "seed", "order")),
}


def describe_scenario(params: ScenarioParams) -> list[str]:
    """Return notes on how the experiences are formed and on ignored non-default parameters."""
    description, used_keys = SCENARIO_DESCRIPTIONS[params.kind]
    values, defaults = params.model_dump(), ScenarioParams().model_dump()
    settings = ", ".join(f"scenario.{key}: {values[key]}" for key in ("kind", *used_keys))
    notes = [f"The experiences are {description} ({settings})."]
    for key, value in values.items():
        if key not in ("kind", "only", *used_keys) and value != defaults[key]:
            scenarios = [name for name, (_, keys) in SCENARIO_DESCRIPTIONS.items() if key in keys]
            notes.append(
                f"scenario.{key} is not used by scenario.kind {params.kind}, "
                f"only by {' or '.join(scenarios)}."
            )
    return notes
