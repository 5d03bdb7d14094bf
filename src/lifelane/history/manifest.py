"""The manifest of a history, which lists increments and releases. Writing it commits a change."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lifelane.common.documents import read_json, validate_format_version
from lifelane.common.errors import LifelaneError, summarize_error
from lifelane.common.files import write_json
from lifelane.history.releases import CheckRecord, Release
from lifelane.shards.format import MANIFEST_FILENAME
from lifelane.shards.params import CropRule, DataParams

HISTORY_DIRECTORY = Path("data/history")
HISTORY_FORMAT_VERSION = 1
DIRECTORY_PATTERN = r"\d{2,}-[\w-]+-[0-9a-f]{12}"
SCRATCH_DIRNAME = ".scratch.partial"
# These apply when an export is added, so changing them cannot affect stored samples.
INGESTION_PARAMETERS = ("min_area", "drop_occluded", "val_fraction", "val_seed", "image_format")


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)


class Increment(_Entry):
    """One export's new and changed frames, stored in an immutable directory."""

    number: int
    name: str
    directory_name: str = Field(pattern=f"^{DIRECTORY_PATTERN}$")
    source: str  # the export's format
    parameters: dict[str, Any]  # the values of INGESTION_PARAMETERS
    classes: list[str]  # the labels in use so far, before renaming, in label order
    declared_classes: list[str]  # other names that the parameters may refer to
    sample_count: int
    dropped: dict[str, int]
    notes: list[str]


class Tombstone(_Entry):
    """Hashes by which an erased frame is recognized in a later export."""

    name_hash: int
    digest: int
    sample_ids: list[int]
    frame_hash: str  # perceptual, as are `crop_hashes`; "" if the frame had no thumbnail
    crop_hashes: list[str]


class History(_Entry):
    """The content of the manifest in `directory`."""

    directory: Path = Field(exclude=True)
    crop: CropRule = "square"
    crop_size: int
    bit_depth: int = 0  # the scale of images with more than 8 bits, or 0 if there are none yet
    synthetic: bool = False
    increments: list[Increment] = []
    tombstones: list[Tombstone] = []
    erasure_requests: list[int] = []  # hashes, by which a repeated request is recognized
    checks: list[CheckRecord] = []
    releases: list[Release] = []

    @property
    def current_release(self) -> Release | None:
        """The newest release, unless an erasure has deleted its model."""
        return self.releases[-1] if self.releases and self.releases[-1].model_directory else None

    @property
    def baseline_release(self) -> Release | None:
        """The newest release, if its model or, after an erasure, its predictions are stored."""
        is_stored = self.releases and (
            self.current_release or self.releases[-1].predictions_directory
        )
        return self.releases[-1] if is_stored else None

    @property
    def classes(self) -> list[str]:
        """The class names of all increments, before `data.rename`, in label order."""
        return list(dict.fromkeys(name for item in self.increments for name in item.classes))

    @property
    def declared_classes(self) -> list[str]:
        return [name for item in self.increments for name in item.declared_classes]

    def is_current_release(self, model_sha256: str) -> bool:
        release = self.current_release
        return release is not None and release.model_sha256 == model_sha256

    def list_directories(self) -> list[Path]:
        return [self.directory / increment.directory_name for increment in self.increments]

    def list_obsolete_directories(self) -> list[Path]:
        """Return the unlisted increments that have a directory or a .dvc file, and scratch data."""
        names = {path.name.removesuffix(".dvc") for path in self.directory.glob("*")}
        names -= {increment.directory_name for increment in self.increments}
        return [
            self.directory / name
            for name in sorted(names)
            if re.fullmatch(DIRECTORY_PATTERN, name) or name == SCRATCH_DIRNAME
        ]

    def replace_increments(self, increments: list[Increment]) -> History:
        return self.model_copy(update={"increments": increments})

    def drop_newest(self) -> History:
        """Return the history without its newest increment. Erased frames stay erased."""
        return self.replace_increments(self.increments[:-1])

    def validate_crop_params(self, data: DataParams) -> None:
        if data.crop != self.crop:
            raise LifelaneError(
                f"parameter data.crop is {data.crop}, but {self.directory} stores {self.crop} "
                "crops. Restore that value, or start from the raw data with `lifelane use`."
            )
        if data.crop_size != self.crop_size:
            raise LifelaneError(
                f"parameter data.crop_size is {data.crop_size}, but {self.directory} stores crops "
                f"of size {self.crop_size}. Restore that value; model.input_size can change."
            )

    def save(self) -> None:
        content = {"format": HISTORY_FORMAT_VERSION} | self.model_dump()
        write_json(self.directory / MANIFEST_FILENAME, content)


def has_history(directory: Path) -> bool:
    return (directory / MANIFEST_FILENAME).is_file()


def read_history(directory: Path) -> History:
    """Return the history in `directory`, without reading its increments."""
    path = directory / MANIFEST_FILENAME
    remedy = f"Check data.root, or run `git restore {path}`."
    content = read_json(path, remedy)
    try:
        validate_format_version(path, content["format"], HISTORY_FORMAT_VERSION)
        return History.model_validate(content | {"directory": directory})
    except (KeyError, TypeError, ValidationError) as error:
        cause = summarize_error(error)
        raise LifelaneError(f"{path} is not a valid manifest ({cause}). {remedy}") from None


def find_history(data: DataParams) -> History | None:
    """Return the history in `data.root`, or None if the data is a single export."""
    return read_history(Path(data.root)) if data.source == "history" else None


def make_increment(history: History, name: str, data: DataParams, **fields: Any) -> Increment:
    """Return the next increment of `history`, whose directory is yet to be written."""
    return Increment.model_construct(
        number=len(history.increments) + 1,
        name=name,
        directory_name="",
        source=data.source,
        parameters={key: getattr(data, key) for key in INGESTION_PARAMETERS},
        sample_count=0,
        **fields,
    )
