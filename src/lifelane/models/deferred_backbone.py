"""A placeholder for a frozen backbone, whose construction is the slowest part of a cached run."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn


class DeferredBackbone(nn.Module):
    """Builds its backbone on first use. It has no parameters or layers of its own.

    Args:
        build_backbone: Returns the backbone, on its device.
        sha256: The backbone's `hash_weights`, if it is known.
    """

    def __init__(self, build_backbone: Callable[[], nn.Module], sha256: str = "") -> None:
        super().__init__()
        self.build_backbone, self.sha256 = cache(build_backbone), sha256

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.build_backbone().state_dict(*args, **kwargs)


def resolve_backbone(backbone: nn.Module) -> nn.Module:
    """Return the module that a `DeferredBackbone` stands for, or else `backbone` itself."""
    return backbone.build_backbone() if isinstance(backbone, DeferredBackbone) else backbone
