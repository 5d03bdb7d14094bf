"""Custom methods in a project's methods/ directory."""

from pathlib import Path

import pytest
from support import (
    REPOSITORY,
    get_state,
    make_learner,
    make_tiny_params,
    read_comparison_table,
    train_and_evaluate,
)

from lifelane import Learner, LifelaneError
from lifelane.common.config import dump_yaml
from lifelane.common.files import write_file
from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import load_methods
from lifelane.pipeline.grid import compare
from lifelane.pipeline.run_key import compute_run_key
from lifelane.workspace.init import create_project

METHOD_SOURCE = (REPOSITORY / "tests/compatibility/own_methods/recent_replay.py").read_text()


@pytest.fixture
def project():
    create_project(Path())
    Path("methods/recent_replay.py").write_text(METHOD_SOURCE)


def test_custom_method_is_available_to_stages_sweep_and_api(project, shards, monkeypatch):
    params = make_tiny_params("recent_replay", {"memory": 12})
    expected_amca = train_and_evaluate(params, shards)["amca"]
    compare(
        params | {"compare": {"grid": "methods", "seeds": [0], "grids": {"methods": {"r": {}}}}},
        shards,
        Path(),
    )
    assert float(read_comparison_table(".")["r"]["amca"]) == expected_amca
    assert len(get_state(Learner.load("results/learner.safetensors")).trainer.method.recent) == 12

    Path("params.yaml").write_text(dump_yaml(params))
    monkeypatch.chdir("data")
    assert get_state(Learner.from_params("../params.yaml")).config.options.memory == 12


def test_module_can_define_several_methods_and_import_sibling_modules(project):
    Path("methods/pair.py").write_text(
        "from .recent_replay import RecentReplay\n"
        "class A(RecentReplay): name = 'first'\n"
        "class B(A): name = 'second'\n"
    )
    assert type(get_state(make_learner("second")).trainer.method).__name__ == "B"
    with pytest.raises(LifelaneError, match="unknown method 'pair'"):
        make_learner("pair")


@pytest.mark.parametrize(
    ("module_name", "source", "message"),
    [
        ("invalid", "\nimport no_such_module", "invalid.py, line 2: ModuleNotFoundError"),
        ("invalid", "def (", "invalid.py.*SyntaxError.*line 1"),
        ("replay", METHOD_SOURCE, "duplicate method name 'replay'"),
    ],
    ids=["import", "syntax", "duplicate"],
)
def test_invalid_custom_method_raises_lifelane_error(project, module_name, source, message):
    Path(f"methods/{module_name}.py").write_text(source)
    with pytest.raises(LifelaneError, match=message):
        make_learner(module_name)
    assert get_state(make_learner("finetune")).trainer.classes == []


def test_methods_directory_outside_project_is_not_imported():
    write_file(Path("methods/unrelated.py"), "raise SystemExit")
    assert get_state(make_learner("finetune")).trainer.classes == []


@pytest.mark.parametrize(
    ("statement", "is_dependency"),
    [
        ("", False),
        ("from .parts import other", False),
        ("from .parts.constants import K", True),
        ("from .parts import constants", True),
        ("from . import indirect", True),
        ("DIRECTORY = __file__", True),
    ],
)
def test_run_key_depends_only_on_files_that_the_method_can_use(project, statement, is_dependency):
    write_file(Path("methods/recent_replay.py"), f"{METHOD_SOURCE}\n{statement}\n")
    write_file(Path("methods/indirect.py"), "from .parts.constants import K")
    write_file(Path("methods/parts/other.py"), "")
    run_keys = set()
    for value in (1, 22):
        write_file(Path("methods/parts/constants.py"), f"K = {value}")
        config = ResolvedConfig.from_params(make_tiny_params("recent_replay"), load_methods(Path()))
        run_keys.add(compute_run_key("train", config, {}))
    assert len(run_keys) == (2 if is_dependency else 1)


def test_method_with_computed_name_is_found_and_depends_on_all_files(project):
    Path("methods/generated.py").write_text(
        "from lifelane.learn.method import Method\nclass A(Method): name = 'ab'.upper()\n"
    )
    assert type(get_state(make_learner("AB")).trainer.method).__name__ == "A"
    assert len(load_methods(Path()).list_used_files("AB")) == 2
