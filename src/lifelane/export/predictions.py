"""`lifelane predict`: classify the inputs with a snapshot, and describe each one as a record."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lifelane.accel.device import select_device
from lifelane.export.inputs import AnnotationsByFrame, iter_crop_batches, read_inputs
from lifelane.export.outputs import PredictionOutput, Record
from lifelane.formats.annotations import Annotation
from lifelane.models.classifier import Classifier, ClassifierOutput, run_classifier
from lifelane.models.ood import OOD_THRESHOLD
from lifelane.models.snapshot_directory import load_snapshot


def write_predictions(
    paths: list[Path],
    boxes_path: Path | None,
    model_path: Path,
    device: str,
    output: PredictionOutput,
) -> None:
    """Write a record for each image in `paths`, or for each box in `boxes_path`."""
    with TemporaryDirectory() as scratch_directory:
        inputs = read_inputs(paths, boxes_path, Path(scratch_directory))
        output.prepare_inputs(inputs, [] if boxes_path else paths)
        classifier = Classifier(load_snapshot(model_path, select_device(device)))
        annotations = list(chain.from_iterable(inputs.values()))
        output.write_records(annotations, predict_records(inputs, classifier), classifier.classes)


def predict_records(inputs: AnnotationsByFrame, classifier: Classifier) -> list[Record]:
    """Return the record of each annotation, in order."""
    batches = iter_crop_batches(inputs, classifier.architecture, classifier.batch_size)
    annotations = list(chain.from_iterable(inputs.values()))
    return make_records(annotations, run_classifier(classifier, batches), classifier.classes)


def make_records(
    annotations: Sequence[Annotation], output: ClassifierOutput | None, classes: list[str]
) -> list[Record]:
    """Return the location, detector score, class probabilities and OOD score of each annotation.

    Without an `output`, the class and its probability are None.
    """
    has_scores = any(annotation.score is not None for annotation in annotations)
    records = [_describe_input(annotation, has_scores) for annotation in annotations]
    if output is None:
        return [
            record | {"class": None, "probability": None, "probabilities": {}} for record in records
        ]
    for record, probabilities in zip(records, output.probabilities.cpu().numpy(), strict=True):
        record.update(_describe_probabilities(probabilities, classes))
    if output.ood_scores is not None:
        for record, score in zip(records, output.ood_scores.tolist(), strict=True):
            record.update(unfamiliarity=round(score, 4), unfamiliar=score > OOD_THRESHOLD)
    return records


def _describe_input(annotation: Annotation, with_score: bool) -> Record:
    record: Record = {"image": annotation.frame.name}
    if annotation.box:
        x, y, width, height = annotation.box
        record.update(id=annotation.id, x=x, y=y, width=width, height=height)
    return record | {"score": annotation.score} if with_score else record


def _describe_probabilities(probabilities: np.ndarray, classes: list[str]) -> Record:
    probabilities = probabilities.astype(float)  # a rounded float32 would print with extra digits
    rounded = probabilities.round(6).tolist()
    return {
        "class": classes[probabilities.argmax()],
        "probability": max(rounded),
        "probabilities": dict(zip(classes, rounded, strict=True)),
    }
