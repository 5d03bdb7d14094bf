"""`lifelane export` writes an ONNX model that is equivalent to the snapshot."""

import json
import re
from contextlib import chdir
from io import BytesIO
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from dataset_factories import make_photo
from PIL import ExifTags, Image
from support import REPOSITORY, make_images, make_learner, make_shards, read_stream, train_learner

from lifelane import LifelaneError, Predictor
from lifelane.export import onnx_model
from lifelane.export.onnx_model import ExportWrapper, export_onnx

pytestmark = pytest.mark.xdist_group("onnx")

MODEL_PARAMS = {"backbone": "test_resnet", "input_size": 16}
CONTEXT_DATA = {"crop": "context", "crop_size": 24}
FRAME = make_photo(0, (120, 80))
BOXES = np.array([(10.4, 5, 20, 50), (100, 60.6, 40, 40), (3, 3, 90, 9)], np.float32)


# Together with `project`, these cases cover every option of a snapshot.
@pytest.mark.parametrize(
    ("method", "model_overrides"),
    [
        ("cwr_replay", {"backbone": "resnet32"}),
        ("icarl", {"input_size": 12}),
        ("ranpac", {}),
    ],
)
def test_square_model_matches_learner_at_any_batch_size(method, model_overrides):
    learner = make_learner(method, model=MODEL_PARAMS | model_overrides, train={"prior": 0.5})
    train_learner(learner, [0, 0, 1, 2] * 10)
    learner.export("snapshot")
    export_onnx(Path("snapshot"), Path("model.onnx"))

    session = onnxruntime.InferenceSession("model.onnx")
    for batch_size in (1, 13):
        images = make_images(range(batch_size), 9)
        expected = learner.predict(images)
        (probabilities,) = session.run(["probabilities"], {"images": images})
        assert probabilities == pytest.approx(expected.probabilities, abs=5e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == expected.classes


def test_gradient_method_with_context_crops_takes_frame_and_boxes():
    learner = make_learner("adjusted_replay", model=MODEL_PARAMS, data=CONTEXT_DATA)
    train_learner(learner, [0, 0, 1, 2] * 10).export("snapshot")
    export_onnx(Path("snapshot"), Path("model.onnx"))
    (probabilities,) = run_model("model.onnx", BOXES)
    assert probabilities == pytest.approx(learner.predict(FRAME, BOXES).probabilities, abs=5e-3)


@pytest.fixture(scope="module")
def project(tmp_path_factory, demo_dataset):
    """Return a directory with shards, the `snapshot` of a small ViT, and both of its exports."""
    with chdir(tmp_path_factory.mktemp("onnx")), pytest.MonkeyPatch.context() as patch:
        shards = make_shards(Path("data/shards"), CONTEXT_DATA | {"root": demo_dataset})
        model = {"backbone": "test_vit", "input_size": 32, "resize": "bicubic"}
        learner = make_learner("feature_replay", model=model, data=CONTEXT_DATA)
        learner.observe(*read_stream(shards)[0])
        for seed in range(12):
            learner.observe(make_photo(seed, FRAME.size), ["tall", "corner", "wide"], BOXES)
        learner._state.set_bit_depth(14)  # more than the 12-bit image alone would suggest
        learner.export("snapshot")

        convert, converted_models = onnx_model._convert_to_onnx, []

        def convert_once(module):  # the conversion takes seconds
            converted_models.append(converted_models[0] if converted_models else convert(module))
            return onnx.load_from_string(converted_models[0].SerializeToString())

        patch.setattr(onnx_model, "_convert_to_onnx", convert_once)
        export_onnx(Path("snapshot"), Path("model.onnx"))
        summary = export_onnx(Path("snapshot"), Path("int8.onnx"), int8=True)
        Path("summary.txt").write_text(summary)
        return Path.cwd()


def run_model(path, boxes):
    feed = {"frame": np.asarray(FRAME), "boxes": np.array(boxes, np.float32).reshape(-1, 4)}
    return onnxruntime.InferenceSession(path).run(None, feed)


@pytest.mark.parametrize(("file_name", "tolerance"), [("model.onnx", 5e-3), ("int8.onnx", 0.1)])
def test_context_model_matches_predictor_on_boxes_and_whole_image(project, file_name, tolerance):
    predictor = Predictor.load(project / "snapshot", "cpu")
    for boxes, expected in (
        (BOXES, predictor.predict(FRAME, BOXES)),
        ([(0, 0, *FRAME.size)], predictor.predict([FRAME])),
    ):
        probabilities, ood_scores = run_model(project / file_name, boxes)
        assert probabilities == pytest.approx(expected.probabilities, abs=tolerance)
        assert ood_scores == pytest.approx(expected.unfamiliarity, rel=tolerance)


@pytest.mark.parametrize("file_name", ["model.onnx", "int8.onnx"])
def test_frame_without_boxes_gives_no_rows(project, file_name):
    probabilities, ood_scores = run_model(project / file_name, [])
    assert probabilities.shape == (0, len(Predictor.load(project / "snapshot").classes))
    assert ood_scores.shape == (0,)


@pytest.mark.parametrize("file_name", ["model.onnx", "int8.onnx"])
def test_invalid_box_gives_nan_and_other_boxes_do_not_change_a_row(project, file_name):
    outputs = run_model(project / file_name, [(500, 0, 9, 9), *BOXES])
    for output, expected in zip(outputs, run_model(project / file_name, BOXES[:1]), strict=True):
        assert np.isnan(output[0]).all()
        assert output[1] == pytest.approx(expected[0], abs=1e-3)


@pytest.mark.parametrize("file_name", ["model.onnx", "int8.onnx"])
def test_file_has_standard_operators_and_no_local_paths(project, file_name):
    model = onnx.load(project / file_name)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert not {"Resize", "Loop", "If"} & {node.op_type for node in model.graph.node}
    assert [value.name for value in model.graph.input] == ["frame", "boxes"]
    assert [value.name for value in model.graph.output] == ["probabilities", "unfamiliarity"]
    assert str(REPOSITORY).encode() not in model.SerializeToString()


def test_int8_file_is_smaller_and_compared_on_validation_crops(project):
    assert (project / "int8.onnx").stat().st_size < 0.5 * (project / "model.onnx").stat().st_size
    ((crops, _),) = read_stream(project / "data/shards", "val")
    assert (project / "summary.txt").read_text().startswith(f"On {len(crops)} val crops")


def save_unusual_images(directory):
    directory.mkdir()
    FRAME.save(directory / "plain.jpg")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    FRAME.save(directory / "rotated.jpg", exif=exif)
    transparent = FRAME.convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 70, 80))
    transparent.save(directory / "transparent.png")
    transparent.quantize().save(directory / "palette.png")
    gray = np.asarray(FRAME.convert("L"), np.uint16)
    Image.fromarray(16 * gray + 5).save(directory / "12-bit.png")


