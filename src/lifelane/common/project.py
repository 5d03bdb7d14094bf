"""The layout of a project, its pinned versions, and the context in which its stages run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from lifelane import __version__
from lifelane.common.config import Params, read_params
from lifelane.common.errors import LifelaneError, exit_on_error

PARAMS_FILE = Path("params.yaml")
VERSION_FILE = Path("lifelane-version.txt")
CONSTRAINTS_FILE = Path("lifelane-constraints.txt")
WEIGHT_CHECKSUMS_FILE = Path("weight-checksums.json")
CUSTOM_METHODS_DIRECTORY = Path("methods")
INPUTS_DIRECTORY = Path("data/inputs")
RETAINED_SETS_DIRECTORY = Path("data/kept")  # released models, and evaluation sets of 0.2.0
CURRENT_SET_NAME = "current"  # the current run's evaluation set, when listed with the retained ones

# The stage scripts of existing projects import these three directories by name.
DEMO = Path("data/demo")
SHARDS = Path("data/shards")
RESULTS = Path("results")

# Relative to RESULTS.
LEARNER_FILENAME = "learner.safetensors"
SNAPSHOTS_DIRNAME = "snapshots"
BACKUP_DIRNAME = "set-aside"
PREVIOUS_RUN_DIRNAME = ".previous-run"
REPORT_FILENAME = "report.html"
TIMING_FILENAME = "timing.json"
METHOD_FILES_FILENAME = "method-files.json"
UNCACHED_SNAPSHOTS_DIRNAME = "uncached-snapshots"  # all snapshots, if `train.keep` omits some

# Relative to the snapshots directory.
BACKBONE_FILENAME = "backbone.safetensors"
RUN_RECORD_FILENAME = "run.json"
SUSPECTS_FILENAME = "suspects.csv"
TRAINING_CURVE_FILENAME = "training.json"

CONSTRAINTS_HEADER = """\
# The library versions of this project's results. The train stage updates this file.
# Install them with: pip install --constraint lifelane-constraints.txt PATH_OR_URL_OF_LIFELANE
"""


def get_checkpoint_directory() -> Path:
    """Return the checkpoint directory of the DVC workspace.

    `dvc exp run --temp` runs in a copy that DVC deletes, so checkpoints are stored outside it.
    """
    return Path(os.environ.get("DVC_ROOT", "."), ".checkpoints")


def get_feature_cache_directory() -> Path:
    return get_checkpoint_directory().absolute() / "features"


def read_pinned_version() -> str | None:
    """Return the lifelane version that the project pins.

    Return None in lifelane's repository, whose stages depend on the source files instead.
    """
    if not VERSION_FILE.is_file():
        return None
    return VERSION_FILE.read_text("utf-8-sig", "replace").strip()


def format_constraints() -> str:
    """Return a pip constraints file of all installed libraries, as a custom method may use any."""
    versions: dict[str, str] = {}
    for metadata in (distribution.metadata for distribution in distributions()):
        if "Name" in metadata:  # an interrupted installation leaves empty metadata
            version = metadata["Version"].partition("+")[0]  # no package index serves 2.0+cpu
            # Of several installations, Python imports the first on sys.path.
            versions.setdefault(canonicalize_name(metadata["Name"]), version)
    versions.pop("lifelane", None)  # lifelane-version.txt pins it, and it is on no package index
    lines = [f"{name}=={version}\n" for name, version in sorted(versions.items())]
    return CONSTRAINTS_HEADER + "".join(lines)


def validate_project() -> None:
    """Ensure that the working directory is a project for the installed lifelane version."""
    if not PARAMS_FILE.is_file():
        raise LifelaneError(
            f"there is no {PARAMS_FILE} in the working directory. Change to a project directory, "
            "or run `lifelane init DIR`."
        )
    if (pinned_version := read_pinned_version()) not in (None, __version__):
        raise LifelaneError(
            f"{VERSION_FILE} pins lifelane {pinned_version!r}, but {__version__} is installed. "
            "Install the pinned version, or run `lifelane upgrade` to migrate the project."
        )


@contextmanager
def stage() -> Iterator[Params]:
    """Yield the parameters to a stage script, and exit with a one-line message on invalid input.

    The stage also fails if the parameters change meanwhile: DVC would record the new ones as used.
    """
    with exit_on_error():
        validate_project()
        params = read_params(PARAMS_FILE)
        try:
            yield deepcopy(params)
        except BaseException:
            # `dvc exp run -S` can edit the file within a second of indexing it, at an equal size.
            # Without a newer mtime, `git status` and `git restore` would miss the rejected value.
            with suppress(OSError):
                os.utime(PARAMS_FILE)
            raise
        if read_params(PARAMS_FILE) != params:
            raise LifelaneError(
                f"{PARAMS_FILE} was edited while the stage ran, so its results are those of the "
                "earlier values. Run it again."
            )
