"""The properties of a backbone that training needs even if it never runs the backbone."""

from typing import Any, NamedTuple

import torch

from lifelane.models.architecture import Architecture
from lifelane.models.lora import find_lora_layers
from lifelane.models.params import ResolvedModelConfig
from lifelane.shards.params import CropRule


class BackboneSummary(NamedTuple):
    architecture: Architecture
    width: int  # the feature dimension
    parameter_count: int
    has_lora_layers: bool


def create_summarized_backbone(
    config: ResolvedModelConfig, crop_size: int, seed: int, last_relu: bool, crop: CropRule
) -> tuple[torch.nn.Module, BackboneSummary]:
    """Return the result of `create_backbone`, and its summary.

    Raises:
        LifelaneError: If the backbone cannot be built, or does not support the input size.
    """
    from lifelane.models import backbones  # imports timm, which takes seconds

    backbone: Any = backbones.create_backbone(config, seed, last_relu)
    architecture = Architecture(
        backbone=config.backbone,
        last_relu=last_relu,
        crop_size=crop_size,
        input_size=config.input_size,
        resize=config.resize,
        mean=tuple(backbone.pretrained_cfg["mean"]),
        std=tuple(backbone.pretrained_cfg["std"]),
        features=config.features,
        prefix_tokens=backbones.count_prefix_tokens(backbone),
        crop=crop,
    )
    try:
        with torch.no_grad():
            output = backbone.eval()(torch.zeros(1, 3, config.input_size, config.input_size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise backbones.make_input_size_error(config, error) from None
    return backbone.train(), BackboneSummary(
        architecture=architecture,
        width=architecture.pool_features(output).shape[1],
        parameter_count=sum(parameter.numel() for parameter in backbone.parameters()),
        has_lora_layers=bool(find_lora_layers(backbone)),
    )
