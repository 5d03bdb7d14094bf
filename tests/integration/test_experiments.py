"""What DVC's views show after experiments and sweeps, and what an edit to a method reruns."""

import csv
import difflib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from dvc_support import run_dvc, run_lifelane, set_params
from support import REPOSITORY, load_json, read_comparison_table, read_directory_files, run_command

from lifelane import Learner, LifelaneError, Predictor
from lifelane.workspace.params_file import load_document, save_document, update_document

pytestmark = [pytest.mark.xdist_group("experiments"), pytest.mark.usefixtures("project")]

TINY_OVERRIDES = {
    "device": "cpu",
    "method": "finetune",
    "demo": {"scale": 0.1},
    "data": {"crop_size": 16},
    "scenario": {"kind": "classes"},
    "model": {"backbone": "test_resnet", "weights": "random", "input_size": 16},
    "runtime": {"workers": 1},
}
CUSTOM_METHOD = """\
from lifelane.learn.method import Method
from .constants import SCALE

class Scaled(Method):
    def loss(self, step):
        return SCALE * super().loss(step)
"""


@pytest.fixture(scope="module")
def reproduced_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experiments")
    run_lifelane("init", directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        document = load_document()
        update_document(document, TINY_OVERRIDES)
        save_document(document)
        run_dvc("repro")
        commit_all()
    return directory


@pytest.fixture
def project(reproduced_project):
    shutil.copytree(reproduced_project, ".", dirs_exist_ok=True)


def commit_all():
    run_command("git", "add", "--all")
    run_command("git", "commit", "--message", "Run")


def read_experiment_table():
    """Return the rows of `dvc exp show` by experiment name, or by revision if there is none."""
    rows = csv.DictReader(run_dvc("exp", "show", "--csv").output.strip().splitlines())
    return {row["Experiment"] or row["rev"]: row for row in rows}


def list_stale_stages():
    return list(json.loads(run_dvc("status", "--json").output))


def select_sweep(rows, seeds=(0,)):
    set_params(compare={"grid": "test", "seeds": [*seeds], "grids": {"test": rows}})


def write_custom_method(scale="0.5"):
    Path("methods/scaled.py").write_text(CUSTOM_METHOD)
    Path("methods/constants.py").write_text(f"SCALE = {scale}\n")


def test_new_project_is_clean_and_its_table_has_few_unique_columns():
    assert list_stale_stages() == []
    assert not list(Path().rglob(".*.lock")) + list(Path(".checkpoints").rglob("*.lock"))
    columns = list(read_experiment_table()["workspace"])
    assert len(set(columns) - {"backward_transfer"}) < 170  # that one is due to scenario.kind
    assert {"method", "seed", "amca"} <= set(columns)
    assert not [name for name in columns if ":" in name]  # DVC's prefix for a repeated name


def test_documented_table_command_fits_120_characters():
    guide = (REPOSITORY / "docs/guides/experiments.md").read_text()
    command = next(line for line in guide.splitlines() if line.startswith("dvc exp show"))
    run_dvc("exp", "run", "-S", "method=adjusted_replay", "-S", "train.lr=0.003")
    lines = run_command("sh", "-c", f"{command} --md").splitlines()
    assert "adjusted_replay" in "".join(lines) and "amca" in lines[0]
    assert max(map(len, [command, *lines])) <= 120


def test_override_changes_one_line_of_params():
    before = Path("params.yaml").read_text().splitlines()
    run_dvc("exp", "run", "validate", "-S", "train.lr=0.003")
    difference = difflib.ndiff(before, Path("params.yaml").read_text().splitlines())
    changed_lines = [line.split()[:3] for line in difference if line[0] in "+-"]
    assert changed_lines == [["-", "lr:", "0.01"], ["+", "lr:", "0.003"]]


def test_sweep_experiment_shows_only_metrics_of_its_own_parameters():
    select_sweep({"plain": {}, "slda": {"method": "slda"}}, seeds=[0, 1])
    initial_amca = load_json("results/metrics.json")["amca"]
    run_dvc("exp", "run", "stages/compare/dvc.yaml", "--name", "sweep", "-S", "scenario.first=6")
    metrics, table = load_json("results/metrics.json"), read_comparison_table("results")
    row = read_experiment_table()["sweep"]
    assert list(metrics["experiences"]) == ["1"]
    assert float(row["amca"]) == metrics["amca"] != initial_amca
    for variant in ("plain", "slda"):
        for key in ("amca", "amca_std"):
            assert float(row[f"sweep.{variant}.{key}"]) == float(table[variant][key])
    assert "sweep.slda.amca" in run_dvc("exp", "diff", "HEAD", "sweep").output

    plots = json.loads(run_dvc("plots", "diff", "HEAD", "sweep", "--json").output)
    (plot,) = plots["data"]["sweep"]
    points = {point["variant"]: point for point in plot["content"]["data"]["values"]}
    assert points["slda"]["accuracy"] == float(table["slda"]["final_accuracy"])
    assert points["slda"]["std"] == float(table["slda"]["final_accuracy_std"])

    run_dvc("repro")
    assert "slda" in Path("results/report.html").read_text()
    run_dvc("exp", "run", "--name", "single", "-S", "compare.grid=none", "-S", "seed=1")
    assert read_experiment_table()["single"]["sweep.slda.amca"] == ""
    assert "slda" not in Path("results/report.html").read_text()


def test_failed_trial_has_a_log_and_its_fix_reruns_only_that_trial():
    write_custom_method(scale="None")
    select_sweep({"builtin": {"method": "slda"}, "custom": {"method": "scaled"}})
    output = run_dvc("repro", expect_failure=True).output
    (line,) = [line for line in output.splitlines() if line.startswith("'custom'")]
    assert "scaled.py, line 6: TypeError" in line
    assert "SCALE * super().loss(step)" in Path(line.rpartition(" is in ")[2]).read_text()

    write_custom_method()
    run = run_dvc("repro")
    assert "Trials: 1 cached, 1 to run." in run.output
    assert "train" not in run.stages


def test_method_depends_only_on_the_files_that_it_imports():
    write_custom_method()
    Path("methods/draft.py").write_text("import no_such_module\n")
    set_params(methods={"draft": {"option": 1}, "scaled": {}})
    assert "train" not in run_dvc("repro").stages
    assert "train" in run_dvc("exp", "run", "-S", "method=scaled").stages
    Path("methods/draft.py").write_text("def (\n")
    assert "train" not in run_dvc("repro").stages
    write_custom_method(scale="0.25")
    assert "train" in run_dvc("repro").stages


def test_thread_count_is_a_parameter_and_appears_in_metrics_diff():
    output = run_dvc("exp", "run", "-S", "train.threads=2").output
    assert "Finished experience 3 after" in output and ": loss " in output
    expected = read_directory_files("results/snapshots")
    difference = json.loads(run_dvc("metrics", "diff", "--json").output)
    device = difference["results/environment.json"]["used_device"]
    assert " 1 thread," in device["old"] and " 2 threads," in device["new"]
    environment = load_json("results/environment.json")
    assert f"torch {torch.__version__.partition('+')[0]}" in environment["used_libraries"]
    assert environment["used_device"].endswith(("float32", "bfloat16"))

    Path("results/learner.safetensors").unlink()
    run_command(sys.executable, "stages/train.py")  # its environment limits OpenMP to one thread
    assert read_directory_files("results/snapshots") == expected


def test_timing_belongs_to_its_experiment():
    run_dvc("exp", "run", "--temp", "--name", "first", "-S", "seed=1")
    Path("results/timing.json").unlink()
    run_dvc("exp", "apply", "first")
    assert load_json("results/metrics.json")["seed"] == 1
    assert load_json("results/timing.json")["train_seconds"] >= 0
    assert list_stale_stages() == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train": {"lr": -1}}, "train.lr is -1"),
        ({"methods": {"icarl": {"memory": 0}}}, "methods.icarl.memory is 0"),
        ({"compare": {"grid": "method"}}, "closest valid name is 'methods'"),
    ],
)
def test_invalid_parameter_stops_the_first_stage(overrides, message):
    set_params(data={"crop_size": 32}, **overrides)
    run = run_dvc("repro", expect_failure=True)
    assert run.stages == ["validate"] and message in run.output


