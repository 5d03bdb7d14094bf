"""Successive increments through the commands and DVC: update, corrections, check and erase."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from crash_support import record_crash_states
from dvc_support import run_dvc, run_lifelane, set_params
from PIL import Image
from support import (
    ENVIRONMENT,
    load_json,
    make_images,
    read_comparison_table,
    read_directory_files,
    run_command,
)

from lifelane import Learner, Predictor
from lifelane.common.config import read_params
from lifelane.data.corrections import CORRECTIONS_HEADER
from lifelane.export import onnx_model
from lifelane.history.manifest import HISTORY_DIRECTORY, read_history
from lifelane.models.features import LocalFeatureExtractor
from lifelane.pipeline import train as train_stage
from lifelane.shards.format import Split
from lifelane.workspace import erase

pytestmark = pytest.mark.xdist_group("increments")

PARAMS_FILE = Path("params.yaml")
REPORT_FILE = Path("results/report.html")
DETAILS_FILE = Path("results/details/details.json")
CLASS_NAMES = ["red", "green", "blue", "yellow", "gray", "pink"]
INCREMENT_LABELS = {"January": [0, 1], "Février 2024": [2, 3], "march": [4, 5]}
JANUARY, FEBRUARY, MARCH = (Path("..", name) for name in INCREMENT_LABELS)
MODEL_PARAMS = {"backbone": "test_resnet", "weights": "random", "input_size": 16}


def write_increment(root, name):
    """Write increment `name` as `<root>/<split>/<class>/<split>-<class>-<index>.png`."""
    for split, images_per_class in (("train", 40), ("val", 20)):
        labels = INCREMENT_LABELS[name] * images_per_class
        images = make_images(labels, seed=sum(name.encode()) + images_per_class)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            class_name = CLASS_NAMES[label]
            path = Path(root, split, class_name, f"{split}{class_name}{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)


def evaluate():
    """Run the stages up to evaluate, without the slow report, and return the DVC run."""
    return run_dvc("repro", "evaluate")


def read_model_files():
    learner = Path("results/learner.safetensors").read_bytes()
    return read_directory_files("results/snapshots") | {"learner": learner}


def commit_all():
    run_command("git", "add", "--all")
    run_command("git", "commit", "--message", "Add data")


def list_increment_names():
    return [increment.name for increment in read_history(HISTORY_DIRECTORY).increments]


@pytest.fixture(scope="module")
def trained_directories(tmp_path_factory):
    """Return two directories with the exports and a project: after January, and after February."""
    first, second = (tmp_path_factory.mktemp(name) for name in ("january", "february"))
    for name in INCREMENT_LABELS:
        write_increment(first / name, name)
    run_lifelane("init", first / "project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(first / "project")
        run_lifelane("use", "folders", "--data", JANUARY)
        data = {"crop_size": 8, "root": str(JANUARY)}
        set_params(device="cpu", model=MODEL_PARAMS, data=data, runtime={"workers": 1})
        evaluate()
        commit_all()
        shutil.copytree(first, second, dirs_exist_ok=True)
        patch.chdir(second / "project")
        run_lifelane("update", "--data", FEBRUARY)
        shutil.rmtree(JANUARY)
        shutil.rmtree(FEBRUARY)
        evaluate()
        commit_all()
    return first, second


@pytest.fixture
def one_increment(trained_directories, monkeypatch):
    shutil.copytree(trained_directories[0], ".", dirs_exist_ok=True)
    monkeypatch.chdir("project")


@pytest.fixture
def two_increments(trained_directories, monkeypatch):
    """Enter a project that has learned January and February, whose raw data is deleted."""
    shutil.copytree(trained_directories[1], ".", dirs_exist_ok=True)
    monkeypatch.chdir("project")


@pytest.fixture
def forbid_features(monkeypatch):
    def fail(*_):
        raise AssertionError("a feature was computed")

    monkeypatch.setattr(LocalFeatureExtractor, "__call__", fail)


def test_clone_continues_from_saved_learner_to_the_bytes_of_relearning(two_increments, monkeypatch):
    run_dvc("remote", "add", "--default", "shared", Path("../remote").absolute())
    commit_all()
    run_dvc("push")
    run_command("git", "clone", ".", "../clone")
    monkeypatch.chdir("../clone")
    run_dvc("pull", "--allow-missing")
    assert "The check passed" in run_lifelane("check")

    output = run_lifelane("update", "--data", MARCH)
    assert "New classes (2): 'gray', 'pink'." in output and "Absent classes (4)" in output
    assert "out of date" in run_lifelane("check", expect_failure=True)
    output = run_dvc("repro").output
    assert "Continuing from the saved learner, after experience 2" in output
    assert "increment 2 (février-2024)" in run_lifelane("check")
    assert "A group never changes its split" in REPORT_FILE.read_text()
    metrics, expected_files = load_json("results/metrics.json"), read_model_files()
    assert list(metrics["experiences"]) == ["1", "2", "3"]
    assert metrics["final_mean_class_accuracy"] > 85 and metrics["forgetting"] < 10
    records = load_json("results/details/predictions.json")
    assert len({record["id"] for record in records}) == len(records) == 120

    Path("results/learner.safetensors").unlink()
    for directory in (".checkpoints", "results/.previous-run"):
        shutil.rmtree(directory, ignore_errors=True)
    assert "Continuing" not in run_dvc("repro", "--force", "--single-item", "train").output
    assert read_model_files() == expected_files


@pytest.mark.parametrize(
    "overrides",
    [{"method": "replay"}, {"method": "finetune", "train": {"freeze_backbone": True}}],
    ids=["replay", "frozen after training"],
)
def test_gradient_method_continues_to_the_bytes_of_relearning(one_increment, overrides):
    set_params(**overrides)
    evaluate()
    run_lifelane("update", "--data", FEBRUARY)
    assert "Continuing from the saved learner" in evaluate().output
    expected_files = read_model_files()
    Path("results/learner.safetensors").unlink()
    assert "Continuing" not in run_dvc("repro", "--force", "--single-item", "train").output
    assert read_model_files() == expected_files


def test_backbone_is_cached_once(two_increments):
    backbone_size = Path("results/snapshots/backbone.safetensors").stat().st_size
    run_lifelane("update", "--data", MARCH)
    evaluate()
    cached_files = filter(Path.is_file, Path(".dvc/cache/files").rglob("*"))
    assert sum(path.stat().st_size >= backbone_size for path in cached_files) == 1


def test_correction_and_rename_relearn_without_raw_data_or_features(
    two_increments, forbid_features
):
    with Path("corrections.csv").open("a") as file:
        file.writelines(f",trainred{index}.png,,,,,,Crimson\n" for index in range(0, 80, 2))
        file.writelines(f",valred{index}.png,,,,,,Crimson\n" for index in range(0, 40, 2))
    evaluate()
    assert sorted(Predictor.load().classes) == ["Crimson", "blue", "green", "yellow"]

    set_params(data={"rename": {"crimson": "red", "green": "lime"}})
    evaluate()
    assert sorted(Predictor.load().classes) == ["blue", "lime", "red", "yellow"]
    assert sorted(load_json(DETAILS_FILE)["previous"]["classes"]) == ["lime", "red"]
    assert "The check passed" in run_lifelane("check")
    assert not Path("results/set-aside").exists()


def test_grown_export_with_a_renamed_class_is_reported(two_increments):
    for name in INCREMENT_LABELS:
        write_increment("../grown", name)
    for split in ("train", "val"):
        Path("../grown", split, "red").rename(f"../grown/{split}/scarlet")
    output = " ".join(run_lifelane("update", "--data", "../grown").split())
    assert "added 120 120 replaced 60 60 unchanged 180 180" in output
    assert "Samples of 'red' that are now 'scarlet': 60." in output and "data.rename" in output
    assert "already has all of this data" in run_lifelane("update", "--data", "../grown")
    assert len(list_increment_names()) == 3


@pytest.fixture
def export_model(monkeypatch):
    """Return a function that runs `export` without converting, and returns the model's bytes."""
    paths = []
    monkeypatch.setattr(onnx_model, "export_onnx", lambda path, *_: paths.append(path) or 0)

    def export(*arguments):
        run_lifelane("export", "model.onnx", *arguments)
        path = paths.pop()
        return (max(path.glob("experience_*")) if path.is_dir() else path).read_bytes()

    return export


