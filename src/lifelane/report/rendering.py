"""Rendering of templates/ to one HTML document, with the files in static/ inlined."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from lifelane.report.crops import encode_data_uri

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
STATIC_DIRECTORY = Path(__file__).with_name("static")
STYLE_FILENAMES = ("page.css", "tables.css", "gallery.css")
SCRIPT_FILENAMES = ("elements.js", "tables.js", "gallery.js", "mistakes.js", "page.js")
MISSING_VALUE = "\N{EN DASH}"


def format_percentage(value: float | None, spec: str = "z.1f") -> str:
    return MISSING_VALUE if value is None else format(value, spec)


def render_page(**context: object) -> str:
    """Return page.html, rendered with `context`. Every value is escaped."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "percentage": format_percentage,
        "integer": "{:,}".format,
        "svg_uri": lambda svg: encode_data_uri("svg+xml", svg.encode()),
    }
    script = _concatenate_files(SCRIPT_FILENAMES)
    return environment.get_template("page.html").render(
        context,
        style=Markup(_concatenate_files(STYLE_FILENAMES)),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _concatenate_files(filenames: tuple[str, ...]) -> str:
    return "\n".join((STATIC_DIRECTORY / name).read_text("utf-8") for name in filenames)
