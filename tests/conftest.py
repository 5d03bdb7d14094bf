"""Shared fixtures. Imports of torch are deferred, so that xdist's controller does without them."""

import os
from pathlib import Path

import pytest


def pytest_collectstart():
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # must be set before timm imports Triton
    torch.set_num_threads(1)  # also for the fixtures that run before `_isolate_test`


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="requires a GPU"))


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def demo_dataset(tmp_path_factory):
    from lifelane.data.demo import DemoParams, draw_demo

    root = tmp_path_factory.mktemp("demo") / "labeled"
    draw_demo(DemoParams(scale=0.1), root)
    return root


@pytest.fixture(scope="session")
def shards(demo_dataset):
    from support import TINY_PARAMS, make_shards

    return make_shards(demo_dataset.parent / "shards", TINY_PARAMS["data"] | {"root": demo_dataset})


@pytest.fixture(scope="session")
def class_incremental_shards(demo_dataset):
    from support import TINY_PARAMS, make_shards

    data = TINY_PARAMS["data"] | {"root": demo_dataset}
    scenario = {"kind": "classes", "first": 2, "steps": [1, 3]}
    return make_shards(demo_dataset.parent / "class-incremental", data, scenario)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LIFELANE_DATA"):
        pytest.skip("set LIFELANE_DATA to the directory that contains road-stream and road-frames")
    return Path(os.environ["LIFELANE_DATA"])
