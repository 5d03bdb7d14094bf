"""Run DVC, its stages and `lifelane` in the test process, so that torch is imported only once."""

import contextlib
import io
import json
import logging
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import dvc.cli
import dvc.dvcfile
import dvc.stage.run
import pytest
from dvc.stage.exceptions import StageCmdFailedError
from dvc.ui import ui
from ruamel.yaml import YAML
from typer.testing import CliRunner

from lifelane.cli import app
from lifelane.common.config import merge_params, read_params
from lifelane.workspace.params_file import format_document

_load_yaml = YAML.load
_run_in_shell = dvc.stage.run._run


class DvcRun(NamedTuple):
    stages: list[str]  # those whose command ran, in order
    output: str


@lru_cache(maxsize=256)
def _parse_yaml(text):
    return json.loads(text) if text[:2] == '{"' else _load_yaml(YAML(typ="safe"), text)


def _load_yaml_memoized(yaml, source):
    is_plain = yaml.typ == ["safe"] and isinstance(source, str | bytes)
    return deepcopy(_parse_yaml(source)) if is_plain else _load_yaml(yaml, source)


@contextlib.contextmanager
def _modify_as_json(path, **_options):
    path = Path(path)
    content = YAML(typ="safe").load(path.read_text("utf-8")) if path.exists() else {}
    yield content
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def accelerate_yaml():
    """Parse equal YAML once, and let DVC write dvc.lock as JSON, which is a subset of YAML.

    Otherwise half of a command's time goes to ruamel.yaml, which is written in Python.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(YAML, "load", _load_yaml_memoized)
        patch.setattr(dvc.dvcfile, "modify_yaml", _modify_as_json)
        yield


@accelerate_yaml()
def run_dvc(*arguments, expect_failure=False):
    """Run a DVC command in the working directory, and assert its exit status."""
    stages, output = [], io.StringIO()

    def run_stage(executable, command, cwd, env, **popen_options):
        if not command.startswith("python "):
            stages.append(command)
            _run_in_shell(executable, command, cwd=cwd, env=env, **popen_options)
            return
        script = Path(command.removeprefix("python "))
        stages.append(script.stem)
        with contextlib.chdir(cwd), pytest.MonkeyPatch.context() as patch:
            patch.setenv("DVC_ROOT", env["DVC_ROOT"])
            try:
                # runpy would replace sys.modules["__main__"], which crop's workers import.
                exec(script.read_text("utf-8"), {"__name__": "__main__"})
            except SystemExit as error:
                print(error.code)
                raise StageCmdFailedError(command, 1) from None

    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        patch.setattr(dvc.stage.run, "_run", run_stage)
        # Its default argument is the standard output at import time.
        patch.setattr(ui, "write_json", lambda data, **_: print(json.dumps(data, default=str)))
        patch.setattr(logging.getLogger("dvc"), "handlers", [logging.StreamHandler(output)])
        exit_code = dvc.cli.main(list(map(str, arguments)))
    assert bool(exit_code) == expect_failure, output.getvalue()
    return DvcRun(stages, output.getvalue())


@accelerate_yaml()
def run_lifelane(*arguments, expect_failure=False):
    """Run a `lifelane` command, assert its exit status, and return its output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == expect_failure, result.output
    return result.output


@accelerate_yaml()
def set_params(**overrides):
    path = Path("params.yaml")
    path.write_text(format_document(merge_params(read_params(path), overrides)))
