"""Versioned safetensors files that store a tree of JSON values, arrays and tensors."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lifelane.accel.params import PrecisionName
from lifelane.common.documents import validate_format_version
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file

FORMAT_VERSIONS = {"snapshot": 3, "learner": 3, "backbone": 3}  # by file type
METADATA_KEY = "lifelane"  # the only key, since safetensors writes several in arbitrary order
MAX_INLINE_INTEGERS = 32  # a longer list is stored as a tensor, since the header size is limited
METHOD_STATE_PREFIX = "state.method."  # of the names of a learner's `persistent` tensors


def get_format_1_precision(device: torch.device) -> PrecisionName:
    """Return the precision of format 1 files, which store none and used float32 on a CPU."""
    return "auto" if device.type == "cuda" else "float32"


def write_tree(path: Path, file_type: str, tree: dict[str, Any]) -> None:
    """Write `tree` atomically, with a checksum. `file_type` is a key of FORMAT_VERSIONS.

    Raises:
        LifelaneError: If `path` is a directory, or a snapshot would overwrite a learner.
    """
    if path.is_dir():
        raise LifelaneError(f"{path} is a directory. Specify a file path for the {file_type}.")
    if file_type == "snapshot" and _is_learner_file(path):
        raise LifelaneError(
            f"{path} contains a learner, whose training state would be lost. Use another path."
        )
    tensors: dict[str, Tensor] = {}
    addresses: set[int] = set()

    def register_tensor(tensor: Tensor, name: str) -> str:
        tensor = tensor.detach().contiguous().cpu()
        address = tensor.untyped_storage().data_ptr()
        # safetensors rejects tensors that share storage.
        tensors[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
        return name

    def to_json(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return {"$tensor": register_tensor(value, name)}
        if isinstance(value, np.ndarray):
            return {"$array": value.tolist()}
        if isinstance(value, dict):
            return {key: to_json(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
        is_long_list = isinstance(value, list) and len(value) > MAX_INLINE_INTEGERS
        if is_long_list and set(map(type, value)) == {int}:
            return {"$integers": register_tensor(torch.tensor(value), name)}
        if isinstance(value, list | tuple):
            return [to_json(item, f"{name}.{index}") for index, item in enumerate(value)]
        return value

    content = to_json(tree, "")
    version = FORMAT_VERSIONS[file_type]
    checksum = _compute_checksum(content, tensors, version)
    header = {"kind": file_type, "format": version, "crc32": checksum, "content": content}
    write_file(path, save(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)}))


def read_header(path: Path, file_type: str) -> dict[str, Any]:
    """Return the file's `format`, `crc32` and `content`, with names in place of the tensors.

    Raises:
        LifelaneError: If the file is missing, corrupt, of another type or of a newer format.
    """
    if not path.is_file():
        raise LifelaneError(f"{path} does not exist. Specify a lifelane {file_type} file.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
        if header["kind"] != file_type:
            raise LifelaneError(f"{path} contains a {header['kind']}. Specify a {file_type} file.")
        validate_format_version(path, header["format"], FORMAT_VERSIONS[file_type])
        return {key: header[key] for key in ("format", "crc32", "content")}
    except SafetensorError, ValueError, KeyError, TypeError, RecursionError:
        raise _make_invalid_file_error(path, file_type) from None


def read_tensor(path: Path, name: str) -> Tensor:
    """Return one tensor without reading the others. Validate the file with `read_header` first."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()


def read_tree(path: Path, file_type: str) -> dict[str, Any]:
    """Verify the checksum and return the tree that `write_tree` stored, with CPU tensors."""
    header = read_header(path, file_type)
    if header["format"] < 3:
        validate_legacy_dtypes(path, file_type, lambda name: METHOD_STATE_PREFIX not in name)
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if _compute_checksum(header["content"], tensors, header["format"]) != header["crc32"]:
        raise _make_invalid_file_error(path, file_type)

    def from_json(value: dict[str, Any]) -> Any:
        if "$tensor" in value:
            return tensors[value["$tensor"]]
        if "$integers" in value:
            return tensors[value["$integers"]].tolist()
        return np.array(value["$array"]) if "$array" in value else value

    return dict(json.loads(json.dumps(header["content"]), object_hook=from_json))


def move_tree_to_device(tree: Any, device: torch.device) -> Any:
    """Return `tree` with the tensors in its nested dictionaries and lists on `device`."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)


def validate_legacy_dtypes(path: Path, file_type: str, is_known: Callable[[str], bool]) -> None:
    """Reject dtypes that formats 1 and 2, whose checksum omits them, never stored.

    Args:
        path: A file that `read_header` accepts.
        file_type: The type of that file.
        is_known: Selects, by name, the tensors that were not created by a custom method.
    """
    with safe_open(path, "pt") as file:
        for name in filter(is_known, file.keys()):
            # The checksum fixes the byte count, so one dtype per item size is sufficient.
            expected = ("F16", "F32", "F64" if ".sums." in name else "I64")
            byte_dtypes = ("U8",) if "backbone." not in name else ("U8", "BOOL")
            if file.get_slice(name).get_dtype() not in (*expected, *byte_dtypes):
                raise _make_invalid_file_error(path, file_type)


def _compute_checksum(content: Any, tensors: dict[str, Tensor], version: int) -> int:
    checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        if version >= 3:
            checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _is_learner_file(path: Path) -> bool:
    try:
        return bool(read_header(path, "learner"))
    except LifelaneError:
        return False


def _make_invalid_file_error(path: Path, file_type: str) -> LifelaneError:
    if not path.stat().st_size:
        return LifelaneError(
            f"{path} is corrupt, or its run did not keep it. Restore it, or set train.keep to all."
        )
    if path.suffix.lower() == ".onnx":
        return LifelaneError(f"{path} is an ONNX model. Specify a {file_type} file instead.")
    return LifelaneError(
        f"{path} is corrupt or is not a lifelane {file_type}. Restore it from a backup."
    )
