"""Reading params.yaml, and its agreement with the schemas."""

from pathlib import Path

import pytest
from support import REPOSITORY

from lifelane import LifelaneError
from lifelane.common.config import dump_yaml, read_params
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import METHODS
from lifelane.workspace.params_file import (
    build_default_document,
    flatten_params,
    get_default_params,
)

PARAMS_FILE = Path("params.yaml")


def test_defaults_match_method_classes_and_shipped_params_file():
    defaults = get_default_params()
    expected = {name: method.Params().model_dump() for name, method in METHODS.items()}
    assert defaults["methods"] == expected
    shipped_params = flatten_params(read_params(REPOSITORY / "params.yaml"))
    assert flatten_params(defaults).keys() <= shipped_params.keys()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_line_endings_and_scalar_notation_do_not_change_config(encoding):
    text = dump_yaml(build_default_document())
    PARAMS_FILE.write_text(text)
    expected = ResolvedConfig.from_params(read_params(PARAMS_FILE), METHODS)
    replacements = {"lr: 0.01": "lr: 1e-02  ", "true": "True", "false": "no", "\n": "\r\n"}
    for old, new in replacements.items():
        text = text.replace(old, new)
    PARAMS_FILE.write_bytes(text.encode(encoding))
    assert ResolvedConfig.from_params(read_params(PARAMS_FILE), METHODS) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "duplicate"), ("sed: 1", "'seed'"), ("", "name: value")],
)
def test_invalid_params_file_is_rejected(text, message):
    PARAMS_FILE.write_text(text)
    with pytest.raises(LifelaneError, match=f"params.yaml.*{message}"):
        read_params(PARAMS_FILE)
