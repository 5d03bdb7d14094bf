"""The stages as subprocesses of DVC in a temporary project, including crashes and full disks."""

import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from dvc_support import run_dvc, run_lifelane, set_params
from process_support import StageProcess
from support import (
    ENVIRONMENT,
    REPOSITORY,
    SHALLOW_MODEL,
    load_json,
    make_tiny_params,
    read_directory_files,
    run_command,
)

from lifelane.common.config import read_params
from lifelane.workspace.init import create_project
from lifelane.workspace.params_file import get_default_params
from lifelane.workspace.use import apply_presets

pytestmark = [pytest.mark.xdist_group("pipeline"), pytest.mark.usefixtures("initial_outputs")]
OUTPUT_DIRECTORIES = {
    "crop": "data/shards",
    "train": "results/snapshots",
    "evaluate": "results/details",
}
CUSTOM_METHOD_SOURCE = """
from lifelane.methods.replay import Replay

class CustomReplay(Replay):
    pass
"""


def read_outputs():
    """Return the output files by stage, and the content of metrics.json."""
    outputs = {stage: read_directory_files(path) for stage, path in OUTPUT_DIRECTORIES.items()}
    return outputs | {"metrics": Path("results/metrics.json").read_bytes()}


def list_stale_stages():
    return list(json.loads(run_dvc("status", "--json").output))


@pytest.fixture(scope="module")
def reproduced_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reproduced")
    with pytest.MonkeyPatch.context() as patch:
        create_project(directory)
        patch.chdir(directory)
        apply_presets(["demo"])
        overrides = {"model": SHALLOW_MODEL, "demo": {"scale": 0.3}, "runtime": {"workers": 1}}
        set_params(**make_tiny_params(**overrides))
        run_dvc("repro")
        run_command("git", "add", "--all")
        run_command("git", "commit", "--message", "Run")
    return directory


@pytest.fixture
def initial_outputs(reproduced_project):
    """Copy the reproduced project into the working directory, and return its outputs."""
    shutil.copytree(reproduced_project, ".", dirs_exist_ok=True)
    return read_outputs()


def test_second_repro_runs_no_stage_and_clone_reproduces_equal_bytes(
    initial_outputs, reproduced_project, monkeypatch
):
    assert run_dvc("repro").stages == []
    assert not run_command("git", "status", "--porcelain")
    assert "index.html" in run_dvc("plots", "show").output
    run_command("git", "clone", reproduced_project, "a clone")
    monkeypatch.chdir("a clone")
    set_params(runtime={"workers": 2})
    assert run_command("dvc", "repro").count("Running stage") == 5  # validate and compare: in git
    assert read_outputs() == initial_outputs


def test_experiment_retrains_without_cropping(initial_outputs):
    stages = run_dvc("exp", "run", "-S", "train.lr=1e-5").stages
    assert "train" in stages and "crop" not in stages
    outputs = read_outputs()
    assert outputs["crop"] == initial_outputs["crop"]
    for filename, initial_content in initial_outputs["train"].items():
        assert outputs["train"][filename] != initial_content
    metrics_diff = json.loads(run_dvc("metrics", "diff", "--json").output)
    assert "calibration_error" in metrics_diff["results/summary.json"]


def test_experiment_does_not_delete_user_files_in_cached_outputs():
    paths = [Path(directory, "mine/notes.txt") for directory in OUTPUT_DIRECTORIES.values()]
    for path in paths:
        path.parent.mkdir()
        path.write_text("user data")
    output = run_dvc("exp", "run", "-S", "data.crop_size=16", expect_failure=True).output
    assert "was not written by the" in output
    assert [path.read_text() for path in paths] == ["user data"] * 3


def test_dvc_caches_every_file_that_the_stages_write(initial_outputs):
    for directory in OUTPUT_DIRECTORIES.values():
        shutil.rmtree(directory)
    run_dvc("checkout", *OUTPUT_DIRECTORIES.values())
    assert read_outputs() == initial_outputs


def test_unused_parameters_do_not_retrain():
    set_params(methods={"icarl": {"memory": 7}}, runtime={"resident_mb": 7})
    assert run_dvc("repro").stages == ["validate", "compare"]


def test_version_mismatch_invalidates_all_stages_and_fails_with_one_line():
    Path("lifelane-version.txt").write_text("9.1.0\r\n")
    assert len(list_stale_stages()) == 7
    output = run_command(sys.executable, "stages/train.py", expect_failure=True)
    assert "pins lifelane '9.1.0'" in output and output.count("\n") == 1
    assert "newer than the installed" in run_lifelane("upgrade", expect_failure=True)


