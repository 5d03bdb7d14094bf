"""The commands that must start quickly do not import torch."""

import shutil
import sys

from support import REPOSITORY, run_command


def run_with_import_log(*arguments):
    code = "from lifelane.cli import app; app()"
    return run_command(sys.executable, "-X", "importtime", "-c", code, *arguments)


def test_help_does_not_import_torch():
    output = run_with_import_log("--help")
    assert "predict" in output
    assert "torch" not in output


def test_use_does_not_import_torch():
    shutil.copy(REPOSITORY / "params.yaml", ".")
    assert "torch" not in run_with_import_log("use", "demo")


def test_update_check_and_upgrade_do_not_import_torch():
    code = "from lifelane.workspace import check, update, upgrade"
    assert "torch" not in run_command(sys.executable, "-X", "importtime", "-c", code)
