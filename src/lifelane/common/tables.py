"""Formatting tables for the terminal, CSV, Markdown and LaTeX, with user-supplied text escaped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from pylatexenc.latexencode import unicode_to_latex
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lifelane.common.errors import sanitize_text

Row = Sequence[object]
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# pylatexenc does not escape these. After a row's `\\`, LaTeX would parse [, ] and * as arguments.
LATEX_ESCAPES = str.maketrans({"[": "{[}", "]": "{]}", "*": "{*}", "|": r"\textbar{}"})


def _format_terminal_cell(cell: object) -> Text:
    text = f"{cell:.1f}" if isinstance(cell, float) else str(cell)
    return Text(sanitize_text(text))


def print_table(title: str, header: Row, rows: Iterable[Row]) -> None:
    """Print a table with floats rounded to one decimal. No text is interpreted as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(_format_terminal_cell(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(_format_terminal_cell, row))
    # The large width keeps rich from truncating values.
    Console(width=10_000).print(_format_terminal_cell(title), table)


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    """Return a CSV cell without the apostrophe that `format_csv` adds."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_PREFIXES) else cell


def format_csv(rows: Iterable[Row]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return output.getvalue()


def escape_plot_label(text: str) -> str:
    """Insert a zero-width character after each `<`, so that it cannot start an HTML tag.

    `dvc plots` copies labels into a script element without escaping them.
    """
    return text.replace("<", "<\N{WORD JOINER}")


def _escape_markdown(cell: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", sanitize_text(str(cell)))


def format_markdown(rows: Sequence[Row]) -> str:
    """Return a Markdown table whose header is `rows[0]`."""
    header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |\n" for row in rows)
    separator = "|---" + "|---:" * (len(rows[0]) - 1) + "|\n"
    return "".join([header, separator, *body])


def _escape_latex(cell: object) -> str:
    text = re.sub(r"^-(?=\d)", "\N{MINUS SIGN}", sanitize_text(str(cell)))
    return unicode_to_latex(text, unknown_char_warning=False).translate(LATEX_ESCAPES)


def format_latex(rows: Sequence[Row]) -> str:
    """Return a LaTeX table whose header is `rows[0]`. It requires the booktabs package."""
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
