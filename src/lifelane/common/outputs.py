"""The stages' output directories, and the guards that keep users' files out of them."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.common.files import atomic_directory, write_file
from lifelane.common.project import (
    DEMO,
    REPORT_FILENAME,
    RESULTS,
    SHARDS,
    SNAPSHOTS_DIRNAME,
    get_checkpoint_directory,
)

FILE_MANAGER_METADATA = (".DS_Store", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class StageOutput:
    """A directory that a stage replaces as a whole. .dvcignore must list any new file too."""

    stage: str
    default_path: Path
    file_pattern: str  # matches the relative path of each file that any release writes there

    def find_foreign_file(self, directory: Path) -> Path | None:
        """Return a file in `directory` that the stage does not write, if there is one."""
        if directory.is_file():
            return directory
        for parent, _, filenames in directory.walk():
            for path in (parent / name for name in filenames if name not in FILE_MANAGER_METADATA):
                if not re.fullmatch(self.file_pattern, path.relative_to(directory).as_posix()):
                    return path
        return None

    def validate_contents(self, directory: Path) -> None:
        if path := self.find_foreign_file(directory):
            raise LifelaneError(
                f"{path} was not written by the {self.stage} stage, which replaces {directory}. "
                "Move it out of that directory."
            )

    @contextmanager
    def replace_directory(self, directory: Path) -> Iterator[Path]:
        """Yield an empty directory that replaces `directory`, unless that contains user files."""
        self.validate_contents(directory)
        with atomic_directory(directory) as new_directory:
            yield new_directory
            self.validate_contents(directory)  # a file may have been added meanwhile


_SPLIT = "(train|val|test)"
DEMO_OUTPUT = StageOutput(
    "demo", DEMO, rf"unused|annotations/instance_{_SPLIT}\.json|{_SPLIT}/{_SPLIT}_\d{{6}}\.jpg"
)
CROP_OUTPUT = StageOutput(
    "crop",
    SHARDS,
    rf"(manifest|frames)\.json|thumbnails\.npy|{_SPLIT}/(index\.json|\d{{5,}}-\d{{5}}\.tar)",
)
TRAIN_OUTPUT = StageOutput(
    "train",
    RESULTS / SNAPSHOTS_DIRNAME,
    r"(experience_\d+|previous|backbone)\.safetensors|(run|training)\.json|learned\.npy"
    r"|suspects\.csv",
)
EVALUATE_OUTPUT = StageOutput(
    "evaluate",
    RESULTS / "details",
    r"(details|predictions|accuracy|confusion)\.json|predictions\.csv",
)
COMPARE_OUTPUT = StageOutput(
    "compare",
    RESULTS / "compare",
    r"table\.(csv|md|tex)|(times|anytime)\.csv|(anytime|cost)\.svg|(metrics|curves|report)\.json",
)
STAGE_OUTPUTS = (DEMO_OUTPUT, CROP_OUTPUT, TRAIN_OUTPUT, EVALUATE_OUTPUT, COMPARE_OUTPUT)


def remove_stale_report(results_directory: Path) -> None:
    """Delete the previous run's report, which would look current if this run stopped early.

    If the report's inputs turn out to be unchanged, DVC restores it from its run cache.
    """
    (results_directory / REPORT_FILENAME).unlink(missing_ok=True)


def protect_raw_data(root: Path) -> None:
    """Ensure that no stage overwrites the data in `root`, and that git does not stage it."""
    _validate_data_root(root)
    _exclude_from_git(root)


def _validate_data_root(root: Path) -> None:
    """Reject raw data that overlaps an output directory. The demo data is the one exception."""
    resolved = root.resolve()
    if resolved.is_relative_to(DEMO.resolve()) and not DEMO_OUTPUT.find_foreign_file(DEMO):
        return
    for output in (*(output.default_path for output in STAGE_OUTPUTS), get_checkpoint_directory()):
        if resolved.is_relative_to(output.resolve()) or output.resolve().is_relative_to(resolved):
            raise LifelaneError(
                f"{root} overlaps {output}, which the pipeline overwrites. Move the dataset to a "
                "separate directory, such as data/raw."
            )


def _exclude_from_git(root: Path) -> None:
    """Make git ignore `root` if it is a directory in the project.

    The pattern goes to .git/info/exclude, because a checkout or revert would undo .gitignore.
    """
    project_directory, root = Path.cwd().resolve(), root.resolve()
    if not (root.is_dir() and project_directory in root.parents and shutil.which("git")):
        return
    # Exit code 1 means "not ignored"; 128 means that the project is not a git repository.
    command = ["git", "check-ignore", "--quiet", "--no-index", str(root)]
    if subprocess.run(command, capture_output=True).returncode != 1:
        return
    if any(root.rglob("*.dvc")):  # DVC tracks this data, and would not see an ignored .dvc file
        return
    command = ["git", "rev-parse", "--show-toplevel", "--git-path", "info/exclude"]
    git_root, exclude_file = map(Path, subprocess.check_output(command, text=True).splitlines())
    relative_path = root.relative_to(git_root).as_posix()
    pattern = re.sub(r"[\\*?\[\] ]", r"\\\g<0>", relative_path).replace("\n", "?")
    lines = exclude_file.read_bytes().splitlines() if exclude_file.is_file() else []
    write_file(exclude_file, b"\n".join([*lines, f"/{pattern}".encode(), b""]))
    print(sanitize_text(f"Added {relative_path} to {exclude_file}, so that git ignores it."))
