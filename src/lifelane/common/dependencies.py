"""The subpackages that each stage depends on, and the cache keys derived from them."""

import hashlib
import json
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]

_CROPPING = ("formats", "data", "history")
_INFERENCE = ("common", "shards", "accel", "models")
_TRAINING = (*_INFERENCE, "learn", "methods")
# The source of the `deps` in dvc.yaml and of every cache key. "trial" is one run of a sweep.
STAGE_DEPENDENCIES = {
    "validate": (*_TRAINING, "data", "evaluation", "sweep", "pipeline"),
    "demo": ("common", "shards", "data"),
    "crop": ("common", "shards", *_CROPPING, "pipeline"),
    "train": (*_TRAINING, "curation", "pipeline"),
    "evaluate": (*_INFERENCE, "history", "evaluation", "pipeline"),
    "report": ("common", "shards", "evaluation", "report"),
    "trial": (*_TRAINING, "evaluation", "sweep"),
    "compare": (*_TRAINING, *_CROPPING, "evaluation", "report", "sweep", "pipeline"),
}


def list_source_files(directory: Path) -> list[Path]:
    """Return the Python files of the package in `directory`, sorted."""
    return sorted(directory.rglob("*.py"))


@cache
def compute_source_digest(stage: str) -> str:
    """Return the SHA-256 of all source files that `stage` depends on."""
    digest = hashlib.sha256()
    for dependency in STAGE_DEPENDENCIES[stage]:
        for path in list_source_files(PACKAGE_DIRECTORY / dependency):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def compute_cache_key(stage: str, *inputs: object) -> str:
    """Return a hash of the source code of `stage` and of the JSON-serializable `inputs`."""
    text = json.dumps([compute_source_digest(stage), *inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
