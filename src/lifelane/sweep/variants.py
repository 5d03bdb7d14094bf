"""Expansion of a sweep definition into validated variants. It does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lifelane.common.config import Params, merge_params, validate_top_level_keys
from lifelane.common.errors import LifelaneError
from lifelane.learn.params import MethodRegistry, validate_training_params
from lifelane.shards.params import DataParams, ScenarioParams, cropping
from lifelane.sweep.params import CompareParams

OVERRIDABLE_KEYS = ("method", "model", "train", "methods", "data", "scenario")


class Variant(NamedTuple):
    """One row of a sweep definition, with one class order."""

    name: str
    order_seed: int | None  # None unless `compare.orders` applies to this variant
    params: Params
    data: DataParams
    scenario: ScenarioParams


@contextmanager
def wrap_variant_errors(name: str) -> Iterator[None]:
    """Prefix the message of a `LifelaneError` with the variant's `name`."""
    try:
        yield
    except LifelaneError as error:
        raise LifelaneError(f"sweep variant {name!r}: {error}") from None


def expand_variants(
    params: Params, sweep: CompareParams, registry: MethodRegistry
) -> list[Variant]:
    """Return the variants of the selected sweep, each with its overrides merged into `params`.

    A class-incremental row that sets no class order is repeated for each seed in `compare.orders`.

    Raises:
        LifelaneError: If the sweep is not defined, a row is invalid, or `compare.orders` applies
            to no variant.
    """
    variants = []
    for name, row in sweep.get_rows().items():
        overrides = merge_params({}, row)  # expands dotted keys
        validate_top_level_keys(overrides, f"sweep variant {name!r}")
        with wrap_variant_errors(name):
            variant_params = merge_params(params, row)
            validate_training_params(variant_params, registry)
            _validate_overrides(overrides, params, variant_params)
        data, scenario = cropping(variant_params)
        has_fixed_order = scenario.order or "seed" in overrides.get("scenario", {})
        if sweep.orders and scenario.kind == "classes" and not has_fixed_order:
            for order_seed in dict.fromkeys(sweep.orders):
                ordered_scenario = scenario.model_copy(update={"seed": order_seed})
                variants.append(Variant(name, order_seed, variant_params, data, ordered_scenario))
        else:
            variants.append(Variant(name, None, variant_params, data, scenario))
    if variants and sweep.orders and all(variant.order_seed is None for variant in variants):
        raise LifelaneError(
            f"parameter compare.orders is {sweep.orders}, but no variant has a class order to "
            "vary. Set scenario.kind to classes and scenario.order to [], or compare.orders to []."
        )
    return variants


def _validate_overrides(overrides: Params, base_params: Params, variant_params: Params) -> None:
    invalid_keys = sorted(overrides.keys() - OVERRIDABLE_KEYS)
    (base_data, _), (variant_data, _) = cropping(base_params), cropping(variant_params)
    if variant_data.root != base_data.root:  # only the base directory is a DVC dependency
        invalid_keys.append("data.root")
    if "threads" in overrides.get("train", {}):  # concurrent trials share the thread pool
        invalid_keys.append("train.threads")
    if invalid_keys:
        raise LifelaneError(
            f"{invalid_keys[0]} cannot be overridden in a variant. "
            "Set it for the whole sweep with `dvc exp run -S`."
        )
