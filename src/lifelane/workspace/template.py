"""The project template: the repository's pipeline files, with a version pin instead of src/."""

import re
from pathlib import Path

from lifelane import __version__
from lifelane.common.dependencies import PACKAGE_DIRECTORY
from lifelane.common.project import (
    CONSTRAINTS_FILE,
    CUSTOM_METHODS_DIRECTORY,
    INPUTS_DIRECTORY,
    RETAINED_SETS_DIRECTORY,
    VERSION_FILE,
    format_constraints,
)
from lifelane.data.corrections import CORRECTIONS_FILE, CORRECTIONS_HEADER

TEMPLATE_DIRECTORY = PACKAGE_DIRECTORY / "template"  # in a wheel
if not TEMPLATE_DIRECTORY.is_dir():
    TEMPLATE_DIRECTORY = PACKAGE_DIRECTORY.parents[1]  # the root of a checkout

PIPELINE_FILES = (Path("dvc.yaml"), Path("stages/compare/dvc.yaml"))
PLOT_TEMPLATE_FILE = Path("stages/compare/plot-template.json")
PATTERN_FILES = (Path(".gitattributes"), Path(".gitignore"), Path(".dvcignore"))
DVC_CONFIG_FILES = (Path(".dvc/config"), Path(".dvc/.gitignore"))
# Stages depend on these directories, so they must exist even when they are empty.
REQUIRED_DIRECTORIES = (CUSTOM_METHODS_DIRECTORY, INPUTS_DIRECTORY, RETAINED_SETS_DIRECTORY)


def read_template(path: Path) -> str:
    return (TEMPLATE_DIRECTORY / path).read_text("utf-8")


def render_pipeline(path: Path) -> str:
    """Return a dvc.yaml in which the version pin replaces each stage's script and src/."""
    source_dependencies = r"( +- )stages/\w+\.py\n(?: +- src/lifelane/.*\n)*"
    return re.sub(source_dependencies, rf"\1{VERSION_FILE}\n", read_template(path))


def render_stage_scripts() -> dict[Path, str]:
    """Return the stage scripts by path, edited to import the installed lifelane and not src/."""
    scripts = {}
    for path in sorted(TEMPLATE_DIRECTORY.glob("stages/[!_]*.py")):
        text = re.sub(r"import _source.*\n+", "", path.read_text("utf-8"))
        scripts[path.relative_to(TEMPLATE_DIRECTORY)] = text
    return scripts


def render_generated_files() -> dict[Path, str]:
    """Return the files that are not copied from the template, by path."""
    files = {directory / ".gitkeep": "" for directory in REQUIRED_DIRECTORIES}
    files[CORRECTIONS_FILE] = CORRECTIONS_HEADER
    return files | {VERSION_FILE: f"{__version__}\n", CONSTRAINTS_FILE: format_constraints()}
