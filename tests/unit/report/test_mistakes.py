"""The report's class table, mistakes, confusion matrix and thresholds."""

from collections import Counter

import numpy as np
from report_support import Sample, render_report, write_results

from lifelane.report import selection, statistics
from lifelane.report.plots import shorten_labels


def make_records(pairs):
    return [
        {"label": label, "prediction": prediction, "probability": 0.5}
        for label, prediction in pairs
    ]


def test_every_mistake_has_its_crop_both_labels_box_and_increment():
    mistakes = [Sample("person", "car", increment=2, box=(5, 7, 11, 90 + n)) for n in range(29)]
    write_results([*mistakes, Sample("car", "car")])
    page = render_report()
    cards = page.galleries["mistakes"]
    assert [(card["frame"], card["box"]) for card in cards] == [
        (f"{index}.jpg", [5, 7, 11, 90 + index]) for index in range(29)
    ]
    for key, name in {
        "label": "person",
        "prediction": "car",
        "set": "increment 2 (february)",
    }.items():
        assert page.list_card_names("mistakes", key) == [name] * 29
    assert all(page.galleries["crops"][card["id"]]["box"] for card in cards)


def test_threshold_table_gives_coverage_and_accuracy():
    outcomes = [(0.95, "a"), (0.9, "a"), (0.9, "b"), (0.8999, "a"), (0.57, "b")]
    write_results([Sample("a", prediction, probability) for probability, prediction in outcomes])
    rows = {threshold: cells for threshold, *cells in render_report().read_rows("threshold-table")}
    assert len(rows) == 100
    assert rows["0.00"] == rows["0.57"] == ["5", "100.0", "60.0", "2"]
    assert rows["0.58"] == ["4", "80.0", "75.0", "1"]
    assert rows["0.90"] == ["3", "60.0", "66.7", "1"]
    assert rows["0.95"] == ["1", "20.0", "100.0", "0"]
    assert rows["0.96"] == ["0", "0.0", "–", "0"]


def test_with_100_classes_all_mistakes_are_pictured_and_matrix_rows_add_up():
    names = [f"a_long_shared_prefix_{label:02}_and_a_long_shared_suffix" for label in range(100)]
    pairs = [(label, label) for label in range(100)] + [(98, 99)] * 7
    pairs += [(label % 20, 20 + label % 73) for label in range(220)]  # many distinct confusions
    write_results([Sample(names[label], names[prediction]) for label, prediction in pairs])
    page = render_report()
    cards = page.galleries["mistakes"]
    assert len(cards) == 227 and all(card["id"] in page.galleries["crops"] for card in cards)

    rows = {row[0].split()[1]: list(map(int, row[1:])) for row in page.read_rows("matrix")}
    assert rows[names[98]][list(rows).index(names[99])] == 7
    label_counts = Counter(names[label] for label, _ in pairs)
    for name, (*counts, total) in rows.items():
        assert sum(counts) == total == label_counts[name]
    assert {row[0] for row in page.read_rows("class-table")} == set(names)
    assert len(set(shorten_labels(names))) == 100


def test_precision_has_its_own_count_and_percentages_are_rounded_once(capsys):
    samples = [Sample("a", "a", attributes={"weather": "rain"})] * 20
    samples += [Sample("a", "b", attributes={"weather": "rain"})] * 27  # 20 / 47 is 42.553%
    write_results(samples)
    page = render_report()
    assert page.read_rows("class-table") == [
        ["a", "47", "42.6", "20", "100.0", "59.7", "b (27)"],
        ["b", "0", "–", "27", "0.0", "–", ""],
    ]
    assert page.read_rows("condition-1") == [["rain", "47", "42.6", "42.6"]]
    assert page.read_rows("recall-table") == [["a", "42.6", "42.6"]]
    assert "42.5" not in page.read_text("summary") + capsys.readouterr().out


def test_untrained_class_is_named_and_is_not_the_weakest():
    samples = [Sample("ghost", "car"), Sample("bus", "car"), Sample("car", "car")]
    write_results(samples, untrained_classes=["ghost"])
    page = render_report()
    assert [row[0] for row in page.read_rows("class-table")] == [
        "bus",
        "car",
        "ghost never trained",
    ]
    assert "Never trained: ghost." in page.read_text("untrained")


def test_limits_bound_the_page_and_spread_over_classes(monkeypatch):
    monkeypatch.setattr(selection, "MAX_LISTED_MISTAKES", 60)
    monkeypatch.setattr(selection, "MAX_MISTAKE_CROPS", 10)
    monkeypatch.setattr(selection, "MAX_CLASS_EXAMPLES", 1)
    monkeypatch.setattr(statistics, "MAX_CONFUSION_PAIRS", 20)
    pairs = [(0, 1 + index % 9) for index in range(500)] + [(label, 0) for label in range(1, 10)]
    write_results([Sample(str(label), str(prediction)) for label, prediction in pairs])
    page = render_report()
    assert len(page.galleries["crops"]) == 10 and len(page.galleries["confusions"]) == 2 + 9
    assert sorted(page.list_card_names("mistakes", "label")[:10]) == list("0123456789")
    assert "misclassifies 509 of 509" in page.read_text("mistakes")
    assert "lists 60 of them" in page.read_text("mistakes")


def test_round_robin_order_covers_labels_and_then_their_predictions():
    records = make_records(np.random.default_rng(0).zipf(1.5, (400, 2)).clip(max=8).tolist())
    ordered = selection.sort_round_robin(records)
    assert sorted(map(id, ordered)) == sorted(map(id, records))
    assert {record["label"] for record in ordered[:8]} == set(range(1, 9))
    for label in range(1, 9):
        predictions = [record["prediction"] for record in ordered if record["label"] == label]
        assert set(predictions[: len(set(predictions))]) == set(predictions)
