"""Download of pretrained weights from the Hugging Face Hub, verified against a checksum."""

import logging
from functools import lru_cache
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from safetensors.torch import load_file

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.files import lock_path, write_json
from lifelane.common.project import VERSION_FILE, WEIGHT_CHECKSUMS_FILE
from lifelane.models.checksums import hash_tensors

WEIGHTS_FILENAME = "model.safetensors"
MAX_TIMEOUT_SECONDS = 600
# By hub repository: the weights of the presets and of the published results.
KNOWN_CHECKSUMS = {
    "timm/resnet18.tv_in1k": "7b21dbd5769f19529fa830beea007e1dd1c18c300acd29469b54a30e7c7a8d23",
    "timm/resnet34.tv_in1k": "1f835450c7e33a044828a1160e6fd1f3d4e5d04b1bf8002814a45180f8f613b9",
    "timm/resnet50.tv_in1k": "d00d27d2844f9690dca46cf650f4c83ba49b0794b32edc86266d4281b6b1df86",
    "timm/vit_small_patch14_dinov2.lvd142m": (
        "18cfb10b1339c2f8c7596a7f6578f0d25ba8b8452403bde7b31a343021754886"
    ),
}


def download_weights(repository: str) -> str:
    """Return the path of the verified weights. A file in the hub's cache needs no network."""
    path = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILENAME)
    if not isinstance(path, str):
        path = _fetch_from_hub(repository)
    _verify_checksum(repository, Path(path))
    return path


def _fetch_from_hub(repository: str) -> str:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # The environment may set a timeout so large that it overflows the HTTP client's `select`.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    # One request without retries comes first: the download retries silently for 45 seconds.
    url = huggingface_hub.hf_hub_url(repository, WEIGHTS_FILENAME)
    huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    logging.getLogger("lifelane").warning("Downloading %s from the Hugging Face Hub.", repository)
    return huggingface_hub.hf_hub_download(repository, WEIGHTS_FILENAME)


def _verify_checksum(repository: str, path: Path) -> None:
    """Compare the file with its expected checksum. If there is none, record it in the project."""
    status = path.stat()
    actual = _hash_weights_file(path, status.st_size, status.st_ctime_ns)
    expected = (KNOWN_CHECKSUMS | _read_project_checksums()).get(repository)
    if expected is None and VERSION_FILE.is_file():
        with lock_path(WEIGHT_CHECKSUMS_FILE):
            write_json(WEIGHT_CHECKSUMS_FILE, _read_project_checksums() | {repository: actual})
    if expected not in (None, actual):
        raise LifelaneError(
            f"{path}: the weights of {repository} have changed (expected checksum {expected}). "
            f"Delete {path.parents[2]} to download them again, or accept them with "
            f'{{"{repository}": "{actual}"}} in {WEIGHT_CHECKSUMS_FILE}.'
        )


@lru_cache(maxsize=8)
def _hash_weights_file(path: Path, _size: int, _ctime_ns: int) -> str:
    return hash_tensors(load_file(path))


def _read_project_checksums() -> dict[str, str]:
    remedy = "It must map hub repositories to checksums."
    checksums = read_json(WEIGHT_CHECKSUMS_FILE, remedy) if WEIGHT_CHECKSUMS_FILE.is_file() else {}
    if not isinstance(checksums, dict):
        raise LifelaneError(f"{WEIGHT_CHECKSUMS_FILE} is not a JSON object. {remedy}")
    return checksums
