"""The compare stage: trials, caching, class orders, anytime accuracy, costs and tables."""

import csv
import os
import shutil
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest
from support import (
    SHALLOW_MODEL,
    TINY_METHOD_OPTIONS,
    TINY_PARAMS,
    load_json,
    make_shards,
    make_tiny_params,
    read_comparison_table,
    train_and_evaluate,
)

from lifelane import LifelaneError
from lifelane.common.config import merge_params
from lifelane.methods.registry import METHODS
from lifelane.pipeline.grid import compare
from lifelane.shards.format import Split
from lifelane.sweep import runners, shard_cache

OUTPUT_DIRECTORY = Path("out")


def make_sweep_params(rows, seeds=(0, 1), orders=(), every=0, **overrides):
    sweep = {"seeds": [*seeds], "orders": [*orders], "every": every}
    sweep |= {"grid": "test", "grids": {"test": rows}}
    return make_tiny_params("finetune", compare=sweep, **overrides)


def run_sweep(params, shards):
    compare(params, shards, OUTPUT_DIRECTORY)
    return read_comparison_table(OUTPUT_DIRECTORY)


def read_csv_rows(filename):
    return list(csv.DictReader((OUTPUT_DIRECTORY / "compare" / filename).read_text().splitlines()))


def assert_statistics_match(row, key, runs):
    values = [metrics[key] for metrics in runs]  # rounded to 0.01, as is the row
    assert float(row[key]) == pytest.approx(np.mean(values), abs=0.011)
    assert float(row[f"{key}_std"]) == pytest.approx(np.std(values, ddof=1), abs=0.013)


def test_sweep_matches_stage_metrics_and_reruns_only_failed_trials(shards, monkeypatch):
    rows = {"default": {}, "divergent": {"train.lr": 1e30}}
    with pytest.raises(LifelaneError, match="2 of 4 trials failed"):
        run_sweep(make_sweep_params(rows), shards)
    runs = [train_and_evaluate(make_tiny_params("finetune", seed=seed), shards) for seed in (0, 1)]
    row = read_comparison_table(OUTPUT_DIRECTORY)["default"]
    assert_statistics_match(row, "amca", runs)
    size = Path("results/learner.safetensors").stat().st_size  # its header varies with the seed
    assert int(row["state_bytes"]) == pytest.approx(size, abs=16)
    assert not {"anytime_accuracy", "worst_dip", "backward_transfer"} & row.keys()

    run_trial = Mock(wraps=runners.run_trial)
    monkeypatch.setattr(runners, "run_trial", run_trial)
    table = run_sweep(make_sweep_params(rows | {"divergent": {"train.lr": 0.1}}), shards)
    assert [call.args[0].variant_name for call in run_trial.call_args_list] == ["divergent"] * 2
    assert table["default"] == row
    assert len(read_csv_rows("times.csv")) == 4


@pytest.mark.parametrize(
    ("overrides", "orders", "message"),
    [
        ({"data": {"root": "elsewhere"}}, [], "data.root cannot be overridden"),
        ({"evaluate.split": "test"}, [], "evaluate cannot be overridden"),
        ({"scenario.kind": "chunk"}, [], "'invalid'.*'chunks'"),
        ({"train": {"rl": 1}}, [], "'invalid'.*'rl'"),
        ({}, [1, 2], "no variant has a class order"),
    ],
)
def test_invalid_variant_is_rejected_before_any_trial_runs(shards, overrides, orders, message):
    with pytest.raises(LifelaneError, match=message):
        run_sweep(make_sweep_params({"valid": {}, "invalid": overrides}, orders=orders), shards)
    assert not Path(".checkpoints").exists()


