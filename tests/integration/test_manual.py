"""Run the code blocks of the manual, and check its links and reference tables.

Each page runs from top to bottom in its own directory. `lifelane`, DVC and the stage scripts run
in this process, so that torch is imported once.
"""

import ast
import contextlib
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import dvc.cli
import dvc.stage.run
import numpy as np
import pytest
import typer.main
from dvc.utils.hydra import apply_overrides
from dvc_support import run_dvc, run_lifelane, set_params
from PIL import Image
from ruamel.yaml import YAML
from support import (
    REPOSITORY,
    get_trainer,
    load_json,
    make_images,
    make_tiny_params,
    read_comparison_table,
    read_stream,
    run_command,
    train_and_evaluate,
)
from typer.testing import CliRunner

from lifelane import Learner, LifelaneError, Predictor
from lifelane.cli import app
from lifelane.common.config import merge_params, read_params, section
from lifelane.learn.algorithm import Algorithm
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.exemplars import Rehearsal
from lifelane.learn.feature_method import FeatureMethod
from lifelane.learn.method import Method
from lifelane.methods.registry import load_methods
from lifelane.shards.params import cropping
from lifelane.sweep.params import CompareParams
from lifelane.workspace.check_method import check_method
from lifelane.workspace.use import find_presets

pytestmark = pytest.mark.xdist_group("manual")

PAGES = sorted(
    path.relative_to(REPOSITORY).as_posix()
    for pattern in ("*.md", "docs/**/*.md")
    for path in REPOSITORY.glob(pattern)
)
# Their DVC commands train specific large models, so they are only parsed and validated.
DRY_RUN_PAGES = (
    "docs/guides/choosing-a-method.md",
    "docs/guides/public-datasets.md",
    "docs/reference/benchmarks.md",
)
# Command prefix -> why this module does not run it.
SKIPPED_COMMANDS = {
    "ray ": "starts a multi-machine cluster; the Ray tests cover a local one",
    "python benchmarks/run.py ": "measures speed for minutes; only the job names are checked",
    "python scripts/": "writes to the repository; test_parameter_reference.py runs its code",
}
OUTPUT_LANGUAGE = "text"  # program output and diagrams, which cannot be run

TINY_OVERRIDES = {
    "device": "cpu",
    "demo": {"scale": 0.05},
    "data": {"crop_size": 16},
    "scenario": {"chunks": 2},
    "model": {"backbone": "test_resnet", "weights": "random", "input_size": 16},
    "runtime": {"workers": 1},
}
CLASS_NAMES = ("bike", "car", "motor", "person")
BOX_SIZE = 24
COCO_DATASETS = ("january", "february", "march", "roads (2024)", "road-frames")


class CodeBlock(NamedTuple):
    language: str
    code: str


def read_page(page):
    return (REPOSITORY / page).read_text("utf-8")


def read_code_blocks(page):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)
    return [CodeBlock(*match) for match in matches]


def read_python_examples(page):
    return [block.code for block in read_code_blocks(page) if block.language == "python"]


def read_prose(page):
    return re.sub(r"^```.*?^```", "", read_page(page), flags=re.DOTALL | re.MULTILINE)


def write_coco_split(directory, frame_count, seed):
    """Write frames that each have one box per class, with a distinct color per class."""
    directory.mkdir(parents=True)
    labels = range(len(CLASS_NAMES))
    images, annotations = [], []
    for frame_id in range(frame_count):
        file_name = f"{seed}_{frame_id}.png"
        boxes = make_images(labels, seed=100 * seed + frame_id, size=BOX_SIZE)
        Image.fromarray(np.hstack(list(boxes))).save(directory / file_name)
        time_of_day = "night" if frame_id % 2 else "daytime"
        images.append({"id": frame_id, "file_name": file_name, "timeofday": time_of_day})
        for label in labels:
            box = [label * BOX_SIZE + 5, 5, BOX_SIZE - 10, BOX_SIZE - 10]
            annotations.append(
                {"id": len(annotations), "image_id": frame_id, "category_id": label, "bbox": box}
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(document))


def validate_params():
    """Validate params.yaml and each variant of the sweep that it selects."""
    params = read_params(Path("params.yaml"))
    sweep = section(params, "compare", CompareParams)
    for overrides in ({}, *sweep.get_rows().values()):
        variant_params = merge_params(params, overrides)
        cropping(variant_params)
        ResolvedConfig.from_params(variant_params, load_methods(Path()))


def validate_dvc_command(*arguments):
    """Parse a `repro` or `exp run` command and apply its overrides, without running a stage."""
    options = dvc.cli.parse_args(arguments)
    assert all(Path(target).is_file() for target in options.targets)
    if overrides := getattr(options, "set_param", None):
        apply_overrides("params.yaml", overrides)
    validate_params()


