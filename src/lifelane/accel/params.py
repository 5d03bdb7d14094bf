"""Schemas of the device, precision and thread parameters. This module must not import torch."""

from typing import Annotated, Literal, Self

from pydantic import Field

from lifelane.common.config import Params, Section, parse_params

DeviceName = Literal["auto", "cpu", "cuda"]
PrecisionParameter = Literal["auto", "float32"]
# A model whose features were computed in int8 stores "int8" in place of "auto".
PrecisionName = Literal["auto", "float32", "int8"]
ThreadCount = Annotated[int, Field(ge=1, le=1024, strict=True)] | Literal["auto"]


class DeviceParams(Section):
    """The top-level `device` parameter."""

    device: DeviceName = "auto"

    @classmethod
    def from_params(cls, params: Params) -> Self:
        """Parse this schema's keys from the top level of `params`, ignoring all other keys."""
        return parse_params(cls, {key: params[key] for key in cls.model_fields if key in params})
