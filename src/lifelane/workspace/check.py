"""`lifelane check`: run the regression check on the last evaluation, and print its result."""

import io
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from lifelane.common.config import read_params
from lifelane.common.errors import LifelaneError, format_error, sanitize_text
from lifelane.common.names import format_class_list
from lifelane.common.project import PARAMS_FILE, REPORT_FILENAME, RESULTS, validate_project
from lifelane.common.tables import print_table
from lifelane.evaluation.check import select_regressed_records
from lifelane.evaluation.check_result import CheckResult, Comparison, Outcome
from lifelane.evaluation.records import PredictionRecord
from lifelane.workspace.dvc_status import validate_results_are_current
from lifelane.workspace.evaluation_results import (
    DETAILS_DIRECTORY,
    EvaluationResults,
    load_evaluation_results,
)

EXIT_CODES: dict[Outcome, int] = {"pass": 0, "regression": 1, "inconclusive": 3}
MAX_PRINTED_ROWS = 30


def run_regression_check(as_json: bool = False) -> int:
    """Print the result of the check, and return the exit code of its outcome.

    An error is the outcome `inconclusive`, so that exit code 1 always means a regression.
    """
    try:
        validate_project()
        validate_results_are_current()
        results = load_evaluation_results(read_params(PARAMS_FILE))
    except (LifelaneError, OSError) as error:
        message = format_error(error)
        print(f"error: {message}", file=sys.stderr)
        if as_json:
            summary = f"The check cannot judge: {message}"
            _write_output(json.dumps({"outcome": "inconclusive", "summary": summary}) + "\n")
        return EXIT_CODES["inconclusive"]
    with redirect_stdout(io.StringIO()) as output:
        if as_json:
            print(json.dumps(_build_document(results.check), indent=2))
        else:
            _print_results(results)
    _write_output(output.getvalue())
    return EXIT_CODES[results.check.outcome]


def _write_output(text: str) -> None:
    """Write `text` to stdout. A reader that closes the pipe must not change the exit code."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # Python flushes stdout again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _build_document(result: CheckResult) -> dict[str, Any]:
    document = asdict(result)
    context = document.pop("context")
    return {
        "outcome": result.outcome,
        "summary": result.summary,
        "next_step": result.next_step,
        **{
            key: context[key]
            for key in ("model", "baseline", "evaluation_sha256", "release_coverage")
        },
        "regressed_classes": result.regressed_classes,
        **document,
    }


def _print_results(results: EvaluationResults) -> None:
    result = results.check
    if result.comparisons:
        _print_comparisons(result)
    if regressed_records := select_regressed_records(results.records, result):
        _print_regressed_records(regressed_records)
    names_by_adjective = {
        "New": result.new_classes,
        "Removed": result.removed_classes,
        "Never trained": result.untrained_classes,
        "Unchecked": result.unchecked_classes,
        "Regressed": result.regressed_classes,
    }
    lines = [format_class_list(*item) for item in names_by_adjective.items() if item[1]]
    lines += [
        f"The comparison with release {number} covers {percentage:.1f}% of the samples that it was "
        "evaluated on. The others were resized, moved or removed since."
        for number, percentage in result.context.release_coverage.items()
    ]
    print(*map(sanitize_text, [*lines, result.summary, result.next_step]), sep="\n")


def _print_comparisons(result: CheckResult) -> None:
    model, baseline = result.context.model, result.context.baseline
    assert baseline
    aggregates = [comparison for comparison in result.comparisons if comparison.scope != "class"]
    per_class = [comparison for comparison in result.comparisons if comparison.scope == "class"]
    per_class.sort(key=lambda item: (not item.failed, item.status == "ok", item.accuracy_change))

    def format_row(item: Comparison) -> list[object]:
        suffix = "" if item.reference == baseline else f" in release {item.reference.release}"
        return [
            *(item.title + suffix, item.sample_count, item.group_count),
            *(item.previous_accuracy, item.current_accuracy, item.accuracy_change),
            *(item.regressed_count, item.fixed_count, "" if item.status == "ok" else item.status),
        ]

    print_table(
        f"Accuracy in percent: {model.description} against {baseline.description}",
        ["", "samples", "groups", "previous", "current", "change", "regressed", "fixed", ""],
        map(format_row, aggregates + per_class[:MAX_PRINTED_ROWS]),
    )
    if omitted := per_class[MAX_PRINTED_ROWS:]:
        print(f"{len(omitted)} more classes are in {RESULTS / REPORT_FILENAME}.")


def _print_regressed_records(records: list[PredictionRecord]) -> None:
    rows = []
    for record in records[:MAX_PRINTED_ROWS]:
        location = [record["frame"], record["box"] or "", record["set"]]
        rows.append([*location, record["label"], record["prediction"], 100 * record["probability"]])
    print_table(
        f"Regressed samples: {len(records)}, all listed in {DETAILS_DIRECTORY / 'predictions.csv'}",
        ["frame", "box", "set", "label", "prediction", "probability (%)"],
        rows,
    )
