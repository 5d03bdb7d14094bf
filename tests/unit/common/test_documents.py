"""Files at the limits of size and memory."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from dataset_factories import CLASS_LIST, CroppedDataset, make_frames, write_file, write_yolo

from lifelane import LifelaneError
from lifelane.common.documents import read_json
from lifelane.common.errors import exit_on_error


def test_json_file_that_exceeds_memory_is_named(monkeypatch):
    Path("large.json").write_text("{}")
    monkeypatch.setattr(json, "loads", Mock(side_effect=MemoryError))
    with pytest.raises(LifelaneError, match="large.json .* does not fit in memory"):
        read_json(Path("large.json"))


def test_any_other_memory_error_exits_with_one_line():
    with pytest.raises(SystemExit, match="error: out of memory"), exit_on_error():
        raise MemoryError


def test_oversized_label_file_is_rejected_before_parsing():
    write_yolo(make_frames(), "images", "labels")
    write_file("classes.txt", CLASS_LIST)
    write_file("labels/p1.txt", "0 0.5 0.5 0.25 0.25\n" * 2**20)
    with pytest.raises(LifelaneError, match="p1.txt exceeds the size limit of 16 MB"):
        CroppedDataset("yolo")
