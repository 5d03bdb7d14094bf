"""The resource limits of the challenge, and the counters that are compared with them."""

from dataclasses import asdict, dataclass

CHALLENGE_LIMITS = {
    "largest_batch": 10,
    "samples_held": 1000,
    "reads_per_sample": 1,
    "parameters": 25_000_000,
}


@dataclass
class RuleCount:
    """A run's step count and peak resource use. The field names are keys in stored files."""

    steps: int = 0
    largest_batch: int = 0
    samples_held: int = 0
    reads_per_sample: int = 0
    parameters: int = 0
    imagenet_pretraining_only: bool = True

    persistent = ("steps", *CHALLENGE_LIMITS, "imagenet_pretraining_only")

    @property
    def has_trained(self) -> bool:
        """Whether at least one batch has been trained on, with or without a gradient step."""
        return self.largest_batch > 0

    def update_maxima(self, **counts: int) -> None:
        """Set each named field to the maximum of its current value and its value in `counts`."""
        for name, count in counts.items():
            setattr(self, name, max(getattr(self, name), count))

    def to_report(self) -> dict[str, int | bool]:
        """Return the fields, and under `kept` whether the run complies with every rule."""
        is_within_limits = all(
            getattr(self, name) <= limit for name, limit in CHALLENGE_LIMITS.items()
        )
        return {"kept": is_within_limits and self.imagenet_pretraining_only, **asdict(self)}
