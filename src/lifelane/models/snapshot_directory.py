"""A run's snapshot directory: one snapshot per experience, and the run record that lists them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.names import make_natural_sort_key
from lifelane.common.project import RUN_RECORD_FILENAME
from lifelane.models.deferred_backbone import resolve_backbone
from lifelane.models.serialization import read_header
from lifelane.models.snapshot import Snapshot

PREVIOUS_SNAPSHOT_FILE = "previous.safetensors"  # the model that a continued run started from
LEARNED_HASHES_FILE = "learned.npy"  # hashes of all crops that a continued learner was trained on
SNAPSHOTS_REMEDY = "Run `dvc checkout` or `dvc repro` to restore the snapshots."


def format_snapshot_name(experience: int) -> str:
    return f"experience_{experience:04d}.safetensors"


def find_snapshot_paths(directory: Path) -> dict[int, Path]:
    """Return the snapshot paths in `directory` by experience number, in ascending order.

    Raises:
        LifelaneError: If there is no snapshot, or the files differ from those in the run record.
    """
    paths = {}
    for path in directory.glob("experience_*"):
        match = re.fullmatch(r"experience_(\d+)\.safetensors", path.name)
        if not match:
            raise LifelaneError(f"{path} is not a snapshot of the train stage. Move it elsewhere.")
        paths[int(match[1])] = path
    record_path = directory / RUN_RECORD_FILENAME
    record = read_json(record_path, SNAPSHOTS_REMEDY) if record_path.exists() else {}
    expected = set(record.get("experiences", paths))
    if mismatches := expected ^ paths.keys():
        number = min(mismatches)
        cause = "is missing" if number in expected else "belongs to another run"
        path = directory / format_snapshot_name(number)
        raise LifelaneError(f"{path} {cause}. {SNAPSHOTS_REMEDY}")
    if not paths:
        raise LifelaneError(
            f"{directory} contains no snapshot. Run `dvc repro` to train, `dvc checkout` to "
            "restore the model after a killed run, or `dvc pull` in a new clone."
        )
    return dict(sorted(paths.items()))


def find_last_snapshot_path(directory: Path) -> Path:
    """Return the path of the final model in `directory`, validated as by `find_snapshot_paths`."""
    *_, path = find_snapshot_paths(directory).values()
    return path


def iter_snapshots(directory: Path, device: torch.device) -> Iterator[tuple[int, Snapshot]]:
    """Yield (experience number, snapshot) in ascending order, with deferred backbones."""
    *earlier_items, (last_number, last_path) = find_snapshot_paths(directory).items()
    last_snapshot = Snapshot.load_deferred(last_path, device)
    for number, path in earlier_items:
        yield number, Snapshot.load_deferred(path, device, backbone_source=last_snapshot)
    yield last_number, last_snapshot


def load_snapshot(path: Path, device: torch.device) -> Snapshot:
    """Return the result of `load_deferred_snapshot`, with its backbone built."""
    snapshot = load_deferred_snapshot(path, device)
    return replace(snapshot, backbone=resolve_backbone(snapshot.backbone))


def load_deferred_snapshot(path: Path, device: torch.device) -> Snapshot:
    """Load the snapshot file `path`, or the last snapshot if `path` is a directory.

    A file without its trained backbone takes it from the last snapshot in the same directory.
    """
    is_missing_directory = not (path.suffix or path.exists())
    if path.is_dir() or is_missing_directory:
        return Snapshot.load_deferred(find_last_snapshot_path(path), device)
    content = read_header(path, "snapshot")["content"]
    has_backbone = content["backbone"] is not None or content.get("backbone_origin")
    sibling_names = [sibling.name for sibling in path.parent.glob("experience_*.safetensors")]
    if has_backbone or not sibling_names:
        return Snapshot.load_deferred(path, device)
    last_path = path.with_name(max(sibling_names, key=make_natural_sort_key))
    return Snapshot.load_deferred(path, device, Snapshot.load_deferred(last_path, device))
