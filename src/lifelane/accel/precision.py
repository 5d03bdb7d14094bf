"""Selection of the dtypes that a model computes in."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lifelane.accel.params import PrecisionName

INT8_SUFFIX = " with int8 features"  # of the `precision` that `describe_environment` returns


@dataclass(frozen=True)
class Precision:
    """The dtypes of a model's arithmetic. Trainable weights are always stored in float32."""

    compute_dtype: torch.dtype
    folded_dtype: torch.dtype  # for ResNet inference with BatchNorm folded into the convolutions
    has_int8_features: bool = False  # LoRA's gradient steps still use `compute_dtype`

    def __str__(self) -> str:
        name = str(self.compute_dtype).removeprefix("torch.")
        return name + INT8_SUFFIX if self.has_int8_features else name


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # ONEDNN_MAX_CPU_ISA can disable it
    )


def select_precision(name: PrecisionName, device: torch.device) -> Precision:
    """Return the dtypes that `name` selects on `device`. On a GPU, "int8" equals "auto"."""
    if name == "float32":
        return Precision(torch.float32, torch.float32)
    compute_dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    if device.type == "cuda":
        # cuDNN fuses a convolution with the following addition and ReLU only in float16.
        return Precision(compute_dtype, torch.float16)
    return Precision(compute_dtype, compute_dtype, has_int8_features=name == "int8")


class Autocast(nn.Module):
    """A wrapper that runs a backbone's convolutions and matrix multiplications in `dtype`."""

    def __init__(self, backbone: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.backbone, self.dtype = backbone, dtype
        if dtype == torch.bfloat16 and next(backbone.parameters()).is_cpu:
            # On a CPU, fused attention keeps its scores in float32 but has a slow backward pass.
            for module in backbone.modules():
                if hasattr(module, "fused_attn"):
                    vars(module)["fused_attn"] = not backbone.training

    def forward(self, images: Tensor) -> Tensor:
        enabled = self.dtype != torch.float32
        # With the cast cache enabled, a CUDA graph would replay stale copies of the weights.
        with torch.autocast(images.device.type, torch.bfloat16, enabled, cache_enabled=False):
            return self.backbone(images).float()
