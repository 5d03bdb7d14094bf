"""The default parameters, and edits to params.yaml that preserve its comments."""

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.tokens import CommentToken

from lifelane.common.config import Params, read_yaml
from lifelane.common.files import write_file
from lifelane.common.project import PARAMS_FILE, validate_project
from lifelane.learn.params import TopLevelParams
from lifelane.methods.params import METHOD_SCHEMAS
from lifelane.pipeline.validate import SECTION_SCHEMAS
from lifelane.workspace.template import TEMPLATE_DIRECTORY

PRESERVED_SECTIONS = ("compare", "runtime")  # `lifelane use` does not reset them


def get_default_params() -> Params:
    """Return the schemas' defaults, without PRESERVED_SECTIONS."""
    sections = {
        name: schema().model_dump()
        for name, schema in SECTION_SCHEMAS.items()
        if name not in PRESERVED_SECTIONS
    }
    methods = {name: schema().model_dump() for name, schema in METHOD_SCHEMAS.items()}
    return TopLevelParams().model_dump() | sections | {"methods": methods}


def build_default_document() -> Params:
    """Return the template's params.yaml with its comments, and with the default values.

    In a checkout the template is the working copy, whose values may have been edited.
    """
    document = read_yaml(TEMPLATE_DIRECTORY / PARAMS_FILE, keep_comments=True)
    preserved = {name: SECTION_SCHEMAS[name]().model_dump() for name in PRESERVED_SECTIONS}
    update_document(document, get_default_params() | preserved)
    return document


def format_document(document: Params) -> str:
    """Return `document` formatted as DVC does, so that a later `-S` changes only its own line."""
    output = io.StringIO()
    YAML().dump(document, output)
    return output.getvalue()


def load_document() -> Params:
    """Validate the project in the working directory, and return its params.yaml with comments."""
    validate_project()
    return read_yaml(PARAMS_FILE, keep_comments=True)


def save_document(document: Params) -> None:
    write_file(PARAMS_FILE, format_document(document))


def update_document(document: Any, params: Params) -> None:
    """Assign `params` to `document` recursively. Unchanged values keep their formatting."""
    for key, value in params.items():
        if _is_section(key, value) and isinstance(document.get(key), dict):
            update_document(document[key], value)
        elif key not in document or document[key] != value:
            set_value(document, key, value)


def set_value(mapping: Any, key: str, value: Any) -> None:
    """Set `mapping[key]`. An empty list or dict is written before the comment on its line."""
    if value not in ([], {}):
        mapping[key] = value
        return
    # ruamel.yaml has four comment slots per key; slot 2 is the end-of-line comment.
    comment = mapping.ca.items.pop(key, [None] * 4)[2]
    mapping[key] = CommentedSeq() if value == [] else CommentedMap()
    mapping[key].fa.set_flow_style()
    if comment:
        mapping.ca.items[key] = [None, None, CommentToken(comment.value, CommentMark(0)), None]


def flatten_params(params: Params, prefix: str = "") -> Params:
    """Return the leaf values of `params` by dotted name, such as `train.lr`."""
    flat_params: Params = {}
    for key, value in params.items():
        if _is_section(key, value):
            flat_params |= flatten_params(value, f"{prefix}{key}.")
        else:
            flat_params[f"{prefix}{key}"] = value
    return flat_params


def _is_section(key: str, value: object) -> bool:
    """Return whether `value` holds parameters. The keys of `rename` are class names instead."""
    return isinstance(value, dict) and bool(value) and key != "rename"
