"""Pretrained weights are verified against a checksum, and a download fails fast."""

import hashlib
import json
import socket
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from lifelane import LifelaneError
from lifelane.common.errors import summarize_error
from lifelane.common.project import VERSION_FILE, WEIGHT_CHECKSUMS_FILE
from lifelane.models import hub
from lifelane.models.backbones import create_backbone
from lifelane.models.params import ResolvedModelConfig


@pytest.fixture(autouse=True)
def _use_empty_hub_cache(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))


def write_cached_weights(repository, tensors):
    directory = Path("hub", f"models--{repository.replace('/', '--')}")
    for name in ("refs", "snapshots/abc"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    (directory / "refs/main").write_text("abc")
    save_file(tensors, directory / "snapshots/abc/model.safetensors")


def test_changed_weights_of_a_preset_backbone_are_rejected_until_accepted():
    write_cached_weights("timm/resnet18.tv_in1k", {"w": torch.tensor([1, 2], dtype=torch.uint8)})
    checksum = hashlib.sha256(b"\x01\x02").hexdigest()
    with pytest.raises(LifelaneError, match=f"have changed.*{checksum}"):
        create_backbone(ResolvedModelConfig(backbone="resnet18.tv_in1k"), seed=0, last_relu=True)
    WEIGHT_CHECKSUMS_FILE.write_text(json.dumps({"timm/resnet18.tv_in1k": checksum}))
    assert hub.download_weights("timm/resnet18.tv_in1k").endswith("model.safetensors")


def test_project_records_an_unknown_checksum_and_detects_a_later_change():
    VERSION_FILE.touch()
    config = ResolvedModelConfig(backbone="test_resnet.r160_in1k")
    weights = timm.create_model("test_resnet").state_dict()
    write_cached_weights("timm/test_resnet.r160_in1k", weights)
    assert create_backbone(config, seed=0, last_relu=True).bn1.weight.equal(weights["bn1.weight"])
    weights["bn1.weight"] += 1
    write_cached_weights("timm/test_resnet.r160_in1k", weights)
    with pytest.raises(LifelaneError, match="have changed"):
        create_backbone(config, seed=0, last_relu=True)


def test_unreachable_hub_fails_without_retries(monkeypatch):
    with socket.socket() as closed_port:  # bound but not listening, so it refuses connections
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}/model.safetensors"
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *_: url)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: pytest.fail("the request was retried"))
        with pytest.raises(LifelaneError, match="cannot load the weights.*refused.*model.weights"):
            create_backbone(
                ResolvedModelConfig(backbone="resnet18.tv_in1k"), seed=0, last_relu=True
            )


def test_quoted_errors_are_truncated_at_a_word_boundary():
    assert summarize_error(ValueError("connection " * 99)).endswith(" connection ...")
