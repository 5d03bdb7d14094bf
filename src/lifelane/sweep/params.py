"""Schema of the `compare` section of params.yaml."""

from pathlib import Path
from typing import Any

from pydantic import Field

from lifelane.common.config import Section, Seed, Text, read_yaml
from lifelane.common.errors import LifelaneError, format_suggestion

NO_SWEEP = "none"
BUILTIN_GRIDS_FILE = Path(__file__).with_name("grids.yaml")


class CompareParams(Section):
    """The sweep definitions (`grids`), the selected one (`grid`), and how its variants are run."""

    grid: Text = NO_SWEEP
    seeds: list[Seed] = Field([0, 1, 2], min_length=1)
    orders: list[Seed] = []
    every: int = Field(0, ge=0)
    grids: dict[Text, dict[Text, dict[str, Any]]] = {}

    def get_rows(self) -> dict[str, dict[str, Any]]:
        """Return the selected sweep's overrides by variant name. `grids` overrides a built-in."""
        if self.grid == NO_SWEEP:
            return {}
        grids = read_yaml(BUILTIN_GRIDS_FILE) | self.grids
        if not grids.get(self.grid):
            valid_names = [NO_SWEEP, *(name for name, rows in grids.items() if rows)]
            raise LifelaneError(
                f"parameter compare.grid: there are no variants under {self.grid!r}; "
                f"{format_suggestion(self.grid, valid_names)}."
            )
        return dict(grids[self.grid])
