"""Reading corrections.csv as spreadsheets and pasting leave it."""

from pathlib import Path

from lifelane.data.corrections import read_corrections


def test_comma_rows_can_be_pasted_into_a_file_with_semicolons():
    path = Path("corrections.csv")
    path.write_text('id;frame;label\n;a.jpg;bus\n,"b, c.jpg",car\n')
    expected = [{"frame": "a.jpg", "label": "bus"}, {"frame": "b, c.jpg", "label": "car"}]
    assert [correction.cells for correction in read_corrections(path)] == expected
