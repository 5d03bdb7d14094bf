"""Continual learning for image classifiers."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from lifelane.common.errors import LifelaneError

if TYPE_CHECKING:
    from lifelane.learner import Learner
    from lifelane.predictor import Prediction, Predictor

__version__ = "0.3.0"
__all__ = ["Learner", "LifelaneError", "Prediction", "Predictor"]

# By default, idle OpenMP threads busy-wait long enough to starve other threads. OpenMP reads the
# spin count once, when torch is imported. accel/cpu/threads.py configures the thread pools.
SPIN_COUNT = "10000"
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)

_LAZY_EXPORTS = {
    "Learner": "lifelane.learner",
    "Prediction": "lifelane.predictor",
    "Predictor": "lifelane.predictor",
}


def __getattr__(name: str) -> object:
    # Imported lazily, so that the crop stage and `lifelane --help` do not import torch.
    if name in _LAZY_EXPORTS:
        return getattr(import_module(_LAZY_EXPORTS[name]), name)
    raise AttributeError(f"module 'lifelane' has no attribute {name!r}")