def test_manual_example_matches_predictor_on_unusual_images(project, capsys):
    page = (REPOSITORY / "docs/guides/deployment.md").read_text("utf-8")
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1]
    save_unusual_images(Path("photos"))
    Path("model.onnx").symlink_to(project / "model.onnx")
    exec(example, {})

    paths = sorted(Path("photos").iterdir())
    images = [Image.open(BytesIO(path.read_bytes())) for path in paths]
    expected = Predictor.load(project / "snapshot", "cpu").predict(images)
    rows = map(str.split, capsys.readouterr().out.splitlines())
    names, labels, confidences, ood_scores = zip(*rows, strict=True)
    assert list(names) == [path.name for path in paths]
    assert list(labels) == expected.labels
    assert np.array(confidences, float) == pytest.approx(expected.probabilities.max(1), abs=5e-3)
    assert np.array(ood_scores, float) == pytest.approx(expected.unfamiliarity, rel=5e-3)


@pytest.fixture
def square_snapshot():
    train_learner(make_learner("slda", model=MODEL_PARAMS), [0, 1] * 5).export("snapshot")
    return Path("snapshot")


def test_model_with_different_outputs_is_not_written(square_snapshot, monkeypatch):
    monkeypatch.setattr(
        ExportWrapper, "forward", lambda self, images: (self.classifier(images)[0] / 2,)
    )
    with pytest.raises(LifelaneError, match="outputs differ"):
        export_onnx(square_snapshot, Path("model.onnx"))
    assert not Path("model.onnx").exists()


def test_model_above_size_limit_is_rejected(square_snapshot, monkeypatch):
    monkeypatch.setattr(onnx_model, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(LifelaneError, match="limited to 2 GiB"):
        export_onnx(square_snapshot, Path("model.onnx"))


def test_int8_requires_shards_that_fit_the_model(square_snapshot, project):
    with pytest.raises(LifelaneError, match="data/shards has none"):
        export_onnx(square_snapshot, Path("model.onnx"), int8=True)
    Path("data").symlink_to(project / "data")
    with pytest.raises(LifelaneError, match="square crops of 8 px.* context crops of 24 px"):
        export_onnx(square_snapshot, Path("model.onnx"), int8=True)
