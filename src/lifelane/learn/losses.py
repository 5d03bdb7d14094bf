"""Loss terms that several methods share. All of them can run inside a CUDA graph."""

from torch import Tensor
from torch.nn import functional as F

TEMPERATURE = 2
MASKED_LOGIT = -1e4


def distillation(logits: Tensor, teacher_logits: Tensor, groups: Tensor | None = None) -> Tensor:
    """Compute the knowledge distillation loss at temperature T = 2, without the T² factor.

    Args:
        logits: Shape (N, classes). Only the teacher's classes, which come first, are used.
        teacher_logits: Shape (N, teacher's classes), or empty if there is no teacher.
        groups: An optional boolean mask of shape (groups, teacher's classes). Each group gets a
            separate softmax, and the groups' losses are summed.

    Returns:
        The batch mean of the cross-entropy between the softened predictions; 0 without a teacher.
    """
    if not teacher_logits.numel():
        return logits.new_zeros(())
    teacher_logits = teacher_logits / TEMPERATURE
    logits = logits[:, : teacher_logits.shape[1]] / TEMPERATURE
    if groups is not None:
        logits = logits[:, None].where(groups, MASKED_LOGIT)
        teacher_logits = teacher_logits[:, None].where(groups, MASKED_LOGIT)
    return -(teacher_logits.softmax(-1) * F.log_softmax(logits, -1)).sum() / len(logits)


def compute_distillation_weight(old_count: int, class_count: int) -> float:
    """Return the fraction of old classes, or 0.5 if the experience adds no class."""
    return old_count / class_count if class_count > old_count else 0.5


def cosines(features: Tensor, weight: Tensor) -> Tensor:
    """Return the (N, classes) cosine similarities between the rows of `features` and `weight`."""
    return F.linear(F.normalize(features), F.normalize(weight))


def mean_where(values: Tensor, mask: Tensor) -> Tensor:
    """Compute a masked mean. Unlike `values[mask].mean()`, it has no data-dependent shape.

    Args:
        values: The values to average.
        mask: A boolean mask of the same shape.

    Returns:
        The mean of `values` where `mask` is true, or 0 if it is false everywhere.
    """
    return (values * mask).sum() / mask.sum().clamp(min=1)
