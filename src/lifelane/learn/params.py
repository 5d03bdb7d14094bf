"""The schemas of the top-level parameters, the `train` section and shared method options.

Importing this module does not import torch.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from pydantic import Field

from lifelane.accel.params import DeviceParams, ThreadCount
from lifelane.common.config import Params, Section, Seed, Text, parse_params, section
from lifelane.common.errors import LifelaneError, format_suggestion
from lifelane.models.params import ModelParams

if TYPE_CHECKING:
    from lifelane.learn.algorithm import Algorithm

# The share of new data that the learner in `train.continue_from` may have been trained on. Some
# repeats are legitimate: a parked car yields the same crop in two increments.
MAX_REPEATED_FRACTION = 0.1


class TopLevelParams(DeviceParams):
    """The keys of params.yaml that belong to no section: `method`, `seed` and `device`."""

    method: Text = "cwr_replay"
    seed: Seed = 0


class AugmentParams(Section):
    """The strength of each random augmentation. Zero or False disables it."""

    flip: bool = False
    shift: float = Field(0, ge=0, le=0.5)
    zoom: float = Field(0, ge=0, le=0.9)
    gain: float = Field(0, ge=0, le=2)
    gamma: float = Field(0, ge=0, le=2)
    contrast: float = Field(0, ge=0, le=2)


class ExemplarParams(Section):
    """Options shared by the methods that store herded exemplars."""

    memory: int = Field(1000, ge=1)  # in total
    per_class: int = Field(0, ge=0)  # if above 0, this replaces `memory`


class TrainParams(Section):
    """The `train` section of params.yaml."""

    batch_size: int = Field(10, ge=2, le=4096)
    epochs: int = Field(1, ge=1)
    first_epochs: int = Field(0, ge=0)
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: float = Field(0.01, gt=0)
    backbone_lr: float = Field(0, ge=0)
    warm_up: int = Field(0, ge=0)
    momentum: float = Field(0, ge=0, le=0.999)
    weight_decay: float = Field(0, ge=0)
    schedule: Literal["constant", "cosine", "steps"] = "constant"
    milestones: list[int] = [80, 120]
    freeze_backbone: bool = False
    trained_blocks: int = Field(0, ge=0)
    prior: float = Field(0, ge=0, le=1)
    augment: AugmentParams = AugmentParams()
    continue_from: Text = ""
    threads: ThreadCount = "auto"
    keep: Literal["all", "last_snapshot"] = "all"

    @property
    def single_pass(self) -> bool:
        """Whether training takes one epoch at a constant rate, and so needs no stream length."""
        return max(self.epochs, self.first_epochs) == 1 and self.schedule == "constant"


class MethodRegistry(Protocol):
    """The available methods by name. `methods.registry` implements it."""

    def __getitem__(self, name: str) -> type[Algorithm[Section]]: ...

    def __contains__(self, name: object) -> bool: ...

    def __iter__(self) -> Iterator[str]: ...

    def get_builtin_schema(self, name: str) -> type[Section] | None: ...

    def list_used_files(self, name: str) -> list[Path]: ...


def make_unknown_method_error(parameter: str, name: str, registry: MethodRegistry) -> LifelaneError:
    return LifelaneError(
        f"parameter {parameter}: unknown method {name!r}; {format_suggestion(name, registry)}."
    )


def validate_training_params(params: Params, registry: MethodRegistry) -> None:
    """Validate the train stage's parameters as far as that is possible without torch."""
    method = TopLevelParams.from_params(params).method
    section(params, "model", ModelParams)
    section(params, "train", TrainParams)
    validate_method_blocks(params, registry)
    if method not in registry:
        raise make_unknown_method_error("method", method, registry)


def validate_method_blocks(params: Params, registry: MethodRegistry) -> Params:
    """Return the `methods` section, after validating its names and the built-in methods' options.

    A custom method's options are validated when it is selected, since that imports its module.
    """
    blocks = params.get("methods") or {}
    if not isinstance(blocks, dict):
        raise LifelaneError(
            f"parameter methods is {blocks!r}: it must be a mapping from method names to options."
        )
    for name, block in blocks.items():
        if not isinstance(block, Mapping):
            raise LifelaneError(
                f"parameter methods.{name} is {block!r}: it must be a mapping of options. "
                "Put options under their method's name, such as methods.replay."
            )
        if schema := registry.get_builtin_schema(name):
            parse_params(schema, block, "methods", name)
        elif name not in registry:
            raise make_unknown_method_error("methods", name, registry)
    return blocks
