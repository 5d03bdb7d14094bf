"""Which changes to the crop stage's dependencies make the results out of date."""

from pathlib import Path

import pytest

from lifelane import LifelaneError
from lifelane.workspace import dvc_status


def test_raw_data_may_be_deleted_but_corrections_may_not(monkeypatch):
    Path("dvc.lock").touch()
    changes = {"exports/january": "deleted"}
    monkeypatch.setattr(dvc_status, "get_stage_changes", lambda *_: {"crop": changes})
    dvc_status.validate_results_are_current()
    changes["corrections.csv"] = "deleted"
    with pytest.raises(LifelaneError, match=r"corrections\.csv is missing"):
        dvc_status.validate_results_are_current()
