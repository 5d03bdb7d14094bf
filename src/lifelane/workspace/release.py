"""`lifelane release`: record check results and released models in the history."""

from lifelane.common.config import Params
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.evaluation.dataset import format_increment_title
from lifelane.history.manifest import History
from lifelane.history.releases import CheckRecord, Release
from lifelane.workspace.dvc_status import (
    count_cropped_increments,
    is_model_evaluated,
    validate_results_are_current,
)
from lifelane.workspace.evaluation_results import (
    SNAPSHOT_DIRECTORY,
    EvaluationResults,
    find_current_snapshot,
    load_evaluation_results,
)
from lifelane.workspace.project_history import commit_history, lock_project, open_history
from lifelane.workspace.release_storage import (
    delete_models,
    describe_newest_release,
    store_model,
    store_predictions,
    store_previous_model,
)


def release_model(force: bool = False) -> None:
    """Make the current model the released one. The history is created if the project has none.

    Args:
        force: Whether to release a model that has not passed the check.

    Raises:
        LifelaneError: If the results are out of date, or the check has not passed without `force`.
    """
    with lock_project() as document:
        validate_results_are_current()
        results = load_evaluation_results(document)
        if not (results.check.is_releasable or force):
            raise LifelaneError(
                f"the model was not released. {results.check.summary} To accept it, add --force."
            )
        with open_history(document) as history:
            history = record_results(history, results, force)
        commit_releases(history)


def load_trusted_results(params: Params) -> EvaluationResults | None:
    """Return the evaluation of the current model, or None if there is no model or no valid one.

    Later changes to the parameters or the data do not matter: the result remains a fact about the
    model and the samples that it was evaluated on.
    """
    has_results = find_current_snapshot() and is_model_evaluated()
    return load_evaluation_results(params) if has_results else None


def record_results(history: History, results: EvaluationResults, force: bool = False) -> History:
    """Return `history` with the check's outcome, and with the model released if it has passed.

    The model's files are stored under DVC, but the manifest is not written.
    """
    check, context = results.check, results.check.context
    if history.is_current_release(context.model.sha256):
        print(sanitize_text(f"The current model is {describe_newest_release(history)}."))
        return history
    record = CheckRecord(
        model_sha256=context.model.sha256,
        evaluation_sha256=context.evaluation_sha256,
        increment=context.model.increment or _find_learned_increment(history),
        outcome="first" if check.is_first_model else check.outcome,
        regressed_classes=check.regressed_classes,
    )
    if history.checks[-1:] != [record]:
        history = history.model_copy(update={"checks": [*history.checks, record]})
    if check.is_releasable or force:
        predictions = {item["id"]: item["prediction"] for item in results.records if "id" in item}
        history = add_release(
            history,
            record.model_sha256,
            store_model(results.snapshot_path),
            store_predictions(context.classes, predictions),
            record.increment,
            is_forced=not check.is_releasable,
        )
        print(sanitize_text(f"Recorded the current model as {describe_newest_release(history)}."))
        return history
    if not history.baseline_release:  # otherwise the next model would be compared with this one
        history = add_release(history, *store_previous_model(SNAPSHOT_DIRECTORY))
    print(sanitize_text(f"The current model is not released. {check.summary}"))
    print(sanitize_text(f"The baseline remains {describe_newest_release(history)}."))
    return history


def add_release(
    history: History,
    model_sha256: str,
    model_directory: str,
    predictions_directory: str = "",
    increment: str = "",
    is_forced: bool = False,
) -> History:
    """Return `history` with a new current release. The arguments are the fields of `Release`."""
    release = Release(
        number=len(history.releases) + 1,
        model_sha256=model_sha256,
        increment=increment,
        is_forced=is_forced,
        model_directory=model_directory,
        predictions_directory=predictions_directory,
    )
    return history.model_copy(update={"releases": [*history.releases, release]})


def commit_releases(history: History) -> None:
    """Write the manifest, and then delete the models of all releases but the current one."""
    commit_history(history)
    names = [release.model_directory for release in history.releases]
    delete_models(set(names[:-1]) - set(names[-1:]))


def erase_released_models(history: History) -> History:
    """Delete the released models, and return `history` without them. Predictions are kept."""
    delete_models({release.model_directory for release in history.releases})
    releases = [release.model_copy(update={"model_directory": ""}) for release in history.releases]
    return history.model_copy(update={"releases": releases})


def _find_learned_increment(history: History) -> str:
    """Return the increment of a model whose evaluation names none: that of the shards on disk."""
    increment = history.increments[: count_cropped_increments()][-1]
    return format_increment_title(increment.number, increment.name)
