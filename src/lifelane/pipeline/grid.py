"""The compare stage. Every `dvc repro` runs it, so it imports torch only if there is a sweep.

The stage scripts of existing projects import this module by name.
"""

from pathlib import Path

from lifelane.common.config import Params, section
from lifelane.sweep.dvc_files import write_sweep_directory
from lifelane.sweep.params import NO_SWEEP, CompareParams


def compare(params: Params, shards: Path, out: Path) -> None:
    """Run the sweep that `compare.grid` selects, and write its metrics, tables and plots.

    Without a sweep, the results are empty, so that no experiment shows an earlier sweep's.

    Args:
        params: The content of params.yaml.
        shards: The directory that contains the crop stage's shards of every split.
        out: The results directory.

    Raises:
        LifelaneError: If a variant is invalid, before any trial runs; or if a trial fails, after
            the results of the others are written.
    """
    sweep = section(params, "compare", CompareParams)
    if sweep.grid == NO_SWEEP:
        print(f"No sweep runs, because compare.grid is {NO_SWEEP}.")
        write_sweep_directory(out)
        return

    from lifelane.pipeline.sweep import run_sweep

    run_sweep(params, sweep, shards, out)