def run_rejected_export(*arguments):
    return run_lifelane("export", "model.onnx", *arguments, expect_failure=True)


def list_releases():
    releases = read_history(HISTORY_DIRECTORY).releases
    return [(release.increment, release.is_forced) for release in releases]


def test_failed_models_are_neither_exported_nor_released(two_increments, export_model):
    released_bytes = export_model()
    assert "run `lifelane release`" in run_lifelane("export", "model.onnx")
    assert "release 2 of increment 2" in run_lifelane("release")
    assert "not releasable" not in run_lifelane("predict", MARCH / "val/gray")
    set_params(method="finetune", train={"epochs": 4})
    run_dvc("repro")
    assert load_json("results/metrics.json")["forgetting"] > 40
    assert "class 'red' by" in run_lifelane("check", expect_failure=True)
    assert "Do not release" in REPORT_FILE.read_text()
    assert "The check failed" in run_rejected_export()
    assert "--force" in run_lifelane("release", expect_failure=True)
    assert "not releasable" in run_lifelane("predict", MARCH / "val/gray")
    assert "not releasable" not in run_lifelane("predict", MARCH / "val/gray", "--released")
    assert export_model("--force") != released_bytes

    assert "is not released" in run_lifelane("update", "--data", MARCH)
    evaluate()
    result = json.loads(run_lifelane("check", "--json", expect_failure=True))
    assert (result["outcome"], result["baseline"]["release"]) == ("regression", 2)
    earlier_checks = load_json(DETAILS_FILE)["check"]["earlier_checks"]
    assert [check["outcome"] for check in earlier_checks] == ["first", "pass", "regression"]
    assert "never released" in run_rejected_export(
        "--model", "results/snapshots/previous.safetensors"
    )
    assert export_model("--released") == released_bytes

    run_lifelane("release", "--force")
    assert list_releases()[2:] == [("increment 3 (march)", True)]
    assert len(list(Path("data/kept").glob("model-*/"))) == 1
    assert "train" not in evaluate().stages
    assert export_model() == export_model("--released") != released_bytes
    assert "not released" not in run_lifelane("export", "model.onnx")


