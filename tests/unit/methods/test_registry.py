"""The method registry and the table of option schemas."""

import sys
from pathlib import Path

import pytest
from support import run_command

from lifelane import LifelaneError
from lifelane.methods.params import METHOD_SCHEMAS
from lifelane.methods.registry import METHODS, load_methods

CUSTOM_METHOD = "from lifelane.learn.method import Method\nclass Custom(Method): pass\n"


def write_custom_module(file_name, source=CUSTOM_METHOD):
    Path("params.yaml").touch()
    Path("methods").mkdir(exist_ok=True)
    Path("methods", file_name).write_text(source)


def test_schema_table_matches_method_classes():
    schemas = [(name, method_class.Params) for name, method_class in METHODS.items()]
    assert schemas == list(METHOD_SCHEMAS.items())


def test_method_names_and_schemas_are_available_without_torch():
    code = """
import pathlib, sys
from lifelane.methods.params import METHOD_SCHEMAS
from lifelane.methods.registry import load_methods
methods = load_methods(pathlib.Path())
assert "icarl" in methods and "unknown" not in methods
assert all(METHOD_SCHEMAS[name]() for name in methods)
assert "torch" not in sys.modules
"""
    run_command(sys.executable, "-c", code)


def test_custom_method_does_not_modify_builtin_registry():
    write_custom_module("custom.py")
    assert load_methods(Path())["custom"].__name__ == "Custom"
    assert "custom" not in METHODS


def test_custom_method_with_builtin_name_is_rejected():
    write_custom_module("replay.py")
    with pytest.raises(LifelaneError, match="replay.py: duplicate method name 'replay'"):
        load_methods(Path())["replay"]
