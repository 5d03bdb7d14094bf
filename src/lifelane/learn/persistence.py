"""Reading and restoring the attributes that an object lists in `persistent`."""

from typing import Any

import torch
from torch import nn

from lifelane.common.errors import LifelaneError


def get_persistent_state(owner: object) -> object:
    """Return a module's state dict, an object's `persistent` attributes, or else `owner` itself.

    Attributes are converted recursively.

    Raises:
        LifelaneError: If `persistent` lists an attribute that does not exist.
    """
    if isinstance(owner, nn.Module):
        return owner.state_dict()
    if not hasattr(owner, "persistent"):
        return owner
    for name in owner.persistent:
        if not hasattr(owner, name):
            raise LifelaneError(
                f"{type(owner).__name__}.persistent lists {name!r}, which is not an attribute. "
                "Assign it in `setup`."
            )
    return {name: get_persistent_state(getattr(owner, name)) for name in owner.persistent}


@torch.no_grad()
def restore_persistent_state(owner: Any, state: dict[str, Any]) -> None:
    """Restore the `persistent` attributes of `owner`. Modules and parameters change in place."""
    for name in owner.persistent:
        attribute = getattr(owner, name)
        if isinstance(attribute, nn.Module):
            attribute.load_state_dict(state[name])
        elif isinstance(attribute, nn.Parameter):
            attribute.copy_(state[name])
        elif hasattr(attribute, "persistent"):
            restore_persistent_state(attribute, state[name])
        else:
            setattr(owner, name, state[name])
