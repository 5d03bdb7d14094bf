"""`lifelane init` creates a small, portable project."""

import os
import stat
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import read_directory_files, run_command

from lifelane import LifelaneError
from lifelane.common.config import read_params
from lifelane.workspace.init import create_project
from lifelane.workspace.params_file import get_default_params


def test_new_project_has_default_params_and_no_library_source():
    create_project(Path())
    assert sum(len(path.read_text().splitlines()) for path in Path().rglob("*.py")) < 100
    assert "src/" not in Path("dvc.yaml").read_text()
    assert read_params(Path("params.yaml")).items() >= get_default_params().items()


def test_non_empty_directory_is_rejected_and_unchanged():
    Path("existing").write_text("x")
    with pytest.raises(LifelaneError, match="not empty"):
        create_project(Path())
    assert list(read_directory_files(".")) == ["existing"]


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o755), (0o002, 0o775)])
def test_umask_determines_directory_modes(umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        create_project(Path("project"))
    finally:
        os.umask(previous_umask)
    for directory in ("project", "project/stages", "project/.git"):
        assert stat.S_IMODE(Path(directory).stat().st_mode) == expected_mode


def test_clone_with_autocrlf_has_identical_files():
    create_project(Path("project"))
    run_command("git", "clone", "--config", "core.autocrlf=true", "project", "clone")
    assert read_directory_files("clone/stages") == read_directory_files("project/stages")
    assert Path("clone/lifelane-version.txt").read_bytes() == f"{version('lifelane')}\n".encode()


def test_project_records_installed_library_versions():
    create_project(Path())
    lines = run_command("git", "show", "HEAD:lifelane-constraints.txt").splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    assert "lifelane" not in specifiers
    for name in ("torch", "numpy", "scikit-learn", "dvc"):
        assert str(specifiers[name]) == f"=={version(name).partition('+')[0]}"
