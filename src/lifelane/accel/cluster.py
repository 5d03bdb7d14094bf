"""The connection to a Ray cluster, used by sweeps and by feature extraction."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import torch

from lifelane.accel.device import describe_environment, select_device
from lifelane.accel.params import PrecisionName
from lifelane.common.config import RuntimeParams
from lifelane.common.dependencies import PACKAGE_DIRECTORY
from lifelane.common.errors import LifelaneError, format_error

MAX_RETRIES = 3  # of a task whose worker died
CONNECT_TIMEOUT_SECONDS = 10
MAX_ERROR_LENGTH = 200


class RayCluster:
    """A connected Ray cluster. All workers are assumed to have the same hardware and libraries.

    Args:
        ray: The `ray` module, after `ray.init`.
        device_name: The value of the `device` parameter.
    """

    def __init__(self, ray: Any, device_name: str) -> None:
        self.ray, self.device_name = ray, device_name
        # CPU results depend on the thread count, so every worker uses that of this process.
        self.thread_count = torch.get_num_threads()
        resources = ray.cluster_resources()
        self.gpu_count = 0 if device_name == "cpu" else int(resources.get("GPU", 0))
        if device_name == "cuda" and not self.gpu_count:
            raise LifelaneError(
                "parameter device is 'cuda', but the Ray cluster has no GPU. Use 'auto' or 'cpu'."
            )
        max_cpus = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        self._cpus_per_task = 1 if self.gpu_count else min(self.thread_count, max_cpus or 1)
        cpu_worker_count = max(1, int(resources.get("CPU", 0) // self._cpus_per_task))
        self.worker_count = self.gpu_count or cpu_worker_count

    def make_task(self, function: Callable[..., object], tasks_per_gpu: int = 1) -> Any:
        """Return `function` as a Ray remote function. `tasks_per_gpu` calls share one GPU."""
        gpu_fraction = 1 / tasks_per_gpu if self.gpu_count else 0
        resources = {"num_cpus": self._cpus_per_task, "num_gpus": gpu_fraction}
        options = {"max_retries": MAX_RETRIES, "max_calls": 0, "scheduling_strategy": "SPREAD"}
        return self.ray.remote(**resources, **options)(function)

    def describe_worker_environment(self, precision: PrecisionName) -> dict[str, str]:
        """Return `describe_environment` on a worker, whose hardware may differ from the local."""
        task = self.make_task(_describe_on_worker)
        return self.get_results([task.remote(self.device_name, precision, self.thread_count)])[0]

    def get_results(self, object_refs: list[Any]) -> list[Any]:
        """Wait for `object_refs` and return their values. A failed task raises LifelaneError."""
        try:
            return list(self.ray.get(object_refs))
        except self.ray.exceptions.RayError as error:
            cause = format_error(getattr(error, "cause", error))[:MAX_ERROR_LENGTH]
            raise LifelaneError(f"a Ray worker failed: {cause}") from None


def _describe_on_worker(device: str, precision: PrecisionName, thread_count: int) -> dict[str, str]:
    torch.set_num_threads(thread_count)
    return describe_environment(select_device(device), precision)


def _check_connection(address: str) -> None:
    """Raise OSError if `address` is unreachable, since Ray would retry for many minutes."""
    url = urlsplit(address if "//" in address else f"//{address}")
    if url.port:  # an address such as "auto" has none
        socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_SECONDS).close()


@contextmanager
def connect_to_cluster(runtime: RuntimeParams, device_name: str) -> Iterator[RayCluster | None]:
    """Yield the cluster at `runtime.ray_address`, or None if that parameter is empty.

    Raises:
        LifelaneError: If Ray is not installed, or the cluster is unreachable.
    """
    if not runtime.ray_address:
        yield None
        return
    if not find_spec("ray"):
        raise LifelaneError("parameter runtime.ray_address requires Ray. Install lifelane[ray].")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        _check_connection(runtime.ray_address)
        # Workers run this copy of the source, regardless of their installed lifelane version.
        ray.init(runtime.ray_address, runtime_env={"py_modules": [str(PACKAGE_DIRECTORY)]})
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = format_error(error).rstrip(".")
        raise LifelaneError(
            f"cannot connect to the Ray cluster at {runtime.ray_address}: {cause}. "
            "Check that it is running, or leave runtime.ray_address empty."
        ) from None
    try:
        yield RayCluster(ray, device_name)
    finally:
        ray.shutdown()
