"""Inputs of the regression check, built from which samples each model classifies correctly."""

from dataclasses import asdict

from lifelane.evaluation.check import check_regressions
from lifelane.evaluation.check_result import CheckContext, ModelReference
from lifelane.evaluation.params import CheckParams

MODEL = ModelReference("b" * 64, "increment 2 (february)")
BASELINE = ModelReference("a" * 64, "increment 1 (january)", release=1)


def make_records(labels, was_correct, is_correct, groups=None, set_names=None):
    return [
        {
            "set": "current" if set_names is None else set_names[index],
            "id": f"{index:016x}",
            "group": str(index if groups is None else groups[index]),
            "frame": f"{index}.png",
            "box": None,
            "label": str(label),
            "previous_prediction": str(label) if was_correct[index] else "other",
            "prediction": str(label) if is_correct[index] else "other",
            "probability": 0.9,
        }
        for index, label in enumerate(labels)
    ]


def make_details(records, classes=None, previous_classes=None, **context_fields):
    """Return details.json for two models that by default have the classes of `records`."""
    labels = sorted({record["label"] for record in records})
    context = CheckContext(MODEL, classes or labels, BASELINE, "c" * 64, **context_fields)
    return {"check": asdict(context), "previous": {"classes": previous_classes or labels}}


def run_check(records, **details_fields):
    return check_regressions(records, make_details(records, **details_fields), CheckParams())
