"""Strict loading of local weights files, and the provenance of weights."""

import sys
from typing import Any

import timm

from lifelane.common.errors import LifelaneError, summarize_error
from lifelane.models.params import ResolvedModelConfig

# Substrings of timm tags whose model, or its teacher, was also trained on data beyond ImageNet-1k.
EXTRA_DATA_MARKERS = ("ft_", "jft", "ssld")


def make_weights_error(config: ResolvedModelConfig, cause: str) -> LifelaneError:
    source = config.weights_file or "huggingface.co"
    return LifelaneError(
        f"cannot load the weights of {config.backbone} from {source} ({cause}). Copy its weights "
        "file to data/inputs/ and set model.weights to that path, or set it to `random`."
    )


def load_weights_file(backbone: Any, config: ResolvedModelConfig) -> None:
    """Load `config.weights_file` into `backbone`, ignoring only the classification head.

    timm's own loader ignores missing keys when it drops the head, which leaves them random.

    Raises:
        LifelaneError: If the file is unreadable, or its tensors do not match the backbone.
    """
    # A model family's filter renames legacy keys and resizes position embeddings.
    filter_function = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
    try:
        weights = timm.models.load_state_dict(config.weights_file)
        weights = filter_function(weights, backbone) if filter_function else weights
        missing_keys, unexpected_keys = backbone.load_state_dict(weights, strict=False)
    except Exception as error:  # each file format raises different types
        raise make_weights_error(config, summarize_error(error)) from None
    if missing_keys:
        cause = f"{len(missing_keys)} tensors are missing, including {missing_keys[0]}"
        raise make_weights_error(config, cause)
    head_prefixes = backbone.pretrained_cfg.get("classifier") or ()
    module_names = {name.partition(".")[0] for name, _ in backbone.named_parameters()}
    for key in unexpected_keys:
        if key.partition(".")[0] in module_names and not key.startswith(head_prefixes):
            raise make_weights_error(config, f"unexpected tensor {key} of a larger model")


def is_pretrained_on_imagenet_only(config: ResolvedModelConfig) -> bool:
    """Return whether the weights are random, or their timm tag names no data but ImageNet-1k.

    A local file is assumed to contain the weights that `config.backbone` names.
    """
    if config.weights == "random":
        return True
    timm_config = timm.get_pretrained_cfg(config.timm_name)
    tag = (timm_config and timm_config.tag) or ""
    return tag.endswith("in1k") and not any(marker in tag for marker in EXTRA_DATA_MARKERS)
