"""A sweep: plan its trials, run the uncached ones, and write the results."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from lifelane.accel.cluster import RayCluster, connect_to_cluster
from lifelane.accel.cpu.threads import set_thread_count
from lifelane.common.config import Params, RuntimeParams, section
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest
from lifelane.common.project import get_feature_cache_directory
from lifelane.evaluation.dataset import load_retained_splits
from lifelane.evaluation.releases import get_released_model_path
from lifelane.history.manifest import find_history
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.params import MethodRegistry
from lifelane.methods.registry import load_methods
from lifelane.pipeline.run_key import compute_run_key, get_local_environment, list_input_files
from lifelane.shards.evaluation_split import EvaluateParams
from lifelane.shards.format import Split
from lifelane.shards.params import cropping
from lifelane.sweep.params import CompareParams
from lifelane.sweep.results import write_results
from lifelane.sweep.runners import run_trials
from lifelane.sweep.shard_cache import ShardCache
from lifelane.sweep.trial import Trial
from lifelane.sweep.variants import Variant, expand_variants, wrap_variant_errors


def run_sweep(params: Params, sweep: CompareParams, shards: Path, out: Path) -> None:
    """Run the trials of `sweep` and write the results. See `compare` for the arguments."""
    runtime = section(params, "runtime", RuntimeParams)
    evaluation = section(params, "evaluate", EvaluateParams)
    registry = load_methods(Path())
    variants = [
        (variant, _resolve_variant(variant, registry))
        for variant in expand_variants(params, sweep, registry)
    ]
    base = ResolvedConfig.from_params(params, registry)
    set_thread_count(base.train.threads)
    data, scenario = cropping(params)
    shard_cache = ShardCache(data, scenario, shards, runtime.workers)
    with connect_to_cluster(runtime, base.device) as cluster:
        trials = _plan_trials(variants, sweep, evaluation, runtime, shard_cache, cluster)
        runs = run_trials(list(trials), runtime, base.device, cluster)

    metadata = {
        "grid": sweep.grid,
        "shards": [Split(shards / name).fingerprint for name in ("train", evaluation.split)],
        "base": f"{base.method}, {base.model.backbone} at {base.model.input_size} px",
        "params": base.to_params(),
        "is_challenge": scenario.kind == "challenge",
    }
    write_results(runs, metadata, out)
    if failed_count := sum("error" in result for _, result in runs):
        raise LifelaneError(
            f"{failed_count} of {len(runs)} trials failed with the errors above. "
            "Fix them and run the stage again; finished trials are cached."
        )


def _resolve_variant(variant: Variant, registry: MethodRegistry) -> ResolvedConfig:
    with wrap_variant_errors(variant.name):
        return ResolvedConfig.from_params(variant.params, registry)


def _plan_trials(
    variants: list[tuple[Variant, ResolvedConfig]],
    sweep: CompareParams,
    evaluation: EvaluateParams,
    runtime: RuntimeParams,
    shard_cache: ShardCache,
    cluster: RayCluster | None,
) -> Iterator[Trial]:
    """Yield one trial per variant and seed, creating the shards that a variant needs."""
    retained_splits = load_retained_splits(evaluation)
    get_worker_environment = cache(cluster.describe_worker_environment) if cluster else None
    for variant, config in variants:
        with wrap_variant_errors(variant.name):
            directory = shard_cache.get_directory(variant.data, variant.scenario)
            splits = [Split(directory / name) for name in ("train", evaluation.split)]
            fingerprints = {
                split.directory.absolute(): split.fingerprint for split in splits + retained_splits
            }
            history = find_history(variant.data)
            baseline_path = get_released_model_path(history)
            baseline_digest = compute_file_digest(baseline_path) if baseline_path else None
            key_inputs = (*fingerprints.values(), sweep.every, bool(history), baseline_digest)
            if get_worker_environment:
                environment = get_worker_environment(config.cpu_precision)
            else:
                environment = get_local_environment(config)
            for seed in dict.fromkeys(sweep.seeds):
                seeded_config = replace(config, seed=seed)
                yield Trial(
                    variant_name=variant.name,
                    order_seed=variant.order_seed,
                    params=seeded_config.to_params(),
                    rename=variant.data.rename,
                    resident_mb=runtime.resident_mb,
                    evaluation_interval=sweep.every,
                    is_history=bool(history),
                    baseline_path=baseline_path,
                    input_files=list_input_files(config),
                    key=compute_run_key("trial", seeded_config, environment, *key_inputs),
                    split_fingerprints=fingerprints,
                    feature_cache_directory=get_feature_cache_directory(),
                    thread_count=torch.get_num_threads(),
                )
