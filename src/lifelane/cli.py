"""The `lifelane` command. Subcommands import their modules lazily, to keep `--help` fast."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from lifelane.common.errors import exit_on_error

app = typer.Typer(
    help="Train an image classifier continually on a stream of labeled data. These commands "
    "create and configure a project and use its model; `dvc repro` runs the pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelOption = Annotated[
    Path,
    Option("--model", help="A snapshot file, or a directory of snapshots to use the last one of."),
]
ReleasedOption = Annotated[
    bool, Option("--released", help="Use the released model instead of the current one.")
]
DEFAULT_MODEL_PATH = Path("results/snapshots")


@app.command("init")
def run_init(
    directory: Annotated[Path, Argument(help="The project directory. It must be new or empty.")],
) -> None:
    """Create a project.

    The project is a git repository with params.yaml, the DVC pipeline and a pin of the installed
    lifelane version. It trains on generated demo data until `lifelane use` selects a dataset.
    """
    from lifelane.workspace.init import create_project

    with exit_on_error():
        create_project(directory)
    print(f"Created the project {directory}. Next, run `lifelane use PRESET --data PATH` in it.")


@app.command("use")
def run_use(
    presets: Annotated[
        list[str],
        Argument(
            help="Preset names: a dataset preset such as coco, then any model presets such as "
            "frozen-vit. Later presets override earlier ones."
        ),
    ],
    data_path: Annotated[
        Path | None,
        Option("--data", help="The dataset directory, or its YAML, JSON, XML or CSV file."),
    ] = None,
) -> None:
    """Reset params.yaml to the defaults and apply presets.

    The layout of the dataset in --data is detected and written to the `data` section. Comments,
    `compare` and `runtime` are preserved, and each edited value that is reset is printed.
    """
    from lifelane.workspace.use import apply_presets

    with exit_on_error():
        apply_presets(presets, data_path)
    print(f"Applied {' and '.join(presets)} to params.yaml. Run `dvc repro`.")


@app.command("update")
def run_update(
    data_path: Annotated[
        Path | None,
        Option("--data", help="The export. Without it, only the current dataset is stored."),
    ] = None,
    replace_pending: Annotated[
        bool,
        Option("--instead", help="Replace the increment that has been added but not yet learned."),
    ] = False,
) -> None:
    """Add new or corrected data to the project's history.

    The export may have any supported format, and may repeat earlier frames, which it replaces. Its
    crops are stored under DVC, so the raw data is not needed again. Run `dvc repro` afterwards.
    """
    from lifelane.workspace.update import add_increment

    with exit_on_error():
        add_increment(data_path, replace_pending)
    print("Run `dvc repro`, then `lifelane check`.")


@app.command("erase")
def run_erase(
    frames: Annotated[list[str], Argument(help="Frame names or paths, or sample ids.")],
    increment: Annotated[
        str, Option(help="The number or name of the frames' increment, if their names repeat.")
    ] = "",
) -> None:
    """Erase frames from the history, the model, caches and reports.

    The model is deleted, and `dvc repro` trains it again without the frames. The command lists the
    copies that it cannot reach.
    """
    from lifelane.workspace.erase import erase_frames

    with exit_on_error():
        erase_frames(frames, increment)


@app.command("check")
def run_check(
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check the new model against the released one.

    The exit code is 0 for a pass, 1 if accuracy dropped significantly and by more than the
    tolerance (overall, on an evaluation set or on a class), and 3 if the check cannot judge.
    """
    from lifelane.workspace.check import run_regression_check

    with exit_on_error():
        sys.exit(run_regression_check(as_json))


@app.command("release")
def run_release(
    force: Annotated[
        bool, Option("--force", help="Accept a model that has not passed the check.")
    ] = False,
) -> None:
    """Record the current model as the released one.

    Later models are checked against it. `lifelane update` does the same for a model that passes.
    """
    from lifelane.workspace.release import release_model

    with exit_on_error():
        release_model(force)
    print("Export it with `lifelane export FILE.onnx --released`. Run `dvc repro`, and commit.")


@app.command("export")
def run_export(
    file: Annotated[Path, Argument(help="The output file. Its name must end in .onnx.")],
    model_path: ModelOption = DEFAULT_MODEL_PATH,
    use_released: ReleasedOption = False,
    force: Annotated[
        bool, Option("--force", help="Export a model that is stale or has not passed the check.")
    ] = False,
    int8: Annotated[
        bool, Option("--int8", help="Quantize the model, and check it on the project's crops.")
    ] = False,
) -> None:
    """Export the model as a single ONNX file.

    The file includes the preprocessing and the class names. It is written only if the model has
    passed the check, and its outputs in ONNX Runtime match those of the snapshot.
    """
    from lifelane.workspace.model_selection import select_export_model

    with exit_on_error():
        model_path = select_export_model(model_path, use_released, force)

        from lifelane.export.onnx_model import export_onnx  # imports torch, which takes seconds

        summary = export_onnx(model_path, file, int8)
    print(f"Wrote {file}. {summary}")


