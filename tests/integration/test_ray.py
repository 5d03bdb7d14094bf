"""Sweeps and feature extraction on a two-node Ray cluster on the loopback interface."""

import os
import socket
from pathlib import Path

import pytest
from support import (
    make_tiny_params,
    read_comparison_table,
    read_directory_files,
    train_and_evaluate,
)

from lifelane import LifelaneError
from lifelane.models import extractors
from lifelane.models.features import LocalFeatureExtractor
from lifelane.pipeline.grid import compare
from lifelane.workspace.init import create_project

LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
CRASH_ONCE_SOURCE = """
import os
from lifelane.methods.replay import Replay

class CrashOnce(Replay):
    def setup(self):
        super().setup()
        if not os.path.exists({marker!r}):
            open({marker!r}, "w").close()
            os._exit(1)
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for name, value in (LOOPBACK_ENVIRONMENT | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    # Without this file, Ray's head node queries the cloud providers' metadata services.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        yield cluster
    finally:
        cluster.shutdown()


def test_sweep_matches_local_results_after_worker_crash(cluster, shards, monkeypatch):
    marker = Path("crashed").absolute()
    create_project(Path("project"))
    monkeypatch.chdir("project")
    Path("methods/crash_once.py").write_text(CRASH_ONCE_SOURCE.format(marker=str(marker)))
    rows = {name: {"method": name} for name in ("crash_once", "icarl", "slda")}
    params = make_tiny_params(compare={"grid": "methods", "grids": {"methods": rows}, "seeds": [0]})
    compare(params | {"runtime": {"ray_address": cluster.address}}, shards, Path("ray"))
    assert marker.exists()

    monkeypatch.setenv("DVC_ROOT", "other-root")  # selects an empty trial cache
    compare(params, shards, Path("local"))
    remote_table, local_table = read_comparison_table("ray"), read_comparison_table("local")
    for name in rows:
        assert remote_table[name] | {"seconds": 0} == local_table[name] | {"seconds": 0}


def test_features_match_local_results_after_worker_crash(cluster, shards, monkeypatch):
    marker = Path("crashed").absolute()

    def extract_after_one_crash(*arguments):
        from lifelane.models.extractors import _extract_on_worker

        if not marker.exists():
            marker.touch()
            os._exit(1)
        return _extract_on_worker(*arguments)

    params = make_tiny_params("feature_replay", model={"precision": "auto"})
    expected = train_and_evaluate(params, shards, "local")
    monkeypatch.setenv("DVC_ROOT", "other-root")  # selects an empty feature cache
    monkeypatch.setattr(LocalFeatureExtractor, "__call__", None)  # fails on local extraction
    monkeypatch.setattr(extractors, "_extract_on_worker", extract_after_one_crash)
    ray_params = params | {"runtime": {"ray_address": cluster.address}}
    assert train_and_evaluate(ray_params, shards, "ray") == expected
    assert marker.exists()
    ray_files, local_files = map(read_directory_files, ("ray/snapshots", "local/snapshots"))
    differing_names = [name for name in local_files if ray_files[name] != local_files[name]]
    assert differing_names == ["run.json"]  # its keys include the address


def test_unreachable_cluster_fails_immediately(shards):
    pytest.importorskip("ray")
    with socket.socket() as bound_socket:  # reserves a port, but does not listen on it
        bound_socket.bind(("127.0.0.1", 0))
        runtime = {"ray_address": f"127.0.0.1:{bound_socket.getsockname()[1]}"}
        with pytest.raises(LifelaneError, match="cannot connect to the Ray cluster.*127.*refused"):
            train_and_evaluate(make_tiny_params("slda", runtime=runtime), shards)
