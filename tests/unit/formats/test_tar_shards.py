"""The WebDataset reader."""

import json
import os
import pickle
import random
from pathlib import Path

import pytest
from dataset_factories import (
    CLASSES,
    DATASET_ROOT,
    SIX_PER_CLASS,
    CroppedDataset,
    encode_png,
    make_noise_image,
    make_tar_members,
    write_file,
    write_tar,
)

from lifelane import LifelaneError
from lifelane.common.outputs import CROP_OUTPUT


class UnpicklingDetector:
    """Creates the directory `unpickled` if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("key_template", ["{}", "./a/{}", "img.{}"])
def test_member_order_is_irrelevant_and_nothing_is_unpickled(key_template):
    members = make_tar_members(key_template=key_template)
    members.append((key_template.format(0) + ".pkl", pickle.dumps(UnpicklingDetector())))
    write_file("classes.json", dict(enumerate(CLASSES)))
    frame_orders = []
    for seed in range(2):
        random.Random(seed).shuffle(members)
        write_tar("pipe:{0..1} #%.tar", members)
        cropped = CroppedDataset("webdataset")
        frame_orders.append([row["frame"] for row in cropped.all_rows])
        assert cropped.class_counts == SIX_PER_CLASS
        assert cropped.has_expected_colors()
    assert frame_orders[0] == frame_orders[1]
    assert not Path("unpickled").exists()
    assert CROP_OUTPUT.find_foreign_file(Path("shards")) is None
    assert len(os.listdir("shards")) == 6


def test_json_fields_become_attributes_and_incomplete_samples_are_counted():
    def make_label(index):
        return "json", json.dumps({"label": index, "class_name": CLASSES[index], "site": "north"})

    incomplete_members = [("x.png", encode_png(make_noise_image(0))), ("y.cls", "0")]
    write_tar("0.tar", make_tar_members(make_label=make_label) + incomplete_members)
    cropped = CroppedDataset("webdataset", {"kind": "attribute", "by": ["site", "shard"]})
    assert cropped.class_counts == SIX_PER_CLASS
    assert cropped.manifest["experiences"][0]["name"] == "north/0.tar"
    assert cropped.dropped == {"image without a label": 1, "sample without an image": 1}


@pytest.mark.parametrize("byte_count", [0, 100, 2560, 3000])  # 2560 is a member boundary
def test_truncated_shard_is_rejected(byte_count):
    write_tar("0.tar", make_tar_members())
    write_file("0.tar", (DATASET_ROOT / "0.tar").read_bytes()[:byte_count])
    with pytest.raises(LifelaneError, match="0.tar is truncated"):
        CroppedDataset("webdataset")


def test_corrupt_image_error_names_its_shard():
    write_tar("0.tgz", make_tar_members() + [("bad.jpg", "text"), ("bad.cls", "0")])
    with pytest.raises(LifelaneError, match="bad.jpg in set/0.tgz cannot be read"):
        CroppedDataset("webdataset")
