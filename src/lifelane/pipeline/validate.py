"""The validate stage: reject invalid parameters at once, and list the custom method's files.

Importing this module does not import torch.
"""

from pathlib import Path

from lifelane.common.config import Params, RuntimeParams, Section, section
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest, write_json
from lifelane.common.outputs import remove_stale_report
from lifelane.common.previous_run import preserve_previous_run
from lifelane.common.project import METHOD_FILES_FILENAME
from lifelane.data.demo import DemoParams
from lifelane.evaluation.params import CheckParams
from lifelane.learn.params import TopLevelParams, TrainParams, validate_training_params
from lifelane.methods.registry import load_methods
from lifelane.models.params import ModelParams
from lifelane.shards.evaluation_split import EvaluateParams
from lifelane.shards.params import DataParams, ScenarioParams
from lifelane.sweep.params import CompareParams
from lifelane.sweep.variants import expand_variants

SECTION_SCHEMAS: dict[str, type[Section]] = {
    "demo": DemoParams,
    "data": DataParams,
    "scenario": ScenarioParams,
    "model": ModelParams,
    "train": TrainParams,
    "evaluate": EvaluateParams,
    "check": CheckParams,
    "compare": CompareParams,
    "runtime": RuntimeParams,
}


def validate(params: Params, out: Path) -> None:
    """Validate `params`, and write the digests of the files in methods/ that `method` uses.

    The train stage depends on that list instead of on the directory, so an edit to another method
    does not invalidate it.

    Args:
        params: The content of params.yaml.
        out: The results directory.
    """
    remove_stale_report(out)
    registry = load_methods(Path())
    for name, schema in SECTION_SCHEMAS.items():
        section(params, name, schema)
    validate_training_params(params, registry)
    expand_variants(params, section(params, "compare", CompareParams), registry)
    _validate_retained_sets(params)
    preserve_previous_run(out)
    paths = registry.list_used_files(TopLevelParams.from_params(params).method)
    digests = {path.as_posix(): compute_file_digest(path) for path in paths}
    write_json(out / METHOD_FILES_FILENAME, digests)


def _validate_retained_sets(params: Params) -> None:
    """Reject retained sets without their learner: nothing would exclude their trained samples."""
    is_history = section(params, "data", DataParams).source == "history"
    has_learner = section(params, "train", TrainParams).continue_from
    if is_history and section(params, "evaluate", EvaluateParams).kept and not has_learner:
        raise LifelaneError(
            "parameter evaluate.kept requires train.continue_from, because its samples may be in "
            "the history's training data. Clear both, or neither."
        )
