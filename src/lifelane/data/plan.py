"""Assigning cropped annotations to classes and experiences."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lifelane.common.errors import LifelaneError
from lifelane.data.classes import ClassSelection
from lifelane.data.scenarios import SCENARIOS, Experience, describe_scenario
from lifelane.data.splits import EVALUATION_SPLITS, hold_out_published_frames
from lifelane.formats.annotations import AnnotatedDataset, Annotation
from lifelane.shards.params import DataParams, ScenarioParams

SKIPPED_REASON = "sample not in scenario.only"
NO_CLASS_GROUP_REASON = "sample in no class group"


@dataclass
class CropPlan:
    """What the crop stage writes: `experiences`, and the evaluation splits of `dataset`."""

    dataset: AnnotatedDataset
    experiences: list[Experience]
    class_groups: list[list[str]]  # empty unless the scenario is class-incremental

    def list_unscored_classes(self, split: str) -> list[str]:
        """Return the classes that have no sample in the evaluation split `split`."""
        labels = _collect_labels(self.dataset.splits[split])
        return [name for name in self.dataset.classes if name not in labels]

    def summarize_counts(self) -> dict[str, Any]:
        """Return the sample counts and notes for manifest.json."""
        dataset = self.dataset
        return {
            "experiences": [
                {"experience": experience.number, "name": experience.name}
                | self._count_samples(experience.annotations)
                for experience in self.experiences
            ],
            "val": self._count_samples(dataset.splits["val"]),
            "test": self._count_samples(dataset.splits["test"]),
            "dropped": dict(sorted((+dataset.drop_counts).items())),
            "unscored": self.list_unscored_classes("val" if dataset.splits["val"] else "test"),
            "notes": dataset.notes,
        }

    def _count_samples(self, annotations: list[Annotation]) -> dict[str, Any]:
        counts = Counter(annotation.label for annotation in annotations)
        per_class = {name: counts[name] for name in self.dataset.classes}
        return {"size": len(annotations), "per_class": per_class}


def _collect_labels(annotations: list[Annotation]) -> set[str]:
    return {annotation.label for annotation in annotations}


def validate_shared_classes(
    dataset: AnnotatedDataset, root: str, rename_class: Callable[[str], str] = str
) -> None:
    """Reject a val split that shares no class with train: it is unlabeled or uses other names."""
    train_labels, val_labels = (
        set(map(rename_class, _collect_labels(dataset.splits[split]))) for split in ("train", "val")
    )
    if train_labels and val_labels and train_labels.isdisjoint(val_labels):
        raise LifelaneError(
            f"{root}: train and val share no class (train has {min(train_labels)!r}, val has "
            f"{min(val_labels)!r}). Use the same names in both, or map them in data.rename."
        )


def _check_class_overlap(dataset: AnnotatedDataset, root: str) -> None:
    """Reject a val split, and drop a test split, that shares no class with train."""
    validate_shared_classes(dataset, root)
    train_labels = _collect_labels(dataset.splits["train"])
    val_labels = _collect_labels(dataset.splits["val"])
    if train_labels.isdisjoint(_collect_labels(dataset.splits["test"])):
        reason = "sample in a test set that shares no class with train"
        dataset.drop_annotations(lambda _: True, reason, "test")
    labels = train_labels | val_labels | _collect_labels(dataset.splits["test"])
    dataset.classes = [name for name in dataset.classes if name in labels]


def _build_experiences(
    dataset: AnnotatedDataset, data: DataParams, scenario: ScenarioParams
) -> list[Experience]:
    """Return the scenario's experiences, and update the classes and splits of `dataset`."""
    ClassSelection(dataset, data).apply_to_dataset(dataset, list(dataset.splits.values()))
    if not dataset.splits["train"]:
        raise LifelaneError(
            f"{data.root} has no training samples (dropped: "
            f"{dict(+dataset.drop_counts) or 'none'}). "
            "Check data.source, the directory layout and the filters."
        )
    _check_class_overlap(dataset, data.root)
    is_published = data.published_splits and data.source != "history"
    if is_published and data.val_fraction and not dataset.splits["val"]:
        hold_out_published_frames(dataset, data)
    return SCENARIOS[scenario.kind](dataset, scenario)


def _select_experiences(
    dataset: AnnotatedDataset, experiences: list[Experience], selected_numbers: list[int]
) -> list[Experience]:
    """Number `experiences`, and return those in `selected_numbers` (all if it is empty)."""
    for number, experience in enumerate(experiences, 1):
        experience.number = experience.number or number
    if invalid_numbers := set(selected_numbers) - {item.number for item in experiences}:
        raise LifelaneError(
            f"parameter scenario.only lists {min(invalid_numbers)}, which is out of range. "
            f"Choose from {experiences[0].number} to {experiences[-1].number}."
        )
    selected = []
    for experience in experiences:
        if selected_numbers and experience.number not in selected_numbers:
            dataset.drop_counts[SKIPPED_REASON] += len(experience.annotations)
        elif experience.annotations:
            selected.append(experience)
        else:
            raise LifelaneError(
                f"experience {experience.number} ({experience.name}) is empty. Check the "
                "annotations and data.classes, or list the other experiences in scenario.only."
            )
    return selected


def make_plan(
    dataset: AnnotatedDataset,
    data: DataParams,
    scenario: ScenarioParams,
    stream: list[Experience] | None = None,
) -> CropPlan:
    """Return the plan for `dataset`, which is modified. `stream` is the challenge's, if any."""
    if stream:
        lists = [dataset.splits[split] for split in EVALUATION_SPLITS]
        lists += [experience.annotations for experience in stream]
        ClassSelection(dataset, data).apply_to_dataset(dataset, lists)
    experiences = stream or _build_experiences(dataset, data, scenario)
    selected = _select_experiences(dataset, experiences, scenario.only)

    class_groups = []
    if scenario.kind == "classes":
        # Experiences that scenario.only skips count too: a continued learner has seen them.
        class_groups = [
            sorted(_collect_labels(experience.annotations))
            for experience in experiences[: selected[-1].number]
        ]
        seen_classes = {name for group in class_groups for name in group}
        dataset.classes = [name for name in dataset.classes if name in seen_classes]
        dataset.drop_annotations(
            lambda annotation: annotation.label not in seen_classes,
            NO_CLASS_GROUP_REASON,
            *EVALUATION_SPLITS,
        )
    dataset.notes += describe_scenario(scenario)
    return CropPlan(dataset, selected, class_groups)
