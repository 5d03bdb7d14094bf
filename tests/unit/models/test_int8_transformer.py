"""int8 features: their arithmetic, their independence of the batch, and when they are used."""

import copy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from safetensors.torch import save_file
from support import CROP_SIZE, get_trainer, make_images
from torch import nn

from lifelane import Learner, Predictor
from lifelane.accel.cpu.onnx_graph import GraphWriter, create_session
from lifelane.accel.precision import has_bfloat16
from lifelane.models.backbones import create_backbone
from lifelane.models.features import LocalFeatureExtractor
from lifelane.models.int8_transformer import IR_VERSION, OPSETS, Int8Transformer, quantize_rows
from lifelane.models.params import ResolvedModelConfig
from lifelane.models.serialization import read_tree, write_tree
from lifelane.pipeline import train as train_stage
from lifelane.shards.crops import Crops

BACKBONE, INPUT_SIZE = "vit_small_patch14_dinov2", 56


def make_backbone(features):
    """Return a DINOv2-S with random weights, in which every parameter affects the output."""
    config = ResolvedModelConfig(
        backbone=BACKBONE, weights="random", input_size=INPUT_SIZE, features=features
    )
    backbone, generator = create_backbone(config, 0, True), torch.Generator().manual_seed(0)
    for name, parameter in backbone.eval().requires_grad_(False).named_parameters():
        if parameter.ndim == 1 or name == "cls_token":
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return backbone


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "weights.safetensors"
    save_file(make_backbone("pooled").state_dict(), path)
    return str(path)


@pytest.fixture(scope="module")
def learner(weights_path):
    learner = make_learner(weights=weights_path)
    learner.observe(make_images([0, 1] * 4), [0, 1] * 4)
    return learner


def make_learner(method="feature_replay", **model):
    model = {"backbone": BACKBONE, "input_size": INPUT_SIZE} | model
    return Learner(method, model=model, data={"crop": "context"}, device="cpu")


def round_inputs(_layer, inputs):
    """Round one image's activations to 256 levels between their extremes, including 0."""
    low, high = inputs[0].min().clamp(max=0), inputs[0].max().clamp(min=0)
    step = (high - low) / 255
    return torch.fake_quantize_per_tensor_affine(
        inputs[0], step, (-low / step).round().int(), 0, 255
    )


def test_rows_are_scaled_by_their_largest_weight_or_pair_sum():
    weights = np.array([[100, 27, 90, -90], [-254, 100, 50, 50], [0, 0, 0, 0]], np.float32)
    integers, scales = quantize_rows(weights)
    assert integers.tolist() == [[100, 27, 90, -90], [-127, 50, 25, 25], [0, 0, 0, 0]]
    assert scales.tolist() == [1, 2, 1]


def test_integer_products_never_saturate():
    rng = np.random.default_rng(0)
    integers, _ = quantize_rows(rng.normal(size=(64, 128)).astype(np.float32))
    inputs = 255 * rng.integers(2, size=(1, 32, 128)).astype(np.uint8)
    writer = GraphWriter()
    output_name = writer.add_node("MatMulInteger", "inputs", integers.T)
    graph = helper.make_graph(
        writer.nodes,
        "product",
        [helper.make_tensor_value_info("inputs", TensorProto.UINT8, inputs.shape)],
        [helper.make_tensor_value_info(output_name, TensorProto.INT32, None)],
        writer.initializers,
    )
    session = create_session(helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION))
    assert (session.run(None, {"inputs": inputs})[0] == inputs.astype(int) @ integers.T).all()


