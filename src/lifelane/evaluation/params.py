"""The schema of the `check` section of params.yaml."""

from pydantic import Field

from lifelane.common.config import Section


class CheckParams(Section):
    """The accuracy drops, in percentage points, that the regression check tolerates."""

    tolerance: float = Field(1.0, ge=0, le=100)
    class_tolerance: float = Field(5.0, ge=0, le=100)
