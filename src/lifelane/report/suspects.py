"""The training labels that the train stage lists as probably wrong."""

import csv
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lifelane.common.tables import unescape_formula
from lifelane.report.crops import find_samples
from lifelane.shards.format import SampleReference, Split


@dataclass(frozen=True)
class Suspect:
    sample: SampleReference
    label: str
    suggested_label: str
    margin: float


def read_suspects(path: Path, split: Split, flagged_classes: Collection[str]) -> list[Suspect]:
    """Return the suspects in `path`, or none if the method wrote no such file.

    Those that involve one of `flagged_classes` come first, starting with the newest increment.
    """
    if not path.is_file():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    samples, class_names = find_samples(split, {row["id"] for row in rows}), set(split.classes)
    suspects = []
    for row in rows:
        if sample := samples.get(row["id"]):
            name = row["label"] if row["label"] in class_names else unescape_formula(row["label"])
            suspects.append(
                Suspect(sample, split.classes[sample.label], name, float(row["margin"]))
            )

    def get_priority(suspect: Suspect) -> int:
        is_involved = suspect.label in flagged_classes or suspect.suggested_label in flagged_classes
        return suspect.sample.increment if is_involved else 0

    return sorted(suspects, key=get_priority, reverse=True)
