"""The shard format: WebDataset tar files, with one index of byte offsets per split."""

import hashlib
import io
import json
import struct
import tarfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import putchunk

from lifelane.common.documents import read_json, validate_format_version
from lifelane.common.errors import LifelaneError
from lifelane.shards.context import BoxGeometry, compute_box_geometry
from lifelane.shards.params import CropRule

FORMAT_VERSION = 2
SPLITS = ("train", "val", "test")
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
TAR_CHECKSUM = slice(148, 154)  # its octal digits in a tar header
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_SIZE_OFFSET = 16  # of the width and the height, in the IHDR chunk
PNG_DATA = slice(41, -16)  # the content of the only IDAT chunk
# The keys of a sample's `json` member that are not attributes of its frame.
METADATA_KEYS = (
    "frame",
    "frame_size",
    "box",
    "id",
    "group",
    "increment",
    "experience",
    "source_label",
)
MANIFEST_FILENAME = "manifest.json"
INDEX_FILENAME = "index.json"


def get_restore_remedy(path: Path) -> str:
    """Return how to restore `path`, a file in the crop stage's output or under a .dvc file."""
    for directory in path.parents[:2]:
        if (dvc_file := Path(f"{directory}.dvc")).is_file():
            # `dvc repro` has written the hash of the damaged files to the .dvc file.
            return f"Run `git restore {dvc_file}`, then `dvc checkout --force {dvc_file}`."
    return "Run `dvc repro --force crop` or `dvc checkout` to restore the shards."


def derive_id(*parts: object) -> int:
    """Return a nonzero signed 64-bit hash of `parts`, for use as a sample id or a group."""
    digest = hashlib.sha256(ascii(parts).encode()).digest()
    return int.from_bytes(digest[:8], signed=True) or 1


def format_id(value: int) -> str:
    """Return a sample id or a group as 16 hexadecimal digits."""
    return value.to_bytes(8, signed=True).hex()


def _encode_png(image: Image.Image) -> bytes:
    """Return an unfiltered, uncompressed PNG.

    Pillow's encoder always filters, which slows the crop stage by up to 75%.
    """
    rows = np.zeros((image.height, 1 + 3 * image.width), np.uint8)  # column 0: filter type 0
    rows[:, 1:] = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, -1)
    file = io.BytesIO()
    file.write(PNG_SIGNATURE)
    putchunk(file, b"IHDR", struct.pack(">2I5B", *image.size, 8, 2, 0, 0, 0))  # 8-bit RGB
    putchunk(file, b"IDAT", zlib.compress(rows.data, level=0))
    putchunk(file, b"IEND")
    return file.getvalue()


def _decode_png(content: bytes) -> np.ndarray:
    """Invert `_encode_png`. Pillow's decoder takes several times as long for a small image."""
    width, height = struct.unpack_from(">2I", content, PNG_SIZE_OFFSET)
    rows = np.frombuffer(zlib.decompress(content[PNG_DATA]), np.uint8).reshape(height, -1)
    return rows[:, 1:].reshape(height, width, 3)


def _encode_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92, comment=b"")
    return file.getvalue()


IMAGE_ENCODERS = {"png": _encode_png, "jpg": _encode_jpeg}


