"""Migrations for the parameters and saved learners of earlier releases.

`lifelane upgrade` imports this module, so it must not import torch at module level.
"""

from typing import TYPE_CHECKING, Any

from lifelane.common.config import Params, Section, merge_params

if TYPE_CHECKING:
    import torch

RETIRED_OPTIONS = {"turnover": "adjusted_replay"}  # option name -> the method that had it
# The key paths that `lifelane upgrade` removes from params.yaml.
RETIRED_PARAMETERS: tuple[tuple[str, ...], ...] = (
    *(("methods", method, option) for option, method in RETIRED_OPTIONS.items()),
    ("update",),
    ("compare", "grids", "ingredients", "no turnover"),
)

type Format1Samples = list[tuple[torch.Tensor, int]]  # (pixels, label) pairs


def migrate_saved_params(params: Params, schema: type[Section], device: torch.device) -> Params:
    """Return a saved learner's `params` with `model.precision` and without retired options.

    A saved learner lists every option that its method had at the time. `schema` is the method's
    current schema: a custom method may have inherited a retired option, or may define it again.
    """
    from lifelane.models.serialization import get_format_1_precision

    method = params["method"]
    options = {
        option: value
        for option, value in params["methods"][method].items()
        if option not in RETIRED_OPTIONS or option in schema.model_fields
    }
    defaults = {"model": {"precision": get_format_1_precision(device)}}
    return merge_params(defaults, params) | {"methods": {method: options}}


def add_exemplar_keys(state: dict[str, Any]) -> dict[str, Any]:
    """Return a trainer state of any format with `exemplar_keys`, which are unknown if absent."""
    return state | {"method": {"exemplar_keys": []} | state["method"]}


def migrate_format_1_state(
    state: dict[str, Any], method: object, imagenet_pretraining_only: bool
) -> dict[str, Any]:
    """Convert a trainer state of format 1 to format 2.

    Args:
        state: The saved state.
        method: A new instance of the saved method, whose attributes determine the conversion.
        imagenet_pretraining_only: The value of the rule of that name, which format 1 lacks.
    """
    from lifelane.learn.memory import BalancingReservoir

    method_state = _migrate_persistent_state(method, state["method"])
    class_counts = None
    # In format 1, only a BalancingReservoir counted the stream's samples per class.
    if isinstance(getattr(method, "memory", None), BalancingReservoir):
        offered_counts = method_state["memory"]["offered"]
        class_counts = offered_counts + [0] * (len(state["classes"]) - len(offered_counts))
    rules = state["rules"] | {"imagenet_pretraining_only": imagenet_pretraining_only}
    return state | {"method": method_state, "counts": class_counts, "rules": rules}


def migrate_format_2_state(state: dict[str, Any], method: object) -> dict[str, Any]:
    """Convert a trainer state of format 2 to format 3. `method` is a new instance of its method."""
    return state | {"method": _add_format_3_attributes(method, state["method"])}


def _add_format_3_attributes(owner: object, state: Any) -> Any:
    """Return `state` with unknown keys for every stored sample, and without a half-life."""
    import torch

    from lifelane.learn.memory import SampleStore

    if isinstance(owner, SampleStore):
        shape = (len(state["labels"]), owner.key_table.shape[1])
        return state | {"key_table": torch.zeros(shape, dtype=torch.int64)}
    if not hasattr(owner, "persistent") or isinstance(owner, torch.nn.Module):
        return state
    if "half_life" in owner.persistent:
        state = {"half_life": getattr(owner, "half_life", None)} | state
    return {
        name: _add_format_3_attributes(getattr(owner, name), state[name])
        for name in owner.persistent
    }


def _migrate_persistent_state(owner: object, state: Any) -> Any:
    """Convert `state` to the layout of `owner`, the object that will restore it."""
    from lifelane.learn.memory import BalancingReservoir, Reservoir
    from lifelane.learn.staged_memory import StagedMemory

    if isinstance(owner, Reservoir):
        return {"store": _build_store_state(state["items"]), "offered": state["seen"]}
    if isinstance(owner, BalancingReservoir):
        store, slots = _merge_sample_groups(state["by_class"])
        return {"store": store, "slots": slots, "offered": state["seen"]}
    if isinstance(owner, StagedMemory):
        store, slots = _merge_sample_groups(state["kept"])
        return {"store": store, "buffers": slots}
    if hasattr(owner, "persistent"):
        return {
            name: _migrate_persistent_state(getattr(owner, name), state[name])
            for name in owner.persistent
        }
    return state


def _merge_sample_groups(groups: list[Format1Samples]) -> tuple[dict[str, Any], list[list[int]]]:
    """Return the state of one store with all samples, and each group's slots in that store."""
    samples: Format1Samples = []
    slots = []
    for group in groups:
        slots.append(list(range(len(samples), len(samples) + len(group))))
        samples += group
    return _build_store_state(samples), slots


def _build_store_state(samples: Format1Samples) -> dict[str, Any]:
    import torch

    fields = {"pixels": torch.stack([pixels for pixels, _ in samples])} if samples else {}
    return {"labels": [label for _, label in samples], "fields": fields}