def test_each_class_order_and_scenario_is_cropped_once(demo_dataset, monkeypatch):
    data = TINY_PARAMS["data"] | {"root": str(shutil.copytree(demo_dataset, "dataset"))}
    scenario = {"kind": "classes", "first": 2, "steps": [1, 3]}
    shards, crop = make_shards("shards", data, scenario), Mock(wraps=shard_cache.write_shards)
    monkeypatch.setattr(shard_cache, "write_shards", crop)
    rows = {"a": {}, "b": {"method": "slda"}, "c": {"scenario": {"kind": "chunks", "chunks": 2}}}
    params = make_sweep_params(rows, seeds=[0], orders=[1993, 5], data=data, scenario=scenario)
    run_sweep(params, shards)
    table = run_sweep(params, shards)
    assert crop.call_count == 2
    assert [table[name]["orders"] for name in rows] == ["2", "2", "1"]

    reordered = make_shards("reordered", data, scenario | {"seed": 5})
    assert Split(reordered / "train").class_groups != Split(shards / "train").class_groups
    runs = [train_and_evaluate(make_tiny_params("finetune"), path) for path in (shards, reordered)]
    for key in ("amca", "backward_transfer"):
        assert_statistics_match(table["a"], key, runs)

    os.utime(next(Path("dataset").rglob("*.jpg")), (0, 0))
    run_sweep(params, shards)
    assert crop.call_count == 4


def test_anytime_evaluation_does_not_change_results(class_incremental_shards):
    shards = class_incremental_shards
    covered_by_others = ("replay", "joint", "cwr", "der", "eeil")  # they inherit `snapshot`
    rows = {name: {"method": name} for name in METHODS if name not in covered_by_others}
    rows["two epochs"] = {"method": "adjusted_replay", "train.epochs": 2}
    params = merge_params(
        make_sweep_params(rows, seeds=[0]), {"methods": TINY_METHOD_OPTIONS, "model": SHALLOW_MODEL}
    )
    anytime_table = run_sweep(merge_params(params, {"compare.every": 50}), shards)
    points = read_csv_rows("anytime.csv")
    plot = ElementTree.parse(OUTPUT_DIRECTORY / "compare/anytime.svg").getroot()
    assert set(rows) <= set(plot.itertext())

    table = run_sweep(params, shards)
    assert not list(OUTPUT_DIRECTORY.glob("compare/anytime.*"))
    for name, row in table.items():
        anytime_row = anytime_table[name]
        assert row | {"seconds": anytime_row["seconds"]} == {key: anytime_row[key] for key in row}
        accuracies = [float(point["accuracy"]) for point in points if point["row"] == name]
        assert float(anytime_row["anytime_accuracy"]) == pytest.approx(np.mean(accuracies), 1e-3)

    split = Split(shards / "train")
    sample_count = sum(len(split.get_labels(number)) for number in split.experiences)
    intervals = [int(point["samples"]) // 50 for point in points if point["row"] == "finetune"]
    assert intervals == list(range(1, sample_count // 50 + 1))
    backbone_samples = {name: int(row["backbone_samples"]) for name, row in anytime_table.items()}
    assert backbone_samples["finetune"] == backbone_samples["slda"] == sample_count
    # LwF's teacher processes every sample after the first experience.
    assert backbone_samples["lwf"] == 2 * sample_count - len(split.get_labels(1))


def test_latex_output_is_one_table_with_all_columns(shards):
    run_sweep(make_sweep_params({"first": {}}, seeds=[0], every=100), shards)
    header, _ = load_json(OUTPUT_DIRECTORY / "compare/report.json")["table"]
    lines = (OUTPUT_DIRECTORY / "compare/table.tex").read_text().splitlines()
    assert [line for line in lines if line.startswith("row")] == [" & ".join(header) + r" \\"]


def test_collapsed_trial_is_reported(shards, capsys):
    name = r"[a]_b & 5% $x$ #1 {c} ~^\d <i>|*"  # must not be parsed as markup in tables or plots
    rows = {name: {"train": {"lr": 1, "momentum": 0.9}}, "slda": {"method": "slda"}}
    table = run_sweep(make_sweep_params(rows, seeds=[0]), shards)
    assert [row["collapsed"] for row in table.values()] == ["1", "0"]
    assert "collapsed to chance level" in capsys.readouterr().out
    assert load_json(OUTPUT_DIRECTORY / "compare/report.json")["table"][0][2] == "collapsed"
