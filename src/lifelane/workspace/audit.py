"""`lifelane audit`: rank the labels of a split by how likely they are to be wrong."""

import sys
from pathlib import Path

import numpy as np

from lifelane.accel.cpu.threads import set_thread_count
from lifelane.accel.device import select_device
from lifelane.common.config import Params, read_params, section
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest, write_file
from lifelane.common.names import format_class_list, format_count
from lifelane.common.project import PARAMS_FILE, SHARDS, get_checkpoint_directory, validate_project
from lifelane.curation.audit import audit_labels, format_audit_csv
from lifelane.curation.features import (
    create_untrained_snapshot,
    extract_sample_features,
    freeze_snapshot,
    open_extractor,
)
from lifelane.data.classes import list_source_names
from lifelane.data.corrections import CORRECTIONS_FILE
from lifelane.export.outputs import write_text
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.feature_method import FeatureMethod
from lifelane.methods.registry import load_methods
from lifelane.models.params import ModelParams
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams
from lifelane.workspace.dvc_status import LOCK_FILE, validate_results_are_current
from lifelane.workspace.evaluation_results import SNAPSHOT_DIRECTORY, find_current_snapshot


def write_audit(split_name: str, output_path: Path | None) -> None:
    """Write the ranked labels of `split_name` as CSV, and print a summary to stderr.

    Raises:
        LifelaneError: If the shards are missing or out of date, no label can be cross-validated,
            or `output_path` holds anything but an unedited audit.
    """
    validate_project()
    if output_path:
        _validate_output_path(output_path)
    if LOCK_FILE.is_file():
        validate_results_are_current(("crop",))
    params, split = read_params(PARAMS_FILE), Split(SHARDS / split_name)
    config = ResolvedConfig.from_params(params, load_methods(Path()))
    set_thread_count(config.train.threads)
    samples = split.list_all_samples()
    audited_ids = {sample.id for sample in samples}
    if not samples:
        raise LifelaneError(f"{split.directory} has no samples. Choose another --split.")
    if split_name != "train":
        samples += Split(SHARDS / "train").list_all_samples()

    snapshot = _select_backbone(params, config, split)
    with open_extractor(params, snapshot, config.device) as extractor:
        features = extract_sample_features(extractor, samples, split).to(snapshot.weight.device)
        class_counts = np.bincount([item.label for item in samples], minlength=len(split.classes))
        results = audit_labels(samples, features, class_counts)
    results = [result for result in results if result.sample.id in audited_ids]
    if not results:
        raise LifelaneError(
            f"{split.directory}: no label can be cross-validated. The audit requires two classes, "
            "and samples of a class in several groups of frames. Add labeled frames."
        )
    # data.rename also applies to the rows that are pasted into corrections.csv.
    class_names = list_source_names(split.classes, section(params, "data", DataParams).rename)
    text = format_audit_csv(results, class_names)
    if output_path:
        _validate_output_path(output_path)  # it may have been edited meanwhile
    write_text(text, output_path)
    if output_path:
        write_file(_get_marker_path(output_path), "")
    suspect_count = sum(result.margin > 0 for result in results)
    labels = format_count(len(results), "label")
    summary = f"Ranked {labels}. For {suspect_count:,}, another class is more probable."
    if omitted_ids := audited_ids - {result.sample.id for result in results}:
        names = sorted({split.classes[item.label] for item in samples if item.id in omitted_ids})
        summary += f" Omitted {len(omitted_ids):,}, whose class has too few groups of frames."
        summary += f" {format_class_list('Omitted', names)}"
    print(summary, file=sys.stderr)


def _select_backbone(params: Params, config: ResolvedConfig, split: Split) -> Snapshot:
    """Return a backbone that has not been trained on the labels for long, if there is one.

    A fine-tuned backbone has memorized the wrong labels too, so the default pretrained one replaces
    it. A project with other `model.weights` may have no access to that, and uses its own.
    """
    is_feature_method = issubclass(config.method_class, FeatureMethod)
    model = section(params, "model", ModelParams)
    if not is_feature_method and model.weights == "pretrained":
        model = ModelParams(precision=model.precision)
    else:
        if find_current_snapshot():
            snapshot = load_snapshot(SNAPSHOT_DIRECTORY, select_device(config.device))
            if snapshot.architecture.accepts_crops(split):
                return freeze_snapshot(snapshot)
        model = ModelParams(**config.model.model_dump())
    return create_untrained_snapshot(model, split.crop, split.crop_size, config.device)


def _validate_output_path(path: Path) -> None:
    if path.resolve() == CORRECTIONS_FILE.resolve():
        raise LifelaneError(
            f"--output {path} would apply every suggestion unreviewed. Choose another path, and "
            "copy the rows that you accept."
        )
    if path.exists() and not (path.is_file() and _is_replaceable(path)):
        raise LifelaneError(
            f"--output {path} exists, and cannot be verified as an unedited audit. Choose "
            "another path, or delete it."
        )


def _is_replaceable(path: Path) -> bool:
    return not path.stat().st_size or _get_marker_path(path).exists()


def _get_marker_path(path: Path) -> Path:
    """Return the empty file that shows that an audit had exactly the content of `path`."""
    return get_checkpoint_directory() / "audits" / compute_file_digest(path)