def test_stale_model_is_neither_exported_nor_released(two_increments):
    initial_files = read_model_files()
    set_params(method="slda")
    run_dvc("repro", "train")
    assert "has not been evaluated" in run_lifelane("update", "--data", MARCH, expect_failure=True)
    assert "none is released" in run_lifelane("update")
    assert list_releases() == [("increment 1 (january)", False)]

    evaluate()
    run_command("git", "restore", ".")  # and no `dvc checkout`
    assert "out of date" in run_rejected_export()
    assert "out of date" in run_lifelane("predict", MARCH / "val/gray")
    assert "has not been evaluated" in run_lifelane("update", "--data", MARCH, expect_failure=True)
    assert "train" not in evaluate().stages  # DVC's run cache restores it
    assert read_model_files() == initial_files


def test_correction_reaches_the_evaluation_set_that_the_check_names(two_increments):
    def write_corrections(*splits):
        rows = [
            f",{split}{label}{index}.png,,,,,,{other}\n"
            for split in splits
            for label, other, start in (("blue", "yellow", 0), ("yellow", "blue", 1))
            for index in range(start, 80 if split == "train" else 40, 2)
        ]
        Path("corrections.csv").write_text(CORRECTIONS_HEADER + "".join(rows))

    # February was learned and evaluated with swapped labels, and is corrected in two steps.
    run_lifelane("update", "--data", MARCH)
    write_corrections("train")
    evaluate()
    output = run_lifelane("check", expect_failure=True)
    assert "set 'increment 2 (février-2024)' by" in output and "(january)' by" not in output
    write_corrections("train", "val")
    evaluate()
    assert "The check passed" in run_lifelane("check")


