"""Escaping of user-defined names in CSV, Markdown and LaTeX tables."""

import csv
import io
import shutil
import subprocess
from pathlib import Path

import pytest

from lifelane.common.tables import format_csv, format_latex, format_markdown

ROWS = [["row", "AMCA"], [r"[a]_b & 5% $x$ #1 {c} ~^\d <i>|*", "-1.0 ± 2.0"]]


def test_carriage_return_stays_inside_its_csv_cell():
    rows = [["a\r=1+1.png", "fern"], ["\r=1.png", "moss"]]
    parsed_rows = list(csv.reader(io.StringIO(format_csv(rows), newline="")))
    assert parsed_rows == [["a\r=1+1.png", "fern"], ["'\r=1.png", "moss"]]


def test_markdown_escapes_special_characters():
    assert format_markdown(ROWS).splitlines() == [
        "| row | AMCA |",
        "|---|---:|",
        r"| \[a\]\_b \& 5% \$x\$ #1 {c} \~^\\d \<i\>\|\* | -1.0 ± 2.0 |",
    ]


def test_latex_escapes_special_characters():
    assert format_latex(ROWS).splitlines()[4] == (
        r"{[}a{]}\_b \& 5\% \$x\$ \#1 \{c\} {\textasciitilde}{\textasciicircum}{\textbackslash}d "
        r"\ensuremath{<}i\ensuremath{>}\textbar{}{*} & \ensuremath{-}1.0 \ensuremath{\pm} 2.0 \\"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex with booktabs")
def test_latex_table_compiles():
    table = format_latex([*ROWS, ["λ ≤ 3, größer", "1"]])
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(preamble + table + r"\end{document}", "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    assert Path("paper.pdf").stat().st_size
