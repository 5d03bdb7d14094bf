"""A run whose final model is at chance level is flagged in the metrics and the report."""

from pathlib import Path

from support import make_tiny_params, train_and_evaluate

from lifelane.report.page import report


def test_run_ending_at_chance_level_is_reported_as_collapsed(shards, capsys):
    assert not train_and_evaluate(make_tiny_params("slda"), shards)["collapsed"]
    unstable_params = make_tiny_params("finetune", train={"lr": 1, "momentum": 0.9})
    assert train_and_evaluate(unstable_params, shards)["collapsed"]
    report({}, shards, Path("results"))
    assert "has collapsed" in capsys.readouterr().out
    assert "has collapsed" in Path("results/report.html").read_text()
