"""The manifest's entries for checked and released models."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lifelane.common.project import RETAINED_SETS_DIRECTORY

MODEL_FILENAME = "model.safetensors"
MODEL_PREFIX, PREDICTIONS_PREFIX = "model-", "predictions-"


class CheckRecord(BaseModel):
    """The outcome of the regression check for one model on one evaluation set."""

    model_config = ConfigDict(frozen=True)

    model_sha256: str
    evaluation_sha256: str
    increment: str
    outcome: Literal["first", "pass", "regression", "inconclusive"]
    regressed_classes: list[str]


class Release(BaseModel):
    """A released model. Its directories are in data/kept/.

    Attributes:
        increment: The newest increment that the model was trained on, or "" if that is unknown.
        is_forced: Whether it was released without passing the check.
        model_directory: Holds the snapshot until the next release; "" after an erasure.
        predictions_directory: Holds its predictions on the evaluation samples, or "" if unknown.
    """

    model_config = ConfigDict(frozen=True)

    number: int
    model_sha256: str
    increment: str
    is_forced: bool
    model_directory: str = Field(pattern=f"^({MODEL_PREFIX}[0-9a-f]+)?$")
    predictions_directory: str = Field(pattern=f"^({PREDICTIONS_PREFIX}[0-9a-f]+)?$")

    @property
    def model_path(self) -> Path:
        return RETAINED_SETS_DIRECTORY / self.model_directory / MODEL_FILENAME
