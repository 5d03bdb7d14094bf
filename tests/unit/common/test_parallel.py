import signal
import subprocess
import sys

import pytest

from lifelane import LifelaneError
from lifelane.common.config import RuntimeParams, parse_params
from lifelane.common.parallel import get_cpu_count, map_in_processes


@pytest.mark.skipif(get_cpu_count() < 2, reason="a single worker runs in this process")
def test_killed_worker_raises_lifelane_error():
    with pytest.raises(LifelaneError, match="killed.*runtime.workers"):
        list(map_in_processes(signal.raise_signal, [signal.SIGKILL] * 5000, worker_count=2))


def test_excessive_worker_count_is_rejected():
    with pytest.raises(LifelaneError, match="runtime.workers is 100000.*1024"):
        parse_params(RuntimeParams, {"workers": 100_000}, "runtime")


@pytest.mark.skipif(get_cpu_count() < 2, reason="a single worker runs in this process")
def test_workers_exit_when_their_parent_is_killed():
    script = """
import os, signal, time
from lifelane.common.parallel import map_in_processes
for _ in map_in_processes(time.sleep, [0, 60, 60], 2):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # A surviving worker would keep the pipes open until the timeout.
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert (process.returncode, process.stderr) == (-signal.SIGKILL, b"")
