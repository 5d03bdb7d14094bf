"""An exact paired permutation test over groups, with a correction for multiple comparisons."""

from dataclasses import dataclass

import numpy as np

ROUNDING_MARGIN = 1e-10  # exceeds the error of the Fourier transform


@dataclass(frozen=True)
class PermutationTest:
    """The one-sided test of one accuracy drop.

    Attributes:
        p_value: The probability of at least the observed drop between equally accurate models.
        group_count: The number of groups, changed or not.
        exceeds_tolerance: Whether the observed drop is larger than the tolerance.
        attainable_p_values: The p-values of all possible drops above the tolerance, ascending.
    """

    p_value: float
    group_count: int
    exceeds_tolerance: bool
    attainable_p_values: np.ndarray


def run_permutation_test(group_losses: np.ndarray, tolerated_loss: float) -> PermutationTest:
    """Test whether the sum of `group_losses` is larger than chance explains.

    Between equally accurate models, each group's loss is as likely to have the opposite sign. For
    groups of one sample, this is McNemar's exact test.

    Args:
        group_losses: For each group, its number of regressed minus its number of fixed samples.
        tolerated_loss: The largest sum that does not count as a drop.
    """
    max_loss, observed_loss = int(np.abs(group_losses).sum()), int(group_losses.sum())
    # Index k is the outcome in which the groups with a negative sign have k samples in total.
    p_values = _compute_subset_sum_distribution(np.abs(group_losses)).cumsum().clip(0, 1)
    losses = max_loss - 2 * np.arange(max_loss + 1)
    return PermutationTest(
        p_value=float(p_values[(max_loss - observed_loss) // 2]),
        group_count=len(group_losses),
        exceeds_tolerance=observed_loss > tolerated_loss,
        attainable_p_values=p_values[losses > tolerated_loss],
    )


def find_significant_drops(
    tests: list[PermutationTest], multiplicities: list[int], significance_level: float
) -> list[bool]:
    """Return whether each drop exceeds its tolerance and is significant among all `tests`.

    This is Bonferroni's correction for discrete distributions: each test adds only the probability
    with which it can really reach a p-value. One that can never reach it, because too few groups
    changed or the drop would be tolerated, costs the others no power. The p-values are weighted by
    the inverse of the group count, since a large subset shows a given drop with a smaller p-value.

    Args:
        tests: One family of tests.
        multiplicities: For each test, the number of candidates that it was selected from.
        significance_level: The maximum probability of any false positive in the family.
    """
    weighted_p_values = np.array(
        [(test.p_value + ROUNDING_MARGIN) * test.group_count for test in tests]
    )
    adjusted_p_values = np.zeros(len(tests))
    for test, multiplicity in zip(tests, multiplicities, strict=True):
        attainable = np.append(0, test.attainable_p_values)
        thresholds = weighted_p_values / test.group_count
        adjusted_p_values += multiplicity * attainable[attainable.searchsorted(thresholds) - 1]
    return [
        test.exceeds_tolerance and bool(adjusted_p_value <= significance_level)
        for test, adjusted_p_value in zip(tests, adjusted_p_values, strict=True)
    ]


def _compute_subset_sum_distribution(values: np.ndarray) -> np.ndarray:
    """Return the probability of each sum from 0 to `values.sum()` for a uniform random subset."""
    size = int(values.sum()) + 1
    angles = -2j * np.pi * np.fft.rfftfreq(size)
    spectrum = np.ones_like(angles)
    for value, count in zip(*np.unique(values[values > 0], return_counts=True), strict=True):
        spectrum *= ((1 + np.exp(angles * value)) / 2) ** count
    return np.fft.irfft(spectrum, size).clip(min=0)
