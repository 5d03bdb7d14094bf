"""Pooling patch tokens over a box, and its use by the stages, `predict` and the API."""

import numpy as np
import timm
import torch
from PIL import Image
from support import (
    get_trainer,
    make_learner,
    make_shards,
    make_tiny_params,
    predict_inputs,
    train_learner,
)
from torch.nn import functional as F

from lifelane import Predictor
from lifelane.evaluation.dataset import EvaluationSet
from lifelane.evaluation.evaluator import Evaluator
from lifelane.models.backbones import MultilayerVisionTransformer
from lifelane.models.pooling import (
    compute_patch_weights,
    pool_over_boxes,
)
from lifelane.pipeline.train import train
from lifelane.shards.format import Split

CONTEXT_PARAMS = {
    "data": {"crop": "context", "crop_size": 32},
    "model": {"backbone": "test_vit", "input_size": 64},
}


def test_patch_weights_are_the_covered_areas():
    # On a grid of 4, 3/4 of the width covers half of each outer column, and 1/4 of the height
    # covers half of each inner row.
    weights = compute_patch_weights(torch.tensor([[0.75, 0.25, 0, 0]]), 4).view(4, 4)
    expected = torch.tensor([[0, 0, 0, 0], [1, 2, 2, 1], [1, 2, 2, 1], [0, 0, 0, 0]]) / 12
    torch.testing.assert_close(weights, expected)


def test_patch_weights_match_a_rasterized_box():
    half_sides = np.random.default_rng(0).integers(1, 71, (20, 2))
    for half_width, half_height in half_sides:
        mask = torch.zeros(140, 140)
        mask[70 - half_height : 70 + half_height, 70 - half_width : 70 + half_width] = 1
        expected = mask.view(7, 20, 7, 20).sum((1, 3)).flatten() / mask.sum()
        geometry = torch.tensor([[half_width / 70, half_height / 70, 0, 0]]).float()
        torch.testing.assert_close(compute_patch_weights(geometry, 7)[0], expected)


def test_features_are_the_class_token_three_depths_and_the_shape():
    torch.manual_seed(0)
    backbone, images = timm.create_model("test_vit", img_size=64).eval(), torch.randn(1, 3, 64, 64)
    maps = backbone.forward_intermediates(images, [3, 4, 5], norm=True, intermediates_only=True)
    blocks = [backbone.forward_features(images)[:, 0]]
    blocks += [feature_map[:, :, :, 1:3].mean((2, 3)) for feature_map in maps]
    expected = torch.cat([*map(F.normalize, blocks), torch.tensor([[-0.5, 1, 0.19]])], 1)
    expected[:, : backbone.num_features] /= 2  # the box covers half of the crop
    backbone.__class__ = MultilayerVisionTransformer
    actual = pool_over_boxes(backbone(images), torch.tensor([[0.5, 1, -2, 1]]), prefix_tokens=1)
    torch.testing.assert_close(actual, expected)


def test_evaluator_does_not_share_features_between_poolings_of_one_backbone(shards):
    evaluation_set, device = EvaluationSet(Split(shards / "val")), torch.device("cpu")
    shared_evaluator = Evaluator(evaluation_set, device, 100)
    for model in ({}, {"resize": "nearest"}, {"features": "multilayer"}):
        learner = train_learner(make_learner("slda", model=model | {"input_size": 12}), [0, 1] * 9)
        actual, expected = (
            evaluator.score_snapshot(get_trainer(learner).create_snapshot()).predictions
            for evaluator in (shared_evaluator, Evaluator(evaluation_set, device, 100))
        )
        np.testing.assert_equal(vars(actual), vars(expected))


def test_only_feature_methods_pool_over_boxes():
    for method, expected in (("slda", "multilayer"), ("replay", "pooled")):
        network = get_trainer(make_learner(method, **CONTEXT_PARAMS)).network
        assert network.architecture.features == expected
    learner = make_learner("replay", model={"features": "multilayer"})  # as in a sweep of methods
    assert get_trainer(learner).network.architecture.features == "pooled"


def test_stages_predict_and_api_agree_on_boxes(demo_dataset, tmp_path):
    params = make_tiny_params("feature_replay", **CONTEXT_PARAMS)
    shards = make_shards("shards", params["data"] | {"root": demo_dataset}, {"only": [1]})
    train(params, shards / "train", tmp_path / "results")
    split = Split(shards / "train")
    learner = make_learner("feature_replay", **CONTEXT_PARAMS)
    with learner.experience(split.classes):
        for sample in split.list_samples(1):
            metadata = sample.read_metadata()
            (path,) = demo_dataset.rglob(metadata["frame"])
            frame = Image.open(path)
            learner.observe(frame, [split.classes[sample.label]], [metadata["box"]])

    boxes_path = demo_dataset / f"annotations/instance_{path.parent.name}.json"
    records = predict_inputs(path.parent, boxes_path)
    records = [record for record in records if record["image"] == metadata["frame"]]
    boxes = [[record[key] for key in ("x", "y", "width", "height")] for record in records]
    expected = Predictor.load(device="cpu").predict(frame, boxes).probabilities
    np.testing.assert_allclose(learner.predict(frame, boxes).probabilities, expected, atol=1e-6)
    actual = [list(record["probabilities"].values()) for record in records]
    np.testing.assert_allclose(actual, expected, atol=0.01)
