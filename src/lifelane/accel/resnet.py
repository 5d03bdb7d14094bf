"""A standard ResNet as a sequence of convolution-BatchNorm-add-ReLU units, for kernel fusion."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from timm.layers import SelectAdaptivePool2d
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from lifelane.accel.cpu.convolution import CpuConv2d

ConvNorm = tuple[nn.Conv2d, nn.BatchNorm2d]
# (conv, norm, input, shortcut to add, whether to apply ReLU) -> output
UnitFunction = Callable[[nn.Conv2d, nn.BatchNorm2d, Tensor, Tensor | None, bool], Tensor]

SUPPORTED_MODULE_TYPES = (
    BasicBlock,
    Bottleneck,
    CpuConv2d,
    SelectAdaptivePool2d,
    nn.AdaptiveAvgPool2d,
    nn.BatchNorm2d,
    nn.Conv2d,
    nn.Flatten,
    nn.Identity,
    nn.MaxPool2d,
    nn.ReLU,
    nn.Sequential,
)


def find_residual_blocks(backbone: nn.Module) -> list[Any]:
    """Return the timm BasicBlock and Bottleneck modules of `backbone`, in order."""
    return [module for module in backbone.modules() if type(module) in (BasicBlock, Bottleneck)]


def is_standard_resnet(backbone: Any) -> bool:
    """Return whether `ResNetUnits` represents `backbone` exactly."""
    blocks = find_residual_blocks(backbone)
    _, *submodules = backbone.modules()
    return (
        bool(blocks)
        and all(type(module) in SUPPORTED_MODULE_TYPES for module in submodules)
        and isinstance(getattr(backbone, "conv1", None), nn.Conv2d)
        and isinstance(getattr(backbone, "maxpool", None), nn.MaxPool2d | None)
        and all(len(block.downsample or ()) in (0, 2) for block in blocks)
    )


def has_triton_kernel(conv: nn.Conv2d, x: Tensor) -> bool:
    """Return whether `accel.triton.convolution` implements `conv` for the input `x`."""
    return (
        conv.weight.shape in ((16, 16, 3, 3), (32, 32, 3, 3))
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and conv.groups == 1
        and x.numel() < 2**31
    )


class ResidualBlock(NamedTuple):
    inner_units: list[ConvNorm]
    last_unit: ConvNorm  # the shortcut is added to its output
    projection: ConvNorm | None  # applied to the shortcut
    has_final_relu: bool


class ResNetUnits:
    """A view of a backbone's layers as units, which a caller-supplied function executes."""

    def __init__(self, backbone: Any) -> None:
        self._stem = (backbone.conv1, backbone.bn1)
        self._pool = getattr(backbone, "maxpool", nn.Identity())
        self.blocks: list[ResidualBlock] = []
        for block in find_residual_blocks(backbone):
            numbers = (1, 2, 3) if hasattr(block, "conv3") else (1, 2)
            units = [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers]
            projection = (block.downsample[0], block.downsample[1]) if block.downsample else None
            has_final_relu = isinstance(getattr(block, f"act{numbers[-1]}"), nn.ReLU)
            self.blocks.append(ResidualBlock(units[:-1], units[-1], projection, has_final_relu))

    def list_units(self) -> list[ConvNorm]:
        units = [self._stem]
        for block in self.blocks:
            units += [*block.inner_units, block.last_unit]
            if block.projection:
                units.append(block.projection)
        return units

    def compute_features(self, images: Tensor, run_unit: UnitFunction) -> Tensor:
        """Return the average-pooled float32 features, calling `run_unit` for each unit."""
        x = self._pool(run_unit(*self._stem, images, None, True))
        for block in self.blocks:
            shortcut = run_unit(*block.projection, x, None, False) if block.projection else x
            for conv, norm in block.inner_units:
                x = run_unit(conv, norm, x, None, True)
            x = run_unit(*block.last_unit, x, shortcut, block.has_final_relu)
        return x.mean((2, 3), dtype=torch.float32)
