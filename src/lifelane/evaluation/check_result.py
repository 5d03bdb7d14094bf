"""The result of the regression check, and the description of what it compared."""

from dataclasses import dataclass, field
from typing import Literal

from lifelane.common.names import format_count

type Outcome = Literal["pass", "regression", "inconclusive"]
type Scope = Literal["overall", "set", "class"]
# `suspect` and `inconclusive` are large drops that are not significant. Only the latter blocks.
type Status = Literal["ok", "suspect", "inconclusive", "regressed"]

MAX_NAMES_IN_SUMMARY = 5
SHORT_DIGEST_LENGTH = 12


@dataclass(frozen=True)
class ModelReference:
    """A snapshot, identified by its SHA-256.

    Attributes:
        increment: The newest increment of the history when it was trained, such as
            `increment 2 (february)`, or "" if that is unknown.
        release: Its number among the history's releases, or None if it was not released.
        kind: `erased` for a release of which only the predictions remain, and `intermediate` for
            the current run's own snapshot before its last experience.
    """

    sha256: str = ""
    increment: str = ""
    release: int | None = None
    kind: Literal["model", "erased", "intermediate"] = "model"

    @property
    def description(self) -> str:
        """A phrase such as `release 2 of increment 3 (march)` or `model 3f2a9c1e07b4`."""
        if self.kind == "intermediate":
            return "this run's unreleased snapshot before its last experience"
        name = f"model {self.sha256[:SHORT_DIGEST_LENGTH]}".strip()
        if self.release:
            name = f"release {self.release}"
        if self.kind == "erased":
            name = f"the stored predictions of the erased {name}"
        return f"{name} of {self.increment}" if self.increment else name


@dataclass(frozen=True)
class BestRelease:
    """The most accurate of the `candidate_count` releases that were evaluated on a set."""

    model: ModelReference
    candidate_count: int


@dataclass(frozen=True)
class EarlierCheck:
    """The recorded outcome for an earlier model. `model.release` tells whether it was released."""

    model: ModelReference
    outcome: Outcome | Literal["first"]
    regressed_classes: list[str]


@dataclass(frozen=True)
class CheckContext:
    """The models and the data that the evaluate stage compared: `check` in details.json.

    Attributes:
        model: The current model.
        classes: The classes of the current model.
        baseline: The model of the records' `previous_prediction`, or None for a first model.
        evaluation_sha256: The hash of the evaluation samples and their labels.
        best_releases: By set name, the model of the records' `best_prediction`. A set on which no
            release beats the baseline is absent.
        earlier_checks: The outcomes that the history has recorded, oldest first.
        release_coverage: By release number, the percentage of its stored predictions whose samples
            are still evaluated, if it is below 100. A changed frame or box is a new sample.
    """

    model: ModelReference
    classes: list[str]
    baseline: ModelReference | None
    evaluation_sha256: str
    best_releases: dict[str, BestRelease] = field(default_factory=dict)
    earlier_checks: list[EarlierCheck] = field(default_factory=list)
    release_coverage: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """The accuracies, in percent, of `reference` and the current model on the same samples."""

    scope: Scope
    name: str
    reference: ModelReference  # the baseline or, for a set, also its best release
    sample_count: int
    group_count: int
    previous_accuracy: float
    current_accuracy: float
    regressed_count: int
    fixed_count: int
    p_value: float  # before the correction for multiple comparisons
    status: Status

    @property
    def accuracy_change(self) -> float:
        return self.current_accuracy - self.previous_accuracy

    @property
    def failed(self) -> bool:
        return self.status == "regressed"

    @property
    def title(self) -> str:
        """A phrase such as `all samples` or `class 'bus'`."""
        if self.scope == "overall":
            return "all samples" if self.name == "all" else "all earlier sets"
        return f"{self.scope} {self.name!r}"