def test_upgrade_turns_the_baseline_parameter_into_a_release(one_increment, export_model):
    expected = export_model()
    Path("data/kept/before-02.safetensors").write_bytes(expected)
    set_params(evaluate={"baseline": "data/kept/before-02.safetensors"})
    assert "as release 1" in run_lifelane("upgrade")
    assert "baseline" not in read_params(PARAMS_FILE)["evaluate"]
    assert export_model("--released") == expected
    evaluate()
    assert "against release 1" in run_lifelane("check")


def test_upgrade_adds_the_baseline_parameter_to_an_existing_history(two_increments, export_model):
    history = read_history(HISTORY_DIRECTORY)
    baseline_path = history.current_release.model_path
    expected_files = read_directory_files(baseline_path.parent)
    history.model_copy(update={"checks": [], "releases": []}).save()
    set_params(evaluate={"baseline": str(baseline_path)})
    assert "as release 1" in run_lifelane("upgrade")
    assert read_directory_files(baseline_path.parent) == expected_files
    assert export_model("--released") == baseline_path.read_bytes()


def test_preset_applies_to_the_history(two_increments):
    expected = read_params(PARAMS_FILE)
    run_lifelane("use", "folders", "tuned-vit", "--data", HISTORY_DIRECTORY)
    params = read_params(PARAMS_FILE)
    assert params["method"] == "adjusted_replay"
    assert all(params[name] == expected[name] for name in ("data", "scenario", "evaluate"))


def test_sweep_on_a_history_matches_the_stage_metrics(two_increments):
    set_params(compare={"grid": "sweep", "seeds": [0], "grids": {"sweep": {"variant": {}}}})
    run_dvc("repro", "stages/compare/dvc.yaml")
    metrics, row = load_json("results/metrics.json"), read_comparison_table("results")["variant"]
    for name in ("final_accuracy", "forgetting"):
        assert float(row[name]) == metrics[name]


def test_erased_frame_is_in_no_file_outside_the_dvc_cache(two_increments, forbid_features):
    sample = Split(Path("data/shards/train")).list_samples(1)[0]
    name, crop = sample.read_metadata()["frame"], sample.read_image_bytes()
    with Path("corrections.csv").open("a") as file:
        file.write(f",{name},,,,,,blue\n")
    run_dvc("repro")

    def list_files_with_frame():
        files = read_directory_files(".").items()
        return [
            path
            for path, content in files
            if not path.startswith((".dvc/", ".git/"))
            and (crop in content or name.encode() in content)
        ]

    assert list_files_with_frame()
    output = run_lifelane("erase", Path(name).name.upper())
    assert "Erased 1 frame " in output and "dvc gc --workspace --cloud" in output
    assert list_files_with_frame() == []
    assert not list(Path("results").rglob("*.safetensors")) + list(Path("data/kept").glob("model*"))

    evaluate()
    assert load_json("results/metrics.json")["rules"]["samples_held"] == 159
    assert "The check passed" in run_lifelane("check")
    baseline = load_json("results/details/details.json")["check"]["baseline"]
    assert (baseline["release"], baseline["kind"]) == (1, "erased")
    run_dvc("repro", "report")
    run_dvc("gc", "--workspace", "--force")
    assert not any(crop in content for content in read_directory_files(".dvc/cache").values())
    write_increment(JANUARY, "January")
    assert "was erased" in run_lifelane("update", "--data", JANUARY)
    assert "no frame or sample" in run_lifelane("erase", "unknown.png", expect_failure=True)


def test_erasing_a_frame_without_crops_keeps_the_history_readable(one_increment):
    shutil.copy(FEBRUARY / "train/blue/trainblue0.png", FEBRUARY / "val/blue/copy.png")
    run_lifelane("update", "--data", FEBRUARY)
    run_lifelane("erase", "copy.png")
    assert "already been erased" in run_lifelane("erase", "copy.png")
    assert "Finished experience 2" in evaluate().output


def test_failed_command_creates_no_history_and_stale_shards_are_not_stored(one_increment):
    run_lifelane("erase", "unknown.png", expect_failure=True)
    assert run_command("git", "status", "--porcelain") == "" and not HISTORY_DIRECTORY.exists()
    set_params(data={"root": str(MARCH)})
    run_dvc("repro", "crop")
    run_command("git", "restore", ".")
    assert "would be skipped" in run_lifelane("update", expect_failure=True)


