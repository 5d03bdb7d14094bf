"""Feature pooling, extraction on several devices, and the stages' use of the feature cache."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    FEATURE_METHODS,
    TINY_PARAMS,
    get_trainer,
    make_images,
    make_learner,
    make_shards,
    make_tiny_params,
    read_directory_files,
    train_and_evaluate,
    train_learner,
)

from lifelane.models.extractors import MultiDeviceFeatureExtractor
from lifelane.models.features import LocalFeatureExtractor
from lifelane.pipeline.grid import compare
from lifelane.shards.crops import Crops

DEMO_SAMPLE_COUNT = 125  # of the training and validation splits


@pytest.fixture
def extracted_counts(monkeypatch):
    """A list that receives the number of images of each call of the backbone."""
    counts, extract = [], LocalFeatureExtractor.__call__

    def count_and_extract(extractor, crops):
        counts.append(len(crops))
        return extract(extractor, crops)

    monkeypatch.setattr(LocalFeatureExtractor, "__call__", count_and_extract)
    return counts


def test_features_are_extracted_once_and_warm_cache_gives_equal_results(
    demo_dataset, extracted_counts
):
    data = TINY_PARAMS["data"] | {"root": demo_dataset}
    partial_shards = make_shards("partial", data, {"only": [1, 2]})
    shards = make_shards("complete", data)
    params = make_tiny_params("feature_replay")
    train_and_evaluate(params, partial_shards, "first")
    warm_metrics = train_and_evaluate(params, shards, "warm")
    assert sum(extracted_counts) == DEMO_SAMPLE_COUNT

    extracted_counts.clear()
    train_and_evaluate(make_tiny_params("feature_replay", {"c": 1}), shards, "other")
    variants = {name: {"method": name} for name in FEATURE_METHODS}
    sweep = {"seeds": [0], "grids": {"methods": variants}}
    compare(make_tiny_params("ranpac", compare=sweep), shards, Path("sweep"))
    assert not extracted_counts

    shutil.rmtree(".checkpoints/features")
    assert train_and_evaluate(params, shards, "cold") == warm_metrics
    assert sum(extracted_counts) == DEMO_SAMPLE_COUNT
    assert read_directory_files("cold/snapshots") == read_directory_files("warm/snapshots")


def test_cached_features_are_not_reused_for_other_input_size_or_weights(shards, extracted_counts):
    for size in (8, 12):
        params = make_tiny_params("slda", model={"input_size": size})
        train_and_evaluate(params, shards, f"size{size}")
    train_and_evaluate(make_tiny_params("slda", seed=1), shards, "seed1")
    assert sum(extracted_counts) == 3 * DEMO_SAMPLE_COUNT


def test_transformer_features_concatenate_class_token_and_mean_patch_token():
    learner = make_learner("slda", model={"backbone": "test_vit", "input_size": 32})
    network, images = get_trainer(learner).network, torch.randn(2, 3, 32, 32)
    tokens = network.backbone.forward_features(images)
    parts = (tokens[:, 0], tokens[:, 1:].mean(1))
    expected = 10 * torch.cat([part / part.norm(dim=1, keepdim=True) for part in parts], 1)
    actual = network.architecture.pool_features(network.backbone(images))
    assert torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("image_count", [1, 21])
def test_multi_device_extractor_matches_local_extractor(image_count):
    snapshot = get_trainer(train_learner(make_learner("slda"), [0, 1])).create_snapshot()
    crops = Crops.from_pixels(torch.tensor(make_images(range(image_count))))
    actual = MultiDeviceFeatureExtractor(snapshot, [torch.device("cpu")] * 3)(crops)
    assert actual.equal(LocalFeatureExtractor(snapshot)(crops))


def test_evaluation_with_a_warm_cache_does_not_import_timm(shards):
    params = make_tiny_params("feature_replay", train={"threads": 1})
    expected = train_and_evaluate(params, shards, "results")
    Path("results/metrics.json").unlink()
    script = (
        "import sys; from pathlib import Path; from lifelane.pipeline.evaluate import evaluate\n"
        f"evaluate({params!r}, Path({str(shards)!r}), Path('results'))\n"
        "assert 'timm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert json.loads(Path("results/metrics.json").read_text()) == expected
