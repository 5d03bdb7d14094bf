"""The validated training configuration, resolved once from the parameters."""

from dataclasses import dataclass, field

from lifelane.accel.params import PrecisionName
from lifelane.common.config import Params, Section, parse_params, section
from lifelane.learn.algorithm import Algorithm
from lifelane.learn.feature_method import FeatureMethod
from lifelane.learn.params import (
    MethodRegistry,
    TopLevelParams,
    TrainParams,
    make_unknown_method_error,
    validate_method_blocks,
)
from lifelane.models.params import ModelParams, ResolvedModelConfig
from lifelane.shards.params import CropRule, DataParams

# The backbones whose accuracy in int8 has been measured.
INT8_BACKBONES = ("vit_small_patch14_dinov2", "vit_small_patch14_dinov2.lvd142m")
MIN_INT8_INPUT_SIZE = 56  # smaller inputs lose more than half a point


@dataclass(frozen=True)
class ResolvedConfig:
    """The parameters that training depends on, with the method's defaults applied.

    Attributes:
        method: The method's name in `registry`.
        method_class: The class that the method's `variant` hook selected.
        options: The method's block under `methods`.
        registry: The available methods by name.
    """

    method: str
    method_class: type[Algorithm[Section]]
    seed: int
    device: str
    crop: CropRule
    model: ResolvedModelConfig
    train: TrainParams
    options: Section
    registry: MethodRegistry = field(compare=False, repr=False)

    @classmethod
    def from_params(cls, params: Params, registry: MethodRegistry) -> ResolvedConfig:
        """Validate `params` and resolve the method and every `auto` value that it determines.

        Raises:
            LifelaneError: If a parameter is invalid, also in another built-in method's block.
        """
        top_level = TopLevelParams.from_params(params)
        train = section(params, "train", TrainParams)
        name = top_level.method
        selected_class = _get_method_class(name, registry)
        block = validate_method_blocks(params, registry).get(name, {})
        options = parse_params(selected_class.Params, block, "methods", name)
        method_class = selected_class.variant(train)
        crop = section(params, "data", DataParams).crop
        model = _resolve_model(section(params, "model", ModelParams), method_class, crop)
        return cls(
            method=name,
            method_class=method_class,
            seed=top_level.seed,
            device=top_level.device,
            crop=crop,
            model=method_class.model_params(model),
            train=train,
            options=options,
            registry=registry,
        )

    @property
    def is_builtin_method(self) -> bool:
        return self.method_class.__module__.startswith("lifelane.methods.")

    @property
    def cpu_precision(self) -> PrecisionName:
        """The precision of a new learner on a CPU: "int8" where `auto` selects it."""
        model = self.model
        uses_int8 = (
            issubclass(self.method_class, FeatureMethod)
            and model.precision == "auto"
            and model.timm_name in INT8_BACKBONES
            and model.input_size >= MIN_INT8_INPUT_SIZE
            and model.weights != "random"
            and model.features != "pooled"
        )
        return "int8" if uses_int8 else model.precision

    @property
    def input_filenames(self) -> dict[str, str]:
        """The local weights and the saved learner that a run reads, by parameter name."""
        filenames = {
            "model.weights": self.model.weights_file,
            "train.continue_from": self.train.continue_from,
        }
        return {parameter: filename for parameter, filename in filenames.items() if filename}

    def to_params(self) -> Params:
        """Return the configuration in the layout of params.yaml."""
        return {
            "method": self.method,
            "seed": self.seed,
            "device": self.device,
            "data": {"crop": self.crop},
            "model": self.model.model_dump(),
            "train": self.train.model_dump(),
            "methods": {self.method: self.options.model_dump()},
        }


def _resolve_model(
    model: ModelParams, method_class: type[Algorithm[Section]], crop: CropRule
) -> ResolvedModelConfig:
    """Apply the method's defaults. Only feature methods pool over boxes, or need adaptation."""
    defaults = method_class.default_model
    if issubclass(method_class, FeatureMethod):
        if crop == "context" and defaults.features == "normalized":
            defaults = defaults.model_copy(update={"features": "multilayer"})
        return model.resolve_auto(defaults)
    if model.features == "multilayer":
        model = model.model_copy(update={"features": "auto"})
    return model.resolve_auto(defaults).model_copy(update={"adapt_samples": 0})


def _get_method_class(name: str, registry: MethodRegistry) -> type[Algorithm[Section]]:
    try:
        return registry[name]
    except KeyError:
        raise make_unknown_method_error("method", name, registry) from None
