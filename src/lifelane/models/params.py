"""Schemas of the `model` section of params.yaml. This module must not import torch."""

from typing import Annotated, Literal

from pydantic import Field

from lifelane.accel.params import PrecisionParameter
from lifelane.common.config import Section, Text

ResizeMode = Literal["nearest", "bilinear", "bicubic"]
FeatureMode = Literal["pooled", "normalized", "multilayer"]
AdaptSamples = Annotated[int, Field(ge=0)] | Literal["auto"]


class ModelParams(Section):
    """The `model` section as the user wrote it. "auto" selects the method's default."""

    backbone: Text = "auto"
    weights: Text = "pretrained"
    input_size: Annotated[int, Field(ge=8, le=1024)] | Literal["auto"] = "auto"
    resize: Literal["auto", "nearest", "bilinear", "bicubic"] = "auto"
    features: Literal["auto", "pooled", "normalized", "multilayer"] = "auto"
    precision: PrecisionParameter = "auto"
    adapt_samples: AdaptSamples = 0

    def resolve_auto(self, defaults: ResolvedModelConfig) -> ResolvedModelConfig:
        """Return these parameters with each "auto" replaced by the value in `defaults`."""
        explicit_values = {name: value for name, value in self if value != "auto"}
        explicit_values["adapt_samples"] = self.adapt_samples
        return defaults.model_copy(update=explicit_values)


class ResolvedModelConfig(Section):
    """The effective `model` section. Only values that depend on the device or data may be auto."""

    backbone: str
    weights: str = "pretrained"
    input_size: int = 64
    resize: ResizeMode = "nearest"
    features: FeatureMode = "pooled"
    precision: PrecisionParameter = "auto"
    adapt_samples: AdaptSamples = 0

    @property
    def timm_name(self) -> str:
        """`backbone` without the hub's prefix."""
        return self.backbone.removeprefix("timm/")

    @property
    def weights_file(self) -> str:
        """The path in `weights`, or "" if the weights are pretrained or random."""
        return "" if self.weights in ("pretrained", "random") else self.weights
