"""Finding identical samples that have different labels."""

from collections import defaultdict

from lifelane.common.names import resolve_renames
from lifelane.data.records import FrameRecord
from lifelane.shards.params import DataParams

MAX_LISTED_CONFLICTS = 30


def describe_label_conflicts(records: list[FrameRecord], params: DataParams) -> list[str]:
    """Return a note on the boxes or images of equal pixels that have several labels, if any."""
    # Test sets often have a placeholder label.
    records = [record for record in records if record.split != "test"]
    labels = {annotation.label for record in records for annotation in record.annotations}
    new_names = resolve_renames(params.rename, sorted(labels))
    locations: dict[object, dict[str, str]] = defaultdict(dict)
    for record in records:
        for annotation in record.annotations:
            locations[record.digest, annotation.box][new_names[annotation.label]] = record.location
    conflicts = sorted(
        " but ".join(f"{location} is {label!r}" for label, location in sorted(items.items()))
        for items in locations.values()
        if len(items) > 1
    )
    if not conflicts:
        return []
    return [
        f"Identical samples with different labels ({len(conflicts):,}): "
        f"{'; '.join(conflicts[:MAX_LISTED_CONFLICTS])}. Correct or remove the wrong ones."
    ]
