"""Caching a frozen backbone's summary, so that a run with cached features never builds it."""

from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import nn

from lifelane.accel.device import describe_environment, move_model_to_device, select_device
from lifelane.common.dependencies import compute_cache_key
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest
from lifelane.common.project import WEIGHT_CHECKSUMS_FILE, get_feature_cache_directory
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.feature_method import FeatureMethod
from lifelane.learn.initial_backbone import InitialBackbone, create_initial_backbone
from lifelane.models.backbone_summary import BackboneSummary
from lifelane.models.deferred_backbone import DeferredBackbone
from lifelane.models.feature_store import MAX_RESULT_BYTES, RESULTS_DIRNAME, FeatureStore

# A cache entry has the fields of `InitialBackbone` after `module`.
ENTRY_SCHEMA = TypeAdapter(tuple[BackboneSummary, str, bool])


def defer_initial_backbone(config: ResolvedConfig, crop_size: int) -> InitialBackbone:
    """Return the result of `create_initial_backbone`, deferred if an earlier run has built it.

    A custom method may use the backbone in any way, so it always gets the real one.
    """
    if not (config.is_builtin_method and issubclass(config.method_class, FeatureMethod)):
        return create_initial_backbone(config, crop_size)
    store = FeatureStore(get_feature_cache_directory() / RESULTS_DIRNAME, MAX_RESULT_BYTES)

    def create_and_record_backbone() -> InitialBackbone:
        backbone = create_initial_backbone(config, crop_size)
        # The key is computed afterwards, since the first download adds to WEIGHT_CHECKSUMS_FILE.
        store.write_entries({_compute_key(config, crop_size): ENTRY_SCHEMA.dump_json(backbone[1:])})
        return backbone

    key = _compute_key(config, crop_size)
    if not (entries := store.read_entries([key])):
        return create_and_record_backbone()
    summary, sha256, is_imagenet_only = ENTRY_SCHEMA.validate_json(entries[key])

    def build_backbone() -> nn.Module:
        backbone = create_and_record_backbone()
        if backbone.sha256 != sha256:
            raise LifelaneError(
                f"the weights of {config.model.backbone} have changed since an earlier run cached "
                "their checksum. Run the stage again."
            )
        move_model_to_device(backbone.module, select_device(config.device), config.model.precision)
        return backbone.module

    module = DeferredBackbone(build_backbone, sha256)
    return InitialBackbone(module, summary, sha256, is_imagenet_only)


def _compute_key(config: ResolvedConfig, crop_size: int) -> bytes:
    """Return a hash of everything that `create_initial_backbone` depends on."""
    model = config.model
    path = WEIGHT_CHECKSUMS_FILE if model.weights == "pretrained" else Path(model.weights_file)
    weights_digest = compute_file_digest(path) if path.is_file() else ""
    arguments = (crop_size, config.seed, config.method_class.last_relu, config.crop)
    environment = describe_environment(torch.device("cpu"), "float32")  # where weights are created
    inputs = (model.model_dump(), arguments, weights_digest, environment)
    return compute_cache_key("train", *inputs).encode()
