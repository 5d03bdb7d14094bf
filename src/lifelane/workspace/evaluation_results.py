"""Reading the results of the evaluate stage, and running the regression check on them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lifelane.common.config import Params, section
from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest
from lifelane.common.garbage_collection import disable_garbage_collection
from lifelane.common.names import make_natural_sort_key
from lifelane.common.outputs import EVALUATE_OUTPUT, TRAIN_OUTPUT
from lifelane.evaluation.check import check_regressions
from lifelane.evaluation.check_result import CheckContext, CheckResult, ModelReference
from lifelane.evaluation.params import CheckParams
from lifelane.evaluation.records import PredictionRecord
from lifelane.history.manifest import find_history
from lifelane.shards.params import DataParams

SNAPSHOT_DIRECTORY, DETAILS_DIRECTORY = TRAIN_OUTPUT.default_path, EVALUATE_OUTPUT.default_path


@dataclass(frozen=True)
class EvaluationResults:
    """The current model, its predictions and its check result."""

    snapshot_path: Path
    records: list[PredictionRecord]
    check: CheckResult


def find_current_snapshot() -> Path | None:
    """Return the last snapshot of the train stage, or None if there is none."""
    paths = SNAPSHOT_DIRECTORY.glob("experience_*.safetensors")
    return max(paths, key=lambda path: make_natural_sort_key(path.name), default=None)


def load_evaluation_results(params: Params) -> EvaluationResults:
    """Return the last evaluation, checked with the tolerances in `params`.

    Raises:
        LifelaneError: If the evaluation is missing, or belongs to another model or baseline.
    """
    snapshot_path = find_current_snapshot()
    if snapshot_path is None:
        raise LifelaneError(f"{SNAPSHOT_DIRECTORY} contains no snapshot. Run `dvc repro`.")
    model = ModelReference(compute_file_digest(snapshot_path))
    details = read_json(DETAILS_DIRECTORY / "details.json")
    with disable_garbage_collection():  # collections dominate the creation of many live objects
        if "check" in details:
            records = read_json(DETAILS_DIRECTORY / "predictions.json")
        else:
            details, records = _migrate_results(details, model)
        check = check_regressions(records, details, section(params, "check", CheckParams))
    if check.context.model.sha256 != model.sha256:
        raise LifelaneError(f"{snapshot_path} is not the evaluated model. Run `dvc repro`.")
    _validate_baseline(check.context, section(params, "data", DataParams))
    return EvaluationResults(snapshot_path, records, check)


def _validate_baseline(context: CheckContext, data: DataParams) -> None:
    """Reject an evaluation against another model than the manifest's, which DVC cannot notice."""
    history = find_history(data)
    if not (history and history.baseline_release and context.evaluation_sha256):
        return
    compared_hashes = (context.model.sha256, context.baseline and context.baseline.sha256)
    if history.baseline_release.model_sha256 not in compared_hashes:
        raise LifelaneError(
            f"{DETAILS_DIRECTORY} has no comparison with the released model of {data.root}. "
            "Run `dvc repro --force --single-item evaluate`."
        )


def _migrate_results(
    details: dict[str, Any], model: ModelReference
) -> tuple[dict[str, Any], list[PredictionRecord]]:
    """Return the details and records of an evaluation by an earlier version.

    A project whose raw data is deleted must run `lifelane update` before it can evaluate again.
    """
    baseline = ModelReference() if "previous" in details else None
    context = CheckContext(model, details["classes"], baseline, evaluation_sha256="")
    path = DETAILS_DIRECTORY / "predictions.json"
    records = read_json(path) if path.exists() else []  # 0.1.0 wrote none
    for record in records:
        record.setdefault("group", record["frame"])
    return details | {"check": asdict(context)}, records
