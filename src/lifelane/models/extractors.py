"""Feature extraction on several GPUs or a Ray cluster, and the choice of a stage's extractor."""

import copy
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.cluster import RayCluster, connect_to_cluster
from lifelane.accel.device import describe_environment, select_device
from lifelane.common.config import RuntimeParams
from lifelane.common.project import get_feature_cache_directory
from lifelane.models.deferred_backbone import resolve_backbone
from lifelane.models.feature_cache import CachedFeatureExtractor
from lifelane.models.features import (
    CHUNK_SIZE,
    FeatureExtractor,
    FeatureExtractorFactory,
    LocalFeatureExtractor,
)
from lifelane.models.snapshot import Snapshot
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.crops import Crops

CHUNKS_PER_WORKER = 4  # per call, which reduces the time spent waiting for the slowest worker
_worker_extractors: dict[str, LocalFeatureExtractor] = {}  # a Ray worker's most recent extractor


class MultiDeviceFeatureExtractor:
    """Splits each batch across identical devices, with one thread per device."""

    def __init__(self, snapshot: Snapshot, devices: list[torch.device]) -> None:
        self._snapshot, self._devices = snapshot, devices
        self.environment = describe_environment(devices[0], snapshot.precision)
        self.preferred_batch_size = CHUNKS_PER_WORKER * CHUNK_SIZE * len(devices)

    @cached_property
    def _extractors(self) -> list[LocalFeatureExtractor]:
        """Built lazily, so that a fully cached run builds no backbone."""
        replicas = (_copy_snapshot(self._snapshot, device) for device in self._devices)
        return [LocalFeatureExtractor(replica) for replica in replicas]

    def __call__(self, crops: Crops) -> Tensor:
        chunks = crops.split(math.ceil(len(crops) / len(self._extractors)))
        with ThreadPoolExecutor(len(chunks)) as pool:
            return torch.cat(list(pool.map(_extract_on_device, self._extractors, chunks)))


def _copy_snapshot(snapshot: Snapshot, device: torch.device) -> Snapshot:
    backbone = copy.deepcopy(resolve_backbone(snapshot.backbone)).to(device)
    return replace(snapshot, backbone=backbone, weight=snapshot.weight.to(device))


def _extract_on_device(extractor: LocalFeatureExtractor, crops: Crops) -> Tensor:
    device = extractor.classifier.device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return extractor(crops)


class RayFeatureExtractor:
    """Computes features on Ray workers.

    The snapshot is sent once and the crops with each task, so no shared file system is required.
    """

    def __init__(self, snapshot: Snapshot, cluster: RayCluster) -> None:
        self._cluster, self._task = cluster, cluster.make_task(_extract_on_worker)
        self.environment = cluster.describe_worker_environment(snapshot.precision)
        self.preferred_batch_size = CHUNKS_PER_WORKER * CHUNK_SIZE * cluster.worker_count
        self._snapshot = snapshot

    @cached_property
    def _snapshot_ref(self) -> Any:
        with TemporaryDirectory() as directory:
            self._snapshot.save(Path(directory, "snapshot"))
            return self._cluster.ray.put(np.fromfile(Path(directory, "snapshot"), np.uint8))

    def __call__(self, crops: Crops) -> Tensor:
        cluster, snapshot_ref = self._cluster, self._snapshot_ref
        arguments = (snapshot_ref.hex(), snapshot_ref, cluster.device_name, cluster.thread_count)
        result_refs = [
            self._task.remote(*arguments, chunk.pixels.cpu().numpy(), chunk.geometry)
            for chunk in crops.split(CHUNK_SIZE)
        ]
        features = np.concatenate(cluster.get_results(result_refs))
        return torch.from_numpy(features).to(crops.pixels.device)


def _extract_on_worker(
    key: str,
    snapshot_bytes: np.ndarray,
    device_name: str,
    thread_count: int,
    pixels: np.ndarray,
    geometry: np.ndarray,
) -> np.ndarray:
    """Return the features of `pixels`. The snapshot is loaded only when its `key` changes."""
    torch.set_num_threads(thread_count)
    if key not in _worker_extractors:
        with TemporaryDirectory() as directory:
            snapshot_bytes.tofile(Path(directory, "snapshot"))
            snapshot = load_snapshot(Path(directory, "snapshot"), select_device(device_name))
        _worker_extractors.clear()
        _worker_extractors[key] = LocalFeatureExtractor(snapshot)
    return _worker_extractors[key](Crops(torch.tensor(pixels), geometry)).numpy()


def _find_identical_gpus(device: torch.device) -> list[torch.device]:
    """Return the GPUs of the same model as `device`, or an empty list if it is a CPU."""
    indices = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    get_name = torch.cuda.get_device_name
    return [torch.device("cuda", index) for index in indices if get_name(index) == get_name(device)]


@contextmanager
def open_extractor_factory(
    runtime: RuntimeParams, device_name: str
) -> Iterator[FeatureExtractorFactory]:
    """Yield a factory of cached extractors that use Ray, all identical GPUs, or one device.

    The Ray connection is opened by the first call to the factory, and closed on exit.
    """
    with ExitStack() as stack:

        @cache
        def get_cluster() -> RayCluster | None:
            return stack.enter_context(connect_to_cluster(runtime, device_name))

        def create_extractor(snapshot: Snapshot) -> FeatureExtractor:
            extractor: FeatureExtractor
            if cluster := get_cluster():
                extractor = RayFeatureExtractor(snapshot, cluster)
            elif len(gpus := _find_identical_gpus(snapshot.weight.device)) > 1:
                extractor = MultiDeviceFeatureExtractor(snapshot, gpus)
            else:
                extractor = LocalFeatureExtractor(snapshot)
            return CachedFeatureExtractor(extractor, snapshot, get_feature_cache_directory())

        yield create_extractor
