"""The `data` and `scenario` sections of params.yaml."""

from typing import Literal

from pydantic import Field

from lifelane.common.config import Params, Section, Seed, Text, section

CropRule = Literal["square", "context"]


class SplitPaths(Section):
    train: Text
    val: Text
    test: Text


class DataParams(Section):
    source: Literal[
        "soda10m",
        "coco",
        "yolo",
        "voc",
        "cvat",
        "labelme",
        "csv",
        "folders",
        "webdataset",
        "history",
    ] = "soda10m"
    root: Text = "data/demo"
    annotations: SplitPaths = SplitPaths(train="train.json", val="val.json", test="test.json")
    images: SplitPaths = SplitPaths(train="train", val="val", test="test")
    description: Text = ""
    class_level: int = Field(0, ge=0)
    classes: list[Text] = []
    rename: dict[Text, Text] = {}
    min_area: float = Field(0, ge=0)
    drop_occluded: bool = False
    val_fraction: float = Field(0.2, ge=0, le=0.9)
    val_seed: Seed = 0
    published_splits: bool = False
    crop: CropRule = "square"
    crop_size: int = Field(64, ge=8, le=1024)
    image_format: Literal["png", "jpg"] = "png"


class ScenarioParams(Section):
    kind: Literal["challenge", "increments", "attribute", "time", "chunks", "classes"] = "challenge"
    by: list[Text] = Field(["period"], min_length=1)
    order: list[Text] = []
    every: Literal["hour", "day", "week", "month", "year"] = "month"
    chunks: int = Field(5, ge=1)
    first: int = Field(2, ge=1)
    steps: list[int] = Field([2], min_length=1)
    seed: Seed | Literal["sorted"] = 1993
    only: list[int] = []


def cropping(params: Params) -> tuple[DataParams, ScenarioParams]:
    """Return the `data` and `scenario` sections, the parameters that determine the shards."""
    return section(params, "data", DataParams), section(params, "scenario", ScenarioParams)
