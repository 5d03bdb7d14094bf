"""Reading shards, and rejecting corrupt shards and indices."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import load_json, make_tiny_params, train_and_evaluate

from lifelane import LifelaneError
from lifelane.shards.format import Split


def remove_key(mapping, removed_key):
    return {key: value for key, value in mapping.items() if key != removed_key}


@pytest.mark.parametrize(
    ("corruption", "message"), [("truncated", "missing or truncated"), ("overwritten", "corrupt")]
)
def test_training_rejects_corrupt_shard(shards, corruption, message):
    path = Path(shutil.copytree(shards, "copy"), "train/00003-00000.tar")
    with tarfile.open(path) as archive:
        member_offset = archive.getmembers()[6].offset
    content = bytearray(path.read_bytes())
    if corruption == "truncated":
        del content[member_offset:]
    else:
        content[member_offset + 600 : member_offset + 620] = bytes(20)
    path.write_bytes(content)
    with pytest.raises(LifelaneError, match=f"00003-00000.tar is {message}"):
        train_and_evaluate(make_tiny_params("finetune"), Path("copy"))
    assert not Path("results").exists()


def test_newer_format_version_is_rejected(shards):
    path = Path(shutil.copytree(shards, "copy"), "train/index.json")
    path.write_text(json.dumps(load_json(path) | {"format": 3}))
    with pytest.raises(LifelaneError, match="format 3.*Upgrade"):
        Split(path.parent)


def test_error_names_each_missing_index_key(shards):
    path = Path(shutil.copytree(shards / "val", "val"), "index.json")
    index = load_json(path)
    entry = index["shards"][0]
    corrupt_indices = {key: remove_key(index, key) for key in index.keys() - {"crop", "bit_depth"}}
    for key in entry.keys() - {"sha256"}:
        corrupt_indices[key] = index | {"shards": [remove_key(entry, key)]}
    for key, corrupt_index in corrupt_indices.items():
        path.write_text(json.dumps(corrupt_index))
        with pytest.raises(LifelaneError, match=f"index.json is corrupt: missing key '{key}'"):
            Split(path.parent)


def test_index_and_metadata_agree_and_challenge_samples_are_independent(shards):
    split = Split(shards / "train")
    samples = [sample for number in split.experiences for sample in split.list_samples(number)]
    assert len({sample.id for sample in samples}) == len(samples)
    assert len({sample.group for sample in samples}) == len(samples)
    metadata = samples[0].read_metadata()
    assert int(metadata["id"], 16) == samples[0].id % 2**64
    assert int(metadata["group"], 16) == samples[0].group % 2**64
    assert metadata["increment"] == samples[0].increment == 1


def test_png_decoder_agrees_with_pillow(shards):
    for sample in Split(shards / "val").list_samples():
        expected = Image.open(io.BytesIO(sample.read_image_bytes()), formats=["PNG"])
        np.testing.assert_array_equal(sample.read_pixels(), np.asarray(expected), strict=True)
