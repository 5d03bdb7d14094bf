"""The Triton kernels compared with torch. Without a GPU they run in Triton's interpreter."""

import copy

import pytest
import torch

pytest.importorskip("triton")

from lifelane.accel.triton import convolution
from lifelane.accel.triton.batch_norm import apply_batch_norm, compute_batch_norm_gradients
from lifelane.accel.triton.convolution import compute_weight_gradient, convolve_3x3

HAS_GPU = torch.cuda.is_available()
NORM_SHAPES = [(3, 48, 5, 5), (2, 80, 7, 9)]
CONV_SHAPES = [(2, 16, 9, 8), (1, 32, 7, 5)]
if HAS_GPU:
    DEVICE, DTYPE, TOLERANCE = "cuda", torch.bfloat16, 5e-3
    NORM_SHAPES += [(10, 64, 112, 112), (7, 2048, 3, 3)]
    CONV_SHAPES += [(128, 16, 32, 32)]
else:  # the interpreter computes bfloat16 convolutions incorrectly, and is slow on large shapes
    DEVICE, DTYPE, TOLERANCE = "cpu", torch.float32, 1e-5


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert (actual.double() - expected.double()).norm() / expected.double().norm() < tolerance


def make_random_tensor(*shape, mean=0.0):
    return (torch.randn(shape) + mean).to(DEVICE, DTYPE, memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", NORM_SHAPES)
@pytest.mark.parametrize("has_shortcut", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_batch_norm_matches_torch_in_double_precision(shape, has_shortcut, relu):
    torch.manual_seed(0)
    x, shortcut, grad_output = (make_random_tensor(*shape, mean=0.5) for _ in range(3))
    norm = torch.nn.BatchNorm2d(shape[1]).to(DEVICE)
    for parameter in norm.parameters():
        parameter.data.normal_()
    norm64 = copy.deepcopy(norm).double()
    x64, shortcut64 = x.double().requires_grad_(), shortcut.double().requires_grad_()
    expected = norm64(x64) + shortcut64 * has_shortcut
    expected = expected.relu() if relu else expected
    expected.backward(grad_output.double())

    with torch.no_grad():
        output, stats = apply_batch_norm(x, norm, shortcut if has_shortcut else None, relu)
        grad_x, grad_shortcut, grad_gamma, grad_beta = compute_batch_norm_gradients(
            grad_output, x, output, stats, has_shortcut, relu
        )
    assert_close(output, expected)
    assert_close(grad_x, x64.grad)
    if has_shortcut:
        assert_close(grad_shortcut, shortcut64.grad)
    else:
        assert grad_shortcut is None
    assert_close(grad_gamma, norm64.weight.grad)
    assert_close(grad_beta, norm64.bias.grad)
    assert_close(norm.running_mean, norm64.running_mean, 1e-4)
    assert_close(norm.running_var, norm64.running_var, 1e-4)


@pytest.mark.parametrize("shape", CONV_SHAPES)
def test_convolution_matches_torch_in_double_precision(shape, monkeypatch):
    if not HAS_GPU:  # in the interpreter, each partial sum costs one Python call
        monkeypatch.setattr(convolution, "PARTIAL_SUM_SIZE", 64)
    torch.manual_seed(0)
    channels = shape[1]
    x, shortcut, grad_output = (make_random_tensor(*shape) for _ in range(3))
    weight = make_random_tensor(channels, channels, 3, 3)
    bias = torch.randn(channels).to(DEVICE, DTYPE)
    x64, weight64 = x.double().requires_grad_(), weight.double().requires_grad_()
    expected = torch.conv2d(x64, weight64, padding=1)
    expected.backward(grad_output.double())
    expected_fused = (expected + bias.view(-1, 1, 1) + shortcut).relu()

    assert_close(convolve_3x3(x, weight), expected)
    assert_close(convolve_3x3(x, weight, bias, shortcut, relu=True), expected_fused)
    assert_close(convolve_3x3(grad_output, weight, transposed=True), x64.grad)
    assert_close(compute_weight_gradient(x, grad_output), weight64.grad, 1e-4)
