"""`lifelane upgrade`: edit a project's files to match the installed version."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version
from ruamel.yaml import YAML

from lifelane import __version__
from lifelane.common.config import dump_yaml, read_yaml
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file
from lifelane.common.outputs import COMPARE_OUTPUT
from lifelane.common.project import CONSTRAINTS_FILE, PARAMS_FILE, VERSION_FILE, read_pinned_version
from lifelane.data.corrections import CORRECTIONS_FILE
from lifelane.learn.migrations import RETIRED_PARAMETERS
from lifelane.sweep.params import BUILTIN_GRIDS_FILE, NO_SWEEP
from lifelane.workspace import template
from lifelane.workspace.params_file import build_default_document, format_document, set_value
from lifelane.workspace.upgrade_baseline import find_baseline, migrate_baseline
from lifelane.workspace.use import PRESETS_DIRECTORY

VENDORED_INIT_FILE = Path("src/lifelane/__init__.py")  # a 0.1.0 project has a copy of the library
RENAMED_PLOT = "accuracy before learning"
VARIANTS_SINCE_0_3 = ("ewc", "wa", "mir")


def upgrade_project() -> list[str]:
    """Upgrade the project in the working directory, and return messages for the user.

    No user file is deleted, and an interrupted call can be repeated.
    """
    _validate_upgrade()
    messages = []
    document = read_yaml(PARAMS_FILE, keep_comments=True)
    baseline_path = find_baseline(document)
    _add_missing_params(document, build_default_document())
    for key_path in RETIRED_PARAMETERS:
        if _remove_param(document, key_path):
            messages.append(f"Removed {'.'.join(key_path)}, which is no longer supported.")
    backup_directory = _choose_backup_directory()
    messages += _migrate_sweeps(document, backup_directory)
    scripts = template.render_stage_scripts()
    scripts[template.PLOT_TEMPLATE_FILE] = template.read_template(template.PLOT_TEMPLATE_FILE)
    files = {
        PARAMS_FILE: format_document(document),
        **{path: _merge_pipeline(path) for path in template.PIPELINE_FILES},
        **{path: _merge_patterns(path) for path in template.PATTERN_FILES},
        **scripts,
        **template.render_generated_files(),
    }
    # The constraints describe the existing results, until the train stage replaces both.
    for path in filter(Path.exists, (CONSTRAINTS_FILE, CORRECTIONS_FILE)):
        del files[path]

    for path in (*scripts, *template.PIPELINE_FILES):
        if _needs_backup(path, files[path]):
            write_file(backup_directory / path, path.read_bytes())
            messages.append(f"Replaced the uncommitted {path}; a copy is in {backup_directory}/.")
    for path, text in files.items():
        write_file(path, text)
    if VENDORED_INIT_FILE.is_file():
        messages += _move_vendored_files(backup_directory)
    return messages + migrate_baseline(baseline_path)


def _validate_upgrade() -> None:
    if not (PARAMS_FILE.is_file() and Path("dvc.yaml").is_file()):
        raise LifelaneError(
            f"the working directory lacks {PARAMS_FILE} or dvc.yaml. Run this command in a project."
        )
    has_package_files = Path("pyproject.toml").is_file() and Path("CHANGELOG.md").is_file()
    if has_package_files and VENDORED_INIT_FILE.is_file():
        raise LifelaneError(
            "the working directory is a checkout of lifelane. Upgrade it with `git pull`."
        )
    pinned_version = read_pinned_version() or "0.1.0"  # that release had no pin
    try:
        is_downgrade = Version(pinned_version) > Version(__version__)
    except InvalidVersion:
        raise LifelaneError(
            f"{VERSION_FILE}: {pinned_version!r:.40} is not a version number. Write a single "
            f"version, such as {__version__}."
        ) from None
    if is_downgrade:
        raise LifelaneError(
            f"{VERSION_FILE} pins lifelane {pinned_version}, which is newer than the installed "
            f"{__version__}. Install the pinned version."
        )


def _migrate_sweeps(document: Any, backup_directory: Path) -> list[str]:
    """Edit `compare` for a pipeline that always includes the sweep; return messages.

    Before 0.3.0, params.yaml contained the built-in sweeps, and one was always selected.
    """
    if Version(read_pinned_version() or "0.1.0") >= Version("0.3.0"):
        return []
    compare, messages = document["compare"], []
    for name, builtin_rows in read_yaml(BUILTIN_GRIDS_FILE).items():
        old_rows = {key: row for key, row in builtin_rows.items() if key not in VARIANTS_SINCE_0_3}
        if dict(compare["grids"].get(name, {})) == old_rows:
            del compare["grids"][name]
    if not compare["grids"]:
        set_value(compare, "grids", {})
    if compare["grid"] != NO_SWEEP:
        messages.append(
            f"Set compare.grid to {NO_SWEEP}, because `dvc repro` now runs the selected sweep. "
            f"To run it again: dvc exp run -S compare.grid={compare['grid']}"
        )
        compare["grid"] = NO_SWEEP
    if (results := COMPARE_OUTPUT.default_path).is_dir() and any(results.iterdir()):
        shutil.copytree(results, backup_directory / results)
        messages.append(f"The next run empties {results}/; a copy is in {backup_directory}/.")
    return messages


def _add_missing_params(mapping: Any, defaults: Any) -> None:
    """Insert each missing key of `defaults` with its comment, except for variants in `grids`."""
    for index, (key, value) in enumerate(defaults.items()):
        if key not in mapping:
            mapping.insert(min(index, len(mapping)), key, value)
            if key in defaults.ca.items:
                mapping.ca.items[key] = defaults.ca.items[key]
        elif isinstance(value, dict) and isinstance(mapping[key], dict) and key != "grids":
            _add_missing_params(mapping[key], value)


def _remove_param(mapping: Any, key_path: tuple[str, ...]) -> bool:
    """Delete the value at `key_path`, and return whether it existed."""
    key = key_path[0]
    if not (isinstance(mapping, dict) and key in mapping):
        return False
    if len(key_path) > 1:
        return _remove_param(mapping[key], key_path[1:])
    del mapping[key]
    return True


def _merge_pipeline(path: Path) -> str:
    """Return the template's dvc.yaml, plus the stages, plots and keys that the user has added."""
    template_text = template.render_pipeline(path)
    pipeline = YAML().load(template_text)
    extra_keys = dict(read_yaml(path, keep_comments=True)) if path.is_file() else {}
    stages, plots = extra_keys.pop("stages", {}), extra_keys.pop("plots", [])
    if all(stages.get(name) == stage for name, stage in pipeline["stages"].items()):
        return path.read_text("utf-8")
    extra_stages = {name: stage for name, stage in stages.items() if name not in pipeline["stages"]}
    extra_plots = [
        plot for plot in plots if plot not in pipeline.get("plots", []) and RENAMED_PLOT not in plot
    ]
    if not (extra_stages or extra_plots or extra_keys):
        return template_text
    pipeline["stages"].update(extra_stages)
    if extra_plots:
        pipeline.setdefault("plots", []).extend(extra_plots)
    pipeline.update(extra_keys)
    return dump_yaml(pipeline)


