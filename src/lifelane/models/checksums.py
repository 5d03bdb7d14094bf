"""Checksums of weights."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lifelane.models.deferred_backbone import DeferredBackbone


def hash_weights(backbone: nn.Module) -> str:
    """Return the SHA-256 of the backbone's tensors, which is independent of their file format."""
    if isinstance(backbone, DeferredBackbone) and backbone.sha256:
        return backbone.sha256
    return hash_tensors(backbone.state_dict())


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the tensors' bytes, in the order of their names."""
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
