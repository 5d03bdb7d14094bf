"""The compare stage's table and plots, as the report shows them."""

import math
from dataclasses import dataclass

from lifelane.common.config import Params
from lifelane.common.documents import read_json
from lifelane.report.results import RunResults

RANKING_COLUMN = "AMCA"


@dataclass(frozen=True)
class SweepView:
    """A sweep's results.

    Attributes:
        rows: The formatted cells of each variant, by descending `RANKING_COLUMN`.
        plots: SVG documents by filename.
        changes: What differs between the sweep's base and the reported run. If any, it is stale.
    """

    name: str
    base: str
    header: list[str]
    rows: list[list[str]]
    plots: dict[str, str]
    changes: list[str]


def read_sweep(results: RunResults) -> SweepView | None:
    """Return the sweep in the results directory, if there is one."""
    directory = results.directory / "compare"
    if not (directory / "report.json").exists():
        return None
    document = read_json(directory / "report.json")
    header, *rows = document["table"]
    if RANKING_COLUMN in header:  # absent if all trials failed
        column = header.index(RANKING_COLUMN)
        rows.sort(key=lambda row: -float(row[column].split()[0]) if row[column] else math.inf)
    fingerprints = [results.train_split.fingerprint, results.evaluation_split.fingerprint]
    changes = ["the data"] if document["shards"] != fingerprints else []
    # A sweep has its own seeds. A file of an earlier release has no parameters.
    base_params, run_params = document.get("params", {}), results.run_metadata["params"]
    changes += [name for name in _list_changed_params(base_params, run_params) if name != "seed"]
    plots = {name: (directory / name).read_text("utf-8") for name in document["figures"]}
    return SweepView(document["grid"], document["base"], header, rows, plots, changes)


def _list_changed_params(old: Params, new: Params, prefix: str = "") -> list[str]:
    names = []
    for key in sorted(old.keys() | new.keys()):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            names += _list_changed_params(old[key], new[key], f"{prefix}{key}.")
        elif old.get(key) != new.get(key):
            names.append(f"{prefix}{key}")
    return names
