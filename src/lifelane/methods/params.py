"""The schemas of the built-in methods' blocks under `methods`. params.yaml describes each option.

Importing this module does not import torch.
"""

from typing import Literal

from pydantic import Field

from lifelane.common.config import Section
from lifelane.learn.params import AugmentParams, ExemplarParams


class ReplayParams(Section):
    memory: int = Field(1000, ge=1)


class CwrParams(Section):
    cwr: Literal["average", "replace", "none"] = "average"
    loss_weights: Literal["uniform", "inverse_frequency"] = "uniform"
    mirror: bool = True
    double_pass: bool = True


class CwrReplayParams(CwrParams):
    replay: bool = True
    per_class: int = Field(100, ge=1)
    balanced: bool = True
    sampling: Literal["reservoir", "fifo"] = "reservoir"


class LwfParams(Section):
    distillation: float = Field(3.0, ge=0)  # as in most reimplementations; the paper uses 1
    new_classes_only: bool = True  # a cross-entropy over all classes suppresses the old logits


class IcarlParams(ExemplarParams):
    # The paper uses sigmoid; most reimplementations use softmax.
    loss: Literal["softmax", "sigmoid"] = "softmax"
    distillation: float = Field(1.0, ge=0)
    nearest_mean: bool = True


class EeilParams(ExemplarParams):
    distillation: float = Field(1.0, ge=0)
    balanced_share: float = Field(0.75, ge=0)  # the paper fine-tunes for 30 epochs after 40
    noise: float = Field(0.3, ge=0)
    augment: AugmentParams = AugmentParams(flip=True, shift=0.125, gain=0.25, contrast=0.3)


class BicParams(ExemplarParams):
    correction: bool = True
    # If above 0, weight decay is scaled by planned_steps / experience, as in the authors' code.
    planned_steps: int = Field(0, ge=0)


class LucirParams(ExemplarParams):
    less_forget: float = Field(5.0, ge=0)  # the paper's base λ; it uses 10 for ImageNet
    ranking: float = Field(1.0, ge=0)
    # The authors start at 1, but the scale grows during their 160 epochs.
    initial_scale: float = Field(10.0, gt=0)


class DerParams(ReplayParams):
    alpha: float = Field(0.1, ge=0)  # the weight of the loss on stored logits
    beta: float = Field(0.5, ge=0)  # the weight of the loss on stored labels


class EwcParams(Section):
    strength: float = Field(1000.0, ge=0)  # λ, the weight of the penalty
    decay: float = Field(0.9, ge=0, le=1)  # multiplies the Fisher of earlier experiences
    fisher_samples: int = Field(200, ge=1)


class WaParams(ExemplarParams):
    aligning: bool = True


class MirParams(ReplayParams):
    candidates: int = Field(50, ge=1)  # as in the paper


class AdjustedParams(ExemplarParams, ReplayParams):
    adjustment: float = Field(1.0, ge=0)
    rarity: float = Field(1.5, ge=0)
    averaging: float = Field(0.996, ge=0, le=0.9999)
    mirror: bool = True
    distillation: float = Field(3.0, ge=0)
    augment: AugmentParams = AugmentParams(
        flip=True, shift=0.06, zoom=0.15, gain=0.375, gamma=0.375
    )


class FeatureReplayParams(Section):
    per_class: int = Field(2000, ge=1)
    c: float = Field(10.0, gt=0, le=10_000)  # the inverse L2 regularization strength
    calibration: bool = True


class SldaParams(Section):
    shrinkage: float = Field(0.01, gt=0, le=1)  # toward the identity times the mean variance


class RanpacParams(Section):
    width: int = Field(5000, ge=1, le=20_000)  # the paper uses 10,000, at four times the cost


METHOD_SCHEMAS: dict[str, type[Section]] = {
    "finetune": Section,
    "replay": ReplayParams,
    "joint": Section,
    "cwr": CwrParams,
    "cwr_replay": CwrReplayParams,
    "lwf": LwfParams,
    "icarl": IcarlParams,
    "eeil": EeilParams,
    "bic": BicParams,
    "lucir": LucirParams,
    "der": DerParams,
    "er_ace": ReplayParams,
    "ewc": EwcParams,
    "wa": WaParams,
    "mir": MirParams,
    "adjusted_replay": AdjustedParams,
    "feature_replay": FeatureReplayParams,
    "slda": SldaParams,
    "ranpac": RanpacParams,
}
