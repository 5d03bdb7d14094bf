"""The trainable network: a backbone and a linear head that grows as classes are added."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.accel.params import PrecisionName
from lifelane.accel.precision import Autocast, select_precision
from lifelane.common.errors import LifelaneError
from lifelane.models.architecture import Preprocessing
from lifelane.models.backbone_file import BackboneOrigin
from lifelane.models.backbone_summary import BackboneSummary
from lifelane.models.deferred_backbone import DeferredBackbone
from lifelane.models.params import ResolvedModelConfig

BACKBONE_PREFIX = "backbone."  # of the backbone's names in the network's state dict


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Set `model` to eval mode, and restore each submodule's own mode on exit."""
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


class Network(nn.Module):
    """A backbone and a linear head, initially without classes.

    Attributes:
        backbone: The feature extractor. Only a built-in feature method gets a `DeferredBackbone`.
        backbone_origin: The source of the backbone's weights, unless a gradient method trains them.
        width: The feature dimension.
        classes: The class names, in label order.
        weight: The head's weights, of shape (len(classes), width).
        bias: The head's biases, of shape (len(classes),).
        processed_image_count: The number of images passed through the backbone or a copy of it
            for training, in this process.
    """

    def __init__(
        self, backbone: nn.Module, summary: BackboneSummary, config: ResolvedModelConfig, seed: int
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.backbone_origin = BackboneOrigin(weights=config.weights, seed=seed)
        self.backbone_summary = summary
        self.architecture, self.width = summary.architecture, summary.width
        self.seed = seed
        self.precision: PrecisionName = config.precision
        self.adapt_samples = config.adapt_samples
        self.classes: list[str] = []
        # On normalized features the head learns fast, and random rows would perturb the backbone.
        self.new_rows_are_zero = config.features == "normalized"
        self.processed_image_count = 0
        self.weight = nn.Parameter(torch.empty(0, self.width))
        self.bias = nn.Parameter(torch.empty(0))

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def is_backbone_deferred(self) -> bool:
        return isinstance(self.backbone, DeferredBackbone)

    def get_head_state(self) -> dict[str, Tensor]:
        """Return the entries of `state_dict` that do not belong to the backbone."""
        if self.is_backbone_deferred:  # `state_dict` would build it
            return {"weight": self.weight, "bias": self.bias}
        items = self.state_dict().items()  # a custom method may have registered further tensors
        return {name: tensor for name, tensor in items if not name.startswith(BACKBONE_PREFIX)}

    def count_parameters(self) -> int:
        """Return the number of weights in the backbone and the head."""
        deferred_count = self.backbone_summary.parameter_count if self.is_backbone_deferred else 0
        return deferred_count + sum(parameter.numel() for parameter in self.parameters())

    @torch.no_grad()
    def add_classes(self, names: list[str]) -> None:
        """Append one row per name to the head. `weight` and `bias` become new parameters."""
        rows = copy_to_device(np.stack([self._initialize_row(name) for name in names]), self.device)
        self.weight = nn.Parameter(torch.cat([self.weight, rows]))
        self.bias = nn.Parameter(F.pad(self.bias, (0, len(names))))
        self.classes = self.classes + names

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the head's logits (N, len(classes)) for `features` (N, width)."""
        return F.linear(features, self.weight, self.bias)

    def forward(
        self, pixels: Tensor, weights: Mapping[str, Tensor] | None = None, training: bool = False
    ) -> Tensor:
        """Return the head's logits (N, len(classes)). The arguments are `compute_features`'s."""
        head = {"weight": self.weight, "bias": self.bias, **(weights or {})}
        features = self.compute_features(pixels, weights, training)
        return F.linear(features, head["weight"], head["bias"])

    def compute_features(
        self, pixels: Tensor, weights: Mapping[str, Tensor] | None = None, training: bool = False
    ) -> Tensor:
        """Run the backbone differentiably outside a step, and count the images in the cost.

        No weight, gradient or BatchNorm statistic changes.

        Args:
            pixels: uint8 images (N, H, W, 3) on the network's device. They are not augmented.
            weights: Tensors to use instead of parameters, by their names in `named_parameters`.
            training: Whether BatchNorm uses the batch's statistics, as in a step, instead of its
                running statistics. It is ignored for a single image.

        Returns:
            Features of shape (N, width).

        Raises:
            LifelaneError: If `pixels` has another dtype or shape, or a name is unknown.
        """
        if pixels.dtype != torch.uint8 or pixels.shape[3:] != (3,):
            raise LifelaneError(
                f"network: `pixels` has dtype {pixels.dtype} and shape {tuple(pixels.shape)}. "
                "Pass uint8 of shape (N, H, W, 3), such as Batch.pixels."
            )
        tensors = dict(weights or {})
        if tensors and (unknown_names := tensors.keys() - dict(self.named_parameters())):
            raise LifelaneError(
                f"network: `weights` has the unknown key {min(unknown_names)!r}. "
                "Use the names from network.named_parameters()."
            )
        self.processed_image_count += len(pixels)
        # The wrapper's attribute is also called `backbone`, so the parameter names are equal.
        model = Autocast(self.backbone, select_precision(self.precision, self.device).compute_dtype)
        tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("backbone.")}
        training = training and len(pixels) > 1  # BatchNorm rejects one value per channel
        if training:
            tensors |= {name: buffer.clone() for name, buffer in model.named_buffers()}
        with nullcontext() if training else _use_eval_mode(model):
            output = torch.func.functional_call(model, tensors, self._preprocessing(pixels))
        return self.architecture.pool_features(output)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        """Not registered as a submodule, so its buffers are absent from `state_dict`."""
        return Preprocessing(self.architecture, self.device)

    def _initialize_row(self, class_name: str) -> np.ndarray:
        """Return head weights seeded by `class_name`, and thus independent of the class order."""
        if self.new_rows_are_zero:
            return np.zeros(self.width, np.float32)
        rng = np.random.default_rng([self.seed, zlib.crc32(class_name.encode())])
        return rng.uniform(-(self.width**-0.5), self.width**-0.5, self.width).astype(np.float32)
