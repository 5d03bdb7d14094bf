"""The train stage's deferred backbone."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import FEATURE_METHODS, make_tiny_params, read_directory_files

from lifelane import LifelaneError
from lifelane.common.config import merge_params
from lifelane.common.project import VERSION_FILE, WEIGHT_CHECKSUMS_FILE
from lifelane.learn import adaptation, initial_backbone
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import load_methods
from lifelane.models import backbones
from lifelane.models.checksums import hash_weights
from lifelane.models.deferred_backbone import DeferredBackbone, resolve_backbone
from lifelane.pipeline.backbone_cache import defer_initial_backbone
from lifelane.pipeline.train import train

MODEL = {"backbone": "test_vit", "input_size": 32, "adapt_samples": 0}
BACKBONE_PATH = Path("results/snapshots/backbone.safetensors")
CROP_SIZE = 16


def make_params(method="feature_replay", device="cpu", prior=0.0, **model):
    return make_tiny_params(
        method, device=device, model=MODEL | model, train={"prior": prior, "threads": 1}
    )


def train_and_read_outputs(params, shards, directory="results"):
    train(params, shards / "train", Path(directory))
    files = read_directory_files(directory)
    del files["timing.json"]
    return files


def train_without_caches(params, shards):
    shutil.rmtree(".checkpoints")
    return train_and_read_outputs(params, shards, "expected")


def defer_backbone(params):
    return defer_initial_backbone(
        ResolvedConfig.from_params(params, load_methods(Path())), CROP_SIZE
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("method", "adapt_samples"),
    [*((method, 0) for method in FEATURE_METHODS), ("slda", 100), ("slda", "auto")],
)
def test_warm_run_builds_no_backbone_and_equals_a_cold_run(
    shards, monkeypatch, method, adapt_samples, device
):
    monkeypatch.setattr(adaptation, "AUTO_MIN_SAMPLES", 0)
    monkeypatch.setattr(adaptation, "AUTO_MIN_BRIER_SCORE", 0)
    train_and_read_outputs(make_params(method, device, adapt_samples=adapt_samples), shards)
    params = make_params(method, device, prior=0.5, adapt_samples=adapt_samples)
    with patch.object(backbones, "create_backbone", side_effect=AssertionError):
        actual = train_and_read_outputs(params, shards)
    assert actual == train_without_caches(params, shards)


def test_warm_run_imports_neither_timm_nor_the_compiler(shards):
    train_and_read_outputs(make_params(), shards)
    params = merge_params(make_params(), {"methods.feature_replay.c": 3})
    script = (
        "import sys; from pathlib import Path; from lifelane.pipeline.train import train\n"
        f"train({params!r}, Path({str(shards / 'train')!r}), Path('results'))\n"
        "print({'timm', 'torch._dynamo'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).endswith(b"set()\n")


@pytest.mark.parametrize("adapt_samples", [0, 100])
def test_backbone_is_built_for_missing_features_and_a_corrupt_file(shards, adapt_samples):
    train_and_read_outputs(make_params(adapt_samples=adapt_samples), shards)
    Path(".checkpoints/features/cache.db").unlink()
    BACKBONE_PATH.write_bytes(BACKBONE_PATH.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    params = make_params(prior=0.5, adapt_samples=adapt_samples)
    assert train_and_read_outputs(params, shards) == train_without_caches(params, shards)


def test_backbone_file_of_other_weights_is_not_reused(shards):
    for seed in (0, 1):
        train_and_read_outputs(make_params() | {"seed": seed}, shards)
    params = make_params() | {"seed": 0}
    assert train_and_read_outputs(params, shards) == train_without_caches(params, shards)


def test_replaced_weights_file_is_loaded_again():
    path = Path("weights.safetensors")
    checksums = set()
    for seed in (0, 1):
        torch.manual_seed(seed)
        save_file(timm.create_model("test_vit", img_size=32).state_dict(), path)
        backbone = defer_backbone(make_params(weights=str(path)))
        assert backbone.sha256 == hash_weights(resolve_backbone(backbone.module))
        checksums.add(backbone.sha256)
    assert len(checksums) == 2


def test_weights_that_differ_from_the_cached_checksum_are_rejected():
    with patch.object(initial_backbone, "hash_weights", return_value="other"):
        defer_backbone(make_params())
    with pytest.raises(LifelaneError, match="weights of test_vit have changed"):
        resolve_backbone(defer_backbone(make_params()).module)
    backbone = defer_backbone(make_params())
    assert backbone.sha256 == hash_weights(resolve_backbone(backbone.module))


def test_pretrained_weights_are_loaded_again_when_their_recorded_checksum_changes():
    VERSION_FILE.touch()
    save_file(timm.create_model("test_vit").state_dict(), "model.safetensors")

    def is_deferred():
        return isinstance(
            defer_backbone(make_params(weights="pretrained")).module, DeferredBackbone
        )

    with patch("huggingface_hub.try_to_load_from_cache", return_value="model.safetensors"):
        assert [is_deferred(), is_deferred()] == [False, True]
        WEIGHT_CHECKSUMS_FILE.unlink()
        assert not is_deferred()
    assert WEIGHT_CHECKSUMS_FILE.is_file()


@pytest.mark.parametrize(
    ("method", "expected"), [("slda", True), ("finetune", False), ("custom", False)]
)
def test_only_builtin_feature_methods_get_a_deferred_backbone(method, expected):
    Path("params.yaml").touch()
    Path("methods").mkdir()
    Path("methods/custom.py").write_text(
        "from lifelane.methods.feature_replay import FeatureReplay\n"
        "class Custom(FeatureReplay): pass\n"
    )
    first, second = (defer_backbone(make_params(method)) for _ in range(2))
    assert isinstance(second.module, DeferredBackbone) == expected
    assert second[1:] == first[1:]
