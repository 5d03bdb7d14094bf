"""The result of every method: a backbone, a linear head and class names, and its file format."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.device import move_model_to_device
from lifelane.accel.params import PrecisionName
from lifelane.common.errors import LifelaneError
from lifelane.models import serialization
from lifelane.models.architecture import Architecture
from lifelane.models.backbone_file import BackboneOrigin, load_backbone_weights
from lifelane.models.deferred_backbone import DeferredBackbone
from lifelane.models.network import Network
from lifelane.models.ood import MahalanobisDetector


@dataclass(frozen=True)
class Snapshot:
    """A model's weights and inference settings. The field names are keys in snapshot files.

    Attributes:
        unit_length: Whether features are L2-normalized before the head.
        mirror: Whether the features of an image and its horizontal flip are averaged.
        projection: If set, the head's input is ReLU(features @ projection).
        familiarity: The OOD detector, if the method fits one.
        frozen_sha256: The backbone's checksum if it is frozen, and otherwise "".
        backbone_origin: The source of the backbone's weights, if they can be rebuilt from it.
    """

    architecture: Architecture
    backbone: nn.Module
    classes: list[str]
    weight: Tensor
    bias: Tensor
    unit_length: bool = False
    mirror: bool = False
    projection: Tensor | None = None
    familiarity: MahalanobisDetector | None = None
    precision: PrecisionName = "auto"
    frozen_sha256: str = ""
    backbone_origin: BackboneOrigin | None = None

    @classmethod
    def from_network(cls, network: Network) -> Snapshot:
        """Return a view of `network`. Save it or build a Classifier before training continues."""
        return cls(
            architecture=network.architecture,
            backbone=network.backbone,
            classes=network.classes,
            weight=network.weight,
            bias=network.bias,
            precision=network.precision,
        )

    @property
    def has_reusable_features(self) -> bool:
        """Whether all snapshots with this `frozen_sha256` compute the same features."""
        is_normalized = self.architecture.features != "pooled"
        return bool(self.frozen_sha256) and is_normalized and not (self.mirror or self.unit_length)

    def with_cosine_head(self, scale: Tensor | float) -> Snapshot:
        """Return a copy whose logits are `scale` times the cosines of features and head rows."""
        weight = (scale * F.normalize(self.weight)).detach()
        return replace(self, weight=weight, bias=torch.zeros_like(self.bias), unit_length=True)

    def save(self, path: Path, with_backbone: bool = True) -> None:
        """Write the snapshot. Without `with_backbone`, loading must find the backbone elsewhere."""
        backbone = self.backbone.state_dict() if with_backbone else None
        tree = vars(self) | {"architecture": asdict(self.architecture), "backbone": backbone}
        serialization.write_tree(path, "snapshot", tree)

    @classmethod
    def load_deferred(
        cls, path: Path, device: torch.device, backbone_source: Snapshot | None = None
    ) -> Snapshot:
        """Read the snapshot file `path` onto `device`, with a `DeferredBackbone`.

        The backbone of `backbone_source` is shared if it has the same `frozen_sha256`.
        Otherwise an omitted backbone with an origin comes from `load_backbone_weights`.

        Raises:
            LifelaneError: If the file is invalid, or its backbone cannot be found.
        """
        tree = serialization.read_tree(path, "snapshot")
        tree.setdefault("precision", serialization.get_format_1_precision(device))
        architecture, weights = Architecture(**tree.pop("architecture")), tree.pop("backbone")
        frozen_sha256, origin = tree.get("frozen_sha256", ""), tree.get("backbone_origin")

        def build_backbone() -> nn.Module:
            from lifelane.models.backbones import create_backbone  # imports timm

            config = architecture.make_untrained_config()
            module = create_backbone(config, seed=0, last_relu=architecture.last_relu)
            module.load_state_dict(
                weights
                or load_backbone_weights(path, frozen_sha256, architecture, tree["backbone_origin"])
            )
            move_model_to_device(module, device, tree["precision"])
            return module

        if frozen_sha256 and backbone_source and backbone_source.frozen_sha256 == frozen_sha256:
            backbone = backbone_source.backbone
        elif weights is None and not origin:
            raise LifelaneError(
                f"{path} shares its frozen backbone with the last snapshot of its run. "
                "Keep both files in the same directory."
            )
        else:
            backbone = DeferredBackbone(build_backbone)
        fields: dict[str, Any] = serialization.move_tree_to_device(tree, device)
        if fields.get("familiarity"):
            fields["familiarity"] = MahalanobisDetector(*fields["familiarity"])
        return cls(architecture, backbone, **fields)
