"""`lifelane use`: reset params.yaml to the defaults, apply presets, and detect the data layout."""

import json
import os
from pathlib import Path

from lifelane.common.config import (
    Params,
    merge_params,
    read_yaml,
    section,
    validate_top_level_keys,
)
from lifelane.common.errors import LifelaneError, format_suggestion, sanitize_text
from lifelane.common.outputs import protect_raw_data
from lifelane.data.cifar100 import download_cifar100
from lifelane.formats.directory import DatasetDirectory, validate_utf8_path
from lifelane.formats.registry import READERS, detect_layout, has_explicit_layout
from lifelane.shards.params import DataParams
from lifelane.workspace.params_file import (
    flatten_params,
    get_default_params,
    load_document,
    save_document,
    update_document,
)
from lifelane.workspace.template import TEMPLATE_DIRECTORY

PRESETS_DIRECTORY = Path("presets")
OWN_DATA_FILE = Path(__file__).with_name("own_data.yaml")  # for presets with `own_data: true`
REQUIRED_ROOT = "???"  # the data.root of a preset that requires --data


def find_presets() -> dict[str, Path]:
    """Return the preset files by name. A project's preset overrides a built-in one."""
    return {
        path.stem: path
        for directory in (TEMPLATE_DIRECTORY / PRESETS_DIRECTORY, PRESETS_DIRECTORY)
        for path in sorted(directory.glob("*.yaml"))
    }


def apply_presets(preset_names: list[str], data_path: Path | None = None) -> None:
    """Set params.yaml to the defaults, overridden by each preset in order.

    `data_path` overrides the presets' data.root. Edited values that are reset are printed.
    """
    document = load_document()
    overrides = _merge_presets(preset_names)
    params = merge_params(get_default_params(), overrides)
    if data_path and "data" not in overrides:
        raise LifelaneError(
            f"preset {preset_names[0]} has no `data` section, so --data does not apply. Put a "
            f"dataset preset first, as in `lifelane use coco {preset_names[0]} --data PATH`."
        )
    if data_path and _is_current_history(document, data_path):
        params = _keep_history_params(params, document)
    elif data_root := data_path or overrides.get("data", {}).get("root"):
        # Keep a data.class_level that the user has set to resolve an AmbiguousLayoutError.
        class_level = document.get("data", {}).get("class_level", 0)
        params["data"] |= _resolve_data_params(preset_names, params, Path(data_root), class_level)
        protect_raw_data(Path(params["data"]["root"]))
    old_values = flatten_params(document)
    update_document(document, params)
    save_document(document)
    _print_reset_values(old_values, flatten_params(params))


def _is_current_history(document: Params, data_path: Path) -> bool:
    data = section(document, "data", DataParams)
    return data.source == "history" and data_path.resolve() == Path(data.root).resolve()


def _keep_history_params(params: Params, document: Params) -> Params:
    """Return `params` with the values of `document` that say what is learned and compared."""
    continue_from = document["train"]["continue_from"]
    sections = {name: document[name] for name in ("data", "scenario", "evaluate")}
    return merge_params(params | sections, {"train": {"continue_from": continue_from}})


def _merge_presets(preset_names: list[str]) -> Params:
    preset_paths = find_presets()
    overrides: Params = {}
    for name in preset_names:
        if name not in preset_paths:
            raise LifelaneError(
                f"unknown preset {name!r}; {format_suggestion(name, preset_paths)}."
            )
        preset = read_yaml(preset_paths[name])
        if preset.pop("own_data", False):
            overrides = merge_params(overrides, read_yaml(OWN_DATA_FILE))
        overrides = merge_params(overrides, preset)
        validate_top_level_keys(overrides, preset_paths[name])
    return overrides


def _resolve_data_params(
    preset_names: list[str], params: Params, data_path: Path, class_level: int
) -> Params:
    """Return the `data` parameters that locate the dataset at `data_path`.

    The layout is detected unless the presets specify it or use published splits.
    """
    if str(data_path) == REQUIRED_ROOT:
        raise LifelaneError(f"preset {preset_names[0]} requires a dataset. Add --data PATH.")
    root = _make_absolute_path(data_path)
    is_empty = not root.exists() or (root.is_dir() and not any(root.iterdir()))
    if is_empty and any(name.startswith("cifar100") for name in preset_names):
        download_cifar100(root)
    data_params = section(params, "data", DataParams)
    if data_params.published_splits or has_explicit_layout(data_params):
        return {"root": str(DatasetDirectory(require_existing_path(root)).root)}
    class_level = data_params.class_level or class_level
    layout = detect_layout(data_params.source, require_existing_path(root), class_level)
    print_layout(layout)
    return layout


def _make_absolute_path(path: Path) -> Path:
    """Return `path` with `~` and `..` expanded. Symlinks are not resolved."""
    absolute_path = Path(os.path.abspath(path.expanduser()))
    validate_utf8_path(absolute_path)
    return absolute_path


def require_existing_path(path: Path) -> Path:
    absolute_path = _make_absolute_path(path)
    if not absolute_path.exists():
        raise LifelaneError(f"{absolute_path} does not exist. Pass the dataset's path as --data.")
    return absolute_path


def print_layout(layout: Params) -> None:
    """Print the path parameters of `layout` whose files exist, and its class level."""
    directory = DatasetDirectory(Path(layout["root"]))
    path_params = {"description": layout.get("description")}
    if reader := READERS.get(layout["source"]):  # soda10m has a fixed layout and no reader entry
        for key in reader.SPLIT_PARAMETERS:
            path_params |= {f"{key}.{split}": value for split, value in layout[key].items()}
    print(sanitize_text(f"Found {layout['source']} data in {layout['root']}:"))
    for name, value in path_params.items():
        if value and directory.resolve_parameter(value).exists():
            print(sanitize_text(f"  data.{name}: {value}"))
    if class_level := layout.get("class_level"):
        print(f"  data.class_level: {class_level}")


def _print_reset_values(old_values: Params, new_values: Params) -> None:
    """Print each non-default value that was overwritten. Both arguments are flattened."""
    defaults = flatten_params(get_default_params())
    reset_values = {
        name: value
        for name, value in old_values.items()
        if name in new_values and value not in (new_values[name], defaults.get(name))
    }
    if reset_values:
        print("Reset:")
    for name, value in reset_values.items():
        print(sanitize_text(f"  {name} was {json.dumps(value, default=str, ensure_ascii=False)}"))
    if "train.continue_from" in reset_values or reset_values.get("data.source") == "history":
        print(
            "The next run trains a new learner; the earlier data's files are not deleted. To "
            "add to that data instead, restore params.yaml and run "
            "`lifelane update --data PATH`."
        )
