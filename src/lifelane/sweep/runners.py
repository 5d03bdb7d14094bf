"""Execution of trials, on this machine or on a Ray cluster, with a cache of finished results."""

import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import chdir
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch

from lifelane.accel.cluster import RayCluster
from lifelane.accel.device import select_device
from lifelane.common.config import RuntimeParams
from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file, write_json
from lifelane.common.progress import (
    ProgressCallback,
    iter_with_progress,
    print_status,
    show_progress,
)
from lifelane.common.project import PARAMS_FILE, WEIGHT_CHECKSUMS_FILE, get_checkpoint_directory
from lifelane.sweep.trial import Trial, TrialResult, TrialRuns, run_trial


def run_trials(
    trials: list[Trial], runtime: RuntimeParams, device_name: str, cluster: RayCluster | None
) -> TrialRuns:
    """Return every trial with its result, in input order, running only the uncached ones.

    Trials with equal keys run once. Failures are not cached, so a rerun retries them.
    """
    cache_directory = get_checkpoint_directory() / "trials"
    paths = {trial.key: cache_directory / f"{trial.key}.json" for trial in trials}
    results = {key: read_json(path, "Delete it.") for key, path in paths.items() if path.exists()}
    pending = list({trial.key: trial for trial in trials if trial.key not in results}.values())
    print_status(f"Trials: {len(results)} cached, {len(pending)} to run.")
    with show_progress("sweep") as on_progress:
        if cluster:
            completed = run_on_ray(pending, runtime.cells_per_gpu, cluster)
            completed = iter_with_progress(completed, len(pending), on_progress)
        else:
            completed = run_locally(pending, runtime.cells_per_gpu, device_name, on_progress)
        for trial, result in completed:
            results[trial.key] = result
            print_status(f"{trial}: {_store_result(result, paths[trial.key])}")
    return [(trial, results[trial.key]) for trial in trials]


def _store_result(result: TrialResult, path: Path) -> str:
    """Cache a finished trial at `path`, or write a failed one's log beside it; return a summary."""
    if "error" in result:
        log_path = path.with_suffix(".log")
        write_file(log_path, result["traceback"])
        return f"failed: {result['error'].rstrip('.')}. The traceback is in {log_path}"
    write_json(path, result)
    warning = "; collapsed to chance level" if result["metrics"]["collapsed"] else ""
    return f"AMCA {result['metrics']['amca']}{warning}"


def run_locally(
    trials: list[Trial], trials_per_gpu: int, device_name: str, on_progress: ProgressCallback
) -> Iterator[tuple[Trial, TrialResult]]:
    """Yield each trial with its result as it finishes. On a CPU, trials run sequentially."""
    fractions = dict.fromkeys((trial.key for trial in trials), 0.0)

    def run_with_progress(trial: Trial) -> TrialResult:
        def report_progress(fraction: float) -> None:
            fractions[trial.key] = fraction
            on_progress(fmean(fractions.values()))

        result = run_trial(trial, report_progress)
        report_progress(1)
        return result

    if not trials or select_device(device_name).type == "cpu":
        yield from ((trial, run_with_progress(trial)) for trial in trials)
        return
    # Torch loads its CUDA linear algebra library on first use, which is not thread-safe.
    torch.linalg.cholesky(torch.eye(1, device="cuda"))
    # Threads with separate CUDA streams overlap on a GPU, whereas processes are time-sliced.
    pool = ThreadPoolExecutor(trials_per_gpu)
    try:
        running = {pool.submit(run_with_progress, trial): trial for trial in trials}
        yield from ((running[future], future.result()) for future in as_completed(running))
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_ray(
    trials: list[Trial], trials_per_gpu: int, cluster: RayCluster
) -> Iterator[tuple[Trial, TrialResult]]:
    """Yield each trial with its result as it finishes on a worker of `cluster`."""
    task, running = cluster.make_task(_run_on_worker, trials_per_gpu), {}
    upload_file = cache(lambda path: cluster.ray.put(path.read_bytes()))
    for trial in trials:
        paths = trial.input_files + ([trial.baseline_path] if trial.baseline_path else [])
        paths += filter(Path.is_file, [WEIGHT_CHECKSUMS_FILE])
        running[task.remote(trial, paths, *map(upload_file, paths))] = trial
    while running:
        (reference,), _ = cluster.ray.wait(list(running))
        try:
            (result,) = cluster.get_results([reference])
        except LifelaneError as error:
            result = {"error": str(error), "traceback": traceback.format_exc()}
        yield running.pop(reference), result


def _run_on_worker(trial: Trial, paths: list[Path], *contents: bytes) -> TrialResult:
    """Run `trial` in a temporary project whose files at `paths` have the given `contents`."""
    with TemporaryDirectory() as directory, chdir(directory):
        PARAMS_FILE.touch()  # methods/ is searched only in a directory that has this file
        for path, content in zip(paths, contents, strict=True):
            write_file(path, content)
        return run_trial(trial)