def _round_up_to_block(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


@lru_cache(maxsize=1024)
def _make_unnamed_header(size: int) -> bytes:
    header = tarfile.TarInfo()  # has no timestamp or owner, so shards are reproducible
    header.size = size
    return header.tobuf(tarfile.USTAR_FORMAT)


def _encode_tar_member(name: str, content: bytes) -> bytes:
    """Return a tar member. Patching a cached header is much faster than tarfile's encoding."""
    header, name_bytes = bytearray(_make_unnamed_header(len(content))), name.encode()
    header[: len(name_bytes)] = name_bytes
    header[TAR_CHECKSUM] = b"%06o" % (int(header[TAR_CHECKSUM], 8) + sum(name_bytes))
    return bytes(header) + content.ljust(_round_up_to_block(len(content)), b"\0")


@dataclass(slots=True)
class SampleReference:
    """The location of a sample in a shard. Its content is read on demand."""

    shard_path: str
    label: int
    offset: int  # of the image data, after its tar header
    image_size: int
    json_size: int
    image_crc: int
    id: int
    group: int  # shared by samples that are not independent, such as the frames of one video
    increment: int = 1  # the one that added the sample's frame

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with open(self.shard_path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)

    def _make_corruption_error(self) -> LifelaneError:
        remedy = get_restore_remedy(Path(self.shard_path))
        return LifelaneError(f"{self.shard_path} is corrupt near byte {self.offset}. {remedy}")

    def read_image_bytes(self) -> bytes:
        """Return the PNG or JPEG data after verifying its CRC."""
        content = self._read_bytes(self.offset, self.image_size)
        if zlib.crc32(content) != self.image_crc:
            raise self._make_corruption_error()
        return content

    def read_pixels(self) -> np.ndarray:
        """Return the decoded image as uint8 RGB of shape (H, W, 3)."""
        content = self.read_image_bytes()
        if content.startswith(PNG_SIGNATURE):
            return _decode_png(content)
        return np.asarray(Image.open(io.BytesIO(content), formats=("JPEG",)))

    def read_metadata(self) -> dict[str, Any]:
        """Return the `json` member: the frame's name and attributes, and the box."""
        offset = self.offset + _round_up_to_block(self.image_size) + tarfile.BLOCKSIZE
        try:
            return dict(json.loads(self._read_bytes(offset, self.json_size)))
        except ValueError:
            raise self._make_corruption_error() from None

    def read_geometry(self) -> BoxGeometry:
        """Return the box's geometry in a crop of the `context` rule."""
        metadata = self.read_metadata()
        return compute_box_geometry(metadata["box"], metadata["frame_size"])


def write_shard(
    path: Path, samples: Iterable[tuple[SampleReference, dict[str, Any]]]
) -> dict[str, Any]:
    """Copy the images of `samples` to a shard with their metadata, and return its index entry."""
    rows, digest = [], hashlib.sha256()
    with path.open("wb") as file:
        for sample, metadata in samples:
            image, key = sample.read_image_bytes(), format_id(sample.id)
            identity = {"id": key, "group": format_id(sample.group), "increment": sample.increment}
            members = {
                "png" if image.startswith(PNG_SIGNATURE) else "jpg": image,
                "json": json.dumps(metadata | identity, sort_keys=True).encode(),
                "cls": str(sample.label).encode(),
            }
            location = (file.tell() + tarfile.BLOCKSIZE, len(image), len(members["json"]))
            identifiers = (sample.id, sample.group, sample.increment)
            rows.append((sample.label, *location, sample.image_crc, *identifiers))
            for suffix, content in members.items():
                member = _encode_tar_member(f"{key}.{suffix}", content)
                digest.update(member)
                file.write(member)
        digest.update(END_OF_TAR)
        file.write(END_OF_TAR)
        size = file.tell()
    return {"file": path.name, "bytes": size, "sha256": digest.hexdigest(), "samples": rows}


def compute_crop_hashes(samples: Iterable[SampleReference]) -> np.ndarray:
    """Return an int64 hash of each sample's image, independent of its name and label."""
    digests = (hashlib.sha256(sample.read_image_bytes()).digest()[:8] for sample in samples)
    return np.frombuffer(b"".join(digests), "<i8")


def _migrate_reference(
    shard_path: str, label: int, offset: int, image_size: int, json_size: int, image_crc: int
) -> SampleReference:
    """Return the reference for an index row of format 1, which has no id and no group."""
    sample = SampleReference(shard_path, label, offset, image_size, json_size, image_crc, 0, 0)
    metadata = sample.read_metadata()
    sample.id = derive_id(metadata["frame"], metadata["box"], image_crc)
    sample.group = derive_id(metadata["frame"])
    return sample


class _Shard(NamedTuple):
    path: Path
    size: int
    rows: np.ndarray  # one per sample: the fields of SampleReference after `shard_path`


class Split:
    """A reader for the shards of one split. The val and test splits have only experience 0."""

    def __init__(self, directory: Path) -> None:
        path = directory / INDEX_FILENAME
        remedy = get_restore_remedy(path)
        index = read_json(path, remedy)
        self.directory = directory
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        self._shards: dict[int, list[_Shard]] = {}
        try:
            validate_format_version(path, index["format"], FORMAT_VERSION)
            self.classes: list[str] = list(index["classes"])
            self.class_groups: list[list[str]] = list(index["class_groups"])
            self.crop: CropRule = index.get("crop", "square")
            self.crop_size = int(index["crop_size"])
            self.bit_depth = int(index.get("bit_depth", 0))
            self.synthetic = bool(index["synthetic"])
            for entry in index["shards"]:
                rows = np.array(entry["samples"], np.int64)
                rows = rows.reshape(len(rows), 5 if index["format"] == 1 else 8)
                shard = _Shard(directory / entry["file"], entry["bytes"], rows)
                self._shards.setdefault(entry["experience"], []).append(shard)
        except KeyError as key:
            raise LifelaneError(f"{path} is corrupt: missing key {key}. {remedy}") from None
        except (TypeError, ValueError) as error:
            raise LifelaneError(f"{path} is corrupt ({error}). {remedy}") from None

    @property
    def experiences(self) -> list[int]:
        return list(self._shards)

    def get_labels(self, experience: int) -> np.ndarray:
        return np.concatenate([shard.rows[:, 0] for shard in self._shards[experience]])

    def validate_shards(self, experience: int) -> None:
        """Compare shard sizes with the index, since tarfile can miss a truncated file."""
        for shard in self._shards.get(experience, []):
            if not shard.path.is_file() or shard.path.stat().st_size != shard.size:
                remedy = get_restore_remedy(shard.path)
                raise LifelaneError(f"{shard.path} is missing or truncated. {remedy}")

    def list_samples(self, experience: int = 0) -> list[SampleReference]:
        """Return the samples of `experience` in stream order."""
        self.validate_shards(experience)
        samples = []
        for shard in self._shards.get(experience, []):
            path = str(shard.path)
            make_reference = SampleReference if shard.rows.shape[1] > 5 else _migrate_reference
            samples += [make_reference(path, *row) for row in shard.rows.tolist()]
        return samples

    def list_all_samples(self) -> list[SampleReference]:
        """Return the samples of all experiences in stream order."""
        return [sample for number in self.experiences for sample in self.list_samples(number)]

    def compute_experience_digest(self, experience: int) -> str:
        """Return a hash of the ids, groups, images and class names of `experience`, in order."""
        samples = self.list_samples(experience)
        digest = hashlib.sha256(json.dumps([self.classes[item.label] for item in samples]).encode())
        digest.update(np.array([(item.id, item.group, item.image_crc) for item in samples], "<i8"))
        return digest.hexdigest()
