"""Construction of timm backbones from different model families."""

import pytest
import torch
from support import export_to_bytes, make_learner, train_learner

from lifelane import Learner, LifelaneError


@pytest.mark.parametrize(
    "backbone", ["swin_tiny_patch4_window7_224", "tiny_vit_11m_224", "ghostnet_050"]
)
def test_dropout_layers_do_not_use_the_global_generator(backbone):
    learner = make_learner("finetune", model={"backbone": backbone, "input_size": 32})
    expected_rng_state = torch.get_rng_state()
    train_learner(learner, [0, 1] * 5)
    assert torch.get_rng_state().equal(expected_rng_state)


@pytest.mark.parametrize(
    ("backbone", "input_size", "message"),
    [
        ("vit_small_patch14_dinov2", 64, "patches of 14 px. Use 56 or 70"),
        ("inception_v3", 64, "inception_v3 does not support 64 px"),
    ],
)
def test_unsupported_input_size_is_rejected_before_training(backbone, input_size, message):
    with pytest.raises(LifelaneError, match=message):
        make_learner("finetune", model={"backbone": backbone, "input_size": input_size})


def test_backbone_with_shared_tensors_saves_and_loads():
    model = {"backbone": "coat_lite_tiny", "input_size": 32}
    learner = train_learner(make_learner("finetune", model=model), [0, 1])
    learner.save("state")
    assert export_to_bytes(Learner.load("state")) == export_to_bytes(learner)
