"""Inference-only copies of a backbone, for teachers, feature extraction and evaluation."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.capabilities import can_run_triton
from lifelane.accel.convolution import get_geometry
from lifelane.accel.cpu.convolution import CpuConv2d, convolve_on_cpu
from lifelane.accel.cpu.transformer import pack_transformer
from lifelane.accel.precision import Autocast, Precision
from lifelane.accel.resnet import ResNetUnits, has_triton_kernel, is_standard_resnet


class FoldedResNet(nn.Module):
    """A ResNet with BatchNorm folded into its convolutions. A GPU also fuses addition and ReLU."""

    def __init__(self, backbone: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self._resnet, self._dtype = ResNetUnits(backbone), dtype
        device = next(backbone.parameters()).device
        self._use_fusion = device.type == "cuda" and dtype == torch.float16
        self._use_triton = self._use_fusion and can_run_triton(device)
        self._weights, biases = {}, {}
        for conv, norm in self._resnet.list_units():
            assert norm.running_var is not None and norm.running_mean is not None
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = conv.weight * scale.view(-1, 1, 1, 1)
            self._weights[conv] = torch.empty_like(conv.weight, dtype=dtype).copy_(weight)
            biases[conv] = norm.bias - norm.running_mean * scale
        for block in self._resnet.blocks:
            if block.projection:  # merging its bias saves a pass over the projection's output
                biases[block.last_unit[0]] += biases.pop(block.projection[0])
        self._biases = {conv: bias.to(dtype) for conv, bias in biases.items()}

    def forward(self, images: Tensor) -> Tensor:
        return self._resnet.compute_features(images.to(self._dtype), self._run_unit)

    def _run_unit(
        self, conv: nn.Conv2d, _norm: nn.Module, x: Tensor, shortcut: Tensor | None, relu: bool
    ) -> Tensor:
        weight, bias, geometry = self._weights[conv], self._biases.get(conv), get_geometry(conv)
        if self._use_triton and has_triton_kernel(conv, x):
            from lifelane.accel.triton.convolution import convolve_3x3

            return convolve_3x3(x, weight, bias, shortcut, relu)
        if self._use_fusion and relu:
            if shortcut is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, bias, *geometry)
        if x.is_cpu:
            y = convolve_on_cpu(conv, x, weight, bias)
        else:
            y = F.conv2d(x, weight, bias, *geometry)
        y = y if shortcut is None else y.add_(shortcut)
        return y.relu_() if relu else y


@torch.no_grad()
def build_inference_backbone(backbone: nn.Module, precision: Precision) -> nn.Module:
    """Return an optimized eval-mode copy of `backbone`, which further training does not change."""
    if is_standard_resnet(backbone):
        return FoldedResNet(backbone, precision.folded_dtype)
    dtype = precision.compute_dtype
    inference_backbone = Autocast(copy.deepcopy(backbone).eval().requires_grad_(False), dtype)
    for layer in inference_backbone.modules():
        if type(layer) in (nn.Linear, nn.Conv2d, CpuConv2d):
            layer.to(dtype)  # autocast would cast the weights again for every batch
    if dtype == torch.bfloat16 and next(backbone.parameters()).is_cpu:
        pack_transformer(inference_backbone)
    return inference_backbone
