"""Reading and validating params.yaml. Each section's schema is in the package that uses it."""

import io
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError

from lifelane.common.documents import make_yaml_error, read_yaml_bytes
from lifelane.common.errors import LifelaneError, format_suggestion

Params = dict[str, Any]

TOP_LEVEL_KEYS = (
    "method",
    "seed",
    "device",
    "demo",
    "data",
    "scenario",
    "model",
    "train",
    "methods",
    "evaluate",
    "check",
    "compare",
    "runtime",
)
NAME_PARAMETERS = ("data.rename", "data.classes", "scenario.order")


def _convert_scalar_to_string(value: object) -> object:
    """Convert a scalar to `str`. YAML parses names like 2019 or 2019-11-11 as numbers or dates."""
    return value if isinstance(value, list | dict | None) else str(value)


Text = Annotated[str, BeforeValidator(_convert_scalar_to_string)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]


class Section(BaseModel):
    """Base class for the schema of a parameter section, such as a method's options.

    Declare each parameter as a typed pydantic field with a default. Instances are immutable.
    Validation rejects unknown keys, NaN, infinity, and booleans in numeric fields. A nested
    section may be specified partially; its other keys keep the values of the field's default.
    """

    model_config = ConfigDict(
        frozen=True,
        validate_default=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_raw_values(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        completed_values = dict(values)
        for key, value in values.items():
            if key not in cls.model_fields:
                suggestion = format_suggestion(key, cls.model_fields)
                raise ValueError(f"{key!r} is not a parameter; {suggestion}")
            field = cls.model_fields[key]
            if isinstance(value, bool) and field.annotation in (int, float):
                raise ValueError(f"{key!r} is {value}, but it must be a number")
            if isinstance(field.default, Section) and isinstance(value, Mapping):
                completed_values[key] = field.default.model_dump() | dict(value)
        return completed_values


class RuntimeParams(Section):
    """Resource settings. They do not affect results, unless Ray's workers have other hardware."""

    workers: int = Field(0, ge=0, le=1024)
    resident_mb: int = Field(2048, ge=0)
    cells_per_gpu: int = Field(4, ge=1, le=6)
    ray_address: Text = ""


def parse_params[Schema: BaseModel](schema: type[Schema], values: Any, *key_path: str) -> Schema:
    """Return `values` as a validated instance of `schema`.

    Raises:
        LifelaneError: For the first invalid parameter, named by its dotted path under `key_path`.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
    name = ".".join(map(str, (*key_path, *details["loc"])))
    context = details.get("ctx", {})
    if cause := context.get("error"):  # raised by one of the schema's validators
        raise LifelaneError(f"parameter {name}: {cause}." if name else cause)
    remedy = details["msg"].replace("Input", "it")
    if details["type"] == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])
        remedy += f"; {format_suggestion(details['input'], choices)}"
    elif (bound := context.get("ge", context.get("le"))) is not None:
        remedy += f"; the closest valid value is {bound}"
    raise LifelaneError(f"parameter {name} is {details['input']!r}: {remedy}.")


def section[Schema: BaseModel](params: Params, name: str, schema: type[Schema]) -> Schema:
    """Return the section `name` of `params`, validated by `schema`. It may be absent."""
    return parse_params(schema, params.get(name, {}), name)


def _tag_names_as_strings(node: Node | None, key_path: str = "") -> None:
    """Keep the class names in NAME_PARAMETERS as typed: 010 and 1.10 are not 10 and 1.1."""
    if isinstance(node, ScalarNode):
        is_plain_integer = re.fullmatch(r"0|[1-9][0-9]*", node.value)
        if key_path in NAME_PARAMETERS and not (
            is_plain_integer or node.tag == "tag:yaml.org,2002:null"
        ):
            node.tag = "tag:yaml.org,2002:str"
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _tag_names_as_strings(item, key_path)
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            if key_path in NAME_PARAMETERS:
                _tag_names_as_strings(key, key_path)
                _tag_names_as_strings(value, key_path)
            else:
                _tag_names_as_strings(value, f"{key_path}.{key.value}".lstrip("."))


def read_yaml(path: Path, keep_comments: bool = False) -> Params:
    """Read a mapping as YAML 1.2, as DVC does: `1e-05` is a float and `no` is a string."""
    try:
        parser = YAML(typ="rt" if keep_comments else "safe")
        root = parser.compose(read_yaml_bytes(path))
        _tag_names_as_strings(root)
        values = root and parser.constructor.construct_document(root)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise make_yaml_error(path, error) from None
    if not isinstance(values, dict):
        raise LifelaneError(f"{path} is not a YAML mapping. Write it as `name: value` lines.")
    return values


def dump_yaml(document: object) -> str:
    """Return `document` as YAML without line wrapping, with any comments it was read with."""
    writer, output = YAML(), io.StringIO()
    writer.width = sys.maxsize
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(document, output)
    return output.getvalue()


def validate_top_level_keys(params: Params, source: object) -> None:
    """Reject unknown top-level keys. The error message names `source` as their origin."""
    for key in params:
        if key not in TOP_LEVEL_KEYS:
            raise LifelaneError(
                f"{source}: {key!r} is not a parameter; {format_suggestion(key, TOP_LEVEL_KEYS)}. "
                "A method's options go under `methods.<method name>`."
            )


def read_params(path: Path) -> Params:
    params = read_yaml(path)
    validate_top_level_keys(params, path)
    return params


def merge_params(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Params:
    """Return `base` recursively updated with `overrides`.

    Dotted keys are expanded: `{"train.lr": 1}` is equivalent to `{"train": {"lr": 1}}`.
    """
    merged = dict(base)
    for key, value in overrides.items():
        parent_key, dot, child_key = str(key).partition(".")
        if dot and (parent_key in base or parent_key in TOP_LEVEL_KEYS):
            key, value = parent_key, {child_key: value}
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = merge_params(merged[key], value)
        merged[key] = value
    return merged
