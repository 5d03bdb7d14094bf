"""Imports follow IMPORT_ORDER, and STAGE_DEPENDENCIES matches the imports and dvc.yaml."""

import ast
import shutil
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import REPOSITORY, run_command

from lifelane.common import dependencies
from lifelane.common.dependencies import (
    PACKAGE_DIRECTORY,
    STAGE_DEPENDENCIES,
    compute_source_digest,
    list_source_files,
)

# Each subpackage or top-level module imports only those before it.
IMPORT_ORDER = (
    "common",
    "shards",
    "formats",
    "data",
    "history",
    "accel",
    "models",
    "learn",
    "methods",
    "predictor.py",
    "learner.py",
    "evaluation",
    "export",
    "curation",
    "report",
    "sweep",
    "pipeline",
    "workspace",
    "cli.py",
)

DVC_STAGES = {
    name: stage
    for filename in ("dvc.yaml", "stages/compare/dvc.yaml")
    for name, stage in YAML().load(REPOSITORY / filename)["stages"].items()
}


def iter_imported_files(path):
    """Yield the lifelane source files that `path` imports, including inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lifelane."):
            module_path = PACKAGE_DIRECTORY.parent.joinpath(*node.module.split("."))
            candidates = [module_path.with_suffix(".py"), module_path / "__init__.py"]
            candidates += [module_path / f"{alias.name}.py" for alias in node.names]
            yield from filter(Path.is_file, candidates)


def get_subpackage(path):
    return path.relative_to(PACKAGE_DIRECTORY).parts[0]


def find_transitive_subpackages(path):
    visited, pending = set(), list(iter_imported_files(path))
    while pending:
        if (imported_path := pending.pop()) not in visited:
            visited.add(imported_path)
            pending += iter_imported_files(imported_path)
    return set(map(get_subpackage, visited))


def test_import_order_lists_every_subpackage():
    subpackages = set(map(get_subpackage, PACKAGE_DIRECTORY.rglob("*.py")))
    assert subpackages == {*IMPORT_ORDER, "__init__.py"}


def test_subpackages_import_only_earlier_subpackages():
    for index, subpackage in enumerate(IMPORT_ORDER):
        for path in list_source_files(PACKAGE_DIRECTORY / subpackage):
            imported = set(map(get_subpackage, iter_imported_files(path)))
            assert imported <= set(IMPORT_ORDER[: index + 1]), path


@pytest.mark.parametrize("stage", DVC_STAGES)
def test_stage_dependencies_match_imports_and_dvc_yaml(stage):
    imported = find_transitive_subpackages(REPOSITORY / f"stages/{stage}.py")
    dvc_dependencies = {
        path.removeprefix("src/lifelane/") for path in DVC_STAGES[stage]["deps"] if "src/" in path
    }
    assert imported == set(STAGE_DEPENDENCIES[stage]) == dvc_dependencies


def test_trial_dependencies_cover_its_imports():
    imported = find_transitive_subpackages(PACKAGE_DIRECTORY / "sweep/trial.py")
    assert imported <= set(STAGE_DEPENDENCIES["trial"])


def test_editing_the_cropping_code_changes_source_digests(monkeypatch):
    def compute_uncached_digests():
        return set(map(compute_source_digest.__wrapped__, ("train", "trial", "compare")))

    package_copy = Path(shutil.copytree(PACKAGE_DIRECTORY, "copy"))
    monkeypatch.setattr(dependencies, "PACKAGE_DIRECTORY", package_copy)
    original_digests = compute_uncached_digests()
    with (package_copy / "shards/images.py").open("a") as file:
        file.write("# edited\n")
    assert original_digests.isdisjoint(compute_uncached_digests())


def test_stage_scripts_import_the_adjacent_source_directory():
    for directory in ("stages", "src"):
        shutil.copytree(REPOSITORY / directory, directory)
    Path("src/lifelane/__init__.py").write_text("print('the copy'); exit()")
    assert "the copy" in run_command(sys.executable, "stages/demo.py")
