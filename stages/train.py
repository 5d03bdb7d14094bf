from pathlib import Path

import _source  # noqa: F401

from lifelane.common.config import section
from lifelane.common.garbage_collection import freeze_imported_objects
from lifelane.common.previous_run import restore_previous_run_on_error
from lifelane.common.project import RESULTS, SHARDS, stage
from lifelane.learn.params import validate_training_params
from lifelane.methods.registry import load_methods
from lifelane.shards.evaluation_split import EvaluateParams, validate_evaluation_split

if __name__ == "__main__":
    with stage() as params, restore_previous_run_on_error(RESULTS):
        validate_training_params(params, load_methods(Path()))
        validate_evaluation_split(section(params, "evaluate", EvaluateParams), SHARDS)

        with freeze_imported_objects():
            from lifelane.pipeline.train import train  # imports torch, which takes seconds

        train(params, SHARDS / "train", RESULTS)
