"""Writing a project's shards, by cropping a single export or by assembling a history."""

import hashlib
from pathlib import Path

from lifelane.common.errors import LifelaneError
from lifelane.common.garbage_collection import disable_garbage_collection
from lifelane.common.outputs import CROP_OUTPUT
from lifelane.data.corrections import (
    CORRECTIONS_FILE,
    Correction,
    apply_corrections,
    read_corrections,
)
from lifelane.data.crop import crop
from lifelane.data.extraction import require_unchanged_files
from lifelane.data.plan import make_plan
from lifelane.data.writer import ReusableShards, print_summary, write_manifest, write_splits
from lifelane.formats.soda10m import make_challenge_source_error
from lifelane.history.manifest import History, read_history
from lifelane.history.storage import make_dataset, read_current_frames
from lifelane.shards.params import DataParams, ScenarioParams


def _validate_params(history: History, data: DataParams, scenario: ScenarioParams) -> None:
    history.validate_crop_params(data)
    if not history.increments:
        raise LifelaneError(f"{history.directory} has no increment. Run `lifelane update`.")
    for key, value in history.increments[-1].parameters.items():
        if getattr(data, key) != value:
            raise LifelaneError(
                f"parameter data.{key} is {getattr(data, key)}, but the newest increment in "
                f"{history.directory} was stored with {value}. Restore that value; a new one "
                "applies only to the export of the next `lifelane update`."
            )
    if scenario.kind == "challenge":
        raise make_challenge_source_error(data.source)


def _assemble_shards(
    data: DataParams, scenario: ScenarioParams, out: Path, corrections: list[Correction]
) -> None:
    with (
        CROP_OUTPUT.replace_directory(out) as directory,
        require_unchanged_files(Path(data.root)),
        disable_garbage_collection(),  # collections dominate the creation of many live objects
    ):
        history = read_history(Path(data.root))
        _validate_params(history, data, scenario)
        records = read_current_frames(history)
        dataset, newest = make_dataset(history, records), history.increments[-1]
        dataset.drop_counts.update(newest.dropped)
        dataset.notes += [f"Increment {newest.number}: {note}" for note in newest.notes]
        dataset.notes.append(
            "The validation set consists of whole groups of related frames from all increments. "
            "A group never changes its split."
        )
        apply_corrections(corrections, records, dataset, data.rename)
        plan = make_plan(dataset, data, scenario)
        if scenario.kind == "increments":
            names = {item.number: item.name for item in history.increments}
            for experience in plan.experiences:
                experience.name = names[experience.number]

        header = write_splits(plan, data.crop, data.crop_size, directory, ReusableShards(out))
        directory_names = " ".join(item.directory_name for item in history.increments)
        fields = {
            "annotations_digest": hashlib.sha256(directory_names.encode()).hexdigest(),
            "increments": [
                item.model_dump(include={"number", "name"}) for item in history.increments
            ],
        }
        write_manifest(plan, directory, header | fields)
    print_summary(plan)


def write_shards(data: DataParams, scenario: ScenarioParams, out: Path, workers: int = 0) -> None:
    """Write the shards of a single export or of a history, with the project's corrections.

    Args:
        data: The `data` section.
        scenario: How the training samples are partitioned into experiences.
        out: The output directory. It is replaced only if the stage succeeds.
        workers: The number of worker processes, or 0 for one per CPU.

    Raises:
        LifelaneError: If the data or a correction is invalid, or changes meanwhile.
    """
    with require_unchanged_files(CORRECTIONS_FILE):
        corrections = read_corrections(CORRECTIONS_FILE)
        if data.source == "history":
            _assemble_shards(data, scenario, out, corrections)
        else:
            crop(data, scenario, out, workers, corrections=corrections)
