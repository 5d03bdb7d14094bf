"""Reading params.yaml."""

from pathlib import Path

import pytest

from lifelane.common.config import dump_yaml, read_yaml, section
from lifelane.shards.params import DataParams


@pytest.mark.parametrize("keep_comments", [False, True])
def test_class_names_stay_as_typed(keep_comments):
    path = Path("params.yaml")
    path.write_text(
        "seed: 010\ndata:  # a comment\n  rename: {a: 010, 1.10: true}\n  classes: [7, 1e3]"
    )
    for _ in range(2):  # the second pass reads what the first has saved
        params = read_yaml(path, keep_comments)
        data = section(params, "data", DataParams)
        assert (data.rename, data.classes) == ({"a": "010", "1.10": "true"}, ["7", "1e3"])
        assert params["seed"] == 10
        path.write_text(dump_yaml(params))
    assert ("# a comment" in path.read_text()) == keep_comments
