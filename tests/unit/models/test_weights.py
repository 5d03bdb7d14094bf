"""Loading of local weights files, and the provenance of pretrained weights."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import get_trainer, make_learner

from lifelane import LifelaneError
from lifelane.models.params import ResolvedModelConfig
from lifelane.models.weights import is_pretrained_on_imagenet_only


def add_key_prefix(weights, prefix="net"):
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    ("backbone", "saved_backbone", "transform", "message"),
    [
        ("resnet10t", "resnet10t", add_key_prefix, "missing.*conv1"),
        ("resnet10t", "resnet10t", lambda _: {"unrelated": torch.ones(1)}, "missing.*conv1"),
        ("resnet34", "resnet18", dict, "missing.*layer1.2.conv1.weight"),
        ("resnet18", "resnet34", dict, "unexpected tensor layer1.2.*larger model"),
        ("test_vit", "test_convnext", dict, "cannot load the weights of test_vit"),
    ],
)
def test_mismatched_weights_file_is_rejected(backbone, saved_backbone, transform, message):
    save_file(transform(timm.create_model(saved_backbone).state_dict()), "weights.safetensors")
    model = {"backbone": backbone, "weights": "weights.safetensors", "input_size": 32}
    with pytest.raises(LifelaneError, match=message):
        make_learner("finetune", model=model)


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet"])
def test_checkpoint_with_head_loads_at_another_input_size(backbone):
    expected = timm.create_model(backbone).state_dict()
    torch.save({"state_dict": add_key_prefix(expected, "module")}, "weights.pth")
    model = {"backbone": backbone, "weights": "weights.pth", "input_size": 32}
    actual = get_trainer(make_learner("finetune", model=model)).network.backbone.state_dict()
    assert all(actual[name].equal(expected[name]) for name in actual if name != "pos_embed")


@pytest.mark.parametrize(
    ("backbone", "weights", "expected"),
    [
        ("resnet50.tv_in1k", "pretrained", True),
        ("resnet18", "data/inputs/custom.pth", True),
        ("vit_small_patch14_dinov2.lvd142m", "random", True),
        ("vit_small_patch14_dinov2.lvd142m", "pretrained", False),
        ("resnet50.fb_swsl_ig1b_ft_in1k", "pretrained", False),
        ("tf_efficientnet_b0.ns_jft_in1k", "pretrained", False),
    ],
)
def test_imagenet_only_pretraining_is_inferred_from_timm_tag(backbone, weights, expected):
    config = ResolvedModelConfig(backbone=backbone, weights=weights)
    assert is_pretrained_on_imagenet_only(config) == expected