def test_other_backbone_relearns_and_is_checked_against_the_baseline(two_increments):
    model = {"backbone": "resnet32", "input_size": 8}
    set_params(model=model, methods={"feature_replay": {"per_class": 30}})
    evaluate()
    assert load_json("results/metrics.json")["rules"]["samples_held"] == 120
    assert sorted(load_json(DETAILS_FILE)["previous"]["classes"]) == ["green", "red"]
    assert load_json("results/metrics.json")["previous"]["accuracy"] == 50


def read_project_state():
    """Return the project's files, those that git has staged, and the names in DVC's cache."""
    ignored_pattern = r"\.git/|\.dvc/|.*\.partial$|\.checkpoints/features/"
    files = read_directory_files(".")
    state = {path: files[path] for path in files if not re.match(ignored_pattern, path)}
    state["git index"] = run_command("git", "ls-files", "--stage")
    return state | {path: None for path in files if path.startswith(".dvc/cache/files")}


def assert_rerun_completes_killed_command(*arguments):
    copies = record_crash_states(lambda: run_lifelane(*arguments), Path("../states").resolve())
    expected, project = read_project_state(), Path.cwd()
    assert len(copies) > 5
    differences = {}
    for copy in copies:
        shutil.rmtree(project)
        os.chdir(copy.rename(project))
        run_lifelane(*arguments)
        if items := read_project_state().items() ^ expected.items():
            differences[copy.name] = sorted(dict(items))
    assert not differences, json.dumps(differences, indent=1)


def test_rerun_completes_first_update_killed_at_any_moment(one_increment):
    assert_rerun_completes_killed_command("update", "--data", FEBRUARY)


def test_rerun_completes_replacing_update_killed_at_any_moment(one_increment):
    run_lifelane("update", "--data", MARCH)
    assert_rerun_completes_killed_command("update", "--data", FEBRUARY, "--instead")


def test_rerun_completes_erase_killed_at_any_moment(two_increments):
    with Path("corrections.csv").open("a") as file:
        file.write(",trainred0.png,,,,,,blue\n")
    assert_rerun_completes_killed_command("erase", "trainred0.png")
    history = read_history(HISTORY_DIRECTORY)
    assert [increment.sample_count for increment in history.increments] == [119, 120]


def test_erase_and_a_running_stage_exclude_each_other(two_increments, monkeypatch):
    def run_as_other_process(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["other"])  # DVC identifies a lock's owner by pid and argv
            outputs.append(function(*arguments, expect_failure=True))

    outputs, expected_files = [], read_directory_files(HISTORY_DIRECTORY)
    monkeypatch.setattr(
        train_stage,
        "train",
        lambda *_: run_as_other_process(run_lifelane, "erase", "trainred0.png") or sys.exit(1),
    )
    run_dvc("repro", "--force", "--single-item", "train", expect_failure=True)
    assert "another DVC command" in outputs.pop()
    assert read_directory_files(HISTORY_DIRECTORY) == expected_files

    monkeypatch.setattr(
        erase, "erase_cached_features", lambda *_: run_as_other_process(run_dvc, "repro")
    )
    run_lifelane("erase", "trainred0.png")
    assert "is busy" in outputs.pop().output


def test_concurrent_updates_both_complete_after_one_was_killed(one_increment):
    def start_update(root):
        command = ["lifelane", "update", "--data", root]
        return subprocess.Popen(command, env=ENVIRONMENT, start_new_session=True)

    process, dvc_lock = start_update(FEBRUARY), Path(".dvc/tmp/rwlock")
    while process.poll() is None and "01-january" not in dvc_lock.read_text():
        time.sleep(0.0002)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL

    processes = [start_update(FEBRUARY), start_update(MARCH)]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(list_increment_names()) == ["février-2024", "january", "march"]
    assert "up to date" in run_dvc("status", *HISTORY_DIRECTORY.glob("*.dvc")).output


