"""The file that holds a run's frozen backbone once, for its snapshots and its learner."""

from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from torch import Tensor, nn

from lifelane.common.errors import LifelaneError
from lifelane.common.project import BACKBONE_FILENAME, SNAPSHOTS_DIRNAME
from lifelane.models.architecture import Architecture
from lifelane.models.checksums import hash_tensors
from lifelane.models.lora import merge_lora
from lifelane.models.serialization import read_tree, write_tree


class BackboneOrigin(TypedDict):
    """The values of `model.weights` and `seed` from which a backbone was initialized."""

    weights: str
    seed: int
    lora: NotRequired[Tensor]  # the packed factors that were merged into it


def save_backbone(backbone: nn.Module, path: Path) -> None:
    """Write the weights of `backbone`. Equal weights give equal bytes."""
    write_tree(path, "backbone", {"backbone": backbone.state_dict()})


def read_backbone_file(path: Path, sha256: str) -> dict[str, Tensor] | None:
    """Return the weights in `path`, or None if it is missing, corrupt or has other weights."""
    with suppress(LifelaneError):
        weights = read_tree(path, "backbone")["backbone"]
        if hash_tensors(weights) == sha256:
            return dict(weights)
    return None


def load_backbone_weights(
    owner_path: Path, sha256: str, architecture: Architecture, origin: BackboneOrigin
) -> dict[str, Tensor]:
    """Return the weights with the checksum `sha256`, which the file `owner_path` omits.

    They come from a backbone file beside `owner_path` or in the snapshot directory beside it.
    Otherwise they are rebuilt from `origin`.

    Raises:
        LifelaneError: If no source has weights with that checksum.
    """
    for directory in (owner_path.parent, owner_path.parent / SNAPSHOTS_DIRNAME):
        if weights := read_backbone_file(directory / BACKBONE_FILENAME, sha256):
            return weights

    from lifelane.models.backbones import create_backbone  # imports timm, which takes seconds

    config = architecture.make_untrained_config().model_copy(update={"weights": origin["weights"]})
    cause = "now gives other weights"
    try:
        backbone = create_backbone(config, origin["seed"], architecture.last_relu)
        if "lora" in origin:
            merge_lora(backbone, origin["lora"])
        weights = backbone.state_dict()
        if hash_tensors(weights) == sha256:
            return weights
    except LifelaneError:
        cause = "cannot be loaded"
    raise LifelaneError(
        f"{owner_path} does not contain its backbone, and model.weights {origin['weights']!r} "
        f"{cause}. Copy {SNAPSHOTS_DIRNAME}/{BACKBONE_FILENAME} from the results of its run to "
        f"{owner_path.with_name(BACKBONE_FILENAME)}, or in its project run `dvc repro`."
    )
