"""The parts of CUDA graph handling that need no GPU."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from support import get_trainer, make_images, make_learner

from lifelane.accel import graphs
from lifelane.common.garbage_collection import disable_garbage_collection
from lifelane.methods.registry import METHODS


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda tensor: tensor * torch.tensor(2.0) + 1, None),
        (lambda tensor: tensor[tensor.long()], None),
        (lambda tensor: torch.arange(3).to(tensor.device), "copies a tensor"),
        (lambda tensor: tensor[torch.arange(2)], "copies a tensor"),
    ],
)
def test_detector_finds_host_tensors(operation, expected):
    tensor = torch.zeros(3, device="meta")  # like a GPU, "meta" is not the host
    with graphs.HostAccessDetector() as detector:
        operation(tensor)
    if expected is None:
        assert detector.cause is None
    else:
        assert expected in detector.cause


@pytest.mark.parametrize("method", METHODS)
def test_deleting_a_learner_frees_its_graphs_without_the_garbage_collector(method):
    learner, labels = make_learner(method), [0, 1] * 10
    needs_boundaries = get_trainer(learner).engine.needs_boundaries
    with learner.experience(labels) if needs_boundaries else nullcontext():
        learner.observe(make_images(labels), labels)
    engine_reference = weakref.ref(get_trainer(learner).engine)
    with disable_garbage_collection():
        assert not gc.isenabled()
        del learner
        assert engine_reference() is None
    assert gc.isenabled()
