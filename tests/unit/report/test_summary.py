"""The top of the report: the majority baseline, the release check, and what the page describes."""

import pytest
from report_support import (
    BASELINE,
    RUN_PARAMS,
    SHARDS,
    Sample,
    get_sample_id,
    render_report,
    write_results,
    write_suspects,
    write_sweep,
)

from lifelane.evaluation.check_result import EarlierCheck, ModelReference

SWEEP_TABLE = [
    ["row", "runs", "AMCA"],
    ["weak", "3", "9.5 ± 1.0"],
    ["failed", "0", ""],
    ["strong", "3", "71.0 ± 0.2"],
]


def make_paired_samples(label, both=0, regressed=0, fixed=0, neither=0):
    """Return samples of `label` by which of the baseline and the model classifies them right."""
    counts = {(1, 1): both, (1, 0): regressed, (0, 1): fixed, (0, 0): neither}
    names = ["van" if label == "car" else "car", label]
    return [
        Sample(label, names[is_correct], baseline_prediction=names[was_correct])
        for (was_correct, is_correct), count in counts.items()
        for _ in range(count)
    ]


@pytest.mark.parametrize(("correct_car_count", "has_warning"), [(237, True), (337, False)])
def test_headline_compares_accuracy_with_majority_class(correct_car_count, has_warning, capsys):
    cars = [Sample("car", "car")] * correct_car_count
    cars += [Sample("car", "bus")] * (668 - correct_car_count)
    write_results(cars + [Sample("bus", "bus")] * 332)
    page = render_report()
    accuracy = "56.9" if has_warning else "66.9"
    assert page.read_text("final_accuracy") == f"Accuracy {accuracy} 66.8 by always predicting car"
    assert "50.0 by always predicting one class" in page.read_text("final_mean_class_accuracy")
    assert (page.find_element("majority-warning") is not None) == has_warning
    assert ("always predicting 'car' (66.8)" in capsys.readouterr().out) == has_warning
    if has_warning:
        assert "train.prior is 0" in page.read_text("majority-warning")
        assert page.source.index('id="final_accuracy"') < page.source.index('id="majority-warning"')


def test_check_names_both_models_the_data_and_the_unreleased_model(capsys):
    february = ModelReference("b" * 64, "increment 2 (february)")
    earlier = [EarlierCheck(BASELINE, "first", []), EarlierCheck(february, "regression", ["bus"])]
    samples = make_paired_samples("bus", 29, 159, neither=283) + make_paired_samples("car", 529)
    write_results(samples, earlier_checks=earlier)
    page = render_report()
    assert page.read_text("compared") == (
        "Current modelmodel cccccccccccc of increment 3 (march) "
        "Baselinerelease 1 of increment 1 (january) Datathe val samples of increment 1 (january)"
    )
    assert "increment 2 (february), was not released" in page.read_text("unreleased")
    (overall,) = page.read_rows("set-comparisons")
    assert overall[0] == "all samples against release 1 of increment 1 (january)"
    assert overall[1:] == ["1,000", "1,000", "71.7", "55.8", "-15.9", "159", "0", "regressed"]
    assert page.read_rows("earlier-checks")[0][1:] == ["failed, not released", "bus"]
    assert "The baseline is release 1 of increment 1 (january)." in capsys.readouterr().out


def test_failed_check_shows_failing_classes_next_step_and_their_newest_suspects():
    samples = make_paired_samples("bus", 5, 300) + make_paired_samples("=tram", 5, 30)
    samples += make_paired_samples("car", 200, 1) + make_paired_samples("van", 20)
    labels = [("van", 3), ("bus", 1), ("car", 3), ("bus", 2), ("bus", 3), ("=tram", 1)]
    write_results(samples, [Sample(label, increment=number) for label, number in labels])
    suggestions = dict(enumerate(["car", "car", "=tram", "car", "van"], len(samples)))
    write_suspects(suggestions | {10_000: "car"})  # the last is not in the shards
    page = render_report()

    banner = page.read_text("check-outcome")
    assert page.find_element("check-outcome").get("class") == "banner failed"
    assert all(text in banner for text in ("Do not release", "'bus'", "'=tram'", "dvc repro"))
    regressed_labels = page.list_card_names("regressed", "label")
    assert regressed_labels[:18] == ["bus", "=tram"] * 9 and len(regressed_labels) == 200
    assert "200 of 331" in page.read_text("check")

    assert page.list_sections()[:2] == ["suspects", "check"]
    expected_ids = [get_sample_id(len(samples) + index) for index in (2, 4, 3, 1, 0)]
    assert [card["id"] for card in page.galleries["suspects"]] == expected_ids
    assert page.list_card_names("suspects", "suggestion")[0] == "=tram"
    assert page.list_card_names("suspects", "set")[0] == "increment 3 (march)"
    assert all(page.galleries["crops"][sample_id]["box"] for sample_id in expected_ids)


@pytest.mark.parametrize(
    ("rare_class_counts", "level"),
    [({"both": 4}, "passed"), ({"both": 2, "regressed": 2}, "warning")],
)
def test_banner_is_green_only_for_a_pass_without_a_large_drop(rare_class_counts, level):
    samples = make_paired_samples("car", 300) + make_paired_samples("van", **rare_class_counts)
    write_results(samples)
    assert render_report().find_element("check-outcome").get("class") == f"banner {level}"


def test_page_is_reproducible_and_named_and_marks_stale_parts():
    write_results(make_paired_samples("car", 10) + make_paired_samples("van", 10))
    write_sweep(SWEEP_TABLE, params=RUN_PARAMS | {"seed": 5})
    page = render_report()
    assert render_report().source == page.source
    assert page.root.findtext(".//h1") == "slda, increment 3 (march)"
    assert "Out of date" not in page.source

    write_sweep(SWEEP_TABLE, params=RUN_PARAMS | {"model": {"backbone": "vit", "input_size": 64}})
    with (SHARDS / "train/index.json").open("a") as file:
        file.write("\n")
    page = render_report()
    assert "differ in the data, model.backbone." in page.read_text("stale-sweep")
    assert "data has changed since this model was trained" in page.read_text("stale")
    assert page.find_element("check-outcome").get("class") == "banner neutral"


def test_sweep_comes_first_and_is_sorted_by_amca():
    write_results([Sample("car", "car"), Sample("bus", "car")])
    write_sweep(SWEEP_TABLE)
    page = render_report()
    assert page.list_sections()[0] == "sweep"
    assert [row[0] for row in page.read_rows("sweep-table")] == ["strong", "weak", "failed"]
