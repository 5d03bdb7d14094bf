"""The data that the page's scripts display: samples, their crops, and confusion counts."""

from collections import defaultdict
from itertools import count
from typing import Any

from lifelane.evaluation.records import PredictionRecord
from lifelane.report import selection
from lifelane.report.crops import encode_crop, find_samples
from lifelane.report.results import RunResults
from lifelane.report.statistics import ClassStatistics, list_confusion_pairs
from lifelane.report.suspects import Suspect
from lifelane.shards.format import format_id

type Card = dict[str, Any]  # one sample of a gallery; gallery.js lists the keys


def build_gallery_data(
    results: RunResults,
    classes: list[ClassStatistics],
    regressed: list[PredictionRecord],
    suspects: list[Suspect],
) -> dict[str, Any]:
    """Return the JSON document that the page embeds.

    Class and set names are indices into its `names`, so that long names do not inflate the page.
    That list starts with `classes`.
    """
    name_indices: dict[str, int] = defaultdict(count(len(classes)).__next__)
    name_indices.update({item.name: index for index, item in enumerate(classes)})

    def make_record_card(record: PredictionRecord) -> Card:
        card: Card = {
            "id": record["id"],
            "frame": record["frame"],
            "box": record["box"],
            "label": name_indices[record["label"]],
            "prediction": name_indices[record["prediction"]],
            "probability": record["probability"],
        }
        if results.has_named_sets:
            card["set"] = name_indices[record["set"]]
        if "previous_prediction" in record:
            card["baseline"] = name_indices[record["previous_prediction"]]
        if best_prediction := record.get("best_prediction"):
            card["best"] = name_indices[best_prediction]
        return card

    def make_suspect_card(suspect: Suspect) -> Card:
        metadata = suspect.sample.read_metadata()
        card: Card = {
            "id": format_id(suspect.sample.id),
            "frame": metadata["frame"],
            "box": metadata["box"],
            "label": name_indices[suspect.label],
            "suggestion": name_indices[suspect.suggested_label],
            "margin": suspect.margin,
        }
        if increment_name := results.increment_names.get(suspect.sample.increment):
            card["set"] = name_indices[increment_name]
        return card

    mistakes = selection.select_mistakes(results.records)
    examples = selection.select_class_examples(results.records)
    cropped_records = [*mistakes[: selection.MAX_MISTAKE_CROPS], *regressed, *examples]
    cropped_ids = {record["id"] for record in cropped_records}
    crops = {
        sample_id: encode_crop(sample, split.crop)
        for split in results.open_evaluation_splits()
        for sample_id, sample in find_samples(split, cropped_ids).items()
    }
    for suspect in suspects:
        crops[format_id(suspect.sample.id)] = encode_crop(suspect.sample, results.train_split.crop)
    document = {
        "mistakes": list(map(make_record_card, mistakes)),
        "regressed": list(map(make_record_card, regressed)),
        "suspects": list(map(make_suspect_card, suspects)),
        "examples": list(map(make_record_card, examples)),
        "crops": crops,
        "labeled_counts": [item.labeled_count for item in classes],
        "confusions": [
            [name_indices[label], name_indices[prediction], pair_count]
            for label, prediction, pair_count in list_confusion_pairs(classes)
        ],
    }
    return document | {"names": list(name_indices)}
