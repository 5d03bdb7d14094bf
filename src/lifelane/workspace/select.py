"""`lifelane select`: choose the objects to label next, and describe how the pool differs."""

import heapq
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from lifelane.accel.cpu.threads import set_thread_count
from lifelane.accel.device import select_device
from lifelane.common.config import Params, read_params, section
from lifelane.common.errors import LifelaneError
from lifelane.common.names import format_count
from lifelane.common.project import PARAMS_FILE, SHARDS, validate_project
from lifelane.common.tables import print_table
from lifelane.curation import shift
from lifelane.curation.features import (
    create_untrained_snapshot,
    extract_features,
    extract_sample_features,
    open_extractor,
)
from lifelane.curation.labeled_frames import LabeledFrames
from lifelane.curation.selection import CHUNK_SIZE, compute_uncertainty, select_samples
from lifelane.data.records import TABLE_FILENAME, FrameRecord, read_table
from lifelane.export.inputs import AnnotationsByFrame, iter_crop_batches, read_inputs
from lifelane.export.outputs import PredictionOutput
from lifelane.export.predictions import make_records
from lifelane.formats.annotations import Annotation
from lifelane.history.manifest import find_history
from lifelane.history.storage import read_current_frames
from lifelane.learn.params import TopLevelParams, TrainParams
from lifelane.models.classifier import Classifier, ClassifierOutput, run_classifier
from lifelane.models.params import ModelParams
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.format import SampleReference, Split
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

MAX_REFERENCE_COUNT = 10_000  # the training samples that the pool is compared with
MAX_LISTED_CLASSES = 10
DEFAULT_CROP_SIZE = 112  # without a model or shards


def write_selection(
    paths: list[Path],
    boxes_path: Path | None,
    model_path: Path | None,
    device: str,
    count: int,
    output: PredictionOutput,
) -> None:
    """Write the records of the `count` most useful unlabeled objects, and report to stderr.

    Args:
        paths: The images, as for `lifelane predict`.
        boxes_path: Their boxes, or None for whole images.
        model_path: The model, or None to select by coverage alone.
        device: The device. In a project, "auto" is its `device` parameter.
        count: The maximum number of objects.
        output: The destination.
    """
    params = {}
    if PARAMS_FILE.is_file():
        validate_project()
        params = read_params(PARAMS_FILE)
    top_level = TopLevelParams.from_params(params)
    device = top_level.device if device == "auto" else device
    set_thread_count(section(params, "train", TrainParams).threads)
    with TemporaryDirectory() as scratch_directory:
        inputs = read_inputs(paths, boxes_path, Path(scratch_directory))
        if not inputs:
            raise LifelaneError(f"{boxes_path or paths[0]} has no object to select. Check it.")
        output.prepare_inputs(inputs, [] if boxes_path else paths)
        split = Split(SHARDS / "train") if (SHARDS / "train").is_dir() else None
        snapshot = _load_model(params, model_path, split, device)
        pool = _Pool(inputs, snapshot, split, params, device)
        classifier = Classifier.from_head(snapshot) if model_path else None
        uncertainty, predicted_counts = pool.score_objects(classifier)
        rows = select_samples(
            pool.features, uncertainty, pool.reference_features, count, top_level.seed
        )
        selected = [pool.annotations[row] for row in rows]
        predictions = _classify_features(classifier, pool.features[rows]) if classifier else None
        records = make_records(selected, predictions, snapshot.classes)
        records = [{"rank": rank} | record for rank, record in enumerate(records, 1)]
        existing_labels = pool.labeled_frames.list_labels(item.frame for item in selected)
        output.write_records(selected, records, snapshot.classes, existing_labels)
    with redirect_stdout(sys.stderr):
        pool.print_summary(selected)
        if predicted_counts and pool.references:
            _print_class_shares(pool.training_counts, predicted_counts)


def _load_model(
    params: Params, model_path: Path | None, split: Split | None, device: str
) -> Snapshot:
    if model_path:
        return load_snapshot(model_path, select_device(device))
    print("There is no trained model, so objects are selected by coverage alone.", file=sys.stderr)
    model = section(params, "model", ModelParams)
    if not split:
        return create_untrained_snapshot(model, "context", DEFAULT_CROP_SIZE, device)
    snapshot = create_untrained_snapshot(model, split.crop, split.crop_size, device)
    return replace(snapshot, architecture=replace(snapshot.architecture, bit_depth=split.bit_depth))


