"""Oversized, deeply nested or corrupt input fails quickly, and deletion is atomic."""

import os
import shutil
import time
from pathlib import Path

import pytest
from dataset_factories import (
    DATASET_ROOT,
    CroppedDataset,
    make_frames,
    make_tar_members,
    write_class_directories,
    write_file,
    write_tar,
    write_voc,
    write_yolo,
    write_yolo_description,
)

from lifelane import LifelaneError
from lifelane.common import documents, files
from lifelane.common.config import read_params
from lifelane.formats import tar_shards

MAX_CPU_SECONDS = 5
NESTING_DEPTH = 100_000
NESTED_BRACKETS = "[" * NESTING_DEPTH + "]" * NESTING_DEPTH
EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60)
)


@pytest.fixture(autouse=True)
def _limit_cpu_time():
    start_time = time.process_time()
    yield
    assert time.process_time() - start_time < MAX_CPU_SECONDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(f"names: {NESTED_BRACKETS}", "nest", id="brackets"),
        pytest.param("- " * NESTING_DEPTH, "nesting depth of 100", id="dashes"),
        pytest.param(EXPONENTIAL_ALIASES, "more than 1,000,000 values", id="aliases"),
        pytest.param("names: &a [*a]", "more than 1,000,000 values", id="cycle"),
    ],
)
def test_yaml_beyond_limits_is_rejected(text, message):
    write_yolo(make_frames(), "images", "labels")
    with pytest.raises(LifelaneError, match=f"params.yaml .*{message}"):
        read_params(write_file("params.yaml", text))
    (DATASET_ROOT / "params.yaml").rename(DATASET_ROOT / "data.yaml")
    with pytest.raises(LifelaneError, match=f"data.yaml .*{message}"):
        CroppedDataset("yolo")


def test_yaml_aliases_within_limits_are_expanded():
    write_yolo(make_frames(), "images", "labels")
    write_yolo_description(
        names=None, plants="&plants [fern, moss]", train="images\nnames: *plants"
    )
    assert CroppedDataset("yolo").has_expected_colors()


def test_deeply_nested_json_is_rejected():
    write_file("train.json", NESTED_BRACKETS)
    with pytest.raises(LifelaneError, match="train.json exceeds the parser's nesting depth"):
        CroppedDataset("coco")
    write_tar("0.tar", make_tar_members(make_label=lambda _: ("json", NESTED_BRACKETS)))
    with pytest.raises(LifelaneError, match="000.json in set/0.tar.* nest"):
        CroppedDataset("webdataset")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>" + "<a>" * NESTING_DEPTH, "exceeds the maximum nesting depth of 100"),
        ('<!DOCTYPE a [<!ENTITY e "e">]><annotation>&e;</annotation>', "has a DOCTYPE"),
        ("<annotation><obj", "is not valid XML"),
    ],
    ids=["nested", "entities", "truncated"],
)
def test_invalid_xml_is_rejected(text, message):
    write_voc(make_frames(), ".", ".")
    write_file("p3.xml", text)
    with pytest.raises(LifelaneError, match=f"p3.xml {message}"):
        CroppedDataset("voc")


@pytest.mark.parametrize(
    "read_file",
    [
        read_params,
        documents.read_json,
        documents.read_xml,
        documents.read_yaml_strings,
        lambda path: list(documents.read_lines(path)),
    ],
)
def test_oversized_file_is_rejected(read_file):
    path = write_file("huge", "")
    os.truncate(path, 2**34)
    with pytest.raises(LifelaneError, match="huge exceeds the size limit"):
        read_file(path)


def test_oversized_tar_member_is_rejected(monkeypatch):
    monkeypatch.setattr(tar_shards, "MAX_MEMBER_MB", 1)
    write_tar("0.tgz", make_tar_members() + [("big.png", bytes(2**21))])
    with pytest.raises(LifelaneError, match="0.tgz.* 1 MB"):
        CroppedDataset("webdataset")


def test_latin_1_file_name_is_rejected():
    write_class_directories()
    shutil.copy(DATASET_ROOT / "fern/0.png", os.fsdecode(b"set/fern/foug\xe8re.png"))
    with pytest.raises(LifelaneError, match=r"foug\\xe8re.png.* UTF-8.*Rename"):
        CroppedDataset("folders")


def test_interrupted_deletion_leaves_no_partial_directory(monkeypatch):
    def delete_one_file_and_interrupt(path, ignore_errors=False):
        if not ignore_errors:
            os.remove(path / "curve.json")
            raise KeyboardInterrupt

    checkpoint = Path("checkpoint")
    for name in ("curve.json", "state.safetensors"):
        files.write_file(checkpoint / name, "content")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", delete_one_file_and_interrupt)
        files.remove_directory(checkpoint)
    assert not checkpoint.exists()
    files.write_file(checkpoint / "curve.json", "content")
    files.remove_directory(checkpoint)
    assert not list(Path().iterdir())


def test_symlinked_directory_is_replaced_at_its_target():
    Path("disk/shards").mkdir(parents=True)
    Path("shards").symlink_to("disk/shards")
    for text in ("first", "second"):
        with files.atomic_directory(Path("shards")) as directory:
            (directory / "index.json").write_text(text)
    assert Path("shards").is_symlink()
    assert Path("disk/shards/index.json").read_text() == "second"
