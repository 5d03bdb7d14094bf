"""The report stage: write a self-contained HTML report, and print a summary."""

from pathlib import Path

from lifelane.common.config import Params, dump_yaml, section
from lifelane.common.errors import sanitize_text
from lifelane.common.files import write_file
from lifelane.common.project import REPORT_FILENAME, SUSPECTS_FILENAME
from lifelane.common.tables import print_table
from lifelane.evaluation.check import check_regressions, select_regressed_records
from lifelane.evaluation.check_result import CheckResult
from lifelane.evaluation.params import CheckParams
from lifelane.report import plots, selection, statistics
from lifelane.report.galleries import build_gallery_data
from lifelane.report.rendering import render_page
from lifelane.report.results import RunResults
from lifelane.report.statistics import MajorityBaseline
from lifelane.report.suspects import read_suspects
from lifelane.report.sweep import read_sweep
from lifelane.report.training import build_training_view
from lifelane.shards.params import ScenarioParams

COLLAPSE_WARNING = (
    "The run has collapsed: the final model's mean recall is at chance level. Common causes are "
    "too high a train.lr or train.momentum, too few training steps, and catastrophic forgetting."
)
MAX_PRINTED_ITEMS = 10


def report(params: Params, shards: Path, out: Path) -> None:
    """Write report.html from the evaluate stage's results, and print the main metrics.

    Args:
        params: The content of params.yaml.
        shards: The directory that contains the shards of every split.
        out: The results directory.
    """
    results = RunResults(shards, out)
    is_challenge = section(params, "scenario", ScenarioParams).kind == "challenge"
    check_params = section(params, "check", CheckParams)
    check = check_regressions(results.records, results.details, check_params)
    flagged_classes = _find_flagged_classes(check)
    regressed = select_regressed_records(results.records, check)
    shown_regressed = selection.select_regressed_samples(regressed, flagged_classes)
    pair_counts = statistics.count_pairs(results.records)
    classes = statistics.compute_class_statistics(pair_counts, set(check.untrained_classes))
    majority = statistics.compute_majority_baseline(classes)
    thresholds = statistics.compute_thresholds(results.records)
    suspects_path = results.snapshot_directory / SUSPECTS_FILENAME
    suspects = read_suspects(suspects_path, results.train_split, flagged_classes)
    data_params = {key: params.get(key, {}) for key in ("data", "scenario")}
    html = render_page(
        results=results,
        metrics=results.metrics,
        data_root=data_params["data"].get("root"),
        collapse_warning=COLLAPSE_WARNING,
        majority=majority,
        check=check,
        flagged_classes=flagged_classes,
        regressed_count=len(regressed),
        classes=classes,
        matrix=statistics.compute_confusion_matrix(pair_counts, classes),
        thresholds=thresholds,
        threshold_plot=plots.plot_thresholds(thresholds),
        reliability_plot=plots.plot_reliability_diagram(results.details["calibration"]),
        galleries=build_gallery_data(results, classes, shown_regressed, suspects),
        training=build_training_view(results),
        sweep=read_sweep(results),
        limits=results.run_metadata["limits"] if is_challenge else None,
        parameters=dump_yaml(data_params | results.run_metadata),
    )
    write_file(out / REPORT_FILENAME, html)
    _print_summary(results, check, majority, is_challenge)
    print(f"See {out / REPORT_FILENAME}.")


def _find_flagged_classes(check: CheckResult) -> set[str]:
    """Return the classes with the most severe status, among those that are not `ok`."""
    for status in ("regressed", "inconclusive", "suspect"):
        if names := {
            item.name for item in check.select_comparisons(status) if item.scope == "class"
        }:
            return names
    return set()


def _print_summary(
    results: RunResults, check: CheckResult, majority: MajorityBaseline, is_challenge: bool
) -> None:
    metrics, unscored = results.metrics, results.details["unscored"]
    rows = [["baseline", *metrics["previous"].values()]] if "previous" in metrics else []
    for number in selection.subsample_evenly(list(metrics["experiences"]), MAX_PRINTED_ITEMS):
        rows.append([number, *metrics["experiences"][number].values()])
    rows.append(["average", metrics["average_accuracy"], metrics["amca"]])
    suffix = " (synthetic data)" if metrics["synthetic_data"] else ""
    title = f"{metrics['method']} on {metrics['split']}{suffix}"
    print_table(title, ["experience", "accuracy", "mean class accuracy"], rows)
    forgetting = metrics.get("forgetting")
    forgetting_text = "not measurable here" if forgetting is None else f"{forgetting:z.1f}"
    print(f"Calibration error {metrics['calibration_error']:.1f}. Forgetting {forgetting_text}.")
    if unscored:
        names = ", ".join(map(repr, unscored[:MAX_PRINTED_ITEMS]))
        print(f"No evaluation samples for these classes ({len(unscored)}): {names}.")
    if is_challenge:
        print(f"The challenge's rules were {'met' if metrics['rules']['kept'] else 'violated'}.")
    if check.context.baseline:
        lines = [f"The baseline is {check.context.baseline.description}.", check.summary]
        print(*map(sanitize_text, [*lines, check.next_step]), sep="\n")
    if majority.outperforms_model:
        print(
            f"The model's accuracy is no better than always predicting {majority.class_name!r} "
            f"({majority.accuracy:.1f})."
        )
    if metrics["collapsed"]:
        print(COLLAPSE_WARNING)
