"""The scalars that a method logs to the training curve."""

import torch
from torch import Tensor

from lifelane.common.errors import LifelaneError

STANDARD_CURVE_KEYS = ("experience", "samples", "accuracy", "loss")


class ScalarLog:
    """Accumulates named scalars on `device`, in place, so that a CUDA graph can replay it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A name's tensor is allocated by its first call, which precedes any graph capture.
        self._totals: dict[str, Tensor] = {}  # the sum and the count

    def add_value(self, name: str, value: Tensor | float) -> None:
        """Add `value` to the sum for `name`, and increment its count."""
        if isinstance(value, Tensor) and value.numel() != 1:
            raise LifelaneError(
                f"log_scalar: the value of {name!r} has shape {tuple(value.shape)}. "
                "Reduce it to one element, for example with mean()."
            )
        if name not in self._totals:
            _validate_name(name)
            self._totals[name] = torch.zeros(2, device=self._device)
        value_sum, count = self._totals[name]
        value_sum.add_(value.detach().reshape(()) if isinstance(value, Tensor) else float(value))
        count.add_(1)

    def pop_totals(self) -> dict[str, Tensor]:
        """Return each name's (sum, count) since the previous call, on the device."""
        totals = {name: total.clone() for name, total in self._totals.items()}
        for total in self._totals.values():
            total.zero_()
        return totals

    def clear_totals(self) -> None:
        """Discard all names. This invalidates any CUDA graph that logs a scalar."""
        self._totals.clear()


def _validate_name(name: str) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name in STANDARD_CURVE_KEYS:
        raise LifelaneError(
            f"log_scalar: the name {name!r} is reserved or invalid. Use a Python identifier other "
            f"than {', '.join(STANDARD_CURVE_KEYS)}."
        )
