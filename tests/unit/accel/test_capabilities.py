"""Devices without a usable feature take a slower path, and the log names the cause."""

import warnings
from pathlib import Path

import pytest
import torch

from lifelane import LifelaneError
from lifelane.accel import capabilities
from lifelane.accel.device import select_device
from lifelane.accel.triton import probe as triton_probe


@pytest.fixture(autouse=True)
def _clear_probe_caches(monkeypatch):
    monkeypatch.setattr(capabilities, "NVIDIA_DEVICE_FILE", Path("nvidiactl"))
    probes = (
        capabilities.find_cuda_error,
        capabilities._can_launch_kernel,
        capabilities.log_fallback,
    )
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


def test_machine_without_a_gpu_uses_the_cpu_silently(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device("auto").type == "cpu"
    assert not caplog.text


def test_old_driver_is_reported_once(monkeypatch, caplog):
    def warn_about_driver():
        warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", warn_about_driver)
    assert [select_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("too old") == 1
    with pytest.raises(LifelaneError, match="'cuda', but .*too old"):
        select_device("cuda")


def test_unsupported_gpu_architecture_falls_back_to_the_cpu(monkeypatch, caplog):
    def fail_launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_launch)
    assert select_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text


def test_cpu_build_of_torch_is_reported_when_a_gpu_is_present(monkeypatch, caplog):
    Path("nvidiactl").touch()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert select_device("auto").type == "cpu"
    assert "no CUDA support" in caplog.text


def test_triton_failure_disables_the_fused_kernels(monkeypatch, caplog):
    def fail_compilation(_device):
        raise RuntimeError("gcc returned non-zero exit status 1")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(triton_probe, "launch_probe", fail_compilation)
    assert not capabilities.can_run_triton(torch.device("cuda"))
    assert "Triton failed (gcc returned" in caplog.text


def test_probe_kernel_stores_one():
    assert triton_probe.launch_probe("cuda" if torch.cuda.is_available() else "cpu") == 1


def test_full_gpu_is_reported_in_one_line(monkeypatch):
    def fail_allocation(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_allocation)
    with pytest.raises(LifelaneError, match="ran out of memory"):
        select_device("auto")