@pytest.mark.parametrize("features", ["normalized", "multilayer"])
def test_tokens_match_simulated_quantization(features):
    backbone = make_backbone(features)
    del backbone.blocks[2:]  # rounding differences grow with the depth
    simulated = copy.deepcopy(backbone)
    for layer in simulated.blocks.modules():
        if isinstance(layer, nn.Linear):
            integers, scales = quantize_rows(layer.weight.numpy())
            layer.weight.copy_(torch.from_numpy(integers * scales[:, None]))
            layer.register_forward_pre_hook(round_inputs)
    images = torch.randn(3, 3, INPUT_SIZE, INPUT_SIZE, generator=torch.Generator().manual_seed(1))
    expected = torch.cat([simulated(image) for image in images.split(1)])
    actual = Int8Transformer(backbone, features == "multilayer")(images)
    quantization_error = (expected - backbone(images)).abs().mean()
    assert actual.shape == expected.shape
    assert (actual - expected).abs().mean() < 0.2 * quantization_error < 0.002


def test_features_do_not_depend_on_the_batch(learner):
    extractor = LocalFeatureExtractor(get_trainer(learner).create_snapshot())
    assert extractor.environment["precision"].endswith(" with int8 features")
    pixels = torch.tensor(np.array(make_images([0, 1, 2] * 3)))
    pixels[0], pixels[1] = 0, 255
    crops = Crops.from_pixels(pixels)
    expected = extractor(crops)
    assert extractor(crops[[8, 3, 0]]).equal(expected[[8, 3, 0]])
    assert extractor(crops[[5]]).equal(expected[[5]])


def test_saved_learner_and_snapshot_keep_their_precision(learner):
    images = make_images([1, 0, 2])
    expected = learner.predict(images).probabilities
    learner.save("learner.safetensors")
    learner.export("snapshot.safetensors")
    assert (
        Predictor.load("snapshot.safetensors", "cpu").predict(images).probabilities == expected
    ).all()
    restored = Learner.load("learner.safetensors", device="cpu")
    assert (restored.predict(images).probabilities == expected).all()

    tree = read_tree(Path("learner.safetensors"), "learner")
    del tree["has_int8_features"]  # as in format 2, whose stored features are not from int8
    write_tree(Path("learner.safetensors"), "learner", tree)
    restored = Learner.load("learner.safetensors", device="cpu")
    assert get_trainer(restored).create_snapshot().precision == "auto"


def test_train_stage_prints_the_precision_of_a_continued_learner(weights_path, shards, capsys):
    Path("data/inputs").mkdir(parents=True)
    weights = str(Path(weights_path).copy_into("data/inputs"))
    model = {"backbone": BACKBONE, "input_size": INPUT_SIZE, "weights": weights}
    params = {"method": "slda", "device": "cpu", "data": {"crop_size": CROP_SIZE}}
    Learner(**params, model=model | {"precision": "float32"}).save("data/inputs/learner")
    int8_name = (
        f"{'bfloat16' if has_bfloat16(torch.device('cpu')) else 'float32'} with int8 features"
    )
    with patch.object(train_stage, "train_experiences", side_effect=KeyboardInterrupt):
        for continue_from, expected in (("data/inputs/learner", "float32"), ("", int8_name)):
            params |= {"model": model, "train": {"continue_from": continue_from}}
            with pytest.raises(KeyboardInterrupt):
                train_stage.train(params, shards / "train", Path("results"))
            device = f"cpu, {torch.backends.cpu.get_cpu_capability()}, 1 thread"
            assert f"Device: {device}. Precision: {expected}.\n" in capsys.readouterr().out


def test_features_from_workers_without_int8_are_not_recorded_as_int8(weights_path):
    engine = get_trainer(make_learner(weights=weights_path)).engine
    engine.set_extractor_factory(lambda _: SimpleNamespace(environment={"precision": "bfloat16"}))
    assert engine.network.precision == "auto"


@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "float32"},
        {"weights": "random"},
        {"features": "pooled"},
        {"input_size": 42},
        {"method": "replay"},
    ],
    ids=str,
)
def test_int8_is_limited_to_the_measured_configuration(weights_path, changes):
    learner = make_learner(**{"weights": weights_path} | changes)
    assert get_trainer(learner).network.precision == changes.get("precision", "auto")
