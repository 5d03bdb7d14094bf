"""The HTML report, operated in a headless browser and compared with predictions.csv."""

import contextlib
import csv
import html
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from report_support import (
    RESULTS,
    Sample,
    render_report,
    write_results,
    write_suspects,
    write_sweep,
)

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
BROWSER_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--allow-file-access-from-files",
    "--user-data-dir=profile",
    "--dump-dom",
)
SAMPLE_COUNTS = {6: 400, 1000: 1500}  # by class count
SELECTED_CLASS = "</script><kbd>class 5 &amp;"
FRAME_QUERY = "<kbd>frame_1"

pytestmark = [
    pytest.mark.skipif(not BROWSER, reason="requires Chromium"),
    pytest.mark.xdist_group("report_browser"),
]


def write_report(class_count):
    """Write the report of a failed check, with a sweep and suspects. Return predictions.csv."""
    names = [SELECTED_CLASS, "a_long_name_without_a_line_break" * 3]
    names += [f"class {label}" for label in range(2, class_count)]
    rng, samples = np.random.default_rng(0), []
    random_labels = rng.integers(class_count, size=SAMPLE_COUNTS[class_count])
    for index, label in enumerate([*range(class_count), *[0] * 60, *random_labels]):
        is_correct = rng.random() < (0.7 if label else 0.3)
        sample = Sample(
            label=names[label],
            prediction=names[label if is_correct else (label + rng.integers(1, 5)) % class_count],
            probability=rng.random(),
            baseline_prediction=names[label if rng.random() < 0.9 else 1],
            increment=1 + index % 3,
            box=(*rng.integers(600, size=2).tolist(), *rng.integers(20, 100, 2).tolist()),
            frame=f"<kbd>frame_{index}_{'x' * 40}.jpg",
            attributes={"weather": names[index % 3]},
        )
        samples.append(sample)
    write_results(samples)
    write_suspects({len(samples) + label: SELECTED_CLASS for label in range(5)})
    write_sweep([["row", *["AMCA"] * 12], *([name, *["71.0 ± 0.2"] * 12] for name in names[:3])])
    render_report()
    with (RESULTS / "details/predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """By class count, what report_driver.js read from the page, and the rows of predictions.csv."""
    directory, predictions = tmp_path_factory.mktemp("browser"), []
    harness = '<meta charset="utf-8"><pre></pre><script src="report_driver.js"></script>'
    for class_count in SAMPLE_COUNTS:
        (directory / str(class_count)).mkdir()
        with contextlib.chdir(directory / str(class_count)):
            predictions.append(write_report(class_count))
        # An iframe sets an exact viewport width, even below the browser's minimum window size.
        harness += (
            f'<iframe src="{class_count}/results/report.html" height="900" '
            f'data-class-name="{html.escape(SELECTED_CLASS)}" data-query="{FRAME_QUERY}"></iframe>'
        )
    (directory / "harness.html").write_text(harness)
    shutil.copy(Path(__file__).with_name("report_driver.js"), directory)
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *BROWSER_FLAGS, *root_flags, (directory / "harness.html").as_uri()]
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, timeout=600, check=True
    )
    pages = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", process.stdout, re.S)[1]))
    assert not [page["error"] for page in pages if "error" in page]
    return dict(zip(SAMPLE_COUNTS, zip(pages, predictions, strict=True), strict=True))


@pytest.fixture(params=SAMPLE_COUNTS)
def page_and_rows(request, reports):
    return reports[request.param]


def format_share(count, total_count):
    return f"{100 * count / total_count:.1f}" if total_count else "–"


def count_correct(rows, column="prediction"):
    return sum(row[column] == row["label"] for row in rows)


def make_card(row):
    return {key: row[key] for key in ("id", "label", "frame", "set")} | {
        "predicted": row["prediction"],
        "probability": f"{float(row['probability']):.4f}",
        "baseline": row["previous_prediction"],
        "box": "x {x}, y {y}, {width} × {height}".format(**row),
    }


def assert_cards_match(cards, rows):
    """Assert that `cards` are the mistakes among `rows`, by descending probability."""
    expected = {row["id"]: make_card(row) for row in rows if row["prediction"] != row["label"]}
    assert expected and {card["id"]: card for card in cards} == expected
    probabilities = [card["probability"] for card in cards]
    assert len(cards) == len(expected) and probabilities == sorted(probabilities, reverse=True)


def test_page_fits_all_widths_makes_no_requests_and_keeps_names_as_text(page_and_rows):
    page, _ = page_and_rows
    assert page["layout_faults"] == [] and page["invalid_image_count"] == 0
    assert page["requests"] == [] and page["injected_count"] == 0


def test_headline_and_class_table_match_predictions(page_and_rows):
    page, rows = page_and_rows
    labeled, predicted = (Counter(row[key] for row in rows) for key in ("label", "prediction"))
    correct = Counter(row["label"] for row in rows if row["label"] == row["prediction"])
    assert page["headline"][:4] == [
        format_share(correct.total(), len(rows)),
        format_share(max(labeled.values()), len(rows)),
        f"{fmean(100 * correct[name] / count for name, count in labeled.items()):.1f}",
        format_share(1, len(labeled)),
    ]
    assert {name: cells[:4] for name, *cells in page["classes"]} == {
        name: [
            str(count),
            format_share(correct[name], count),
            str(predicted[name]),
            format_share(correct[name], predicted[name]),
        ]
        for name, count in labeled.items()
    }
    largest_counts = sorted((predicted[name] for name in labeled), reverse=True)[:15]
    assert [int(row[3]) for row in page["sorted_classes"]] == largest_counts
    assert len(labeled) == 6 or page["found_classes"] == [SELECTED_CLASS]


def test_thresholds_and_comparisons_match_predictions(page_and_rows):
    page, rows = page_and_rows
    assert len(page["thresholds"]) == 13 and "0.73" in [row[0] for row in page["thresholds"]]
    for threshold, *cells in page["thresholds"]:
        accepted = [row for row in rows if float(row["probability"]) >= float(threshold)]
        count, correct_count = len(accepted), count_correct(accepted)
        shares = [format_share(count, len(rows)), format_share(correct_count, count)]
        assert cells == [f"{count:,}", *shares, f"{count - correct_count:,}"]
    assert page["comparisons"][0][0] == SELECTED_CLASS
    for name, count, _, before, now, *_ in page["comparisons"]:
        subset = [row for row in rows if row["label"] == name]
        assert int(count) == len(subset)
        assert before == format_share(count_correct(subset, "previous_prediction"), len(subset))
        assert now == format_share(count_correct(subset), len(subset))


def test_mistakes_by_class_confusion_matrix_cell_and_search_match_predictions(page_and_rows):
    page, rows = page_and_rows
    class_rows = [row for row in rows if row["label"] == SELECTED_CLASS]
    assert_cards_match(page["class_mistakes"], class_rows)
    counts = Counter(row["prediction"] for row in class_rows if row["prediction"] != row["label"])
    assert dict(page["confusions"]) == {
        f"{SELECTED_CLASS} as {name}": f"{count} of {len(class_rows)}"
        for name, count in counts.items()
    }
    prediction = page["pair_mistakes"][0]["predicted"]
    assert counts[prediction] == max(counts.values())
    pair_rows = [row for row in class_rows if row["prediction"] == prediction]
    assert_cards_match(page["pair_mistakes"], pair_rows)
    assert_cards_match(page["found_mistakes"], [row for row in rows if FRAME_QUERY in row["frame"]])

    pair_counts = Counter((row["label"], row["prediction"]) for row in rows)
    names = [row[0].split(" ", 1)[1] for row in page["matrix"]]
    for label, (_, *cells, total) in zip(names, page["matrix"], strict=True):
        assert cells[: len(names)] == [str(pair_counts[label, name]) for name in names]
        assert sum(map(int, cells)) == int(total) == sum(row["label"] == label for row in rows)
    first_cell = next((a, b) for a in names for b in names if a != b and pair_counts[a, b])
    cell_rows = [row for row in rows if (row["label"], row["prediction"]) == first_cell]
    assert_cards_match(page["cell_mistakes"], cell_rows)


def test_enlarged_crop_has_its_box_in_the_frame_aspect_ratio(page_and_rows):
    page, rows = page_and_rows
    zoom = page["zoom"]
    (row,) = (row for row in rows if row["id"] == zoom["fields"]["id"])
    assert zoom["fields"] == make_card(row) and zoom["crop_width"] > 250
    aspect_ratio = zoom["box"]["width"] / zoom["box"]["height"]
    assert aspect_ratio == pytest.approx(int(row["width"]) / int(row["height"]), rel=0.02)
