"""Cache keys of training runs. Equal keys imply equal results, so checkpoints can be reused."""

import os
from dataclasses import replace
from pathlib import Path

from lifelane.accel.device import describe_environment, select_device
from lifelane.common.dependencies import compute_cache_key
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest
from lifelane.common.project import INPUTS_DIRECTORY
from lifelane.learn.config import ResolvedConfig
from lifelane.shards.format import Split


def list_input_files(config: ResolvedConfig) -> list[Path]:
    """Return the files that a run reads: local weights, a saved learner and a custom method.

    Raises:
        LifelaneError: If the weights or the learner are not in data/inputs. DVC tracks that
            directory as a dependency, and no stage overwrites it.
    """
    paths = {parameter: Path(filename) for parameter, filename in config.input_filenames.items()}
    for parameter, path in paths.items():
        is_tracked = Path(os.path.abspath(path)).is_relative_to(INPUTS_DIRECTORY.absolute())
        if not (is_tracked and path.is_file()):
            raise LifelaneError(
                f"parameter {parameter}: {path} is not a file in {INPUTS_DIRECTORY}/, the "
                "directory of inputs that DVC tracks. Copy the file there and set the parameter "
                "to the copy, or run `dvc pull` if it is already under DVC."
            )
    return [*paths.values(), *config.registry.list_used_files(config.method)]


def get_local_environment(config: ResolvedConfig) -> dict[str, str]:
    """Return the device, precision and library versions that `config` runs with on this machine."""
    return describe_environment(select_device(config.device), config.cpu_precision)


def compute_run_key(
    stage: str, config: ResolvedConfig, environment: dict[str, str], *extra_inputs: object
) -> str:
    """Return a hash of the arguments, the input files of `config` and the source of `stage`."""
    digests = [compute_file_digest(path) for path in list_input_files(config)]
    return compute_cache_key(stage, config.to_params(), environment, digests, extra_inputs)


def compute_experience_keys(
    config: ResolvedConfig, environment: dict[str, str], split: Split, *extra_inputs: object
) -> list[str]:
    """Return, for each experience of `split`, a hash of everything that determines its learner."""
    config = replace(config, train=config.train.model_copy(update={"keep": "all"}))
    keys = [
        compute_run_key(
            "train", config, environment, split.crop_size, split.bit_depth, *extra_inputs
        )
    ]
    for number in split.experiences:
        keys.append(compute_cache_key("train", keys[-1], split.compute_experience_digest(number)))
    return keys[1:]