@pytest.mark.parametrize("stage", ["validate", "train"])
def test_invalid_parameter_is_reported_without_importing_torch(stage):
    set_params(train={"lr": -1})
    output = run_command(sys.executable, "-Ximporttime", f"stages/{stage}.py", expect_failure=True)
    assert "train.lr is -1" in output and "| torch" not in output


def test_missing_validation_set_is_reported_by_crop():
    set_params(data={"val_fraction": 0})
    run = run_dvc("repro", expect_failure=True)
    assert run.stages[-1] == "crop"
    assert "evaluate.split is 'val'" in run.output and "Set it to test" in run.output


def test_last_snapshot_alone_is_cached_with_equal_metrics():
    expected = load_json("results/metrics.json")
    output = run_dvc("exp", "run", "-S", "train.keep=last_snapshot").output
    assert "Continuing from the saved learner" in output
    assert load_json("results/metrics.json") == expected
    assert len(list(Path("results/snapshots").glob("*.safetensors"))) == 1
    assert len(Predictor.load().classes) == 6
    with pytest.raises(LifelaneError, match="set train.keep to all"):
        Learner.load("results/learner.safetensors")
    assert "uncached" not in run_command("git", "status", "--porcelain")

    shutil.rmtree("results/uncached-snapshots")
    run = run_dvc("exp", "run", "-S", "evaluate.split=test", expect_failure=True)
    assert "lacks the earlier snapshots" in run.output


def test_demo_is_not_generated_for_another_dataset():
    Path("data/demo").rename("raw")
    set_params(data={"root": "raw"})
    run_dvc("repro")
    assert not any(Path("data/demo").rglob("*.jpg"))
    assert list_stale_stages() == []
