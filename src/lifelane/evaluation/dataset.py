"""The evaluation set: the current split, plus the sets retained from earlier increments."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.names import ClassSpellings, resolve_renames
from lifelane.common.project import CURRENT_SET_NAME, RETAINED_SETS_DIRECTORY
from lifelane.shards.evaluation_split import EvaluateParams
from lifelane.shards.format import (
    MANIFEST_FILENAME,
    METADATA_KEYS,
    SampleReference,
    Split,
    compute_crop_hashes,
)

MAX_ATTRIBUTE_VALUES = 24  # an attribute with more values is an identifier, not a condition
NON_CONDITION_KEYS = {*METADATA_KEYS, "time", "file_name_old"}
MIN_BOX_AREAS = {"large": 96**2, "medium": 32**2, "small": 0}  # COCO's size classes


def load_retained_splits(params: EvaluateParams) -> list[Split]:
    """Return the retained evaluation sets that `evaluate.kept` names."""
    for name in params.kept:
        if Path(name).name != name or not (RETAINED_SETS_DIRECTORY / name).is_dir():
            raise LifelaneError(
                f"parameter evaluate.kept: {RETAINED_SETS_DIRECTORY} has no set {name!r}. "
                "Run `dvc pull`, or remove the name from the list."
            )
    return [Split(RETAINED_SETS_DIRECTORY / name) for name in params.kept]


def format_increment_title(number: int, name: str) -> str:
    """Return the name of an increment's evaluation set, such as `increment 2 (february)`."""
    return f"increment {number} ({name})"


class EvaluationSet:
    """The samples of several splits, with labels that index one shared list of classes.

    Args:
        split: The validation or test split of the current dataset.
        retained_splits: The evaluation sets retained from earlier increments, oldest first.
        trained_hashes: The crop hashes that a continued learner was trained on. If given, those
            crops are excluded, as are crops that an earlier set already contains.

    Attributes:
        set_names: For each sample, the name of its retained set or of its history's increment.
        source_indices: For each sample, its index in the shards that contain it.
        excluded_counts: The number of excluded samples, by reason.
        conditions: For each attribute that metrics are broken down by, every sample's value.

    Raises:
        LifelaneError: If no sample remains.
    """

    def __init__(
        self,
        split: Split,
        retained_splits: Iterable[Split] = (),
        trained_hashes: np.ndarray | None = None,
    ) -> None:
        self.split, self.classes = split, list(split.classes)
        self.samples: list[SampleReference] = []
        self.set_names: list[str] = []
        self.source_indices: list[int] = []
        self.excluded_counts: Counter[str] = Counter()
        sources = {source.directory.name: source for source in retained_splits}
        sources[CURRENT_SET_NAME] = split
        self.retained_set_names = list(sources)[:-1]

        labels, seen_hashes = [], np.empty(0, np.int64)
        for set_name, source in sources.items():
            samples = source.list_samples()
            indices = list(range(len(samples)))
            if trained_hashes is not None:
                hashes = compute_crop_hashes(samples)
                indices = self._select_unseen_indices(hashes, trained_hashes, seen_hashes)
                seen_hashes = np.append(seen_hashes, hashes)
            increment_names = read_increment_titles(source) if source is split else {}
            label_map = self.register_classes(source.classes)
            labels.append(label_map[[samples[index].label for index in indices]])
            self.samples += [samples[index] for index in indices]
            self.set_names += [
                increment_names.get(samples[index].increment, set_name) for index in indices
            ]
            self.source_indices += indices
        if not self.samples:
            raise LifelaneError(
                f"{split.directory} has no samples to evaluate: the dataset has no labeled "
                f"{split.directory.name} split, or the learner was trained on all of it. "
                "Set evaluate.split to the other split, or add this split to the dataset."
            )
        self.labels = np.concatenate(labels)
        self.metadata: list[dict[str, Any]] = [sample.read_metadata() for sample in self.samples]
        self.conditions = self._build_conditions()

    def register_classes(self, names: list[str]) -> np.ndarray:
        """Return the labels of `names`, ignoring case, and append unknown names to `classes`.

        A retained set or a continued learner can have classes that the current dataset lacks.
        """
        spellings = list(map(ClassSpellings(self.classes, names).resolve_name, names))
        existing_names = set(self.classes)
        self.classes += dict.fromkeys(name for name in spellings if name not in existing_names)
        labels = {name: label for label, name in enumerate(self.classes)}
        return np.array([labels[name] for name in spellings], int)

    def rename_earlier_classes(self, names: list[str], rename: Mapping[str, str]) -> list[str]:
        """Return the current names of an earlier model's classes.

        `rename`, the value of `data.rename`, applies to those that no longer exist.
        """
        classes = self.split.classes
        spellings = ClassSpellings(classes, names)
        rename = {old: rename[old] for old in rename if spellings.resolve_name(old) not in classes}
        new_names = resolve_renames(rename, names)
        labels = self.register_classes([new_names[name] for name in names])
        return [self.classes[label] for label in labels]

    def _select_unseen_indices(
        self, hashes: np.ndarray, trained_hashes: np.ndarray, seen_hashes: np.ndarray
    ) -> list[int]:
        """Return the indices of the `hashes` in neither other array, and count the rest."""
        is_trained = np.isin(hashes, trained_hashes)
        is_duplicate = np.isin(hashes, seen_hashes) & ~is_trained
        # The reasons are keys in details.json.
        self.excluded_counts["sample that the saved learner was trained on"] += int(
            is_trained.sum()
        )
        self.excluded_counts["sample that an earlier evaluation set contains"] += int(
            is_duplicate.sum()
        )
        return np.flatnonzero(~is_trained & ~is_duplicate).tolist()

    def _build_conditions(self) -> dict[str, np.ndarray]:
        columns = {}
        for key in sorted({key for entry in self.metadata for key in entry} - NON_CONDITION_KEYS):
            values = [entry.get(key, "unknown") for entry in self.metadata]
            if len(set(values)) <= MAX_ATTRIBUTE_VALUES:
                columns[key] = values
        if any(entry["box"] for entry in self.metadata):
            columns["box size"] = [_classify_box_size(entry["box"]) for entry in self.metadata]
        if len(set(self.set_names)) > 1:
            columns["evaluation set"] = self.set_names
        # Alternate groups form two halves: one to tune hyperparameters on, one to confirm them.
        first_frames: dict[int, str] = {}
        frame_names = [
            first_frames.setdefault(sample.group, entry["frame"])
            for sample, entry in zip(self.samples, self.metadata, strict=True)
        ]
        _, frame_indices = np.unique(frame_names, return_inverse=True)
        columns["half"] = ["confirm" if index % 2 else "tune" for index in frame_indices]
        return {key: np.array(values) for key, values in columns.items()}


def read_increment_titles(split: Split) -> dict[int, str]:
    """Return the set name of each increment by number, if `split` was assembled from a history."""
    path = split.directory.parent / MANIFEST_FILENAME
    increments = read_json(path).get("increments", []) if path.exists() else []
    return {
        entry["number"]: format_increment_title(entry["number"], entry["name"])
        for entry in increments
    }


def _classify_box_size(box: list[int] | None) -> str:
    if not box:
        return "whole image"
    _, _, width, height = box
    return next(name for name, min_area in MIN_BOX_AREAS.items() if abs(width * height) >= min_area)
