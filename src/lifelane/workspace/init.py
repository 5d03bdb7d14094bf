"""`lifelane init`: create a DVC project that depends on the installed lifelane."""

import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file
from lifelane.common.project import PARAMS_FILE
from lifelane.workspace import template
from lifelane.workspace.params_file import build_default_document, format_document


def create_project(directory: Path) -> None:
    """Write the project template to a new or empty `directory`, as a git repository."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise LifelaneError(f"{directory} exists and is not empty. Pass a new or empty directory.")
    if not shutil.which("git"):
        raise LifelaneError("git is not on PATH, and DVC experiments require it. Install git.")
    copied_paths = (
        template.PATTERN_FILES + template.DVC_CONFIG_FILES + (template.PLOT_TEMPLATE_FILE,)
    )
    files = {
        PARAMS_FILE: format_document(build_default_document()),
        **{path: template.render_pipeline(path) for path in template.PIPELINE_FILES},
        **{path: template.read_template(path) for path in copied_paths},
        **template.render_stage_scripts(),
        **template.render_generated_files(),
    }
    with TemporaryDirectory() as temporary_name:
        staging_directory = Path(temporary_name)
        for path, text in files.items():
            write_file(staging_directory / path, text)
        _create_git_repository(staging_directory)
        directory.mkdir(parents=True, exist_ok=True)
        # Copy the entries, because the staging directory itself has mode 0700.
        for entry in staging_directory.iterdir():
            entry.copy_into(directory, preserve_metadata=True)


def _create_git_repository(directory: Path) -> None:
    """Initialize a repository in `directory`, and commit all of its files."""

    def run_git(*arguments: str, check: bool = True) -> int:
        process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
        if process.returncode and check:
            raise LifelaneError(f"`git {arguments[0]}` failed: {process.stderr}")
        return process.returncode

    run_git("init", "--quiet")
    has_author = run_git("var", "GIT_AUTHOR_IDENT", check=False) == 0
    if not has_author:
        # DVC experiments are commits too, so store the author in the repository's configuration.
        run_git("config", "user.name", "lifelane")
        run_git("config", "user.email", "lifelane@localhost")
    run_git("add", "--all")
    run_git("commit", "--quiet", "--message", "Start a lifelane project")
