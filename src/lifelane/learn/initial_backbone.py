"""The backbone that a new learner starts from."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from lifelane.learn.config import ResolvedConfig
from lifelane.models.backbone_summary import BackboneSummary, create_summarized_backbone
from lifelane.models.checksums import hash_weights
from lifelane.models.lora import validate_adaptation


class InitialBackbone(NamedTuple):
    module: nn.Module
    summary: BackboneSummary
    sha256: str
    is_imagenet_only: bool  # whether its pretraining meets the challenge's rules


type InitialBackboneFactory = Callable[[ResolvedConfig, int], InitialBackbone]


def create_configured_backbone(
    config: ResolvedConfig, crop_size: int
) -> tuple[nn.Module, BackboneSummary]:
    """Return the result of `create_summarized_backbone` for the values in `config`."""
    last_relu = config.method_class.last_relu
    return create_summarized_backbone(config.model, crop_size, config.seed, last_relu, config.crop)


def create_initial_backbone(config: ResolvedConfig, crop_size: int) -> InitialBackbone:
    """Build the backbone of `config` on the CPU.

    Raises:
        LifelaneError: If its weights cannot be loaded, or it does not support a `model` parameter.
    """
    # These import timm, which takes seconds.
    from lifelane.models.backbones import validate_patch_size
    from lifelane.models.weights import is_pretrained_on_imagenet_only

    module, summary = create_configured_backbone(config, crop_size)
    validate_patch_size(module, config.model)
    validate_adaptation(module, config.model)
    is_imagenet_only = is_pretrained_on_imagenet_only(config.model)
    return InitialBackbone(module, summary, hash_weights(module), is_imagenet_only)
