"""CPU convolutions, deferred weight gradients and packed transformers, compared with torch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lifelane.accel.cpu.convolution import convolve_on_cpu
from lifelane.accel.cpu.gradients import defer_weight_gradients
from lifelane.accel.cpu.threads import get_worker_pool
from lifelane.accel.device import move_model_to_device
from lifelane.accel.folding import build_inference_backbone
from lifelane.accel.precision import Autocast, has_bfloat16, select_precision
from lifelane.models.backbones import create_backbone
from lifelane.models.params import ResolvedModelConfig

CPU = torch.device("cpu")


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def test_bfloat16_weight_gradient_is_correct_for_input_smaller_than_stride():
    conv, images = nn.Conv2d(64, 64, 3, 2, 1, groups=2, bias=False), torch.randn(10, 64, 1, 1)
    (expected,) = torch.autograd.grad(conv(images).square().sum(), conv.weight)
    move_model_to_device(conv, CPU, "auto")
    output = Autocast(conv, torch.bfloat16)(images)
    (actual,) = torch.autograd.grad(output.square().sum(), conv.weight)
    assert compute_relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("seed", range(20))
def test_matmul_convolution_matches_torch_outputs_and_gradients(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, padding = (
        tuple(rng.integers(low, high, 2).tolist()) for low, high in ((1, 4), (1, 3), (0, 2))
    )
    conv = nn.Conv2d(256, 5, kernel, stride, padding).double()
    images = torch.randn(3, 256, *rng.integers(3, 6, 2), dtype=torch.float64, requires_grad=True)
    actual, expected = convolve_on_cpu(conv, images, conv.weight, conv.bias), conv(images)
    assert "Convolution" not in actual.grad_fn.name()
    assert torch.allclose(actual, expected)
    actual_gradients = torch.autograd.grad(actual.sin().sum(), [images, conv.weight])
    expected_gradients = torch.autograd.grad(expected.sin().sum(), [images, conv.weight])
    assert all(map(torch.allclose, actual_gradients, expected_gradients, strict=True))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_deferred_weight_gradients_match_autograd(thread_count):
    torch.manual_seed(0)
    torch.set_num_threads(thread_count)
    shared_conv = nn.Conv2d(8, 8, 3, 1, 1, groups=2, bias=False)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1, bias=False), shared_conv, nn.Conv2d(8, 8, 1), shared_conv
    )
    images = torch.randn(5, 3, 32, 32)
    expected_gradients = torch.autograd.grad(model(images).square().sum(), model.parameters())
    move_model_to_device(model, CPU, "auto")
    loss = Autocast(model, torch.bfloat16)(images).square().sum()
    immediate_gradients = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
    with defer_weight_gradients():
        loss.backward()
        assert shared_conv.weight.grad is None
    for weight, immediate, expected in zip(
        model.parameters(), immediate_gradients, expected_gradients, strict=True
    ):
        assert compute_relative_error(weight.grad, expected) < 0.03
        assert compute_relative_error(immediate, expected) < 0.03
    assert torch.get_num_threads() == thread_count
    assert get_worker_pool().apply(torch.get_num_threads) == 1


@pytest.mark.parametrize("masking", ["hook", "pruning"])
def test_deferral_preserves_gradient_masks(masking):
    torch.manual_seed(0)
    conv, images = nn.Conv2d(3, 8, 3, bias=False), torch.randn(5, 3, 16, 16)
    move_model_to_device(conv, CPU, "auto")
    weight, mask = conv.weight, torch.rand_like(conv.weight) < 0.5
    (unmasked_gradient,) = torch.autograd.grad(conv(images).sum(), weight)
    if masking == "hook":
        weight.register_hook(lambda gradient: gradient * mask)
    else:
        prune.custom_from_mask(conv, "weight", mask)
    with defer_weight_gradients():
        Autocast(conv, torch.bfloat16)(images).sum().backward()
    assert (weight.grad - unmasked_gradient * mask).norm() < 0.03 * unmasked_gradient.norm()


@pytest.mark.skipif(not has_bfloat16(CPU), reason="requires a CPU with bfloat16")
@torch.no_grad()
def test_packed_transformer_matches_original_with_large_attention_keys():
    config = ResolvedModelConfig(backbone="test_vit", weights="random", input_size=64)
    backbone = create_backbone(config, seed=0, last_relu=True).eval()
    for block in backbone.blocks:
        block.attn.qkv.weight.mul_(5)
        block.attn.qkv.bias.chunk(3)[1].fill_(5)
    images = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    packed = build_inference_backbone(backbone, select_precision("auto", CPU))
    assert nn.Linear not in map(type, packed.modules())
    assert compute_relative_error(packed(images), backbone(images)) < 0.02
