"""Renaming and selecting classes by `data.rename` and `data.classes`."""

import re
from difflib import get_close_matches

from lifelane.common.names import casefold_name, resolve_names, resolve_renames
from lifelane.formats.annotations import AnnotatedDataset, Annotation
from lifelane.shards.params import DataParams

UNSELECTED_REASON = "sample not in data.classes"
MIN_TYPO_SIMILARITY = 0.66  # two transposed letters in a name of three


def _is_typo(name: str, candidates: set[str]) -> bool:
    """Return whether `name` resembles one of `candidates` other than by its number."""
    others = [item for item in candidates if re.sub(r"\d", "", item) != re.sub(r"\d", "", name)]
    return bool(get_close_matches(name, others, 1, MIN_TYPO_SIMILARITY))


def list_source_names(classes: list[str], rename: dict[str, str]) -> list[str]:
    """Return names that `rename` maps to `classes`, which have already been renamed once."""
    renamed_keys = set(map(casefold_name, rename))
    spellings = {casefold_name(name): name for name in classes}
    sources = {
        new if new in classes else spellings.get(casefold_name(new)): old
        for old, new in rename.items()
    }
    return [
        sources.get(name, name) if casefold_name(name) in renamed_keys else name for name in classes
    ]


class ClassSelection:
    """The effect of `data.rename` and `data.classes` on a dataset.

    The parameters may name classes of other exports. Such a name is an error only if it resembles
    a class that the parameters do not mention, or if no class would remain.

    Attributes:
        classes: The selected classes after renaming, in label order.
        unknown_names: The names in the parameters that the dataset lacks.
    """

    def __init__(self, dataset: AnnotatedDataset, params: DataParams) -> None:
        self.unknown_names: list[str] = []
        mentioned = [*params.rename, *params.rename.values(), *params.classes]
        self._mentioned_names = set(map(casefold_name, mentioned))
        names = dataset.declared_classes + dataset.classes
        self._resolve_names(list(params.rename), names, "data.rename")
        self._renames = resolve_renames(params.rename, names)

        present = list(dict.fromkeys(map(self.rename_class, dataset.classes)))
        names = list(map(self.rename_class, names))
        requested = self._resolve_names(params.classes, names, "data.classes")
        self.classes = [name for name in requested if name in present] if requested else present
        if not self.classes:
            resolve_names(params.classes, names, "data.classes")
        self._selected = set(self.classes)

    def _resolve_names(self, requested: list[str], names: list[str], parameter: str) -> list[str]:
        keys = set(map(casefold_name, names))
        unknown = [
            name
            for name in requested
            if casefold_name(name) not in keys
            and not _is_typo(casefold_name(name), keys - self._mentioned_names)
        ]
        self.unknown_names += unknown
        return resolve_names(requested, unknown + names, parameter)

    def rename_class(self, label: str) -> str:
        return self._renames.get(label, label)

    def is_selected(self, label: str) -> bool:
        return self.rename_class(label) in self._selected

    def apply_to_dataset(self, dataset: AnnotatedDataset, lists: list[list[Annotation]]) -> None:
        """Rename and filter `dataset.classes` and the annotations in `lists`, in place."""
        dataset.classes = self.classes
        if self.unknown_names:
            dataset.notes.append(
                "data.rename or data.classes names classes that the dataset lacks: "
                f"{', '.join(dict.fromkeys(self.unknown_names))}."
            )
        for annotations in lists:
            annotations[:] = dataset.filter_annotations(
                annotations, lambda item: self.is_selected(item.label), UNSELECTED_REASON
            )
            for annotation in annotations:
                annotation.label = self.rename_class(annotation.label)
