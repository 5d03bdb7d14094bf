"""`lifelane upgrade`, mostly on a 0.1.0 project, which contains a copy of the library."""

import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from dvc_support import run_dvc, run_lifelane
from support import REPOSITORY, load_json, read_directory_files, run_command

from lifelane import LifelaneError
from lifelane.common.config import read_params
from lifelane.workspace.init import create_project
from lifelane.workspace.params_file import flatten_params, get_default_params
from lifelane.workspace.template import TEMPLATE_DIRECTORY
from lifelane.workspace.upgrade import upgrade_project
from lifelane.workspace.use import find_presets

FIRST_RELEASE_COMMIT = "7eb6ac2"
FIRST_RELEASE_PATHS = (
    *("src", "stages", "presets", "dvc.yaml", "params.yaml", ".gitignore", ".dvcignore", ".dvc"),
    *("data/inputs", "results/comparison"),
)
METHOD_FILE = REPOSITORY / "tests/compatibility/own_methods/recent_replay.py"


@pytest.fixture
def first_release_project():
    """Write the files that `lifelane init` of 0.1.0 created, without committing them."""
    command = ["git", "archive", FIRST_RELEASE_COMMIT, *FIRST_RELEASE_PATHS]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if process.returncode:
        pytest.skip("requires the repository's git history")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(filter="data")
    run_command("git", "init", "--quiet")


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_first_release_project_runs_after_upgrade(first_release_project):
    shutil.copy(METHOD_FILE, "src/lifelane/methods")
    replacements = {
        "\nmethods:\n": "\nmethods:\n  recent_replay: {memory: 12}  # user comment\n",
        "method: cwr_replay  #": "method: recent_replay  #",
        "scale: 1.0  #": "scale: 0.1  #",
        "input_size: 64  #": "input_size: 8  #",
        "weights: pretrained": "weights: random",
        "backbone: resnet18.tv_in1k": "backbone: test_resnet",
    }
    for old, new in replacements.items():
        replace_in_file("params.yaml", old, new)
    replace_in_file("dvc.yaml", "\nplots:", "  custom:\n    cmd: echo custom\n\nplots:")
    old_params = flatten_params(read_params(Path("params.yaml")))

    output = run_lifelane("upgrade")
    assert "Removed methods.adjusted_replay.turnover" in output
    assert "Copy any custom method" in output
    new_params = flatten_params(read_params(Path("params.yaml")))
    preserved_params = dict(
        item for item in old_params.items() if not re.search("turnover|compare.grid", str(item))
    )
    assert len(preserved_params) < len(old_params)
    assert new_params.items() >= preserved_params.items()
    assert new_params.keys() >= flatten_params(get_default_params()).keys()
    assert not any(name.startswith("compare.grids.table1") for name in new_params)
    assert new_params["compare.grid"] == "none"
    assert "turnover" not in Path("params.yaml").read_text()
    assert "# user comment" in Path("params.yaml").read_text()

    shutil.copy("before-upgrade/src/lifelane/methods/recent_replay.py", "methods")
    assert "echo custom" in run_dvc("repro").stages
    assert load_json("results/metrics.json")["rules"]["samples_held"] == 12
    upgraded_files = read_directory_files(".")
    assert upgrade_project() == []
    assert read_directory_files(".") == upgraded_files


def test_source_and_shadowing_presets_are_moved_without_loss(first_release_project):
    replace_in_file("src/lifelane/evaluation/metrics.py", "in percent", "edited")
    replace_in_file("presets/coco.yaml", "chunks", "time")
    expected_files = {name: read_directory_files(name) for name in ("src", "presets")}
    Path("presets/fast.yaml").write_text("train: {lr: 0.1}")

    upgrade_project()
    for name, files in expected_files.items():
        assert read_directory_files(f"before-upgrade/{name}") == files
    assert not Path("src").exists()
    assert not Path("stages/_source.py").exists()
    assert list(read_directory_files("presets")) == ["fast.yaml"]
    assert find_presets()["coco"] == TEMPLATE_DIRECTORY / "presets/coco.yaml"


def test_only_uncommitted_script_edits_are_backed_up():
    create_project(Path())
    expected_scripts = read_directory_files("stages")
    Path("stages/train.py").write_text("# committed edit\n")
    run_command("git", "commit", "--all", "--message", "Edit the train stage")
    Path("stages/crop.py").write_text("# uncommitted edit\n")

    (message,) = upgrade_project()
    assert "stages/crop.py" in message
    assert read_directory_files("stages") == expected_scripts
    assert read_directory_files("before-upgrade") == {"stages/crop.py": b"# uncommitted edit\n"}
    assert "-# committed edit" in run_command("git", "diff")


def test_earlier_backup_is_not_overwritten():
    create_project(Path())
    for text in ("# first edit\n", "# second edit\n"):
        Path("stages/crop.py").write_text(text)
        upgrade_project()
    assert Path("before-upgrade/stages/crop.py").read_text() == "# first edit\n"
    assert Path("before-upgrade-2/stages/crop.py").read_text() == "# second edit\n"


def test_lifelane_checkout_is_not_upgraded(first_release_project):
    for name in ("pyproject.toml", "CHANGELOG.md"):
        Path(name).touch()
    with pytest.raises(LifelaneError, match="git pull"):
        upgrade_project()


def test_uncommitted_pipeline_edit_is_backed_up_and_constraints_are_unchanged():
    create_project(Path())
    replace_in_file("dvc.yaml", "cmd: python stages/train.py", "cmd: nice python stages/train.py")
    Path("lifelane-constraints.txt").write_text("torch==2.0\n")
    upgrade_project()
    assert "cmd: nice" in Path("before-upgrade/dvc.yaml").read_text()
    assert Path("lifelane-constraints.txt").read_text() == "torch==2.0\n"