def _read_project_frames(params: Params) -> list[FrameRecord]:
    """Return the labeled frames of the history or, for a single export, of the shards."""
    if history := find_history(section(params, "data", DataParams)):
        return read_current_frames(history)
    return read_table(SHARDS)[0] if (SHARDS / TABLE_FILENAME).is_file() else []


def _classify_features(classifier: Classifier, features: Tensor) -> ClassifierOutput:
    chunks = (chunk.to(classifier.device) for chunk in features.split(CHUNK_SIZE))
    return run_classifier(classifier, chunks)


class _Pool:
    """The features of the objects in `inputs`, and of a random sample of the training split."""

    def __init__(
        self,
        inputs: AnnotationsByFrame,
        snapshot: Snapshot,
        split: Split | None,
        params: Params,
        device: str,
    ) -> None:
        self.annotations = list(chain.from_iterable(inputs.values()))
        self.references: list[SampleReference] = []
        self.training_counts: Counter[str] = Counter()
        digests: dict[Frame, int] = {}
        with open_extractor(params, snapshot, device) as extractor:
            batch_size = extractor.preferred_batch_size
            batches = iter_crop_batches(inputs, snapshot.architecture, batch_size, digests)
            self.features = extract_features(
                extractor, batches, len(self.annotations), "features of the pool"
            )
            self.reference_features = self.features[:0]
            if split and snapshot.architecture.accepts_crops(split):
                samples = split.list_all_samples()
                self.training_counts.update(split.classes[item.label] for item in samples)
                # Ids are hashes, so this sample is random, and mostly cached after an increment.
                self.references = heapq.nsmallest(MAX_REFERENCE_COUNT, samples, lambda x: x.id)
                self.reference_features = extract_sample_features(extractor, self.references, split)
        self.labeled_frames = LabeledFrames(_read_project_frames(params), digests)
        self._is_labeled = torch.tensor(list(map(self.labeled_frames.is_labeled, self.annotations)))

    def score_objects(self, classifier: Classifier | None) -> tuple[Tensor, Counter[str]]:
        """Return the uncertainty for `select_samples`, and the unlabeled objects' class counts."""
        uncertainty, counts = torch.ones(len(self.features)), Counter[str]()
        if classifier:
            for rows in torch.arange(len(self.features)).split(CHUNK_SIZE):
                probabilities = _classify_features(
                    classifier, self.features[rows]
                ).probabilities.cpu()
                uncertainty[rows] = compute_uncertainty(probabilities)
                labels = probabilities.argmax(1)[~self._is_labeled[rows]].tolist()
                counts.update(classifier.classes[label] for label in labels)
        # A box with a low detector score is unlikely to be an object, however uncertain its class.
        scores = [1 if item.score is None else item.score for item in self.annotations]
        uncertainty *= torch.tensor(scores).clamp(min=0)
        return uncertainty.masked_fill_(self._is_labeled, -1), counts

    def print_summary(self, selected: list[Annotation]) -> None:
        """Print the selection's size, and the share of the pool that is novel."""
        rows = (~self._is_labeled).nonzero().flatten()
        frames = format_count(len({item.frame for item in selected}), "frame")
        print(f"Selected {len(selected):,} of {format_count(len(rows), 'object')}, in {frames}.")
        if labeled_count := len(self.annotations) - len(rows):
            print(f"Skipped (already labeled): {labeled_count:,}.")
        if len(rows) == 0:
            return
        features = self.features[rows[shift.draw_query_rows(len(rows))]]
        groups = torch.tensor([sample.group for sample in self.references])
        fraction = shift.compute_novel_fraction(features, self.reference_features, groups)
        if fraction is None:
            print(
                f"Distribution shift is not measured: that requires {shift.MIN_GROUP_COUNT} groups "
                f"of training frames in {SHARDS}, cropped as the model's, but found "
                f"{len(groups.unique())}."
            )
        else:
            print(
                f"Distribution shift: {fraction:.0%} of the pool is far from all training samples, "
                f"against {shift.EXPECTED_NOVEL_FRACTION:.0%} without a shift."
            )


def _print_class_shares(training_counts: Counter[str], pool_counts: Counter[str]) -> None:
    """Print the classes whose shares differ most."""
    training_total, pool_total = training_counts.total(), pool_counts.total()
    rows = [
        (name, 100 * training_counts[name] / training_total, 100 * pool_counts[name] / pool_total)
        for name in training_counts | pool_counts
    ]
    rows.sort(key=lambda row: -abs(row[1] - row[2]))
    header = ["class", "training labels", "predicted in the pool"]
    print_table("Class shares (%), largest difference first", header, rows[:MAX_LISTED_CLASSES])
