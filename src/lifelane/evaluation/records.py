"""The per-sample records of predictions.json and predictions.csv."""

from typing import NotRequired, TypedDict

from lifelane.common.tables import Row, format_csv

BOX_COLUMNS = ("x", "y", "width", "height")


class PredictionRecord(TypedDict):
    """One evaluation sample, with the predictions of the final and the previous model."""

    set: str  # `current`, or the name of a history's increment or of a retained evaluation set
    sample: int  # index in the shards that contain it
    id: str
    group: str
    frame: str
    box: list[int] | None
    attributes: dict[str, str]
    label: str
    prediction: str
    probability: float
    unfamiliarity: NotRequired[float]  # out-of-distribution score
    previous_prediction: NotRequired[str]  # an erased release has none for newer samples
    best_prediction: NotRequired[str | None]  # of the set's best release, if it beats the baseline


def is_regressed(record: PredictionRecord) -> bool:
    """Return whether only the previous model classifies the sample correctly."""
    label = record["label"]
    return record["previous_prediction"] == label and record["prediction"] != label


def format_records_csv(records: list[PredictionRecord]) -> str:
    """Return `records` as CSV, with four columns for the box and one for each attribute."""
    scalar_keys = [key for key in max(records, key=len) if key not in ("box", "attributes")]
    attribute_keys = sorted({key for record in records for key in record["attributes"]})
    fixed_titles = [*scalar_keys, *BOX_COLUMNS]
    attribute_titles = [f"frame {key}" if key in fixed_titles else key for key in attribute_keys]
    rows: list[Row] = [fixed_titles + attribute_titles]
    for record in records:
        scalars = [record.get(key) for key in scalar_keys]
        box = record["box"] or (None,) * len(BOX_COLUMNS)
        attributes = [record["attributes"].get(key, "") for key in attribute_keys]
        rows.append([*scalars, *box, *attributes])
    return format_csv(rows)