class PageRunner:
    """Runs code blocks in the working directory.

    Args:
        placeholders: Example paths in shell commands -> their replacements.
        dry_run: Whether DVC commands only validate their parameters.
    """

    def __init__(self, placeholders, dry_run=False):
        self.placeholders = placeholders
        self.dry_run = dry_run
        self.namespace = {}
        self.lifelane_output = ""

    def run_page(self, page):
        for block in read_code_blocks(page):
            self.run_block(block)

    def run_block(self, block):
        if block.language == "python":
            exec(block.code, self.namespace)
        elif block.language == "yaml":
            set_params(**YAML(typ="safe").load(block.code))
            validate_params()
        elif block.language == "sh":
            for command in re.split(r"\n| && ", block.code.replace("\\\n", "")):
                if command and not command.startswith(tuple(SKIPPED_COMMANDS)):
                    words = shlex.split(command, comments=True)
                    self.run_words(*map(self.replace_placeholders, words))
        else:
            assert block.language == OUTPUT_LANGUAGE

    def replace_placeholders(self, word):
        for placeholder, replacement in self.placeholders.items():
            # "data/inputs/" and similar project paths are preceded by other characters.
            word = re.sub(rf"(?<![\w/]){placeholder}", str(replacement), word)
        return word

    def run_words(self, *words):
        match words:
            case ["cd", directory]:
                os.chdir(directory)
            case ["make", target]:  # it would install the dependencies or run this test suite
                run_command("make", "--dry-run", target, cwd=REPOSITORY)
            case ["lifelane", *arguments, ">", output_file]:
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, result.output
                Path(output_file).write_text(result.stdout)
            case ["lifelane", "use", *arguments]:
                run_lifelane("use", *arguments)
                validate_params()
                if not self.dry_run:
                    set_params(**TINY_OVERRIDES)
            case ["lifelane", *arguments]:
                self.lifelane_output += run_lifelane(*arguments)
            case ["dvc", "exp", "run", "--queue", *arguments]:  # the queue's workers start slowly
                run_dvc("exp", "run", "--temp", *arguments)
            case ["dvc", "exp", "run", "--run-all"]:
                pass  # test_dvc_pipeline.py runs a queue
            case ["dvc", *arguments] if self.dry_run:
                validate_dvc_command(*arguments)
            case ["dvc", *arguments]:
                run_dvc(*arguments)
            case _:
                run_command(*words)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, demo_dataset):
    """Return the stand-in for the manual's /data."""
    directory = tmp_path_factory.mktemp("data")
    for index, name in enumerate(COCO_DATASETS):
        write_coco_split(directory / name / "train", frame_count=6, seed=2 * index)
        write_coco_split(directory / name / "valid", frame_count=2, seed=2 * index + 1)
    for name in ("SSLAD-2D", "road-stream"):
        shutil.copytree(demo_dataset, directory / name / "labeled")
    for name in ("cifar100", "imagenet"):  # only dry runs use these, and they read no image
        (directory / name / "train").mkdir(parents=True)
    return directory


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory, data_directory):
    """Return the project that the first block of own-data.md creates and trains."""
    with contextlib.chdir(tmp_path_factory.mktemp("manual")):
        first_block = read_code_blocks("docs/guides/own-data.md")[0]
        PageRunner({"/data": data_directory}).run_block(first_block)
        return Path.cwd()


@pytest.fixture
def runner(tmp_path, data_directory):
    placeholders = {"/data": data_directory, "/mnt": tmp_path, "GIT_URL": tmp_path / "origin.git"}
    return PageRunner(placeholders)


@pytest.fixture
def project(trained_project, monkeypatch):
    """Enter a copy of the trained project."""
    shutil.copytree(trained_project, "project")
    monkeypatch.chdir("project")


@pytest.fixture
def example_method():
    (code,) = read_python_examples("docs/guides/writing-a-method.md")
    return code


def test_readme(runner):
    runner.run_page("README.md")
    assert "previous" in load_json("results/metrics.json")
    assert Path("model.onnx").is_file()


def test_own_data_guide(runner, project):
    for block in read_code_blocks("docs/guides/own-data.md")[1:]:
        runner.run_block(block)
    manifest = load_json("data/shards/manifest.json")
    assert manifest["classes"] == ["car", "person", "two-wheeler"]
    assert [experience["name"] for experience in manifest["experiences"]] == ["daytime", "night"]