def test_raw_data_is_called_unneeded_only_if_the_history_has_all_of_it(one_increment):
    shutil.copytree(".", "../partial")
    Path("results/learner.safetensors").write_text("damaged")
    assert "no longer needed" in run_lifelane("update", "--data", FEBRUARY)
    shutil.rmtree(JANUARY)
    assert "Training from the start" in evaluate().output
    assert len(Predictor.load().classes) == 4

    write_increment(JANUARY, "January")
    os.chdir("../partial")
    set_params(scenario={"kind": "chunks", "chunks": 2, "only": [1]})
    run_dvc("repro", "crop")
    output = run_lifelane("update")
    assert "excluded 40 samples" in output and "no longer needed" not in output
    run_lifelane("update", "--data", JANUARY)
    run_dvc("repro", "crop")
    assert (
        sum(entry["size"] for entry in load_json("data/shards/manifest.json")["experiences"]) == 80
    )


def test_update_skips_no_dataset_and_replaces_only_a_pending_one(one_increment):
    set_params(data={"root": str(MARCH)})
    assert "would be skipped" in run_lifelane("update", "--data", FEBRUARY, expect_failure=True)
    set_params(data={"root": str(JANUARY)})
    run_lifelane("update", "--data", MARCH)
    run_dvc("repro", "crop")
    run_lifelane("update", "--data", FEBRUARY, "--instead")
    assert list_increment_names() == ["january", "février-2024"]
    evaluate()
    output = run_lifelane("update", "--data", MARCH, "--instead", expect_failure=True)
    assert "cannot be replaced" in output and "dvc checkout" in output


def test_new_dataset_gets_a_new_history(two_increments):
    expected_files = read_directory_files(HISTORY_DIRECTORY)
    run_lifelane("use", "folders", "--data", MARCH)
    set_params(data={"crop_size": 8})
    run_dvc("repro", "crop")
    run_lifelane("update")
    assert read_params(PARAMS_FILE)["data"]["root"] == "data/history-2"
    assert read_directory_files(HISTORY_DIRECTORY) == expected_files


def test_restart_from_the_same_export_keeps_the_earlier_releases(one_increment):
    params_text = PARAMS_FILE.read_text()
    run_lifelane("release")
    expected_files = read_directory_files(HISTORY_DIRECTORY)
    PARAMS_FILE.write_text(params_text)
    set_params(method="slda")
    evaluate()
    run_lifelane("update")
    assert read_directory_files(HISTORY_DIRECTORY) == expected_files


def test_crops_stay_ignored_by_git_after_a_revert(two_increments):
    run_command("git", "revert", "--no-edit", "HEAD")
    run_command("git", "add", "--all")
    assert run_command("git", "diff", "--cached", "--name-only") == ""


def test_advice_restores_a_damaged_increment(one_increment):
    run_lifelane("update", "--data", FEBRUARY)  # and no commit
    shard = next(HISTORY_DIRECTORY.glob("02-*/train/*.tar"))
    shard.write_bytes(bytes(shard.stat().st_size))
    output = run_dvc("repro", expect_failure=True).output
    _, restore_command, _, checkout_command, _ = output.split("is corrupt")[1].split("`")[:5]
    run_command(*restore_command.split())
    run_dvc(*checkout_command.split()[1:])
    evaluate()
    assert len(Predictor.load().classes) == 4


def test_train_fails_if_params_are_edited_meanwhile(one_increment, monkeypatch):
    publish_results = train_stage.publish_results

    def edit_and_publish(*arguments):
        set_params(seed=2)
        publish_results(*arguments)

    set_params(seed=1)
    monkeypatch.setattr(train_stage, "publish_results", edit_and_publish)
    assert "was edited while the stage ran" in run_dvc("repro", expect_failure=True).output
    assert "train" in json.loads(run_dvc("status", "--json").output)


def test_run_that_stops_early_leaves_no_report(one_increment):
    run_dvc("repro")
    expected_page = REPORT_FILE.read_bytes()
    Path("corrections.csv").write_text(f"{CORRECTIONS_HEADER},unknown.png,,,,,,red\n")
    assert run_dvc("repro", expect_failure=True).stages == ["crop"]
    assert not REPORT_FILE.exists()
    run_command("git", "restore", "corrections.csv")
    run_dvc("checkout", REPORT_FILE)
    assert REPORT_FILE.read_bytes() == expected_page

    set_params(train={"lr": -1})
    assert run_dvc("repro", expect_failure=True).stages == ["validate"]
    assert not REPORT_FILE.exists()
    run_command("git", "restore", "params.yaml")
    run_dvc("repro", "--force", "--single-item", "validate")
    assert run_dvc("repro").stages == [] and REPORT_FILE.read_bytes() == expected_page


