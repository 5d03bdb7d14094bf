"""Thread behavior that depends on interpreter startup or shutdown, and so needs a subprocess."""

import os
import subprocess
import sys

import pytest
from support import run_command

from lifelane.common.parallel import get_cpu_count

BACKGROUND_TRAINING_SCRIPT = """
import threading, numpy, lifelane, lifelane.accel.precision
lifelane.accel.precision.has_bfloat16 = lambda _: True  # only bfloat16 uses the worker pool
model = {"backbone": "resnet32", "weights": "random", "input_size": 16}
learner = lifelane.Learner("finetune", model=model, device="cpu")
def train_after_main_thread():
    threading.main_thread().join()
    learner.observe(numpy.zeros((10, 16, 16, 3), "uint8"), [0, 1] * 5)
    print("steps:", learner._state.trainer.rules.steps)
threading.Thread(target=train_after_main_thread).start()
"""
LOAD_MONITOR_SCRIPT = """
import os, subprocess, sys, threading, time, torch, lifelane
lifelane.Learner(model={"backbone": "resnet32", "weights": "random"}, device="cpu")
def has_thread(name):
    return any(thread.name == name for thread in threading.enumerate())
if has_thread("lifelane-load-monitor"):
    busy_process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    deadline = time.monotonic() + 30
    while not has_thread("lifelane-idle") and time.monotonic() < deadline:
        time.sleep(0.05)
    print("suppressed" if has_thread("lifelane-idle") else "busy-waiting")
    busy_process.kill()
print(os.environ.get("GOMP_SPINCOUNT"))
"""


def test_training_continues_after_main_thread_exits():
    assert run_command(sys.executable, "-c", BACKGROUND_TRAINING_SCRIPT).strip() == "steps: 1"


@pytest.mark.skipif(
    sys.platform != "linux" or get_cpu_count() < 2, reason="requires GNU OpenMP and two cores"
)
@pytest.mark.parametrize(
    ("user_variables", "expected"),
    [
        ({}, ["suppressed", "10000"]),
        ({"GOMP_SPINCOUNT": "7"}, ["7"]),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, ["None"]),
    ],
)
def test_busy_waiting_is_suppressed_under_load_unless_user_configured(user_variables, expected):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))
    }
    environment |= user_variables | {"OMP_NUM_THREADS": str(get_cpu_count())}
    command = [sys.executable, "-c", LOAD_MONITOR_SCRIPT]
    assert subprocess.check_output(command, env=environment, text=True).split() == expected
