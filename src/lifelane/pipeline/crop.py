"""The crop stage. Importing this module does not import torch."""

from pathlib import Path

from lifelane.common.config import Params, RuntimeParams, section
from lifelane.common.outputs import protect_raw_data, remove_stale_report
from lifelane.common.previous_run import preserve_previous_run
from lifelane.history.assembly import write_shards
from lifelane.shards.evaluation_split import EvaluateParams, validate_evaluation_split
from lifelane.shards.params import cropping


def crop_dataset(params: Params, shards: Path, out: Path) -> None:
    """Write the shards of the dataset or history in `data.root`.

    Args:
        params: The content of params.yaml.
        shards: The directory for the shards of every split.
        out: The results directory, whose model is preserved for the train stage.
    """
    remove_stale_report(out)
    data, scenario = cropping(params)
    if data.source != "history":
        protect_raw_data(Path(data.root))
    write_shards(data, scenario, shards, section(params, "runtime", RuntimeParams).workers)
    validate_evaluation_split(section(params, "evaluate", EvaluateParams), shards)
    preserve_previous_run(out)