def test_increments_guide(runner, project, monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):  # the clone has no identity in its git configuration
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@localhost")
    origin = runner.placeholders["GIT_URL"]
    run_command("git", "clone", "--bare", ".", origin)
    run_command("git", "remote", "add", "origin", origin)
    run_command("git", "push", "--set-upstream", "origin", "HEAD")

    runner.run_page("docs/guides/increments.md")
    assert Path.cwd().name == "roads-clone"
    assert len(load_json("data/history/manifest.json")["increments"]) == 2
    assert "previous" in load_json("results/metrics.json")


def test_deployment_guide(runner, project, data_directory):
    shutil.copytree(data_directory / "february/valid", "frames")
    Path("frames/_annotations.coco.json").rename("boxes.json")
    Path("labels").mkdir()
    for frame in Path("frames").iterdir():
        Path("labels", f"{frame.stem}.txt").write_text("0 0.5 0.5 0.2 0.5\n")
    ((crops, _),) = read_stream(Path("data/shards"), "val")
    Path("photos").mkdir()
    for index, crop in enumerate(crops):
        Image.fromarray(crop).save(f"photos/{index:03d}.png")
    Image.fromarray(crops[0]).save("one.jpg")

    runner.run_page("docs/guides/deployment.md")
    assert len(Path("classes.csv").read_text().splitlines()) == 1 + len(crops) + 1
    assert len(load_json("classes.json")) == len(load_json("boxes.json")["annotations"])

    # The ONNX example needs neither torch nor lifelane, and reproduces `predict`.
    block_imports = "import sys; sys.modules.update(torch=None, lifelane=None)\n"
    onnx_example = read_python_examples("docs/guides/deployment.md")[-1]
    lines = run_command(sys.executable, "-c", block_imports + onnx_example).splitlines()
    expected = Predictor.load().predict([Image.fromarray(crop) for crop in crops])
    assert [line.split()[1] for line in lines] == expected.labels


def test_labeling_guide(runner, project, data_directory):
    shutil.copytree(data_directory / "february/train", "frames")
    detections = [
        {"image_id": entry["image_id"], "category_id": 0, "bbox": entry["bbox"], "score": 0.9}
        for entry in load_json("frames/_annotations.coco.json")["annotations"]
    ]
    Path("detections.json").write_text(json.dumps(detections))

    runner.run_page("docs/guides/labeling.md")
    assert len(load_json("prelabels.json")["annotations"]) == len(detections)
    assert len(list(Path("batch/labels/train").iterdir())) == 6
    assert len(Path("audit.csv").read_text().splitlines()) == 1 + 2 * len(detections)
    Path("results/snapshots/suspects.csv").unlink()
    run_dvc("checkout", "--force", "train")
    assert Path("results/snapshots/suspects.csv").is_file()
    assert Path("model.onnx").is_file()


def test_experiments_guide(runner, project):
    run_command("git", "add", "--all")
    run_command("git", "commit", "--message", "Run")
    for block in read_code_blocks("docs/guides/experiments.md"):
        runner.dry_run = "+data.rename" in block.code  # that block only illustrates -S syntax
        runner.run_block(block)
    run_counts = {name: row["runs"] for name, row in read_comparison_table("results").items()}
    assert run_counts == {"small": "3", "large": "3"}


def test_streaming_guide(runner):
    images, labels = make_images([0, 1] * 5, size=64), ["car", "bus"] * 5
    runner.namespace |= {"stream": [(images, labels)], "images": images, "labels": labels}
    runner.run_page("docs/guides/streaming.md")
    prediction = runner.namespace["prediction"]
    assert prediction.classes == ["bus", "car"]
    assert prediction.probabilities.shape == (10, 2)


def test_writing_a_method_guide(runner, project, example_method):
    Path("methods/recent_replay.py").write_text(example_method)
    runner.run_page("docs/guides/writing-a-method.md")
    assert "follows the CUDA graph rules" in runner.lifelane_output
    assert load_json("results/metrics.json")["method"] == "recent_replay"


def test_upgrading_guide(runner, project):
    runner.run_page("docs/guides/upgrading.md")


@pytest.mark.parametrize("page", DRY_RUN_PAGES)
def test_long_running_commands_are_valid(runner, project, page):
    runner.dry_run = True
    runner.run_page(page)


@pytest.mark.parametrize(
    "page", ["CONTRIBUTING.md", "docs/reference/extension-api.md", "docs/reference/python-api.md"]
)
def test_page_without_project(runner, page):
    runner.run_page(page)


def test_every_page_with_code_is_run():
    this_module = Path(__file__).read_text("utf-8").partition("def test_every_page_with_code")[0]
    for page in PAGES:
        if any(block.language != OUTPUT_LANGUAGE for block in read_code_blocks(page)):
            assert f'"{page}"' in this_module, f"Add a test that runs {page}."