@app.command("check-method")
def run_check_method(
    method: Annotated[
        str | None, Argument(help="The method name. Default: `method` in params.yaml.")
    ] = None,
) -> None:
    """Test that a method can run in a CUDA graph and resume.

    The method is trained briefly on random images, on the CPU. The command reports the first line
    that a CUDA graph would replay incorrectly, and fails if saving and loading changes the result.
    """
    from lifelane.common.project import stage
    from lifelane.workspace.check_method import check_method

    with stage() as params:
        print(check_method(params | ({"method": method} if method else {})))


@app.command("upgrade")
def run_upgrade() -> None:
    """Upgrade the project to the installed lifelane version.

    The version pin, lifelane's stages and their scripts are replaced, and new parameters are added
    with their defaults. Parameter values, custom methods and added stages are preserved.
    """
    from lifelane import __version__
    from lifelane.workspace.upgrade import upgrade_project

    with exit_on_error():
        print(*upgrade_project(), f"The project now pins lifelane {__version__}.", sep="\n")
    print("Review the changes with `git status` and `git diff`, run `dvc repro`, and commit.")


PathsArgument = Annotated[
    list[Path] | None,
    Argument(
        help="Image files or directories. With --boxes: the image directory, or the part of the "
        "dataset to use."
    ),
]
BoxesOption = Annotated[
    Path | None,
    Option(
        "--boxes",
        help="Use boxes instead of whole images. They are read from an annotation file, a "
        "detector's COCO results, a directory of label files, or a dataset.",
    ),
]
OutputOption = Annotated[
    Path | None, Option("--output", "-o", help="The output path. Default: standard output.")
]
FormatOption = Annotated[
    Literal["csv", "json", "coco", "yolo"] | None,
    Option(
        "--format",
        help="coco and yolo are pre-labels for an annotation tool; yolo is a directory. "
        "Default: json if --output ends in .json, otherwise csv.",
        case_sensitive=False,
    ),
]
DeviceOption = Annotated[str, Option(help="The device to run on: auto, cpu or cuda.")]


@app.command("predict")
def run_predict(
    paths: PathsArgument = None,
    model_path: ModelOption = DEFAULT_MODEL_PATH,
    use_released: ReleasedOption = False,
    boxes_path: BoxesOption = None,
    output_path: OutputOption = None,
    output_format: FormatOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Classify images or boxes, and write a table or pre-labels.

    Each record has the predicted class, the probability of every class and, if the model has an
    out-of-distribution detector, its score.
    """
    from lifelane.export.outputs import PredictionOutput
    from lifelane.export.predictions import write_predictions
    from lifelane.workspace.model_selection import select_prediction_model, warn_if_trained_on_boxes

    with exit_on_error():
        output = PredictionOutput(output_path, output_format, [boxes_path, *(paths or [])])
        model_path = select_prediction_model(model_path, use_released)
        if paths and not boxes_path:
            warn_if_trained_on_boxes(model_path, use_released)
        write_predictions(paths or [], boxes_path, model_path, device, output)


@app.command("select")
def run_select(
    count: Annotated[int, Option("--count", min=1, help="The number of objects to select.")],
    paths: PathsArgument = None,
    model_path: ModelOption = DEFAULT_MODEL_PATH,
    use_released: ReleasedOption = False,
    boxes_path: BoxesOption = None,
    output_path: OutputOption = None,
    output_format: FormatOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Select the unlabeled images or boxes that are most worth labeling.

    They are uncertain, diverse and unlike the training data. The output is that of `predict`, in
    order of rank. The command also reports how far the pool differs from the training data.
    """
    from lifelane.export.outputs import PredictionOutput
    from lifelane.workspace.model_selection import select_prediction_model
    from lifelane.workspace.select import write_selection

    with exit_on_error():
        output = PredictionOutput(output_path, output_format, [boxes_path, *(paths or [])])
        has_model = use_released or model_path != DEFAULT_MODEL_PATH or model_path.exists()
        selected_model = select_prediction_model(model_path, use_released) if has_model else None
        write_selection(paths or [], boxes_path, selected_model, device, count, output)


@app.command("audit")
def run_audit(
    output_path: OutputOption = None,
    split: Annotated[
        Literal["train", "val", "test"], Option(help="The split to audit.", case_sensitive=False)
    ] = "train",
) -> None:
    """Rank the project's labels by how likely they are to be wrong.

    The output is CSV. Its `label` column has the suggested class, so a row that you accept can be
    pasted into corrections.csv.
    """
    from lifelane.workspace.audit import write_audit

    with exit_on_error():
        write_audit(split, output_path)
