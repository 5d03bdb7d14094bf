"""An invalid parameter is reported by name, with the closest valid value."""

import pytest
from support import make_tiny_params, train_and_evaluate

from lifelane import LifelaneError
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import METHODS


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"method": "CWR-replay"}, "method.*'CWR-replay'.*'cwr_replay'"),
        ({"train": {"epoch": 2}}, "train: 'epoch'.*'epochs'"),
        ({"train": {"optimizer": "Adam"}}, "train.optimizer is 'Adam'.*closest valid.* 'adam'"),
        ({"train": {"epochs": 0}}, "train.epochs is 0.*closest valid value is 1"),
        ({"train": {"lr": -1}}, "train.lr is -1.*greater than 0"),
        ({"train": {"lr": float("nan")}}, "train.lr is nan"),
        ({"train": None}, "train is None"),
        ({"methods": {"icarl": {"memroy": 1}}}, "methods.icarl: 'memroy'.*'memory'"),
        ({"methods": {"der": {"memory": True}}}, "methods.der: 'memory'.*must be a number"),
        ({"methods": {"memory": 5}}, "methods.memory is 5.*must be a mapping"),
        ({"seed": -1}, "seed is -1.*closest valid value is 0"),
    ],
)
def test_invalid_parameter_error_suggests_closest_valid_value(params, message):
    with pytest.raises(LifelaneError, match=message):
        ResolvedConfig.from_params(params, METHODS)


def test_misspelled_backbone_error_suggests_closest_name(shards):
    with pytest.raises(LifelaneError, match="model.backbone.*'resnet50.tv_in1k'"):
        train_and_evaluate(make_tiny_params(model={"backbone": "resnet50.tv_1k"}), shards)