def test_example_method_meets_challenge_rules_and_saves_its_buffer(example_method, shards):
    run_lifelane("init", ".")
    Path("methods/recent_replay.py").write_text(example_method)
    rules = train_and_evaluate(make_tiny_params("recent_replay", {"memory": 12}), shards)["rules"]
    assert rules["samples_held"] == 12
    assert rules["kept"]
    assert len(get_trainer(Learner.load("results/learner.safetensors")).method.recent) == 12


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ('persistent = ("recent",)', "", "List all of its state"),
        ('("recent",)', '("recents",)', "'recents'"),
        ("self.rng.permutation", "__import__('numpy').random.permutation", "self.rng"),
    ],
    ids=["unsaved state", "unknown attribute", "global random generator"],
)
def test_check_method_rejects_example_method_that_cannot_resume(
    project, example_method, original, replacement, expected_message
):
    Path("methods/modified.py").write_text(example_method.replace(original, replacement))
    with pytest.raises(LifelaneError, match=expected_message):
        check_method({"method": "modified", "model": TINY_OVERRIDES["model"]})


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    page_path = REPOSITORY / page
    for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page_path.parent / relative_path if relative_path else page_path
        assert target.exists(), link
        if anchor:
            assert anchor in list_anchors(target), link


def test_readme_links_to_every_page():
    unlinked_pages = [page for page in PAGES if f"({page})" not in read_page("README.md")]
    assert unlinked_pages == ["README.md"]


def test_pages_cited_in_source_exist():
    for pattern in ("src/**/*.py", "benchmarks/*.py", "presets/*.yaml", "*.yaml"):
        for path in REPOSITORY.glob(pattern):
            for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8")):
                assert page in PAGES, path


def test_command_reference_lists_every_command_flag_and_preset():
    page = read_page("docs/reference/commands.md")
    sections = dict(
        re.findall(r"^## lifelane (\S+)\n(.*?)(?=^## )", page, re.DOTALL | re.MULTILINE)
    )
    commands = typer.main.get_command(app).commands
    assert sections.keys() == commands.keys()
    for name, command in commands.items():
        flags = {flag for option in command.params for flag in option.opts if flag[0] == "-"}
        assert set(re.findall(r"`(--?[a-z\d]+)", sections[name])) == flags, name
    for preset in find_presets():
        assert f"`{preset}`" in sections["use"]


@pytest.mark.parametrize(
    ("page", "documented_class"),
    [
        ("extension-api.md", Algorithm),
        ("extension-api.md", Method),
        ("extension-api.md", Rehearsal),
        ("extension-api.md", FeatureMethod),
        ("python-api.md", Learner),
        ("python-api.md", Predictor),
    ],
)
def test_api_reference_lists_every_public_member(page, documented_class):
    text = read_page(f"docs/reference/{page}")
    for name in {*vars(documented_class), *inspect.get_annotations(documented_class)}:
        if not name.startswith("_"):
            assert re.search(rf"`(\w+\.)?{name}[`(]", text), name


def test_troubleshooting_quotes_existing_messages():
    string_literals = [
        node.value
        for path in REPOSITORY.glob("src/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    fragments = re.findall(r'^\| "(.*?)" \|', read_page("docs/troubleshooting.md"), re.MULTILINE)
    assert fragments
    for fragment in fragments:
        assert any(fragment in literal for literal in string_literals), fragment


def test_dataset_reference_lists_the_tested_tools():
    page = read_page("docs/reference/dataset-formats.md")
    documented_tools = re.findall(r"^\| ([A-Zl][\w ]+) \| `(\w+)` \|", page, re.MULTILINE)
    exports = runpy.run_path(str(REPOSITORY / "tests/unit/formats/test_tool_exports.py"))["EXPORTS"]
    assert set(documented_tools) == {(export.tool, export.source) for export in exports.values()}


def test_benchmark_jobs_exist():
    page = read_page("docs/reference/benchmarks.md")
    speed_sections = page.partition("\n## Speed\n")[2]
    job_tables = re.findall(r"^\| job \|.*?(?:\n\n|\Z)", speed_sections, re.DOTALL | re.MULTILINE)
    jobs = re.findall(r"^\| `([\w-]+)`", "\n".join(job_tables), re.MULTILINE)
    jobs += re.findall(r"(?:[Jj]ob `|benchmarks/run\.py )([\w-]+)", page)
    benchmark_script = (REPOSITORY / "benchmarks/run.py").read_text("utf-8")
    assert jobs
    for job in jobs:
        assert f'"{job}":' in benchmark_script