@dataclass(frozen=True)
class CheckResult:
    """The result of the regression check.

    Attributes:
        context: The compared models and data.
        comparisons: One overall, one of the pooled earlier sets, one per class, and per evaluation
            set one with the baseline and one with its best release. Empty for a first model.
        new_classes: Classes of the current model that the baseline lacks.
        removed_classes: Classes of the baseline that neither the current model nor the data has.
        unchecked_classes: Classes of both models that have no evaluation samples.
        untrained_classes: Classes with evaluation samples that neither model was trained on.
    """

    context: CheckContext
    comparisons: list[Comparison]
    new_classes: list[str]
    removed_classes: list[str]
    unchecked_classes: list[str]
    untrained_classes: list[str]

    def select_comparisons(self, *statuses: Status) -> list[Comparison]:
        """Return the comparisons that have one of `statuses`, largest drop first."""
        selected = (item for item in self.comparisons if item.status in statuses)
        return sorted(selected, key=lambda item: item.accuracy_change)

    @property
    def is_first_model(self) -> bool:
        return self.context.baseline is None

    @property
    def failures(self) -> list[Comparison]:
        return self.select_comparisons("regressed")

    @property
    def regressed_classes(self) -> list[str]:
        return [item.name for item in self.failures if item.scope == "class"]

    @property
    def outcome(self) -> Outcome:
        if self.failures:
            return "regression"
        if self.context.baseline and self.context.baseline.sha256 == self.context.model.sha256:
            return "pass"  # the released model itself, whose unchecked classes were accepted
        is_incomplete = not self.comparisons or self.unchecked_classes
        return (
            "inconclusive" if is_incomplete or self.select_comparisons("inconclusive") else "pass"
        )

    @property
    def passed(self) -> bool:
        return self.outcome == "pass"

    @property
    def is_releasable(self) -> bool:
        """Whether the model may be exported and released without `--force`."""
        return self.passed or self.is_first_model

    @property
    def summary(self) -> str:
        """The outcome and its reasons, in one or two sentences."""
        if self.is_first_model:
            return "The check cannot judge: this is the first model, so there is no baseline."
        if self.failures:
            return f"The check failed: accuracy dropped on {self._format_drops(self.failures)}."
        drops = self.select_comparisons("inconclusive") + self.select_comparisons("suspect")
        drop_clause = f"too few groups changed to test the drop on {self._format_drops(drops)}"
        if self.passed:
            if drops:
                return f"The check passed, but {drop_clause}."
            return "The check passed: no accuracy drop is both significant and above its tolerance."
        reasons = [drop_clause] if drops else []
        if self.unchecked_classes:
            names = _join_truncated(list(map(repr, self.unchecked_classes)))
            reasons.append(f"there are no evaluation samples of {names}")
        reasons = reasons or ["the baseline has none of the evaluated classes"]
        return f"The check cannot judge: {'; '.join(reasons)}."

    @property
    def next_step(self) -> str:
        """What to do about the outcome. Commands are in backticks."""
        if self.is_releasable:
            return (
                "Export the model with `lifelane export FILE.onnx`. If you deploy it, make it the "
                "baseline with `lifelane release`, which stores the crops in the history."
            )
        remedy = "Correct the labels of the regressed samples or change the parameters"
        if self.outcome == "inconclusive":
            remedy = "Inspect the regressed samples, or add a val split with `lifelane update`"
        sentences = [f"{remedy}, and run `dvc repro`."]
        if (baseline := self.context.baseline) and baseline.release and baseline.kind != "erased":
            sentences.append("`lifelane export FILE.onnx --released` exports the released model.")
        accept_command = "release" if self.context.model.increment else "export FILE.onnx"
        sentences.append(f"To accept this model, run `lifelane {accept_command} --force`.")
        return " ".join(sentences)

    def _format_drops(self, comparisons: list[Comparison]) -> str:
        phrases = []
        for item in comparisons:
            phrase = f"{item.title} by {-item.accuracy_change:.1f} points"
            if item.reference != self.context.baseline:
                phrase += f" since release {item.reference.release}"
            if not item.failed:
                phrase += f" ({format_count(item.group_count, 'group')})"
            phrases.append(phrase)
        return _join_truncated(phrases)


def _join_truncated(phrases: list[str]) -> str:
    omitted_count = len(phrases) - MAX_NAMES_IN_SUMMARY
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(phrases[:MAX_NAMES_IN_SUMMARY]) + suffix
