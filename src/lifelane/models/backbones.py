"""Construction of backbones by name: any timm model, or a CIFAR ResNet."""

import threading
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.resnet import BasicBlock, downsample_conv
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from lifelane.accel.resnet import find_residual_blocks
from lifelane.common.errors import LifelaneError, format_suggestion, summarize_error
from lifelane.models.hub import download_weights
from lifelane.models.params import ResolvedModelConfig
from lifelane.models.pooling import list_output_depths
from lifelane.models.weights import load_weights_file, make_weights_error

_seed_lock = threading.Lock()  # timm initializes weights from torch's global generator


class CifarResNet(nn.Module):
    """A ResNet for 32 px images, with projection shortcuts and timm's layer names.

    Continual learning papers train these from scratch, and timm does not provide them.

    Args:
        widths: The number of channels of each stage.
        block_count: The number of residual blocks per stage.
        he_init: Whether convolutions are initialized as in He et al. 2016, instead of by torch.
    """

    pretrained_cfg = {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)}

    def __init__(self, widths: tuple[int, ...], block_count: int, he_init: bool) -> None:
        super().__init__()
        self.num_features = widths[-1]
        self.conv1 = nn.Conv2d(3, widths[0], 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        for number, (in_channels, channels) in enumerate(pairwise((widths[0], *widths)), 1):
            self.add_module(f"layer{number}", _make_stage(in_channels, channels, block_count))
        for module in self.modules():
            if he_init and isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        conv, norm, *stages = self.children()
        x = norm(conv(images)).relu()
        for stage in stages:
            x = stage(x)
        return x.mean((2, 3))


def _make_stage(in_channels: int, channels: int, block_count: int) -> nn.Sequential:
    stride = 1 if channels == in_channels else 2
    downsample = downsample_conv(in_channels, channels, 1, stride) if stride > 1 else None
    blocks = [BasicBlock(in_channels, channels, stride, downsample)]
    blocks += [BasicBlock(channels, channels) for _ in range(block_count - 1)]
    return nn.Sequential(*blocks)


CIFAR_RESNETS = {
    "resnet32": partial(CifarResNet, (16, 32, 64), 5, he_init=True),  # He et al. 2016
    "resnet18_slim": partial(CifarResNet, (20, 40, 80, 160), 2, he_init=False),  # Lopez-Paz 2017
}


class MultilayerVisionTransformer(VisionTransformer):
    """Returns normalized tokens of shape (N, depths, tokens, D)."""

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        depths = list_output_depths(len(self.blocks))
        tokens = [self.norm_pre(self._pos_embed(self.patch_embed(images)))]
        for block in self.blocks:
            tokens.append(block(tokens[-1]))
        return self.norm(torch.stack([tokens[depth] for depth in depths], 1))


def create_backbone(config: ResolvedModelConfig, seed: int, last_relu: bool) -> nn.Module:
    """Build a backbone on the CPU, without a classification head and without dropout.

    Args:
        config: The backbone's name, weights, input size and feature mode.
        seed: The seed of the random initialization.
        last_relu: If False, remove the final ReLU of a ResNet's last block.

    Raises:
        LifelaneError: If the name is unknown, or the weights cannot be loaded.
    """
    if config.weights_file and not Path(config.weights_file).is_file():
        raise LifelaneError(
            f"parameter model.weights: {config.weights} is not a file. "
            "Use the path of a weights file, `pretrained` or `random`."
        )
    create_cifar_resnet = CIFAR_RESNETS.get(config.backbone)
    if create_cifar_resnet and config.weights != "random":
        raise LifelaneError(
            f"parameter model.weights: {config.backbone} has no pretrained weights. Use `random`."
        )
    with _seed_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        backbone: Any = create_cifar_resnet() if create_cifar_resnet else _load_timm_model(config)
    _disable_dropout(backbone)
    if not last_relu and (blocks := find_residual_blocks(backbone)):
        setattr(blocks[-1], "act3" if hasattr(blocks[-1], "act3") else "act2", nn.Identity())
    if config.features != "pooled" and count_prefix_tokens(backbone):
        backbone.global_pool = ""  # return all tokens
        if config.features == "multilayer" and type(backbone) is VisionTransformer:
            backbone.__class__ = MultilayerVisionTransformer
    return backbone


def count_prefix_tokens(backbone: nn.Module) -> int:
    """Return the number of class and register tokens, or 0 if there is no class token."""
    has_class_token = getattr(backbone, "cls_token", None) is not None
    return getattr(backbone, "num_prefix_tokens", 0) if has_class_token else 0


def validate_patch_size(backbone: nn.Module, config: ResolvedModelConfig) -> None:
    """Require `input_size` to be a multiple of the patch size, or border pixels are ignored."""
    patch_shape = getattr(getattr(backbone, "patch_embed", None), "patch_size", 1)
    patch_size = patch_shape if isinstance(patch_shape, int) else patch_shape[0]
    if config.input_size % patch_size:
        lower_size = config.input_size // patch_size * patch_size
        valid_sizes = [str(size) for size in (lower_size, lower_size + patch_size) if size]
        raise LifelaneError(
            f"parameter model.input_size is {config.input_size}, but {config.backbone} uses "
            f"patches of {patch_size} px. Use {' or '.join(valid_sizes)}."
        )


def get_last_block_parameters(backbone: nn.Module, block_count: int) -> list[nn.Parameter]:
    """Return the parameters of the last `block_count` blocks and of all layers after them."""
    blocks = find_residual_blocks(backbone) or getattr(backbone, "blocks", [])
    if block_count > len(blocks):
        raise LifelaneError(
            f"parameter train.trained_blocks is {block_count}, but the backbone has {len(blocks)} "
            "blocks of a supported type. Reduce it; 0 trains the whole backbone."
        )
    parameters = list(backbone.parameters())
    first_parameter = next(blocks[-block_count].parameters())
    start = next(i for i, parameter in enumerate(parameters) if parameter is first_parameter)
    return parameters[start:]


def make_input_size_error(config: ResolvedModelConfig, cause: Exception) -> LifelaneError:
    return LifelaneError(
        f"parameter model.input_size: {config.backbone} does not support {config.input_size} px "
        f"({summarize_error(cause)}). Use a size closer to its pretraining resolution."
    )


def _load_timm_model(config: ResolvedModelConfig) -> nn.Module:
    name = config.timm_name
    try:
        timm_config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a valid model name with an unknown tag
        timm_config = None
    if timm_config is None or ":" in name:
        valid_names = [*timm.list_models(), *timm.list_pretrained(), *CIFAR_RESNETS]
        suggestion = format_suggestion(name, valid_names)
        raise LifelaneError(f"parameter model.backbone: unknown backbone {name!r}; {suggestion}.")
    kwargs: dict[str, Any] = {"img_size": config.input_size} if timm_config.fixed_input_size else {}
    pretrained = config.weights == "pretrained"
    try:
        if pretrained:
            if not timm_config.hf_hub_id:
                raise make_weights_error(config, "timm publishes no weights for this name")
            path = download_weights(timm_config.hf_hub_id)
            kwargs["pretrained_cfg_overlay"] = {"file": path, "custom_load": False}
        backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, **kwargs)
    except LifelaneError:
        raise
    except Exception as error:  # the hub client and each model family raise different types
        if pretrained:
            raise make_weights_error(config, summarize_error(error)) from None
        raise make_input_size_error(config, error) from None
    if config.weights_file:
        load_weights_file(backbone, config)
    return backbone


def _disable_dropout(backbone: nn.Module) -> None:
    """Set all drop rates to 0. Dropout uses torch's global generator, which `seed` does not set."""
    for module in backbone.modules():
        is_dropout = "drop" in type(module).__name__.lower()
        for name, value in vars(module).items():
            is_rate = "drop" in name or (is_dropout and name in ("p", "prob"))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