def test_queued_experiment_uses_method_source_from_queue_time():
    path = Path("methods/custom_replay.py")
    path.write_text(CUSTOM_METHOD_SOURCE)
    set_params(method="custom_replay", methods={"custom_replay": {"memory": 12}})
    run_command("git", "add", "methods")
    run_dvc("exp", "run", "train", "--queue", "--name", "queued")
    path.write_text("raise ValueError")
    run_command("dvc", "exp", "run", "--run-all")
    run_dvc("exp", "apply", "queued")
    record = load_json("results/snapshots/run.json")
    assert (record["params"]["method"], record["rules"]["samples_held"]) == ("custom_replay", 12)


def test_invalid_parameter_preserves_snapshots_and_shards(initial_outputs):
    for override in ("train.optimizer=sdg", "scenario.kind=chunk"):
        output = run_dvc("exp", "run", "-S", override, expect_failure=True).output
        assert "closest valid" in output
    assert Path("results/method-files.json").exists()
    for stage in ("crop", "train"):
        assert read_directory_files(OUTPUT_DIRECTORIES[stage]) == initial_outputs[stage]


def test_failed_stage_updates_the_mtime_of_params_for_git():
    set_params(train={"epochs": -1})
    os.utime("params.yaml", (1, 1))
    run_command(sys.executable, "stages/validate.py", expect_failure=True)
    assert Path("params.yaml").stat().st_mtime > 1


def test_continuing_from_stage_output_fails_and_preserves_it():
    learner_path = Path("results/learner.safetensors")
    expected = learner_path.read_bytes()
    set_params(train={"continue_from": str(learner_path)})
    assert "not a file in data/inputs" in run_dvc("repro", expect_failure=True).output
    assert learner_path.read_bytes() == expected


def test_unavailable_pretrained_weights_fail_and_preserve_outputs(initial_outputs, monkeypatch):
    set_params(model={"backbone": "resnet18.tv_in1k", "weights": "pretrained"})
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "empty"}.items():
        monkeypatch.setitem(ENVIRONMENT, name, value)
    output = run_command(sys.executable, "stages/train.py", expect_failure=True)
    (error_line,) = output.splitlines()
    assert error_line.startswith("error: cannot load the weights")
    assert read_outputs() == initial_outputs


def test_exactly_one_concurrent_run_resumes_from_killed_run(initial_outputs):
    shutil.rmtree("results/snapshots")
    Path("results/learner.safetensors").unlink()
    first_process = StageProcess("train")
    assert first_process.output.readline().startswith("Device:")
    assert any("experience 1" in line for line in first_process.output)
    os.kill(first_process.pid, signal.SIGSTOP)
    processes = [StageProcess("train"), StageProcess("train")]
    first_process.kill()
    first_process.read_until_exit()
    logs = [process.read_until_exit() for process in processes]
    assert [process.exitcode for process in processes] == [0, 0], logs
    assert sum("Resuming" in log for log in logs) == 1
    assert read_outputs() == initial_outputs


@pytest.mark.parametrize(
    ("stage", "directory"), [("demo", "data/demo"), *OUTPUT_DIRECTORIES.items()]
)
def test_stage_output_is_atomic_on_kill_or_full_disk(initial_outputs, stage, directory):
    expected = read_directory_files(directory)
    shutil.rmtree(directory)
    process = StageProcess(stage, max_file_size=999)
    log = process.read_until_exit()
    assert process.exitcode and "disk space" in log and "Traceback" not in log, log
    assert not Path(directory).exists()

    process = StageProcess(stage)
    while process.is_alive() and not list(Path(directory).parent.glob(".*.partial")):
        time.sleep(0.0005)
    time.sleep(random.Random(stage).random() / 200)
    process.kill()
    process.read_until_exit()
    assert not Path(directory).exists() or read_directory_files(directory) == expected
    process = StageProcess(stage)
    log = process.read_until_exit()
    assert process.exitcode == 0, log
    assert read_directory_files(directory) == expected
    assert read_outputs() == initial_outputs


def test_preset_resets_lists_written_by_dvc_and_preserves_comments():
    overrides = (
        "data.classes=[Car,Tram]",
        "scenario.only=[1,2]",
        "scenario.steps=[3]",
        "+data.rename.Car=x",
    )
    shutil.copy(REPOSITORY / "params.yaml", ".")
    comment_count = Path("params.yaml").read_text().count("#")
    run_dvc("exp", "run", "demo", *(f"--set-param={value}" for value in overrides))
    apply_presets(["demo"])
    assert read_params(Path("params.yaml")).items() >= get_default_params().items()
    assert Path("params.yaml").read_text().count("#") == comment_count


def test_dvc_checkout_preserves_tracked_input_file():
    shutil.copy("results/learner.safetensors", "data/inputs/old")
    run_dvc("add", "data/inputs/old")
    run_dvc("checkout", "--allow-missing")
    assert Path("data/inputs/old").exists()
    assert "old.dvc" in run_command("git", "status", "--porcelain")
