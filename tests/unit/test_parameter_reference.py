"""docs/reference/parameters.md is generated from the schemas and the comments in params.yaml."""

import runpy

import pytest
from support import REPOSITORY

GENERATOR = "scripts/generate_parameter_reference.py"
PARAMS_TEXT = (REPOSITORY / "params.yaml").read_text("utf-8")


@pytest.fixture(scope="module")
def build_page():
    return runpy.run_path(str(REPOSITORY / GENERATOR))["build_page"]


def test_page_is_current(build_page):
    page = (REPOSITORY / "docs/reference/parameters.md").read_text("utf-8")
    assert page == build_page(PARAMS_TEXT), f"Run `python {GENERATOR}`."


@pytest.mark.parametrize(
    "expected_row",
    [
        "| `train.batch_size` | integer | `10` | 2 to 4096 | samples per step",
        "| `train.lr` | number | `0.01` | > 0 | learning rate |",
        "| `train.augment.flip` | boolean | `false` |  | flip",
        "| `model.input_size` | integer or string | `auto` | 8 to 1024, or `auto` | side",
        "| `scenario.steps` | list of integers | `[2]` | not empty | classes: sizes",
        "| `methods.icarl.loss` | string | `softmax` | `softmax`, `sigmoid` | softmax",
    ],
)
def test_row_has_type_default_range_and_description(build_page, expected_row):
    assert expected_row in build_page(PARAMS_TEXT)


def test_parameter_without_comment_is_rejected(build_page):
    with pytest.raises(ValueError, match="train.lr has no comment"):
        build_page(PARAMS_TEXT.replace("  # learning rate\n", "\n"))
