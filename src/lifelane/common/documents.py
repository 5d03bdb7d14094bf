"""Reading untrusted text, JSON, YAML and XML within size and depth limits."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser, parse

import yaml
from pydantic import BaseModel, ValidationError

from lifelane.common.errors import LifelaneError, format_error

# These limits bound memory use on malformed input. Real files are far below them.
MAX_JSON_MB, MAX_TEXT_MB, MAX_YAML_MB, MAX_DATASET_XML_MB = 8192, 256, 16, 1024
MAX_LABEL_FILE_MB = 16  # a file that annotates one image
HEADER_BYTES = 4096
MAX_DEPTH = 100
MAX_YAML_VALUES = 1_000_000
EXPORT_REMEDY = "Check the path, or export the dataset again."


def validate_file_size(path: Path, max_mb: int) -> None:
    if path.stat().st_size > max_mb * 2**20:
        raise LifelaneError(f"{path} exceeds the size limit of {max_mb:,} MB. Split the file.")


def _make_memory_error(path: Path) -> LifelaneError:
    return LifelaneError(
        f"{path} ({path.stat().st_size / 2**20:,.0f} MB) does not fit in memory when parsed. "
        "Split the file, or use a machine with more memory."
    )


def validate_format_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise LifelaneError(
            f"{path} has format {version}, but this version of lifelane supports formats up to "
            f"{max_version}. Upgrade lifelane."
        )


def read_text_prefix(path: Path, byte_count: int = HEADER_BYTES) -> str:
    """Return the leading ASCII characters of a UTF-8 or UTF-16 file, to identify its format."""
    with path.open("rb") as file:
        return file.read(byte_count).replace(b"\0", b"").decode("ascii", errors="ignore")


def read_lines(path: Path, max_mb: int = MAX_TEXT_MB) -> Iterator[str]:
    """Yield the lines of a UTF-8 file without leading and trailing whitespace."""
    validate_file_size(path, max_mb)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from (line.strip() for line in file)
    except UnicodeDecodeError:
        raise LifelaneError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_spreadsheet_lines(path: Path) -> tuple[list[str], str]:
    """Return the lines of a UTF-8 or UTF-16 file with their terminators, and its encoding."""
    validate_file_size(path, MAX_TEXT_MB)
    content = path.read_bytes()
    encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return io.StringIO(content.decode(encoding), newline="").readlines(), encoding
    except UnicodeDecodeError:
        raise LifelaneError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None


def read_json(path: Path, remedy: str = "Run `dvc repro` to regenerate it.") -> Any:
    """Parse a JSON file. If it is missing or invalid, the error message ends with `remedy`."""
    try:
        validate_file_size(path, MAX_JSON_MB)
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise LifelaneError(f"{path} does not exist. {remedy}") from None
    except MemoryError:
        raise _make_memory_error(path) from None
    except RecursionError:
        raise LifelaneError(f"{path} exceeds the parser's nesting depth. {remedy}") from None
    except ValueError as error:
        raise LifelaneError(f"{path} is not valid JSON ({error}). {remedy}") from None


def read_json_model[Model: BaseModel](path: Path, model: type[Model], description: str) -> Model:
    """Parse an annotation file as `model`. `description` names its format in error messages."""
    try:
        return model.model_validate(read_json(path, EXPORT_REMEDY))
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "top level"
        raise LifelaneError(
            f"{path} is not a valid {description} ({location}: {detail['msg']}). "
            "Correct that entry."
        ) from None


def _validate_depth(path: Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LifelaneError(f"{path} exceeds the maximum nesting depth of {MAX_DEPTH}. Flatten it.")


def make_yaml_error(path: Path, cause: Exception) -> LifelaneError:
    return LifelaneError(f"{path} is not valid YAML ({format_error(cause)}). Fix the syntax.")


def _validate_yaml_limits(path: Path, events: Iterator[yaml.Event]) -> None:
    """Enforce MAX_DEPTH and MAX_YAML_VALUES.

    An alias counts as all the values that it expands to, since a few lines can expand to billions.
    """
    value_count = 0
    count_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # (anchor, value_count at its start)
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            count_by_anchor[event.anchor] = MAX_YAML_VALUES  # a self-reference expands infinitely
            value_count += 1
            _validate_depth(path, len(open_collections))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            count_by_anchor[anchor] = value_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            value_count += count_by_anchor.get(event.anchor, 1)
        else:
            value_count += 1
        if value_count > MAX_YAML_VALUES:
            raise LifelaneError(
                f"{path} has more than {MAX_YAML_VALUES:,} values after alias expansion. "
                "Remove values or aliases."
            )


def read_yaml_bytes(path: Path) -> bytes:
    """Return the content of a YAML file after validating its size, depth and value count."""
    validate_file_size(path, MAX_YAML_MB)
    content = path.read_bytes()
    try:
        _validate_yaml_limits(path, yaml.parse(content, yaml.CBaseLoader))
    except yaml.YAMLError as error:
        raise make_yaml_error(path, error) from None
    return content


def read_yaml_strings(path: Path) -> Any:
    """Parse a YAML file with all scalars as strings, which preserves names like `010` and `no`."""
    try:
        return yaml.load(read_yaml_bytes(path), yaml.CBaseLoader)
    except yaml.YAMLError as error:
        raise make_yaml_error(path, error) from None


class _RestrictedTreeBuilder(TreeBuilder):
    """A tree builder that rejects DOCTYPE declarations and nesting deeper than MAX_DEPTH."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._depth = path, 0

    def doctype(self, *declaration: object) -> None:
        raise LifelaneError(
            f"{self._path} has a DOCTYPE, which allows unbounded entity expansion. Remove it."
        )

    def start(self, tag: str, attributes: dict[str, str]) -> Element:
        self._depth += 1
        _validate_depth(self._path, self._depth)
        return super().start(tag, attributes)

    def end(self, tag: str) -> Element:
        self._depth -= 1
        return super().end(tag)


def read_xml(path: Path, max_mb: int = MAX_LABEL_FILE_MB) -> Element:
    """Parse an XML file and return its root element."""
    validate_file_size(path, max_mb)
    try:
        return parse(path, XMLParser(target=_RestrictedTreeBuilder(path))).getroot()
    except MemoryError:
        raise _make_memory_error(path) from None
    except (ParseError, ValueError, LookupError) as error:  # the last two: an unsupported encoding
        raise LifelaneError(
            f"{path} is not valid XML ({error}). Fix the syntax, or save it as UTF-8."
        ) from None