def test_failed_run_keeps_the_model_and_user_file_stops_the_run(one_increment):
    expected_files = read_model_files()
    set_params(method="finetune", train={"lr": 1e30})
    assert "diverged" in run_dvc("repro", expect_failure=True).output
    assert read_model_files() == expected_files

    Path("results/snapshots/notes.txt").write_text("user data")
    set_params(train={"lr": 0.1})
    assert "notes.txt was not written" in run_dvc("repro", expect_failure=True).output
    assert Path("results/snapshots/notes.txt").read_text() == "user data"


def test_continuing_without_a_history_stores_no_earlier_image(one_increment):
    shutil.copy("results/learner.safetensors", "data/inputs/january")
    set_params(train={"continue_from": "data/inputs/january"})
    assert "already been trained on 80 of these 80" in run_dvc("repro", expect_failure=True).output

    shutil.copytree(JANUARY / "train/red", FEBRUARY / "val/red")
    set_params(data={"root": str(FEBRUARY)})
    run_dvc("repro")
    details = load_json(DETAILS_FILE)
    assert not {"forgetting", "worst_class_recall"} & load_json("results/metrics.json").keys()
    assert sorted(details["unscored"]) == ["green", "red"]
    assert details["left_out"] == {"sample that the saved learner was trained on": 40}
    assert "Not checked" in REPORT_FILE.read_text()
    assert not Path("results/set-aside").exists() and not HISTORY_DIRECTORY.exists()

    set_params(data={"root": str(MARCH)})
    output = evaluate().output
    (backup_path,) = Path("results/set-aside").iterdir()
    assert str(backup_path) in output
    assert set(Learner.load(backup_path).predict(make_images([0])).classes) == set(CLASS_NAMES[:4])

    set_params(data={"rename": {"Red": "crimson"}})
    assert "cannot rename 'red'" in run_dvc("repro", expect_failure=True).output
    set_params(data={"rename": {"Red": "red"}})
    run_dvc("repro", "crop")
    assert "is not in the history" in run_lifelane("erase", "trainred0.png", expect_failure=True)
    assert "cannot be replaced" in run_lifelane("update", "--data", JANUARY, expect_failure=True)


def write_road_increment(real_data, increment_index, train_renames):
    """Write an export of every third image of road-frames, and return its root."""
    root = Path("..", str(increment_index))
    for split in ("train", "val"):
        document = load_json(real_data / f"road-frames/{split}.json")
        images = {entry["id"]: entry for entry in document["images"][increment_index::3]}
        document["images"] = list(images.values())
        annotations = document["annotations"]
        document["annotations"] = [entry for entry in annotations if entry["image_id"] in images]
        for category in document["categories"] if split == "train" else ():
            category["name"] = train_renames.get(category["name"], category["name"])
        (root / split).mkdir(parents=True)
        (root / f"{split}.json").write_text(json.dumps(document))
        for name in (entry["file_name"] for entry in images.values()):
            shutil.copyfile(real_data / "road-frames" / split / name, root / split / name)
    return root


def test_check_detects_swapped_labels_in_road_frames(real_data):
    run_lifelane("init", "project")
    os.chdir("project")
    run_lifelane("use", "coco", "--data", write_road_increment(real_data, 0, {}))
    set_params(model={"backbone": "resnet18.tv_in1k", "input_size": 32})  # for speed
    evaluate()
    run_lifelane("update", "--data", write_road_increment(real_data, 1, {}))
    evaluate()
    assert "The check passed" in run_lifelane("check")
    swapped = write_road_increment(real_data, 2, {"car": "truck", "truck": "car"})
    run_lifelane("update", "--data", swapped)
    evaluate()
    assert "class 'car' by" in run_lifelane("check", expect_failure=True)