def _merge_patterns(path: Path) -> str:
    """Return the text of a file such as .gitignore, plus the template's patterns that it lacks."""
    template_text = template.read_template(path)
    if not path.is_file():
        return template_text
    lines = path.read_text("utf-8").splitlines()
    patterns = [line for line in template_text.splitlines() if not line.startswith("#")]
    lines += [pattern for pattern in patterns if pattern not in lines]
    return "\n".join(lines) + "\n"


def _choose_backup_directory() -> Path:
    """Return a path that does not exist, so that no earlier backup is overwritten."""
    directory, suffix = Path("before-upgrade"), 1
    while directory.exists():
        suffix += 1
        directory = Path(f"before-upgrade-{suffix}")
    return directory


def _needs_backup(path: Path, new_text: str) -> bool:
    """Return whether writing `new_text` to `path` would destroy content that is not in HEAD."""
    if not path.is_file():
        return False
    recoverable_contents = [new_text.encode()]
    if shutil.which("git"):
        command = ["git", "cat-file", "blob", f"HEAD:./{path.as_posix()}"]
        recoverable_contents.append(subprocess.run(command, capture_output=True).stdout)
    # git may have converted the line endings on checkout.
    return path.read_bytes().splitlines() not in map(bytes.splitlines, recoverable_contents)


def _move_vendored_files(backup_directory: Path) -> list[str]:
    """Move a 0.1.0 project's src/ and copied presets to `backup_directory`; return messages."""
    shadowing_presets = [
        path
        for path in PRESETS_DIRECTORY.glob("*.yaml")
        if (template.TEMPLATE_DIRECTORY / path).is_file()
    ]
    # src/ is moved last, because it tells a repeated call that there are files left to move.
    for path in (*shadowing_presets, *Path("stages").glob("_source.py"), Path("src")):
        (backup_directory / path).parent.mkdir(parents=True, exist_ok=True)
        path.move(backup_directory / path)
    messages = [
        f"Moved all of src/ to {backup_directory}/, because the stages now import the installed "
        "lifelane. Copy any custom method from there to methods/, and run "
        "`lifelane check-method` on it."
    ]
    if shadowing_presets:
        messages.append(
            f"Moved {len(shadowing_presets)} presets to {backup_directory / PRESETS_DIRECTORY}/, "
            "because they would override the built-in ones. Move back any that you have edited."
        )
    return messages
